//! Futexes in the run's own shared memory. The coordinator has their queues.

use super::{at_least_one, interrupted, operate, robust};
use crate::Task;
use crate::wait::Timeout;
use alloc::format;
use linux_raw_sys::general::*;
use ratel_coordinator::futexes::{AwaitAny, Unqueue, Wait, Wake, Woken, Word};
use ratel_platform::SysResult;
use ratel_syscalls::{Errno, Failure, Interruption};

const ANY: u32 = FUTEX_BITSET_MATCH_ANY;

/// This waits for any thread of the process that is between looking at a word and joining its queue.
pub(super) fn word_at(task: Task, address: u64) -> Option<Word> {
    task.kernel.run.has_private_memory().then(|| task.kernel.space.leased_word(address))?
}

pub(super) fn wake_one(task: Task, word: Word) {
    task.link().tell(Wake { word, count: 1, bitset: ANY, requeue: None });
}

/// As [`super::wait_on_all`].
pub(super) fn wait_on_all(task: Task, words: &[(u64, u32)], timeout: Timeout) -> SysResult {
    let (link, mut count) = (task.link(), 0);
    let outcome = words.iter().try_for_each(|&(address, expected)| {
        let word = word_at(task, address).ok_or(Errno::EFAULT)?;
        let request = Wait { word, bitset: ANY, owner: None, position: count };
        let join = |now| (now == expected).then(|| link.tell(request));
        task.memory().look_at_word(address, join)?.map(|()| count += 1).ok_or(Errno::EAGAIN)
    });
    let outcome = outcome.and_then(|()| link.begin(AwaitAny(words.len())).wait(timeout.deadline()));
    let unwoken = link.get(Unqueue);
    match ((0..count).rfind(|position| !unwoken.contains(position)), outcome) {
        (Some(position), _) => Ok(position.into()),
        (None, Ok(()) | Err(Errno::EINTR)) => Err(Interruption::Restartable.into()),
        (None, Err(errno)) => Err(errno.into()),
    }
}

pub(super) struct Futex {
    pub task: Task,
    pub address: u64,
    pub word: Word,
}

impl Futex {
    pub fn call(
        &self,
        command: u32,
        timeout: Timeout,
        other: u64,
        [value, value2, value3]: [u32; 3],
    ) -> SysResult {
        let task = self.task;
        let wake = |word, count, bitset| {
            task.link().get(Wake { word, count: at_least_one(count), bitset, requeue: None }) as u64
        };
        let other_word = || {
            word_at(task, other).ok_or_else(|| {
                Failure::unsupported(Errno::EINVAL, "futex on a shared and a private word")
            })
        };
        match command {
            FUTEX_WAIT | FUTEX_WAIT_BITSET => {
                let bitset = if command == FUTEX_WAIT { ANY } else { value3 };
                match self.wait(value, bitset, timeout, robust::is_pending(task, self.address)) {
                    Err(Errno::EINTR) => Err(interrupted(timeout)),
                    outcome => Ok(outcome.map(|()| 0)?),
                }
            }
            FUTEX_WAKE => Ok(wake(self.word, value, ANY)),
            FUTEX_WAKE_BITSET => Ok(wake(self.word, value, value3)),
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE if ((value | value2) as i32) < 0 => {
                Err(Errno::EINVAL.into())
            }
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                let requeue = Some((value2 as usize, other_word()?));
                let request = || {
                    task.link().get(Wake {
                        word: self.word,
                        count: value as usize,
                        bitset: ANY,
                        requeue,
                    })
                };
                let moved = task.memory().look_at_word(self.address, |now| {
                    (command == FUTEX_REQUEUE || now == value3).then(request)
                })?;
                Ok(moved.ok_or(Errno::EAGAIN)? as u64)
            }
            FUTEX_WAKE_OP => {
                let (other_word, wakes_other) =
                    (other_word()?, operate(task.memory(), other, value3)?);
                Ok(wake(self.word, value, ANY)
                    + if wakes_other { wake(other_word, value2, ANY) } else { 0 })
            }
            FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => self.lock(Some(timeout)),
            FUTEX_TRYLOCK_PI => self.lock(None),
            FUTEX_UNLOCK_PI => {
                let is_own = |word| word & FUTEX_TID_MASK == task.tid() as u32;
                if !is_own(task.memory().update_word(self.address, |old| is_own(old).then_some(0))?)
                {
                    return Err(Errno::EPERM.into());
                }
                wake_one(task, self.word);
                Ok(0)
            }
            _ => Err(Failure::unsupported(
                Errno::ENOSYS,
                format!("futex operation {command} on a word that processes share"),
            )),
        }
    }

    /// With `names_owner`, the word is a lock's, which passes on if its owner has vanished.
    fn wait(
        &self,
        expected: u32,
        bitset: u32,
        timeout: Timeout,
        names_owner: bool,
    ) -> Result<(), Errno> {
        let (task, tid) = (self.task, expected & FUTEX_TID_MASK);
        let request = Wait {
            word: self.word,
            bitset,
            owner: (names_owner && tid != 0).then_some(tid as i32),
            position: 0,
        };
        let pending = task.memory().look_at_word(self.address, |now| {
            (now == expected).then(|| task.link().begin(request))
        })?;
        if pending.ok_or(Errno::EAGAIN)?.wait(timeout.deadline())? == Woken::OwnerDied {
            // If the page is lost, the program's next look tells it so.
            let _ = robust::mark_owner_dead(task, self.address, tid);
        }
        Ok(())
    }

    /// An unlock frees the word, and a waiter then takes it. Without a timeout, this only tries.
    fn lock(&self, timeout: Option<Timeout>) -> SysResult {
        let tid = self.task.tid() as u32;
        loop {
            let old =
                self.task.memory().update_word(self.address, |old| match old & FUTEX_TID_MASK {
                    // Others may be waiting.
                    0 => Some(old | tid | FUTEX_WAITERS),
                    owner => (owner != tid).then_some(old | FUTEX_WAITERS),
                })?;
            match old & FUTEX_TID_MASK {
                0 => return Ok(0),
                owner if owner == tid => return Err(Errno::EDEADLK.into()),
                _ => {}
            }
            match self.wait(old | FUTEX_WAITERS, ANY, timeout.ok_or(Errno::EAGAIN)?, true) {
                Ok(()) | Err(Errno::EAGAIN) => {}
                // Linux restarts this call after any handler.
                Err(Errno::EINTR) => return Err(Interruption::NotBegun.into()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}
