//! What the processes of a run use, in memory that they all share and no jail has.

use crate::os::{call, errno, process, relay, shared};
use ratel_abi::ocall::tick;
use ratel_policy::Limits;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, thread};

const MOST_PROCESSES: usize = 4096;

/// A thread can be joined a moment before the host hears of its end.
const THREAD_ATTEMPTS: usize = 20;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(1);

/// The words of the run.
#[derive(Clone, Copy)]
pub enum Total {
    /// How many entries have ever been used.
    Entries,
    Written,
    /// In nanoseconds, as all times here.
    CpuTime,
    HasMonitor,
    /// Nonzero once the first process has its signal handlers.
    IsReady,
    /// Nonzero once a limit has ended the run.
    IsOver,
}

/// The words of a process.
#[derive(Clone, Copy)]
pub enum Field {
    /// 0 in a free entry. During a `fork`, the id of the parent's thread, with [`FORKING`].
    Pid,
    Jail,
    Threads,
    Memory,
    /// As much as is in the total.
    CpuTime,
    Receipts,
}

const WIDTH: usize = 8;
const FORKING: u64 = 1 << 32;

#[derive(Clone, Copy)]
pub struct Entry(shared::Words);

pub struct SharedUsage {
    words: shared::Words,
    pub limits: Limits,
    own: AtomicUsize,
}

/// A slot for a thread, which is given back when this is dropped.
pub struct ThreadSlot<'a>(&'a SharedUsage);

/// The same for a child.
pub struct Reservation {
    index: usize,
    entry: Entry,
    mark: u64,
}

impl Entry {
    pub fn word(self, field: Field) -> &'static AtomicU64 {
        &self.0[field as usize]
    }

    pub fn get(self, field: Field) -> u64 {
        self.word(field).load(SeqCst)
    }

    pub fn pid(self) -> Option<i32> {
        i32::try_from(self.get(Field::Pid)).ok().filter(|pid| *pid != 0)
    }

    pub fn note_end(self) {
        self.word(Field::Threads).store(0, SeqCst);
        self.word(Field::Memory).store(0, SeqCst);
    }

    fn change_owner(self, from: u64, to: u64) -> bool {
        self.word(Field::Pid).compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }
}

impl SharedUsage {
    pub fn new(limits: Limits) -> io::Result<Self> {
        let shared_usage =
            Self { words: shared::zeros(WIDTH * (1 + MOST_PROCESSES))?, limits, own: 0.into() };
        shared_usage.enter(shared_usage.add_process()?);
        Ok(shared_usage)
    }

    pub fn keep_from_jail(&self) -> io::Result<()> {
        shared::leave(self.words)
    }

    pub fn total(&self, total: Total) -> &AtomicU64 {
        &self.words[total as usize]
    }

    fn entry(&self, index: usize) -> Entry {
        Entry(&self.words[WIDTH * (1 + index)..][..WIDTH])
    }

    pub fn own(&self) -> Entry {
        self.entry(self.own.load(SeqCst))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let all = (0..self.total(Total::Entries).load(SeqCst) as usize).map(|at| self.entry(at));
        all.filter(|entry| entry.get(Field::Pid) != 0)
    }

    /// That of the process which has a thread with this id.
    pub fn find(&self, id: i32) -> Option<Entry> {
        self.entries().find(|entry| entry.pid().is_some_and(|pid| call::is_thread_of(pid, id)))
    }

    /// A process counts until it has been waited for.
    pub fn sweep(&self) {
        for entry in self.entries() {
            let owner = entry.get(Field::Pid);
            if !process::exists(owner as i32) {
                entry.change_owner(owner, 0);
            }
        }
    }

    fn sum(&self, field: Field) -> u64 {
        self.entries().map(|entry| entry.get(field)).fold(0, u64::saturating_add)
    }

    fn has_too_many_threads(&self) -> bool {
        self.limits.threads.is_some_and(|most| self.sum(Field::Threads) > most)
    }

    pub fn add_thread(&self) -> io::Result<ThreadSlot<'_>> {
        self.own().word(Field::Threads).fetch_add(1, SeqCst);
        let place = ThreadSlot(self);
        for _ in 0..THREAD_ATTEMPTS {
            if !self.has_too_many_threads() {
                return Ok(place);
            }
            thread::sleep(BETWEEN_ATTEMPTS);
            self.sweep();
        }
        errno(libc::EAGAIN)
    }

    pub fn remove_thread(&self) {
        self.own().word(Field::Threads).fetch_sub(1, SeqCst);
    }

    pub fn add_process(&self) -> io::Result<Reservation> {
        self.sweep();
        let mark = FORKING | rustix::thread::gettid().as_raw_pid() as u64;
        let most =
            self.limits.processes.map_or(MOST_PROCESSES, |it| MOST_PROCESSES.min(it as usize));
        let free = (0..most).find(|index| self.entry(*index).change_owner(0, mark));
        let Some(index) = free else { return errno(libc::EAGAIN) };
        let reservation = Reservation { index, entry: self.entry(index), mark };
        reservation.entry.0[1..].iter().for_each(|word| word.store(0, SeqCst));
        reservation.entry.word(Field::Threads).store(1, SeqCst);
        self.total(Total::Entries).fetch_max(index as u64 + 1, SeqCst);
        if self.is_over() {
            // The runtime tries again, until it hears of the end. The program must see no failure.
            errno(libc::EBUSY)
        } else if self.has_too_many_threads() {
            errno(libc::EAGAIN)
        } else {
            Ok(reservation)
        }
    }

    /// In the new process. It must not go on unseen, as it would if its parent had just been killed.
    pub fn enter(&self, reservation: Reservation) {
        let pid = std::process::id() as i32;
        self.own.store(reservation.index, SeqCst);
        reservation.give_to(pid);
        if self.own().pid() != Some(pid) {
            crate::os::core_flag::die_as(libc::SIGKILL);
        }
    }

    /// Brings the total up to date with one process, and gives its CPU time.
    pub fn read_cpu_time(&self, entry: Entry) -> u64 {
        let both = [entry.pid().unwrap_or(0), entry.get(Field::Jail) as i32];
        let now = both.into_iter().filter(|pid| *pid != 0).map(process::cpu_time).sum();
        let before = entry.word(Field::CpuTime).fetch_max(now, SeqCst);
        self.total(Total::CpuTime).fetch_add(now.saturating_sub(before), SeqCst);
        now.max(before)
    }

    /// Says whether the run is still within its limit.
    pub fn note_memory(&self, bytes: u64) -> bool {
        self.own().word(Field::Memory).store(bytes, SeqCst);
        let fits = || self.limits.memory.is_none_or(|most| self.sum(Field::Memory) <= most);
        fits() || {
            self.sweep();
            fits()
        }
    }

    /// Takes up to `most` from what may still be written, but no less than `least`.
    pub fn charge(&self, least: u64, most: u64) -> io::Result<u64> {
        let Some(limit) = self.limits.written.filter(|_| most > 0) else { return Ok(most) };
        let granted = |written: u64| most.min(limit - written);
        let add = |written| (granted(written) >= least.max(1)).then(|| written + granted(written));
        let before = self.total(Total::Written).fetch_update(SeqCst, SeqCst, add);
        before.map(granted).or_else(|_| errno(libc::EDQUOT))
    }

    pub fn refund(&self, bytes: u64) {
        if self.limits.written.is_some() {
            self.total(Total::Written).fetch_sub(bytes, SeqCst);
        }
    }

    pub fn is_over(&self) -> bool {
        self.total(Total::IsOver).load(SeqCst) != 0
    }

    pub fn end_run(&self, limit: &str, say: impl FnOnce(&str)) {
        if self.total(Total::IsOver).swap(1, SeqCst) == 0 {
            say(&format!("the policy has stopped the program at its limit on {limit}"));
        }
        self.entries().filter_map(Entry::pid).for_each(|pid| relay::send_tick(pid, tick::END));
    }
}

impl Reservation {
    /// Parent and child both do this, since either may come first.
    pub fn give_to(self, pid: i32) {
        self.entry.change_owner(self.mark, pid as u64);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.entry.change_owner(self.mark, 0);
    }
}

impl Drop for ThreadSlot<'_> {
    fn drop(&mut self) {
        self.0.remove_thread();
    }
}
