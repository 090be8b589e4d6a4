//! `semctl`, two of whose commands take an array as long as the set. On Linux the set decides how
//! much of the caller's memory that is. Here that would let the host, so the program's word counts.

use linux_raw_sys::general::__NR_semctl;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure};
use ratel_task::Task;
use ratel_vfs::HostCall;
use zerocopy::IntoBytes;

const IPC_STAT: u64 = 2;
const GETALL: u32 = 13;
const SETALL: u32 = 17;

/// `struct semid_ds`, and the place of `sem_nsems` in it, in words.
const STATUS_WORDS: usize = 13;
const COUNT_WORD: usize = 10;

/// Linux's default limit. Other processes can remove sets, unseen.
const MOST_SETS: usize = 32000;

/// After a `semget` that has succeeded.
pub fn note_size(task: Task, id: u64, asked: u64) {
    let (sizes, asked) = (&mut task.process().kept.lock(task.host).semaphore_sets, asked as u32);
    if asked != 0 {
        // The host could give one id to a large set and a small one.
        let size = sizes.entry(id as i32).or_insert(asked.into());
        *size = u64::from(asked).min(*size);
    }
    if sizes.len() > MOST_SETS {
        sizes.pop_first();
    }
}

pub fn control(task: Task, call: &Call) -> SysResult {
    let (mut call, id) = (*call, call.args[0] as i32);
    if matches!(call.args[2] as u32, GETALL | SETALL) {
        let mut status = [0u64; STATUS_WORDS];
        syscall!(task.host, __NR_semctl, id, 0, IPC_STAT, status.as_mut_bytes())?;
        let size = task.process().kept.lock(task.host).semaphore_sets.get(&id).copied();
        if size.is_none_or(|size| size < status[COUNT_WORD]) {
            let what = "semctl on all of a set whose size semget was not told";
            return Err(Failure::unsupported(Errno::EINVAL, what));
        }
        call.args[4] = status[COUNT_WORD];
    }
    HostCall::new(task.caller()).forward(&call)
}
