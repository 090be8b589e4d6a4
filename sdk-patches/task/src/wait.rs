//! Waiting for another thread: a short spin, then a sleep on the host. The host can end a sleep
//! at any time, but only `wait_state`, which is inside, says that the thread was woken.

use crate::{Task, Thread};
use alloc::vec::Vec;
use core::hint::spin_loop;
use core::sync::atomic::Ordering::SeqCst;
use ratel_abi::config::defence;
use ratel_abi::ocall::{self, timeout};
use ratel_platform::link::Deadline;
use ratel_syscalls::{Errno, ProgramMemory};
use zerocopy::IntoBytes;

/// About the cost of a sleep and a wake-up.
const SPINS: u32 = 400;
const NANOSECONDS: i64 = 1_000_000_000;

const SPINNING: u8 = 0;
const SLEEPING: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Clone, Copy)]
pub struct Timeout {
    /// One of [`timeout`].
    clock: u64,
    pub nanoseconds: i64,
}

impl Timeout {
    pub const NEVER: Self = Self { clock: timeout::NONE, nanoseconds: -1 };

    /// Reads a `timespec`. A null one never expires.
    pub fn read(memory: &impl ProgramMemory, address: u64, clock: u64) -> Result<Self, Errno> {
        if address == 0 {
            return Ok(Self::NEVER);
        }
        let [seconds, nanoseconds]: [i64; 2] = memory.read_value(address)?;
        if seconds < 0 || !(0..NANOSECONDS).contains(&nanoseconds) {
            return Err(Errno::EINVAL);
        }
        let nanoseconds = seconds.saturating_mul(NANOSECONDS).saturating_add(nanoseconds);
        Ok(Self { clock, nanoseconds })
    }

    pub fn deadline(self) -> Deadline {
        (self.clock, self.nanoseconds)
    }

    pub fn is_set(self) -> bool {
        self.clock != timeout::NONE
    }
}

#[derive(PartialEq, Eq)]
pub enum Wakeup {
    Woken,
    TimedOut,
    Interrupted,
}

/// Call this before the thread can be found by a waker.
pub fn prepare(task: Task) {
    task.thread.wait_state.store(SPINNING, SeqCst);
}

/// `interrupted` is asked whenever the thread has work pending.
pub fn wait(task: Task, mut timeout: Timeout, mut interrupted: impl FnMut() -> bool) -> Wakeup {
    let thread = task.thread;
    for _ in 0..SPINS {
        if thread.wait_state.load(SeqCst) == WOKEN {
            return Wakeup::Woken;
        }
        spin_loop();
    }
    let mut had_work = false;
    let wakeup = loop {
        if thread.wait_state.compare_exchange(SPINNING, SLEEPING, SeqCst, SeqCst) == Err(WOKEN) {
            break Wakeup::Woken;
        }
        if thread.host.work_pending.swap(false, SeqCst) {
            had_work = true;
            if interrupted() {
                break Wakeup::Interrupted;
            }
        }
        match task
            .host
            .wait(ocall::Sleep { clock: timeout.clock, nanoseconds: timeout.nanoseconds })
        {
            Ok(Err(Errno::ETIMEDOUT)) if timeout.is_set() => {
                break Wakeup::TimedOut;
            }
            Ok(_) if !task.host.defends(defence::WAKE_CHECK) => break Wakeup::Woken,
            Ok(Ok(deadline)) if timeout.clock == timeout::RELATIVE => {
                timeout = Timeout { clock: timeout::MONOTONIC, nanoseconds: deadline as i64 };
            }
            _ => {}
        }
    };
    // What did not end this wait is still to be done.
    thread.host.work_pending.fetch_or(had_work, SeqCst);
    wakeup
}

/// A wake-up that has been granted, and that the host may still have to be told of.
#[must_use]
pub struct Granted(Option<usize>);

/// Call this under the lock of the queue that held the thread, and send the result after it.
pub fn grant(thread: &Thread) -> Granted {
    Granted((thread.wait_state.swap(WOKEN, SeqCst) == SLEEPING).then_some(thread.index))
}

/// Takes one exit, however many threads sleep.
pub fn send(task: Task, all: &[Granted]) {
    let mut sleepers = all.iter().filter_map(|granted| granted.0);
    if let Some(first) = sleepers.next() {
        let others = Vec::from_iter(sleepers.map(|index| index as u16));
        task.host.put(others.as_bytes());
        task.host.call_unchecked(ocall::Wake { thread: first, others: others.len() });
    }
}
