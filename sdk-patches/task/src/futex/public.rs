//! Futexes that processes share. Their words are in host memory anyway, so its kernel keeps them.

use crate::Task;
use crate::wait::Timeout;
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_abi::ocall::{self, timeout};
use ratel_platform::SysResult;
use ratel_syscalls::{Errno, Failure};
use zerocopy::IntoBytes;

pub(super) fn futex(task: Task, command: u32, args: [u64; 6]) -> SysResult {
    let [address, operation, value, fourth, other, last] = args;
    let is_timed = matches!(command, FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI)
        || matches!(command, FUTEX_LOCK_PI | FUTEX_LOCK_PI2);
    let uses_other = matches!(command, FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAKE_OP)
        || matches!(command, FUTEX_WAIT_REQUEUE_PI | FUTEX_CMP_REQUEUE_PI);
    if uses_other && !task.host.is_public(other) {
        let what = "futex on a public and a private word";
        return Err(Failure::unsupported(Errno::EINVAL, what));
    }
    // Registers that the call does not use must not leave.
    let (is_timed, fourth) = match is_timed {
        true if fourth != 0 => {
            (true, Timeout::read(&task.memory(), fourth, timeout::RELATIVE)?.nanoseconds as u64)
        }
        false if uses_other => (false, fourth & 0xffff_ffff),
        _ => (false, 0),
    };
    let uses_last = matches!(command, FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET)
        || uses_other && !matches!(command, FUTEX_REQUEUE | FUTEX_WAIT_REQUEUE_PI);
    let uses_value =
        !matches!(command, FUTEX_LOCK_PI | FUTEX_LOCK_PI2 | FUTEX_TRYLOCK_PI | FUTEX_UNLOCK_PI);
    let word = |register: u64, is_used: bool| if is_used { register as u32 } else { 0 };
    let other = if uses_other { other } else { 0 };
    let (operation, value, last) =
        (word(operation, true), word(value, uses_value), word(last, uses_last));
    let result = task.host.wait(ocall::PublicFutex {
        address,
        operation,
        value,
        fourth,
        other,
        last,
        is_timed,
    })?;
    Ok(result?)
}

/// As [`super::wait_on_all`].
pub(super) fn wait_on_all(task: Task, words: &[(u64, u32)], timeout: Timeout) -> SysResult {
    let entry =
        |&(address, expected): &(u64, u32)| [expected.into(), address, FUTEX2_SIZE_U32.into()];
    task.host.put(Vec::from_iter(words.iter().map(entry)).as_bytes());
    let (clock, nanoseconds) = timeout.deadline();
    Ok(task.host.wait(ocall::PublicFutexes { count: words.len(), clock, nanoseconds })??)
}

pub(super) fn wake_one(task: Task, address: u64) {
    task.host.call_unchecked(ocall::PublicFutex {
        address,
        operation: FUTEX_WAKE,
        value: 1,
        fourth: 0,
        other: 0,
        last: 0,
        is_timed: false,
    });
}
