//! Stops this enclave's other threads for a `fork`, or ends them for an `execve`.
//!
//! A thread is *at rest* in a call of the program's, or when interrupted in the code cache. It holds
//! none of the translator's locks then, so a copy of the memory works without it. One that is
//! blocked in a call is not disturbed.

use crate::arch::task;
use crate::host;
use crate::signals::{self, translator};
use crate::threads::{Local, Thread, current, lifecycle};
use core::sync::atomic::{AtomicU8, Ordering::SeqCst};
use ratel_abi::ocall::{Op, timeout};
use ratel_syscalls::Interruption;

const RUNNING: u8 = 0;
/// One thread is waiting for the others to rest or to end.
const CLAIMED: u8 = 1;
const STOPPED: u8 = 2;

static PHASE: AtomicU8 = AtomicU8::new(RUNNING);

/// How long, in nanoseconds, the claimant and the others sleep before they look again.
const SHORT_NAP: u64 = 50_000;
pub(super) const LONG_NAP: u64 = 1_000_000;

/// The others go on when this is dropped.
pub struct Alone(());

impl Drop for Alone {
    fn drop(&mut self) {
        PHASE.store(RUNNING, SeqCst);
    }
}

/// If another thread was first, the caller's call starts over once that one is done.
fn claim() -> Result<Alone, Interruption> {
    let claimed = PHASE.compare_exchange(RUNNING, CLAIMED, SeqCst, SeqCst);
    claimed.map(|_| Alone(())).map_err(|_| Interruption::NotBegun)
}

pub fn others() -> impl Iterator<Item = &'static Thread> {
    task::alive().filter(|thread| !thread.is_current())
}

pub(super) fn nap(nanoseconds: u64) {
    signals::empty_mailbox();
    host::request(Op::Sleep, &[timeout::RELATIVE, nanoseconds]);
}

pub fn stop_others(local: &Local) -> Result<Alone, Interruption> {
    let alone = claim()?;
    let moving = || others().filter(|thread| !thread.at_rest.load(SeqCst));
    loop {
        PHASE.store(STOPPED, SeqCst);
        if moving().next().is_none() {
            return Ok(alone);
        }
        PHASE.store(CLAIMED, SeqCst);
        // The translator may itself be stopping all threads, from one that we are waiting for.
        if translator::is_due(local) {
            return Err(Interruption::NotBegun);
        }
        moving().for_each(Thread::interrupt);
        nap(SHORT_NAP);
    }
}

pub fn end_others() -> Result<Alone, Interruption> {
    let alone = claim()?;
    while others().next().is_some() {
        for thread in others().filter(|thread| !thread.must_end.swap(true, SeqCst)) {
            thread.interrupt();
        }
        nap(SHORT_NAP);
    }
    Ok(alone)
}

/// Call this only where the thread holds no lock.
pub fn end_if_told() {
    if current().must_end.load(SeqCst) {
        lifecycle::vanish();
    }
}

pub fn rest() {
    current().at_rest.store(true, SeqCst);
}

/// Ends a rest, as soon as that is allowed.
pub fn go_on(local: &Local) {
    loop {
        let phase = PHASE.load(SeqCst);
        if phase == RUNNING || phase == CLAIMED && translator::is_due(local) {
            current().at_rest.store(false, SeqCst);
            if PHASE.load(SeqCst) != STOPPED {
                return;
            }
        }
        rest();
        end_if_told();
        nap(LONG_NAP);
    }
}
