//! Makes an OCALL, and checks its result by the rule in its type.

use crate::{Host, HostThread, OcallArea};
use alloc::{vec, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use ratel_abi::ocall::{Ocall, Sleep, Yield, area, status, timeout};
use ratel_syscalls::{Errno, Interruption};

fn stage<O: Ocall>(area: OcallArea, request: O) {
    let [a, b, c, d, e, f, g] = request.to_words();
    area.set_words(area::OP, &[O::OP as u64, a, b, c, d, e, f, g]);
}

fn pause(attempt: u32) -> Sleep {
    Sleep { clock: timeout::RELATIVE, nanoseconds: 5_000 << attempt.min(11) }
}

impl Host {
    /// Puts a request's bytes at the start of the service buffer, and gives their length.
    pub fn put(&self, bytes: &[u8]) -> usize {
        assert!(bytes.len() as u64 <= area::SERVICE_SIZE);
        self.area().put(area::SERVICE, bytes);
        bytes.len()
    }

    /// Copies in what the host has left there.
    pub fn get(&self, into: &mut [u8]) {
        assert!(into.len() as u64 <= area::SERVICE_SIZE);
        self.area().get(area::SERVICE, into);
    }

    /// For a request whose result means nothing, or any value of which has a meaning.
    #[inline]
    pub fn call_unchecked(&self, request: impl Ocall) -> i64 {
        self.exit(self.thread(), request)
    }

    #[inline]
    pub(crate) fn exit(&self, thread: &HostThread, request: impl Ocall) -> i64 {
        let area = self.area_of(thread);
        stage(area, request);
        self.publish_cause(thread);
        self.hardware.exit_for_ocall();
        if area.word(area::ATTENTION) != 0 {
            thread.note_work();
        }
        area.word(area::RESULT) as i64
    }

    /// For a request that may fail with any errno.
    pub fn call(&self, request: impl Ocall) -> Result<u64, Errno> {
        self.check(request, self.call_unchecked(request))
    }

    /// The same, for one that leaves a value of a fixed size.
    pub fn fetch<O: Ocall>(&self, request: O) -> Result<(u64, O::Output), Errno> {
        self.call(request).map(|result| (result, self.area().value(area::SERVICE)))
    }

    /// For one that cannot fail. The caller must check the value.
    pub fn ask<O: Ocall>(&self, request: O) -> O::Output {
        self.call_unchecked(request);
        self.area().value(area::SERVICE)
    }

    /// For one that leaves bytes, and gives their length.
    pub fn fetch_bytes(&self, request: impl Ocall) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; self.call(request)? as usize];
        self.get(&mut bytes);
        Ok(bytes)
    }

    /// For one that may wait, and that a signal therefore cuts short. The host's kernel holds back
    /// the signals that the program blocks.
    pub fn wait(&self, request: impl Ocall) -> Result<Result<u64, Errno>, Interruption> {
        let thread = self.thread();
        if thread.has_work() {
            return Err(Interruption::NotBegun);
        }
        self.exit_and_wait(thread, request).map(|result| self.check(request, result))
    }

    #[inline]
    pub(crate) fn exit_and_wait(
        &self,
        thread: &HostThread,
        request: impl Ocall,
    ) -> Result<i64, Interruption> {
        let (area, mask) = (self.area_of(thread), thread.mask());
        thread.host_mask.store(mask, Relaxed);
        area.set_word(area::BLOCKED, mask);
        let result = self.exit(thread, request);
        if thread.wait_began.load(Relaxed) == 0 {
            thread.wait_began.store(area.word(area::BEGAN), Relaxed);
        }
        let interruption = match area.word(area::STATUS) {
            status::DONE => return Ok(result),
            status::NOT_BEGUN => Interruption::NotBegun,
            status::RESTARTABLE => Interruption::Restartable,
            _ => self.lied("an unknown status"),
        };
        thread.note_work();
        Err(interruption)
    }

    /// For a loop that waits for another process to take its next step. The first pauses are short.
    pub fn back_off(&self, attempt: u32) -> Result<(), Interruption> {
        self.wait(pause(attempt)).map(drop)
    }

    /// The same, for a caller that cannot start over. A signal only makes it shorter.
    pub fn pause(&self, attempt: u32) {
        self.call_unchecked(pause(attempt));
        if self.thread().has_work() {
            self.call_unchecked(Yield {});
        }
    }

    /// The last OCALL of a thread.
    pub fn call_last(&self, request: impl Ocall) -> ! {
        stage(self.area(), request);
        self.publish_cause(self.thread());
        self.hardware.exit_for_good()
    }

    fn check(&self, request: impl Ocall, result: i64) -> Result<u64, Errno> {
        match Errno::from_result(result) {
            Ok(_) if result < 0 => self.lied("a negative result that is no errno"),
            Ok(value) => request.check(value).map_or_else(|lie| self.lied(lie), |()| Ok(value)),
            Err(errno) => Err(errno.name().map_or(Errno::EIO, |_| errno)),
        }
    }

    /// Tells the host how many pages it has added, and a profiler why the next OCALL is made.
    #[inline]
    pub(crate) fn publish_cause(&self, thread: &HostThread) {
        let area = self.area_of(thread);
        // A store would take the cache line from the helper, and in a loop these stay the same.
        let publish = |offset, word| {
            if area.word(offset) != word {
                area.set_word(offset, word);
            }
        };
        publish(area::PAGES_ACCEPTED, self.hardware.pages_accepted());
        if self.is_profiled.load(Relaxed) {
            publish(area::CAUSE, thread.cause.load(Relaxed));
        }
    }
}
