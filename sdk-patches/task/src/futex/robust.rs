//! Robust lists: the locks that a thread holds when it dies are marked and passed on.

use super::pi;
use crate::{Task, Thread};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};
use ratel_syscalls::{Errno, ProgramMemory};

/// The low bit of an entry's address says that its lock inherits priority.
const PI_ENTRY: u64 = 1;

pub(crate) fn release_all(task: Task, thread: &Thread) {
    // As on Linux, a list that cannot be read is left as it is.
    let _ = walk(task, thread.robust_list.load(Relaxed), thread.tid() as u32);
}

pub(crate) fn holds_any(task: Task, thread: &Thread) -> bool {
    let head = thread.robust_list.load(Relaxed);
    task.memory().read_value(head).is_ok_and(|first: u64| first != head)
}

/// Whether the thread has said that it is about to take a robust lock with this word.
pub(super) fn is_pending(task: Task, address: u64) -> bool {
    let head = task.memory().read_value(task.thread.robust_list.load(Relaxed));
    head.is_ok_and(|[_, offset, entry]: [u64; 3]| {
        entry != 0 && (entry & !PI_ENTRY).wrapping_add(offset) == address
    })
}

/// Gives what the word was.
pub(super) fn mark_owner_dead(task: Task, address: u64, tid: u32) -> Result<u32, Errno> {
    let marked =
        |word| (word & FUTEX_TID_MASK == tid).then_some(word & FUTEX_WAITERS | FUTEX_OWNER_DIED);
    task.memory().update_word(address, marked)
}

fn walk(task: Task, head: u64, tid: u32) -> Result<(), Errno> {
    let [mut entry, word_offset, pending]: [u64; 3] = task.memory().read_value(head)?;
    for _ in 0..ROBUST_LIST_LIMIT {
        if entry & !PI_ENTRY == head {
            break;
        }
        let next = task.memory().read_value(entry & !PI_ENTRY);
        if entry != pending {
            release(task, entry, word_offset, tid)?;
        }
        entry = next?;
    }
    if pending != 0 { release(task, pending, word_offset, tid) } else { Ok(()) }
}

fn release(task: Task, entry: u64, word_offset: u64, tid: u32) -> Result<(), Errno> {
    let address = (entry & !PI_ENTRY).wrapping_add(word_offset);
    if !address.is_multiple_of(4) {
        return Err(Errno::EINVAL);
    }
    let owned = |word: u32| word & FUTEX_TID_MASK == tid;
    // In public memory, the kernel passes such a lock on when the host thread ends. In the run's
    // shared memory, a waiter takes it for itself.
    if entry & PI_ENTRY != 0 && !super::is_shared(task, address) {
        let queues = super::queues(task);
        if owned(task.memory().load_word(address)?) {
            pi::hand_over(task, queues, task.memory(), address, FUTEX_OWNER_DIED)?;
        }
        return Ok(());
    }
    let old = mark_owner_dead(task, address, tid)?;
    // A free word means that the thread died between unlocking and waking.
    if owned(old) && old & FUTEX_WAITERS != 0 || old == 0 {
        super::wake_one(task, address);
    }
    Ok(())
}
