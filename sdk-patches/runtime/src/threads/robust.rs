//! Robust lists: the locks that a thread holds when it dies are marked and passed on.

use super::{Thread, futex, pi_futex};
use crate::memory::{self, GuestMemory};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};
use ratel_syscalls::{Errno, ProgramMemory};

const MEMORY: GuestMemory = GuestMemory::Program;

/// The low bit of an entry's address says that its lock inherits priority.
const PI_ENTRY: u64 = 1;

pub(super) fn release_all(thread: &Thread) {
    // As on Linux, a list that cannot be read is left as it is.
    let _ = walk(thread.robust_list.load(Relaxed), thread.tid() as u32);
}

pub(super) fn holds_any(thread: &Thread) -> bool {
    let head = thread.robust_list.load(Relaxed);
    MEMORY.read_value(head).is_ok_and(|first: u64| first != head)
}

fn walk(head: u64, tid: u32) -> Result<(), Errno> {
    let [mut entry, word_offset, pending]: [u64; 3] = MEMORY.read_value(head)?;
    for _ in 0..ROBUST_LIST_LIMIT {
        if entry & !PI_ENTRY == head {
            break;
        }
        let next = MEMORY.read_value(entry & !PI_ENTRY);
        if entry != pending {
            release(entry, word_offset, tid)?;
        }
        entry = next?;
    }
    if pending != 0 { release(pending, word_offset, tid) } else { Ok(()) }
}

fn release(entry: u64, word_offset: u64, tid: u32) -> Result<(), Errno> {
    let address = (entry & !PI_ENTRY).wrapping_add(word_offset);
    if !address.is_multiple_of(4) {
        return Err(Errno::EINVAL);
    }
    let owned = |word: u32| word & FUTEX_TID_MASK == tid;
    // In public memory, the kernel passes such a lock on when the host thread ends.
    if entry & PI_ENTRY != 0 && !memory::is_public(address) {
        let queues = futex::QUEUES.lock();
        if owned(MEMORY.load_word(address)?) {
            pi_futex::hand_over(queues, MEMORY, address, FUTEX_OWNER_DIED)?;
        }
        return Ok(());
    }
    let marked = |word| owned(word).then_some(word & FUTEX_WAITERS | FUTEX_OWNER_DIED);
    let old = MEMORY.update_word(address, marked)?;
    // A free word means that the thread died between unlocking and waking.
    if owned(old) && old & FUTEX_WAITERS != 0 || old == 0 {
        futex::wake_one(address);
    }
    Ok(())
}
