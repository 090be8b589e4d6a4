//! `semctl`, two of whose commands take an array as long as the set.

use super::intent;
use super::link::{Link, OWN, own_call};
use crate::threads::Local;
use linux_raw_sys::general::__NR_semctl;
use ratel_syscalls::{Call, Errno, Failure, forward};
use zerocopy::IntoBytes;

const IPC_STAT: u64 = 2;
const GETALL: u32 = 13;
const SETALL: u32 = 17;

/// `struct semid_ds`, and the place of `sem_nsems` in it, in words.
const STATUS_WORDS: usize = 13;
const COUNT_WORD: usize = 10;

pub fn control(local: &mut Local, call: &Call) -> Result<u64, Failure> {
    let mut call = *call;
    if matches!(call.args[2] as u32, GETALL | SETALL) {
        let mut status = [0u64; STATUS_WORDS];
        own_call(__NR_semctl, &[call.args[0], 0, IPC_STAT, OWN], status.as_mut_bytes())?;
        if intent::set_size(call.args[0] as i32).is_none_or(|size| size < status[COUNT_WORD]) {
            let what = "semctl on all of a set whose size semget was not told".into();
            return Err(Failure::Unsupported { errno: Errno::EINVAL, what });
        }
        call.args[4] = status[COUNT_WORD];
    }
    forward(&mut Link::for_program(local), &call)
}
