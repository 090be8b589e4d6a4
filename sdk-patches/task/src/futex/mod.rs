//! Futexes. Their words and their queues stay inside; the host sees only which thread
//! sleeps and which is to be woken.

pub mod futex2;
mod leased;
mod pi;
mod public;
pub(crate) mod robust;

use crate::wait::{self, Granted, Timeout, Wakeup};
use crate::{Task, Thread, signals};
use alloc::collections::{BTreeMap, VecDeque};
use alloc::{format, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::timeout;
use ratel_mm::{UserMemory, calls::END_OF_USER_SPACE};
use ratel_platform::{Guard, SysResult};
use ratel_syscalls::{Errno, Failure, Interruption, ProgramMemory};

struct Waiter {
    pub thread: &'static Thread,
    bitset: u32,
    /// Which of its thread's words this is, for `futex_waitv`.
    position: usize,
    /// The lock that it is to be moved to, for FUTEX_WAIT_REQUEUE_PI.
    pub awaited_lock: Option<u64>,
}

impl Waiter {
    pub fn new(task: Task, bitset: u32) -> Self {
        Self { thread: task.thread, bitset, position: 0, awaited_lock: None }
    }

    pub fn for_lock(task: Task, address: u64) -> Self {
        Self { awaited_lock: Some(address), ..Self::new(task, FUTEX_BITSET_MATCH_ANY) }
    }

    fn key(&self) -> (usize, usize) {
        (self.thread.index, self.position)
    }
}

#[derive(Default)]
pub(crate) struct Queues {
    by_address: BTreeMap<u64, VecDeque<Waiter>>,
    /// Where each waiter is queued, by its key. A requeue changes that.
    address_of: BTreeMap<(usize, usize), u64>,
}

fn queues(task: Task) -> Guard<'static, Queues> {
    task.kernel.process.transient.futexes.lock(task.host)
}

impl Queues {
    fn add(&mut self, address: u64, waiter: Waiter) {
        self.address_of.insert(waiter.key(), address);
        self.by_address.entry(address).or_default().push_back(waiter);
    }

    /// Takes out the first `count` waiters at `address` that are `wanted`.
    fn take(
        &mut self,
        address: u64,
        count: usize,
        wanted: impl Fn(&Waiter) -> bool,
    ) -> Vec<Waiter> {
        let Some(queue) = self.by_address.get_mut(&address) else { return Vec::new() };
        let (mut taken, mut index) = (Vec::new(), 0);
        while taken.len() < count && index < queue.len() {
            if wanted(&queue[index]) {
                self.address_of.remove(&queue[index].key());
                taken.extend(queue.remove(index));
            } else {
                index += 1;
            }
        }
        if queue.is_empty() {
            self.by_address.remove(&address);
        }
        taken
    }

    /// Takes out one of this thread's waiters. False if a wake-up has done so.
    fn leave(&mut self, task: Task, position: usize) -> bool {
        let key = (task.thread.index, position);
        let Some(&address) = self.address_of.get(&key) else { return false };
        self.take(address, 1, |waiter| waiter.key() == key);
        true
    }

    /// Only FUTEX_CMP_REQUEUE_PI may end a wait for a lock.
    fn check_plain(&self, address: u64) -> Result<(), Errno> {
        let awaits_lock = self.first(address).is_some_and(|first| first.awaited_lock.is_some());
        if awaits_lock { Err(Errno::EINVAL) } else { Ok(()) }
    }

    fn first(&self, address: u64) -> Option<&Waiter> {
        self.by_address.get(&address)?.front()
    }

    fn wake(&mut self, address: u64, count: usize, bitset: u32) -> Vec<Granted> {
        let woken = self.take(address, count, |waiter| waiter.bitset & bitset != 0);
        woken.iter().map(|waiter| wait::grant(waiter.thread)).collect()
    }
}

/// Tells the host of the wake-ups, outside the lock, and counts them.
fn send(task: Task, queues: Guard<Queues>, woken: Vec<Granted>) -> u64 {
    drop(queues);
    wait::send(task, &woken);
    woken.len() as u64
}

pub fn wake_one(task: Task, address: u64) {
    if task.host.is_public(address) {
        public::wake_one(task, address);
    } else if let Some(word) = leased::word_at(task, address) {
        leased::wake_one(task, word);
    }
    let mut queues = self::queues(task);
    let woken = queues.wake(address, 1, FUTEX_BITSET_MATCH_ANY);
    send(task, queues, woken);
}

/// Waits for [`wake_all`] on a queue of the runtime's own, if `must_wait` still holds.
pub fn wait_if(
    task: Task,
    queue: u64,
    timeout: Timeout,
    must_wait: impl FnOnce() -> bool,
) -> Wakeup {
    let queues = self::queues(task);
    let futex = Futex { task, memory: task.memory(), address: queue };
    let waiter = Waiter::new(task, FUTEX_BITSET_MATCH_ANY);
    if must_wait() { futex.sleep(queues, timeout, waiter) } else { Wakeup::Woken }
}

pub fn wake_all(task: Task, queue: u64) {
    let mut queues = self::queues(task);
    let woken = queues.wake(queue, usize::MAX, FUTEX_BITSET_MATCH_ANY);
    send(task, queues, woken);
}

/// Waits on several words, each with the value that it must have. Gives the position of one that
/// was woken.
fn wait_on_all(task: Task, words: &[(u64, u32)], timeout: Timeout) -> SysResult {
    let (mut queues, memory) = (self::queues(task), task.memory());
    for &(address, expected) in words {
        if memory.load_word(address)? != expected {
            return Err(Errno::EAGAIN.into());
        }
    }
    wait::prepare(task);
    for (position, &(address, _)) in words.iter().enumerate() {
        queues.add(address, Waiter { position, ..Waiter::new(task, FUTEX_BITSET_MATCH_ANY) });
    }
    drop(queues);
    let wakeup = wait::wait(task, timeout, || signals::ends_wait(task, memory));
    let mut queues = self::queues(task);
    match (0..words.len()).filter(|position| !queues.leave(task, *position)).max() {
        Some(position) => Ok(position as u64),
        None if wakeup == Wakeup::TimedOut => Err(Errno::ETIMEDOUT.into()),
        None => Err(Interruption::Restartable.into()),
    }
}

/// One call of `futex`.
struct Futex {
    pub task: Task,
    pub memory: UserMemory,
    pub address: u64,
}

pub fn futex(task: Task, memory: UserMemory, mut args: [u64; 6]) -> SysResult {
    if args[1] as u32 & FUTEX_PRIVATE_FLAG == 0 && memory.space.may_have_shared_copies() {
        let map = memory.space.lock();
        (args[0], args[4]) = (map.first_alias(args[0]), map.first_alias(args[4]));
    }
    let [address, operation, value, timeout_address, other, value3] = args;
    let (operation, value, value3) = (operation as u32, value as u32, value3 as u32);
    let command = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
    let realtime = operation & FUTEX_CLOCK_REALTIME != 0;
    if realtime && !matches!(command, FUTEX_WAIT_BITSET | FUTEX_LOCK_PI2 | FUTEX_WAIT_REQUEUE_PI) {
        return Err(Errno::ENOSYS.into());
    }
    let uses_other = matches!(command, FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAKE_OP)
        || matches!(command, FUTEX_WAIT_REQUEUE_PI | FUTEX_CMP_REQUEUE_PI);
    let uses_bitset = matches!(command, FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET);
    let is_misaligned = !address.is_multiple_of(4) || uses_other && !other.is_multiple_of(4);
    if is_misaligned || uses_bitset && value3 == 0 || address > END_OF_USER_SPACE {
        // Linux finds these faults first.
        match command {
            FUTEX_FD | 14.. => return Err(Errno::ENOSYS.into()),
            FUTEX_WAIT
            | FUTEX_WAIT_BITSET
            | FUTEX_WAIT_REQUEUE_PI
            | FUTEX_LOCK_PI
            | FUTEX_LOCK_PI2 => {
                Timeout::read(&memory, timeout_address, timeout::RELATIVE)?;
            }
            FUTEX_UNLOCK_PI
                if memory.read_value::<u32>(address)? & FUTEX_TID_MASK != task.tid() as u32 =>
            {
                return Err(Errno::EPERM.into());
            }
            _ => {}
        }
        let is_invalid = is_misaligned || uses_bitset && value3 == 0;
        return Err(if is_invalid { Errno::EINVAL } else { Errno::EFAULT }.into());
    }
    if operation & FUTEX_PRIVATE_FLAG == 0 && task.host.is_public(address) {
        return public::futex(task, command, args);
    }
    if uses_other && operation & FUTEX_PRIVATE_FLAG == 0 {
        // Linux looks up the page of a word that may be shared.
        memory.load_word(other)?;
    }
    let futex = Futex { task, memory, address };
    let timeout = |clock| Timeout::read(&memory, timeout_address, clock);
    let deadline = || timeout(if realtime { timeout::REALTIME } else { timeout::MONOTONIC });
    let value2 = timeout_address as u32;
    if operation & FUTEX_PRIVATE_FLAG == 0
        && let Some(word) = leased::word_at(task, address)
    {
        let timeout = match command {
            FUTEX_WAIT => timeout(timeout::RELATIVE)?,
            FUTEX_LOCK_PI => timeout(timeout::REALTIME)?,
            FUTEX_WAIT_BITSET | FUTEX_LOCK_PI2 => deadline()?,
            _ => Timeout::NEVER,
        };
        return leased::Futex { task, address, word }.call(
            command,
            timeout,
            other,
            [value, value2, value3],
        );
    }
    match command {
        FUTEX_WAIT => futex.wait(value, timeout(timeout::RELATIVE)?, FUTEX_BITSET_MATCH_ANY),
        FUTEX_WAIT_BITSET => futex.wait(value, deadline()?, value3),
        FUTEX_WAKE => futex.wake(value, FUTEX_BITSET_MATCH_ANY),
        FUTEX_WAKE_BITSET => futex.wake(value, value3),
        FUTEX_REQUEUE => futex.requeue(value, other, value2, None),
        FUTEX_CMP_REQUEUE => futex.requeue(value, other, value2, Some(value3)),
        FUTEX_WAKE_OP => futex.wake_op(value, other, value2, value3),
        FUTEX_LOCK_PI => pi::lock(task, &futex, Some(timeout(timeout::REALTIME)?)),
        FUTEX_LOCK_PI2 => pi::lock(task, &futex, Some(deadline()?)),
        FUTEX_TRYLOCK_PI => pi::lock(task, &futex, None),
        FUTEX_UNLOCK_PI => pi::unlock(task, &futex),
        FUTEX_WAIT_REQUEUE_PI => pi::wait_for_requeue(task, &futex, value, deadline()?, other),
        FUTEX_CMP_REQUEUE_PI => pi::requeue(task, &futex, value, other, value2, value3),
        _ => Err(Failure::Unsupported {
            errno: Errno::ENOSYS,
            what: format!("futex operation {command}"),
        }),
    }
}

/// A guess, since the word can change at any time.
pub fn would_wait(task: Task, [address, operation, value, ..]: [u64; 6]) -> bool {
    match operation as u32 & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
        FUTEX_WAIT | FUTEX_WAIT_BITSET => {
            address.is_multiple_of(4) && task.memory().load_word(address) == Ok(value as u32)
        }
        command => matches!(command, FUTEX_LOCK_PI | FUTEX_LOCK_PI2 | FUTEX_WAIT_REQUEUE_PI),
    }
}

/// Whether other processes can wait on it.
fn is_shared(task: Task, address: u64) -> bool {
    task.host.is_public(address) || leased::word_at(task, address).is_some()
}

fn interrupted(timeout: Timeout) -> Failure {
    if timeout.is_set() { Errno::EINTR.into() } else { Interruption::Restartable.into() }
}

/// The change and the comparison of FUTEX_WAKE_OP. Says whether that word's waiters are to be woken.
fn operate(memory: UserMemory, address: u64, code: u32) -> Result<bool, Errno> {
    let signed_field = |shift: u32| (code << (20 - shift)) as i32 >> 20;
    let mut operand = signed_field(12) as u32;
    if code >> 28 & FUTEX_OP_OPARG_SHIFT != 0 {
        operand = 1 << (operand & 31);
    }
    let change: fn(u32, u32) -> u32 = match code >> 28 & 7 {
        FUTEX_OP_SET => |_, operand| operand,
        FUTEX_OP_ADD => u32::wrapping_add,
        FUTEX_OP_OR => |old, operand| old | operand,
        FUTEX_OP_ANDN => |old, operand| old & !operand,
        FUTEX_OP_XOR => |old, operand| old ^ operand,
        _ => return Err(Errno::ENOSYS),
    };
    let old = memory.update_word(address, |old| Some(change(old, operand)))?;
    let order = (old as i32).cmp(&signed_field(0));
    Ok(match code >> 24 & 15 {
        FUTEX_OP_CMP_EQ => order.is_eq(),
        FUTEX_OP_CMP_NE => order.is_ne(),
        FUTEX_OP_CMP_LT => order.is_lt(),
        FUTEX_OP_CMP_LE => order.is_le(),
        FUTEX_OP_CMP_GT => order.is_gt(),
        FUTEX_OP_CMP_GE => order.is_ge(),
        _ => return Err(Errno::ENOSYS),
    })
}

/// Linux wakes one thread even when asked for none.
fn at_least_one(count: u32) -> usize {
    (count as i32).max(1) as usize
}

impl Futex {
    fn wait(&self, expected: u32, timeout: Timeout, bitset: u32) -> SysResult {
        let task = self.task;
        let queues = self::queues(task);
        if self.memory.load_word(self.address)? != expected {
            return Err(Errno::EAGAIN.into());
        }
        match self.sleep(queues, timeout, Waiter::new(task, bitset)) {
            Wakeup::Woken => Ok(0),
            Wakeup::TimedOut => Err(Errno::ETIMEDOUT.into()),
            Wakeup::Interrupted => Err(interrupted(timeout)),
        }
    }

    /// Joins the queue and waits. A wake-up that races with a timeout or a signal wins.
    pub fn sleep(&self, mut queues: Guard<Queues>, timeout: Timeout, waiter: Waiter) -> Wakeup {
        let task = self.task;
        wait::prepare(task);
        queues.add(self.address, waiter);
        drop(queues);
        let wakeup = wait::wait(task, timeout, || signals::ends_wait(task, self.memory));
        if wakeup != Wakeup::Woken && self::queues(task).leave(task, 0) {
            wakeup
        } else {
            Wakeup::Woken
        }
    }

    fn wake(&self, count: u32, bitset: u32) -> SysResult {
        let task = self.task;
        let mut queues = self::queues(task);
        queues.check_plain(self.address)?;
        let woken = queues.wake(self.address, at_least_one(count), bitset);
        Ok(send(task, queues, woken))
    }

    fn requeue(&self, wake: u32, to: u64, count: u32, expected: Option<u32>) -> SysResult {
        let task = self.task;
        if (wake as i32) < 0 || (count as i32) < 0 {
            return Err(Errno::EINVAL.into());
        }
        let mut queues = self::queues(task);
        if expected.is_some() && Some(self.memory.load_word(self.address)?) != expected {
            return Err(Errno::EAGAIN.into());
        }
        queues.check_plain(self.address)?;
        let woken = queues.wake(self.address, wake as usize, FUTEX_BITSET_MATCH_ANY);
        let moved = queues.take(self.address, count as usize, |_| true);
        let moved = moved.into_iter().map(|waiter| queues.add(to, waiter)).count();
        Ok(send(task, queues, woken) + moved as u64)
    }

    fn wake_op(&self, count: u32, other: u64, other_count: u32, code: u32) -> SysResult {
        let (task, mut queues) = (self.task, self::queues(self.task));
        let wakes_other = operate(self.memory, other, code)?;
        let mut woken = queues.wake(self.address, at_least_one(count), FUTEX_BITSET_MATCH_ANY);
        if wakes_other {
            woken.extend(queues.wake(other, at_least_one(other_count), FUTEX_BITSET_MATCH_ANY));
        }
        Ok(send(task, queues, woken))
    }
}
