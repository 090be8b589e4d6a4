//! OCALLs: the calling thread's area of host memory, and the exit or helper that takes a request.

use crate::arch::raw::{self, Source, Target};
use crate::arch::{cpu, entry, lock::Mutex, task};
use crate::{enclave, profile, threads};
use alloc::{collections::BTreeSet, format, string::String, vec::Vec};
use core::fmt::{self, Write};
use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::__NR_close;
use ratel_abi::exit_status;
use ratel_abi::ocall::{Op, area, status, turn};
use ratel_syscalls::{Call, Errno, Interruption, may_run_anywhere};
use zerocopy::{FromBytes, IntoBytes};

/// How often a thread looks for the helper's answer before it exits: for about 50 µs.
const HELPER_SPINS: u32 = 1600;
const MOST_COMPLAINTS: usize = 256;

/// A range of host memory, wholly above the enclave and its public window.
#[derive(Clone, Copy)]
pub struct Area {
    start: u64,
    size: u64,
}

impl Area {
    pub fn new(start: u64, size: u64) -> Option<Self> {
        let is_valid = start >= 2 * enclave::config().enclave_size
            && start.is_multiple_of(8)
            && size >= area::CALL + area::MIN_CALL_SIZE
            && start.checked_add(size).is_some_and(|end| end < 1 << 47);
        cpu::speculation_barrier();
        is_valid.then_some(Self { start, size })
    }

    pub fn current() -> Self {
        let (start, size) = &threads::current().area;
        Self { start: start.load(Relaxed), size: size.load(Relaxed) }
    }

    pub fn assign_to(self, thread: &threads::Thread) {
        thread.area.0.store(self.start, Relaxed);
        thread.area.1.store(self.size, Relaxed);
    }

    pub fn call_buffer_size(self) -> u64 {
        self.size - area::CALL
    }

    fn address(self, offset: u64, len: u64) -> u64 {
        assert!(offset + len <= self.size);
        self.start + offset
    }

    pub fn word(self, offset: u64) -> u64 {
        raw::load_host_word(self.address(offset, 8))
    }

    pub fn set_word(self, offset: u64, value: u64) {
        raw::store_host_word(self.address(offset, 8), value);
    }

    pub fn copy_out(self, offset: u64, address: u64, len: u64) -> Result<(), Errno> {
        raw::copy_to_host(self.address(offset, len), Source::foreign(address, len))
    }

    pub fn copy_in(self, address: u64, offset: u64, len: u64) -> Result<(), Errno> {
        raw::copy_from_host(Target::foreign(address, len), self.address(offset, len))
    }

    pub fn put(self, offset: u64, bytes: &[u8]) {
        let copied = raw::copy_to_host(self.address(offset, bytes.len() as u64), bytes.into());
        copied.unwrap_or_else(|_| entry::stop());
    }

    pub fn get(self, offset: u64, into: &mut [u8]) {
        let address = self.address(offset, into.len() as u64);
        raw::copy_from_host(into.into(), address).unwrap_or_else(|_| entry::stop());
    }

    pub fn value<T: FromBytes + IntoBytes>(self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        self.get(offset, value.as_mut_bytes());
        value
    }

    fn stage(self, op: Op, args: &[u64]) {
        self.set_word(area::OP, op as u64);
        for index in 0..7 {
            self.set_word(area::ARGS + 8 * index, args.get(index as usize).copied().unwrap_or(0));
        }
    }
}

/// Makes an OCALL, and gives its unchecked result.
pub fn request(op: Op, args: &[u64]) -> i64 {
    let area = Area::current();
    area.stage(op, args);
    profile::publish();
    entry::exit_for_ocall();
    if area.word(area::ATTENTION) != 0 {
        threads::current().attention.store(true, SeqCst);
    }
    area.word(area::RESULT) as i64
}

/// An OCALL that may fail with any errno.
pub fn try_request(op: Op, args: &[u64]) -> Result<u64, Errno> {
    let result = request(op, args);
    if result < 0 && Errno::from_result(result).is_ok() {
        lied("a negative result that is no errno");
    }
    Errno::from_result(result).map_err(|errno| errno.name().map_or(Errno::EIO, |_| errno))
}

/// An OCALL that may wait, and that a signal therefore cuts short. The host's kernel holds back
/// the signals that the program blocks.
pub fn wait(op: Op, args: &[u64]) -> Result<i64, Interruption> {
    if threads::current().attention.load(SeqCst) {
        return Err(Interruption::NotBegun);
    }
    exit_and_wait(op, args)
}

fn exit_and_wait(op: Op, args: &[u64]) -> Result<i64, Interruption> {
    let thread = threads::current();
    thread.publish_mask();
    let result = request(op, args);
    thread.clock.note_wait(Area::current().word(area::BEGAN));
    let interruption = match Area::current().word(area::STATUS) {
        status::DONE => return Ok(result),
        status::NOT_BEGUN => Interruption::NotBegun,
        status::RESTARTABLE => Interruption::Restartable,
        _ => lied("an unknown status"),
    };
    thread.attention.store(true, SeqCst);
    Err(interruption)
}

fn words_of(call: &Call) -> [u64; 7] {
    let [first, second, third, fourth, fifth, sixth] = call.args;
    [call.number, first, second, third, fourth, fifth, sixth]
}

/// As [`wait`], for a system call. It needs no exit if the host has a helper that makes it.
pub fn system_call(call: &Call) -> Result<i64, Interruption> {
    if threads::current().attention.load(SeqCst) {
        return Err(Interruption::NotBegun);
    }
    match offer(call) {
        Offer::Answered(result) => Ok(result),
        Offer::Declined => wait(Op::Syscall, &words_of(call)),
        // The call may be under way, so no signal can keep this exit from asking.
        Offer::Unanswered => exit_and_wait(Op::OfferedSyscall, &words_of(call)),
    }
}

/// The same for a call that no signal cuts short.
pub fn whole_system_call(call: &Call) -> i64 {
    match if call.number == __NR_close.into() { offer(call) } else { Offer::Declined } {
        Offer::Answered(result) => result,
        Offer::Declined => request(Op::WholeSyscall, &words_of(call)),
        Offer::Unanswered => request(Op::OfferedSyscall, &words_of(call)),
    }
}

enum Offer {
    Answered(i64),
    /// Also if there is no helper, or the call is not for one.
    Declined,
    Unanswered,
}

fn offer(call: &Call) -> Offer {
    let area = Area::current();
    if area.word(area::LISTENING) == 0 || !may_run_anywhere(call) {
        return Offer::Declined;
    }
    profile::publish();
    for (offset, word) in (area::OFFER..).step_by(8).zip(words_of(call)) {
        area.set_word(offset, word);
    }
    area.set_word(area::TURN, turn::OFFERED);
    for _ in 0..HELPER_SPINS {
        match area.word(area::TURN) {
            turn::OFFERED => spin_loop(),
            turn::ANSWERED => return Offer::Answered(area.word(area::OFFER) as i64),
            turn::DECLINED => return Offer::Declined,
            _ => lied("an unknown turn of an exitless call"),
        }
    }
    Offer::Unanswered
}

/// Sends a line only the first time, so that a program in a loop cannot flood stderr.
pub fn log_once(text: fmt::Arguments) {
    let text = format!("{text}");
    if is_news(text.as_bytes()) {
        log(text.as_bytes());
    }
}

pub fn is_news(text: &[u8]) -> bool {
    static SAID: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock();
    said.len() < MOST_COMPLAINTS && said.insert(text.into())
}

/// A path, as one line of text.
pub fn shown(path: &[u8]) -> String {
    let escaped =
        |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    String::from_utf8_lossy(path).chars().map(escaped).collect()
}

pub fn log(text: &[u8]) {
    for part in text.chunks(area::SERVICE_SIZE as usize) {
        Area::current().put(area::SERVICE, part);
        request(Op::Log, &[part.len() as u64]);
    }
}

/// The last OCALL of a thread.
pub fn last_request(op: Op, args: &[u64]) -> ! {
    Area::current().stage(op, args);
    entry::exit_for_good()
}

/// Stops the enclave with a message. It does not allocate, since the heap may be what failed.
fn stop(status: u8, ends_run: bool, message: fmt::Arguments) -> ! {
    struct Text(u64);

    impl Write for Text {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            if self.0 + text.len() as u64 > area::SERVICE_SIZE {
                return Err(fmt::Error);
            }
            Area::current().put(area::SERVICE + self.0, text.as_bytes());
            self.0 += text.len() as u64;
            Ok(())
        }
    }

    if task::current().is_none() {
        entry::stop();
    }
    let mut text = Text(0);
    // A message that is too long is still worth showing in part.
    let _ = text.write_fmt(message);
    entry::refuse_entries();
    last_request(Op::Abort, &[status.into(), text.0, ends_run.into()])
}

pub fn fail(status: u8, message: fmt::Arguments) -> ! {
    stop(status, false, message)
}

pub fn abort(message: fmt::Arguments) -> ! {
    fail(exit_status::RATEL_FAILED, message)
}

/// For evidence of tampering. The program would take an errno for the end of a file, and a parent a
/// child's death for an ordinary failure, so in a signed image all of the run's processes end.
pub fn end_run(message: fmt::Arguments) -> ! {
    stop(exit_status::RATEL_FAILED, true, message)
}

/// Stops the enclave after a reply that Linux could never give.
pub fn lied(what: impl fmt::Display) -> ! {
    end_run(format_args!("the enclave stopped because the host lied: {what}"))
}
