//! The newer futex calls. All but `futex_waitv` are operations of `futex` in another form.

use crate::Task;
use crate::wait::Timeout;
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_abi::ocall::timeout;
use ratel_platform::SysResult;
use ratel_syscalls::{Errno, Failure, Interruption, ProgramMemory};

#[derive(Clone, Copy)]
struct Word {
    address: u64,
    expected: u32,
    is_private: bool,
}

impl Word {
    /// Linux has words of one size only. Those that name a NUMA node are not served either.
    fn new(address: u64, expected: u64, flags: u32) -> Result<Self, Errno> {
        if flags & !FUTEX2_PRIVATE != FUTEX2_SIZE_U32 || !address.is_multiple_of(4) {
            return Err(Errno::EINVAL);
        }
        Ok(Self { address, expected: narrow(expected)?, is_private: flags & FUTEX2_PRIVATE != 0 })
    }

    /// Reads an element of an array of `struct futex_waitv`.
    fn read(task: Task, list: u64, index: u64) -> Result<Self, Errno> {
        let [expected, address, flags] = task.memory().read_value(list.wrapping_add(24 * index))?;
        // The half above the flags is reserved.
        Self::new(address, expected, narrow(flags)?)
    }

    fn is_shared(&self, task: Task) -> bool {
        !self.is_private && super::is_shared(task, self.address)
    }

    /// `futex` on this word, with the arguments that follow the operation.
    fn call(self, task: Task, operation: u32, rest: [u64; 4]) -> SysResult {
        let operation = operation | if self.is_private { FUTEX_PRIVATE_FLAG } else { 0 };
        let [value, fourth, other, last] = rest;
        super::futex(
            task,
            task.memory(),
            [self.address, operation.into(), value, fourth, other, last],
        )
    }

    fn wait(self, task: Task, mask: u32, limit: u64, clock: u64) -> SysResult {
        let on_clock = if is_realtime(limit, clock)? { FUTEX_CLOCK_REALTIME } else { 0 };
        let rest = [self.expected.into(), limit, 0, mask.into()];
        match self.call(task, FUTEX_WAIT_BITSET | on_clock, rest) {
            // Unlike `futex`, these calls start over even if they have a timeout.
            Err(Failure::Errno(Errno::EINTR)) => Err(Interruption::Restartable.into()),
            outcome => outcome,
        }
    }
}

fn narrow(value: u64) -> Result<u32, Errno> {
    u32::try_from(value).map_err(|_| Errno::EINVAL)
}

fn is_realtime(limit: u64, clock: u64) -> Result<bool, Errno> {
    match clock as u32 {
        _ if limit == 0 => Ok(false),
        CLOCK_MONOTONIC => Ok(false),
        CLOCK_REALTIME => Ok(true),
        _ => Err(Errno::EINVAL),
    }
}

pub fn wake(task: Task, [address, mask, count, flags, ..]: [u64; 6]) -> SysResult {
    let (word, mask) = (Word::new(address, 0, flags as u32)?, narrow(mask)?);
    // `futex` would wake one.
    if count as u32 == 0 && mask != 0 {
        return Ok(0);
    }
    word.call(task, FUTEX_WAKE_BITSET, [count, 0, 0, mask.into()])
}

pub fn wait(task: Task, args: [u64; 6]) -> SysResult {
    let [address, expected, mask, flags, limit, clock] = args;
    Word::new(address, expected, flags as u32)?.wait(task, narrow(mask)?, limit, clock)
}

pub fn requeue(task: Task, [list, flags, wake, count, ..]: [u64; 6]) -> SysResult {
    if flags as u32 != 0 || list == 0 {
        return Err(Errno::EINVAL.into());
    }
    let (from, to) = (Word::read(task, list, 0)?, Word::read(task, list, 1)?);
    if from.is_shared(task) != to.is_shared(task) {
        let what = "futex_requeue between a shared and a private word";
        return Err(Failure::unsupported(Errno::EINVAL, what));
    }
    from.call(task, FUTEX_CMP_REQUEUE, [wake, count, to.address, from.expected.into()])
}

/// `futex_waitv`
pub fn wait_for_any(task: Task, args: [u64; 6]) -> SysResult {
    let [list, count, flags, limit, clock, _] = args;
    if flags as u32 != 0 || list == 0 || !(1..=FUTEX_WAITV_MAX).contains(&(count as u32)) {
        return Err(Errno::EINVAL.into());
    }
    let on_clock = if is_realtime(limit, clock)? { timeout::REALTIME } else { timeout::MONOTONIC };
    let deadline = Timeout::read(&task.memory(), limit, on_clock)?;
    let words = (0..count as u32).map(|index| Word::read(task, list, index.into()));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let place = |word: &Word| word.is_shared(task).then(|| task.host.is_public(word.address));
    let wait_on_all = match (&words[..], place(&words[0])) {
        ([word], _) => return word.wait(task, FUTEX_BITSET_MATCH_ANY, limit, clock),
        (_, first) if words.iter().any(|word| place(word) != first) => {
            let what = "futex_waitv on a shared and a private word";
            return Err(Failure::unsupported(Errno::ENOSYS, what));
        }
        (_, None) => super::wait_on_all,
        (_, Some(false)) => super::leased::wait_on_all,
        (_, Some(true)) => super::public::wait_on_all,
    };
    wait_on_all(task, &Vec::from_iter(words.iter().map(|it| (it.address, it.expected))), deadline)
}
