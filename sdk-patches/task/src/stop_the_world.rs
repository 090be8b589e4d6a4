//! Stops this enclave's other threads for a `fork`, or ends them for an `execve`.
//!
//! A thread is at a *safepoint* in a call of the program's, or when interrupted in the code cache.
//! It holds none of the translator's locks then, so a copy of the memory works without it. One that
//! is blocked in a call is not disturbed.

use crate::signals::{self, translator};
use crate::{Task, Thread, lifecycle};
use core::sync::atomic::{AtomicU8, Ordering::SeqCst};
use ratel_abi::ocall::{self, timeout};
use ratel_syscalls::Interruption;

const RUNNING: u8 = 0;
/// One thread is waiting for the others to reach a safepoint or to end.
const CLAIMED: u8 = 1;
const STOPPED: u8 = 2;

fn phase(task: Task) -> &'static AtomicU8 {
    &task.kernel.process.fresh.phase
}

/// How long, in nanoseconds, the claimant and the others sleep before they look again.
const SHORT_SLEEP: i64 = 50_000;
pub(crate) const LONG_SLEEP: i64 = 1_000_000;

/// The others go on when this is dropped.
pub struct StopGuard(&'static AtomicU8);

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.0.store(RUNNING, SeqCst);
    }
}

/// If another thread was first, the caller's call starts over once that one is done.
fn claim(task: Task) -> Result<StopGuard, Interruption> {
    let claimed = phase(task).compare_exchange(RUNNING, CLAIMED, SeqCst, SeqCst);
    claimed.map(|_| StopGuard(phase(task))).map_err(|_| Interruption::NotBegun)
}

pub(crate) fn others(task: Task) -> impl Iterator<Item = &'static Thread> {
    task.kernel
        .cpu
        .threads()
        .into_iter()
        .filter(move |thread| !thread.is_current(task) && !thread.is_service())
}

pub(crate) fn sleep(task: Task, nanoseconds: i64) {
    signals::empty_mailbox(task);
    task.host.call_unchecked(ocall::Sleep { clock: timeout::RELATIVE, nanoseconds });
}

pub fn stop_others(task: Task) -> Result<StopGuard, Interruption> {
    let guard = claim(task)?;
    let moving = || others(task).filter(|thread| !thread.at_safepoint.load(SeqCst));
    loop {
        phase(task).store(STOPPED, SeqCst);
        if moving().next().is_none() {
            return Ok(guard);
        }
        phase(task).store(CLAIMED, SeqCst);
        // The translator may itself be stopping all threads, from one that we are waiting for.
        if translator::is_due(task) {
            return Err(Interruption::NotBegun);
        }
        moving().for_each(|thread| thread.interrupt(task));
        sleep(task, SHORT_SLEEP);
    }
}

pub fn end_others(task: Task) -> Result<StopGuard, Interruption> {
    let guard = claim(task)?;
    while others(task).next().is_some() {
        for thread in others(task).filter(|thread| !thread.must_end.swap(true, SeqCst)) {
            thread.interrupt(task);
        }
        sleep(task, SHORT_SLEEP);
    }
    Ok(guard)
}

/// Has each thread that runs the program stop where its registers are known. They do not wait for
/// each other.
pub(crate) fn ask_to_stop(task: Task) {
    for thread in task.kernel.cpu.threads().into_iter().filter(|it| !it.is_service()) {
        // A new thread can do nothing about it until the translator has set it up.
        if !thread.must_stop.swap(true, SeqCst) || !thread.at_safepoint.load(SeqCst) {
            thread.interrupt(task);
        }
    }
}

/// Call this only where the thread holds no lock.
pub(crate) fn end_if_told(task: Task) {
    if task.thread.must_end.load(SeqCst) {
        lifecycle::end_thread_at_once(task);
    }
}

#[inline]
pub fn enter_safepoint(task: Task) {
    task.thread.at_safepoint.store(true, SeqCst);
}

/// It waits until that is allowed.
#[inline]
pub fn leave_safepoint(task: Task) {
    loop {
        let now = phase(task).load(SeqCst);
        if now == RUNNING || now == CLAIMED && translator::is_due(task) {
            task.thread.at_safepoint.store(false, SeqCst);
            if phase(task).load(SeqCst) != STOPPED {
                return;
            }
        }
        enter_safepoint(task);
        end_if_told(task);
        sleep(task, LONG_SLEEP);
    }
}
