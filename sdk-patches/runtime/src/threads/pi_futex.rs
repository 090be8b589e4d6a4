//! Priority-inheritance futexes: the word names the owner, and an unlock hands it to the first
//! waiter. No priority is raised, since the host schedules as it likes.

use super::current;
use super::futex::{Futex, QUEUES, Queues, send};
use super::wait::{Timeout, Wakeup};
use crate::arch::lock::Guard;
use crate::memory::GuestMemory;
use crate::signals;
use linux_raw_sys::general::{
    FUTEX_BITSET_MATCH_ANY, FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS,
};
use ratel_syscalls::{Errno, Failure, Interruption};

/// Without a timeout, only tries.
pub(super) fn lock(futex: &Futex, timeout: Option<Timeout>) -> Result<u64, Failure> {
    let tid = current().tid() as u32;
    let queues = QUEUES.lock();
    let old = futex.memory.update_word(futex.address, |old| match old & FUTEX_TID_MASK {
        0 => Some(old & FUTEX_OWNER_DIED | tid),
        owner if owner == tid => None,
        _ => Some(old | FUTEX_WAITERS),
    })?;
    match old & FUTEX_TID_MASK {
        0 => return Ok(0),
        owner if owner == tid => return Err(Errno::EDEADLK.into()),
        owner if !signals::is_own_id(owner as i32) => return Err(Errno::ESRCH.into()),
        _ => {}
    }
    match futex.sleep(queues, timeout.ok_or(Errno::EAGAIN)?, FUTEX_BITSET_MATCH_ANY) {
        Wakeup::Woken => Ok(0),
        Wakeup::TimedOut => Err(Errno::ETIMEDOUT.into()),
        // Linux restarts this call after any handler.
        Wakeup::Interrupted => Err(Interruption::NotBegun.into()),
    }
}

pub(super) fn unlock(futex: &Futex) -> Result<u64, Failure> {
    let queues = QUEUES.lock();
    if futex.memory.load_word(futex.address)? & FUTEX_TID_MASK != current().tid() as u32 {
        return Err(Errno::EPERM.into());
    }
    Ok(hand_over(queues, futex.memory, futex.address, 0).map(|()| 0)?)
}

/// Gives the lock to its first waiter, or frees it, with `flags` set in the word.
pub(super) fn hand_over(
    mut queues: Guard<Queues>,
    memory: GuestMemory,
    address: u64,
    flags: u32,
) -> Result<(), Errno> {
    let next = queues.first(address).map_or(0, |next| next.thread.tid() as u32 | FUTEX_WAITERS);
    memory.update_word(address, |_| Some(next | flags))?;
    let woken = queues.wake(address, 1, FUTEX_BITSET_MATCH_ANY);
    send(queues, woken);
    Ok(())
}
