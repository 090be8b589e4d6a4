//! What a host thread does for batches, before and after each OCALL.

use super::sockets::{self, Reported};
use super::{Batches, blocks, queued};
use crate::enclave::threads::HostThread;
use crate::launch::{dispatch::Step, process::Process};
use crate::os::call::{self, Outcome};
use crate::os::{
    errno, lock, ocall_buffer::OcallBuffer, queue::Queue, queue_timer::QueueTimer, tcp,
};
use libc::*;
use ratel_abi::ocall::{Op, Words, area, batch, status};
use ratel_syscalls::Call;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A send must go out within 1 ms, and the signal takes some time too.
const LONGEST_DELAY: u64 = 800_000;

/// How long a round of events may take to serve.
const BUSY_NANOSECONDS: u64 = 100_000_000;

pub struct BatchClient<'a> {
    process: &'static Process,
    thread: &'a HostThread,
    timer: RefCell<Option<QueueTimer>>,
    deadline: Cell<u64>,
    /// Whether this OCALL shows that the program is serving connections.
    is_serving: Cell<bool>,
}

impl<'a> BatchClient<'a> {
    pub fn new(process: &'static Process, thread: &'a HostThread, buffer: &OcallBuffer) -> Self {
        // The buffer may have been another host thread's.
        buffer.set(area::MAY_QUEUE, 0);
        let (timer, deadline, is_serving) = Default::default();
        Self { process, thread, timer, deadline, is_serving }
    }

    fn now(&self) -> u64 {
        self.process.host().recording.now()
    }

    /// While the thread is in the enclave, or is about to go back.
    pub fn on_interrupt(&self, buffer: &OcallBuffer) {
        if queued::make_all(self.process, self.thread, buffer) {
            self.keep_timer_running(buffer);
        }
    }

    /// Comes before the request is looked at.
    pub fn empty_queue(&self, buffer: &OcallBuffer) {
        self.is_serving.set(queued::make_all(self.process, self.thread, buffer));
    }

    /// `serve` sees to the request. It is not called if the answer is an error that was held back.
    pub fn around(
        &self,
        buffer: &mut OcallBuffer,
        serve: impl FnOnce(&mut OcallBuffer) -> Step,
    ) -> Step {
        let (batches, (op, words @ [number, args @ ..])) =
            (&self.process.batches, buffer.request());
        let is_call = matches!(op, Some(Op::Syscall | Op::WholeSyscall | Op::OfferedSyscall));
        let call = is_call.then_some(Call { number, args });
        if buffer.get(area::MAY_QUEUE) != 0 && call.as_ref().is_some_and(|it| !ignores_signal(it)) {
            self.stop_timer(buffer);
        }
        // A helper may have made an offered call already.
        if let Some(call) = call.as_ref().filter(|_| op != Some(Op::OfferedSyscall))
            && (batches.errors.fail_at_once(call, buffer) || self.hides_timer(call, buffer))
        {
            return Step::Continue;
        }
        self.note_service(op, words, buffer);
        let step = serve(buffer);
        if let Step::Continue = step {
            if let Some(call) = call.filter(|_| buffer.get(area::STATUS) == status::DONE) {
                self.after_call(&call, buffer);
            }
            if self.is_serving.get() {
                self.keep_timer_running(buffer);
            }
        } else if let Step::InChild(_) = step {
            // It is the parent's, as are the locks.
            std::mem::forget(self.timer.take());
        }
        step
    }

    /// Says whether it has answered the call.
    #[allow(non_upper_case_globals)]
    fn hides_timer(&self, call: &Call, buffer: &OcallBuffer) -> bool {
        let is_hidden = matches!(call.number as i64, SYS_timer_settime..=SYS_timer_delete)
            && lock(&self.process.batches.timers).contains(&(call.args[0] as i32));
        is_hidden.then(|| Outcome::of(errno(EINVAL)).leave_in(buffer)).is_some()
    }

    fn delete_timer(&self) {
        self.timer.take().inspect(|it| _ = lock(&self.process.batches.timers).remove(&it.id()));
    }

    fn note_service(&self, op: Option<Op>, [start, _, prot, ..]: Words, buffer: &OcallBuffer) {
        let host = self.process.host();
        let is_writable = prot & PROT_WRITE as u64 != 0;
        let shares_pages = match op {
            Some(Op::MapPublic) => is_writable,
            Some(Op::Protect) => is_writable && start >= host.image.config.enclave_size,
            Some(Op::AttachPublic) => true,
            Some(Op::ForgetProgram) => {
                buffer.set(area::MAY_QUEUE, 0);
                self.delete_timer();
                return host.shares_writable_pages.store(false, SeqCst);
            }
            _ => false,
        };
        if shares_pages {
            host.shares_writable_pages.store(true, SeqCst);
        }
    }

    #[allow(non_upper_case_globals)]
    fn after_call(&self, call: &Call, buffer: &mut OcallBuffer) {
        let (batches, result) = (&self.process.batches, buffer.get(area::RESULT) as i64);
        batches.note(self.process.host(), call, result, buffer);
        batches.errors.add_to_result(call, result, buffer);
        let is_wanted = result > 0 && buffer.get(area::READ_AHEAD) == batch::WANTED;
        let length = match call.number as i64 {
            SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 if is_wanted => {
                let reported = self
                    .note_events(result)
                    .then(|| lock(&batches.sockets).find(call, result as usize, buffer));
                reported.and_then(|reported| self.peek_at(&reported, buffer))
            }
            SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg if is_wanted => {
                let reported = lock(&batches.sockets).report(call.args[0] as i32);
                let is_worthwhile = reported.is_fit() && self.note_events(1);
                is_worthwhile.then(|| self.peek_at(&[reported], buffer)).flatten()
            }
            SYS_open | SYS_openat | SYS_openat2 if is_wanted => self
                .queue()
                .and_then(|queue| blocks::read_ahead(self.process, queue, result as i32, buffer)),
            // The timer may have run out, or been stopped, in the middle of a round.
            SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg => {
                return self.is_serving.set(self.is_serving.get() || self.is_busy());
            }
            _ => None,
        };
        if let Some(length) = length {
            buffer.set(area::READ_AHEAD, length as u64);
            #[cfg(feature = "test-hooks")]
            crate::services::hostile::after_read_ahead(self.process.host(), buffer);
        }
    }

    fn queue(&self) -> Option<Queue> {
        let make = || Queue::new()?.open_to_all(self.process.host().confinement);
        *self.process.batches.queue.get_or_init(|| make().ok())
    }

    /// Says whether they come fast.
    fn note_events(&self, count: i64) -> bool {
        let (batches, now) = (&self.process.batches, self.now());
        let is_busy = now < batches.last_events.swap(now, Relaxed) + LONGEST_DELAY || count > 1;
        batches.is_busy.store(is_busy, Relaxed);
        is_busy
    }

    fn is_busy(&self) -> bool {
        let Batches { is_busy, last_events, .. } = &self.process.batches;
        is_busy.load(Relaxed) && self.now() < last_events.load(Relaxed) + BUSY_NANOSECONDS
    }

    fn peek_at(&self, reported: &[Reported], buffer: &mut OcallBuffer) -> Option<usize> {
        let (process, queue) = (self.process, self.queue()?);
        let clock = queue.clock();
        queued::make_all(process, self.thread, buffer);
        let may_send = self.now() >= process.batches.crowded_until.load(Relaxed);
        let sockets = reported.len() as u64;
        let header = batch::Header { queue: queue.address(), clock, sockets };
        self.is_serving.set(sockets != 0);
        let may_send = may_send && queued::may_send(process);
        Some(sockets::read_ahead(process, header, reported, may_send, buffer))
    }

    fn keep_timer_running(&self, buffer: &OcallBuffer) {
        let (now, mut timer) = (self.now(), self.timer.borrow_mut());
        let is_running = buffer.get(area::MAY_QUEUE) != 0;
        if !self.is_busy() || is_running && now + LONGEST_DELAY / 2 < self.deadline.get() {
            return;
        }
        if timer.is_none() {
            *timer = QueueTimer::new().ok();
            lock(&self.process.batches.timers).extend(timer.as_ref().map(QueueTimer::id));
        }
        // The signal clears the word, so that must be set first.
        buffer.set(area::MAY_QUEUE, 1);
        self.deadline.set(now + LONGEST_DELAY);
        if timer.as_ref().is_none_or(|timer| timer.expire_in(LONGEST_DELAY).is_err()) {
            buffer.set(area::MAY_QUEUE, 0);
        }
    }

    fn stop_timer(&self, buffer: &OcallBuffer) {
        buffer.set(area::MAY_QUEUE, 0);
        // It cannot fail for a timer that is running.
        let _ = self.timer.borrow().as_ref().map(|timer| timer.expire_in(0));
    }
}

impl Drop for BatchClient<'_> {
    fn drop(&mut self) {
        self.delete_timer();
    }
}

/// Whether the program could not tell that the timer's signal had come during this call. A transfer
/// that waits would end early, for example.
#[allow(non_upper_case_globals)]
fn ignores_signal(call: &Call) -> bool {
    let fd = call.args[0] as i32;
    let never_waits = || {
        fd >= 0
            && call::examine(fd, |fd| {
                fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
                    || fstat(fd).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
            })
    };
    match call.number as i64 {
        SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 | SYS_epoll_ctl => true,
        SYS_open | SYS_openat | SYS_openat2 | SYS_lseek | SYS_pread64 | SYS_pwrite64 => true,
        SYS_stat | SYS_fstat | SYS_lstat | SYS_newfstatat | SYS_statx | SYS_readlinkat => true,
        SYS_getsockname | SYS_getpeername | SYS_setsockopt | SYS_getsockopt | SYS_shutdown => true,
        SYS_clock_gettime | SYS_getrusage | SYS_sched_yield | SYS_fcntl => true,
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_accept | SYS_accept4 => {
            never_waits()
        }
        SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendfile => never_waits(),
        SYS_close => tcp::option(fd, SOL_SOCKET, SO_LINGER).unwrap_or(0) == 0,
        _ => false,
    }
}
