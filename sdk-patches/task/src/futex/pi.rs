//! Priority-inheritance futexes: the word names the owner, and an unlock hands it to the first
//! waiter. No priority is raised, since the host schedules as it likes.

use super::{Futex, Queues, Waiter, send};
use crate::wait::{self, Timeout, Wakeup};
use crate::{Task, signals};
use alloc::vec::Vec;
use linux_raw_sys::general::{
    FUTEX_BITSET_MATCH_ANY, FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS,
};
use ratel_mm::UserMemory;
use ratel_platform::{Guard, SysResult};
use ratel_syscalls::{Errno, Interruption};

/// Without a timeout, only tries.
pub(super) fn lock(task: Task, futex: &Futex, timeout: Option<Timeout>) -> SysResult {
    let tid = task.thread.tid() as u32;
    let queues = super::queues(task);
    let old = futex.memory.update_word(futex.address, |old| match old & FUTEX_TID_MASK {
        0 => Some(old & FUTEX_OWNER_DIED | tid),
        owner if owner == tid => None,
        _ => Some(old | FUTEX_WAITERS),
    })?;
    match old & FUTEX_TID_MASK {
        0 => return Ok(0),
        owner if owner == tid => return Err(Errno::EDEADLK.into()),
        owner if !signals::is_own_id(task, owner as i32) => return Err(Errno::ESRCH.into()),
        _ => {}
    }
    match futex.sleep(
        queues,
        timeout.ok_or(Errno::EAGAIN)?,
        Waiter::new(task, FUTEX_BITSET_MATCH_ANY),
    ) {
        Wakeup::Woken => Ok(0),
        Wakeup::TimedOut => Err(Errno::ETIMEDOUT.into()),
        // Linux restarts this call after any handler.
        Wakeup::Interrupted => Err(Interruption::NotBegun.into()),
    }
}

pub(super) fn unlock(task: Task, futex: &Futex) -> SysResult {
    let queues = super::queues(task);
    if futex.memory.load_word(futex.address)? & FUTEX_TID_MASK != task.thread.tid() as u32 {
        return Err(Errno::EPERM.into());
    }
    Ok(hand_over(task, queues, futex.memory, futex.address, 0).map(|()| 0)?)
}

/// Waits on a plain word, until [`requeue`] and perhaps an unlock have made `lock` this thread's.
pub(super) fn wait_for_requeue(
    task: Task,
    futex: &Futex,
    expected: u32,
    timeout: Timeout,
    lock: u64,
) -> SysResult {
    if lock == futex.address {
        return Err(Errno::EINVAL.into());
    }
    let queues = super::queues(task);
    if futex.memory.load_word(futex.address)? != expected {
        return Err(Errno::EAGAIN.into());
    }
    let wakeup = futex.sleep(queues, timeout, Waiter::for_lock(task, lock));
    let owns = futex.memory.load_word(lock)? & FUTEX_TID_MASK == task.thread.tid() as u32;
    match wakeup {
        Wakeup::Woken if owns => Ok(0),
        Wakeup::TimedOut => Err(Errno::ETIMEDOUT.into()),
        // To start over could miss a requeue that has happened, so the caller looks for itself.
        Wakeup::Woken | Wakeup::Interrupted => Err(Errno::EAGAIN.into()),
    }
}

/// Moves one waiter and `more` to `lock`. The first gets it at once if it is free.
pub(super) fn requeue(
    task: Task,
    futex: &Futex,
    wake: u32,
    lock: u64,
    more: u32,
    expected: u32,
) -> SysResult {
    if wake != 1 || (more as i32) < 0 || lock == futex.address {
        return Err(Errno::EINVAL.into());
    }
    let mut queues = super::queues(task);
    if futex.memory.load_word(futex.address)? != expected {
        return Err(Errno::EAGAIN.into());
    }
    let Some(first) = queues.first(futex.address) else { return Ok(0) };
    let (tid, is_for_lock) =
        (first.thread.tid() as u32, |it: &Waiter| it.awaited_lock == Some(lock));
    if !is_for_lock(first) {
        return Err(Errno::EINVAL.into());
    }
    let old = futex.memory.update_word(lock, |old| match old & FUTEX_TID_MASK {
        0 => Some(old & FUTEX_OWNER_DIED | tid | if more == 0 { 0 } else { FUTEX_WAITERS }),
        owner if owner == tid => None,
        _ => Some(old | FUTEX_WAITERS),
    })?;
    if old & FUTEX_TID_MASK == tid {
        return Err(Errno::EDEADLK.into());
    }
    let mut moved = queues.take(futex.address, more as usize + 1, is_for_lock);
    let count = moved.len() as u64;
    let owners = moved.drain(..usize::from(old & FUTEX_TID_MASK == 0));
    let woken = Vec::from_iter(owners.map(|owner| wait::grant(owner.thread)));
    moved.into_iter().for_each(|waiter| queues.add(lock, waiter));
    send(task, queues, woken);
    Ok(count)
}

/// Gives the lock to its first waiter, or frees it, with `flags` set in the word.
pub(super) fn hand_over(
    task: Task,
    mut queues: Guard<Queues>,
    memory: UserMemory,
    address: u64,
    flags: u32,
) -> Result<(), Errno> {
    let next = queues.first(address).map_or(0, |next| next.thread.tid() as u32 | FUTEX_WAITERS);
    memory.update_word(address, |_| Some(next | flags))?;
    let woken = queues.wake(address, 1, FUTEX_BITSET_MATCH_ANY);
    send(task, queues, woken);
    Ok(())
}
