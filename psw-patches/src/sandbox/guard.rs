//! Keeps a hostile enclave from the host's own descriptors, and from any that reads or writes a
//! process's memory.
//!
//! No path tells such a file, so each descriptor is examined at its first use. Its number must then
//! stand for the same file until the call is over, so closing it waits for the last call to end.

use crate::os::call::{self, Outcome};
use crate::os::descriptors::HiddenFds;
use crate::os::{errno, lock, process};
use ratel_syscalls::host::{Descriptor, Resolved};
use std::collections::{BTreeMap, btree_map};
use std::io;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard};

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Harmless,
    ReachesMemory,
    /// The last of its users closes it.
    Abandoned,
    Closing,
}

#[derive(Default)]
pub struct Entry {
    state: State,
    users: u32,
}

/// The enclave's descriptors that have been examined.
pub type Table = BTreeMap<RawFd, Entry>;

pub struct Guard {
    hidden: &'static HiddenFds,
    table: Mutex<Table>,
}

/// While this lives, the number is not given to another file.
pub struct Held<'a>(&'a Guard, RawFd);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut table = self.0.lock();
        let entry = table.get_mut(&self.1).expect("an entry stays while it has users");
        entry.users -= 1;
        if entry.users == 0 && entry.state == State::Abandoned {
            // Its owner was told long ago that it had closed.
            let _ = self.0.close_now(table, self.1);
        }
    }
}

impl Guard {
    pub fn new(hidden: &'static HiddenFds) -> Self {
        process::keep_to_one_heap();
        // The first reading of a clock looks for the vDSO, perhaps in a file.
        let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        Self { hidden, table: Mutex::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// In a forked child, whose other threads are gone.
    pub fn forget_users(&self, table: &mut Table) {
        table.retain(|fd, entry| {
            entry.users = 0;
            if entry.state == State::Abandoned && *fd >= self.hidden.limit() {
                let _ = process::close(*fd);
            }
            *fd >= self.hidden.limit() && !matches!(entry.state, State::Abandoned | State::Closing)
        });
    }

    /// Lets the enclave use a hidden descriptor that was opened for it.
    pub fn allow(&self, fd: RawFd) {
        // The thread that closed this number last may not have said so yet.
        while self.lock().contains_key(&fd) {
            std::thread::yield_now();
        }
        self.lock().insert(fd, examine(fd));
    }

    /// Gives the table with an entry for `fd`, which is open.
    fn admit(&self, fd: RawFd) -> io::Result<MutexGuard<'_, Table>> {
        loop {
            let table = self.lock();
            match table.get(&fd).map(|entry| entry.state) {
                Some(State::Harmless | State::ReachesMemory) => return Ok(table),
                Some(State::Abandoned) => return errno(libc::EBADF),
                None if fd >= self.hidden.limit() => return errno(libc::EBADF),
                Some(State::Closing) => {
                    drop(table);
                    std::thread::sleep(std::time::Duration::from_micros(20));
                }
                None => {
                    drop(table);
                    let _no_own_descriptors = self.hidden.pause_opening();
                    if let btree_map::Entry::Vacant(place) = self.lock().entry(fd) {
                        if !call::is_open(fd) {
                            return errno(libc::EBADF);
                        }
                        place.insert(examine(fd));
                    }
                }
            }
        }
    }

    pub fn hold(&self, fd: RawFd) -> io::Result<Held<'_>> {
        let mut table = self.admit(fd)?;
        let entry = table.get_mut(&fd).expect("it was admitted");
        if entry.state == State::ReachesMemory {
            return errno(libc::EACCES);
        }
        entry.users += 1;
        Ok(Held(self, fd))
    }

    pub fn close(&self, fd: RawFd) -> io::Result<()> {
        let mut table = self.admit(fd)?;
        let entry = table.get_mut(&fd).expect("it was admitted");
        if entry.users == 0 {
            return self.close_now(table, fd);
        }
        entry.state = State::Abandoned;
        Ok(())
    }

    fn close_now(&self, mut table: MutexGuard<'_, Table>, fd: RawFd) -> io::Result<()> {
        table.insert(fd, Entry { state: State::Closing, users: 0 });
        // Closing a socket or a remote file can take long.
        drop(table);
        let outcome = process::close(fd);
        self.lock().remove(&fd);
        outcome
    }

    /// Makes a call, if the enclave may use all the descriptors in it.
    pub fn pass(
        &self,
        resolved: &mut Resolved,
        make: impl FnOnce(&mut Resolved) -> Outcome,
    ) -> io::Result<Outcome> {
        let [first, second, third, ..] = resolved.call().args;
        let done = |()| Outcome::of(Ok(0));
        let number = resolved.call().number as i64;
        match number {
            libc::SYS_close => return self.close(first as RawFd).map(done),
            libc::SYS_close_range => {
                return self.close_range(first, second, third, || make(resolved));
            }
            // One table describes the descriptors of all threads.
            libc::SYS_unshare if first as i32 & libc::CLONE_FILES != 0 => process::check_alone()?,
            _ => {}
        }
        let mut held = Vec::new();
        for descriptor in resolved.descriptors() {
            match *descriptor {
                Descriptor::Used(fd) => held.push(self.hold(fd)?),
                Descriptor::Named(fd) if fd >= self.hidden.limit() => held.push(self.hold(fd)?),
                Descriptor::Named(_) => {}
            }
        }
        match (number, second as RawFd) {
            (libc::SYS_dup2 | libc::SYS_dup3, target) if target >= self.hidden.limit() => {
                errno(libc::EBADF)
            }
            (libc::SYS_dup2 | libc::SYS_dup3, target) => {
                Ok(self.replace(target, || make(resolved)))
            }
            _ => Ok(make(resolved)),
        }
    }

    /// `make` puts a copy of a held descriptor at `target`.
    fn replace(&self, target: RawFd, make: impl FnOnce() -> Outcome) -> Outcome {
        let _no_own_descriptors = self.hidden.pause_opening();
        let mut table = self.lock();
        while table.get(&target).is_some_and(|entry| entry.state == State::Closing) {
            drop(table);
            std::thread::yield_now();
            table = self.lock();
        }
        let outcome = make();
        if let Some(entry) = table.get_mut(&target).filter(|_| outcome.has_succeeded()) {
            entry.state = State::Harmless;
        }
        outcome
    }

    fn close_range(
        &self,
        first: u64,
        last: u64,
        flags: u64,
        make: impl FnOnce() -> Outcome,
    ) -> io::Result<Outcome> {
        let flags = flags as u32;
        if flags & libc::CLOSE_RANGE_UNSHARE != 0 {
            process::check_alone()?;
        }
        // Then Linux closes nothing, and the host's own are marked close-on-exec already.
        if first > last || flags & !libc::CLOSE_RANGE_UNSHARE != 0 {
            return Ok(make());
        }
        let [first, end] = [first, last + 1].map(|fd| fd.min(self.hidden.limit() as u64));
        let range = first as RawFd..end as RawFd;
        let _no_own_descriptors = self.hidden.pause_opening();
        let (mut table, mut busy) = (self.lock(), Vec::new());
        table.retain(|fd, entry| {
            let is_busy = entry.users > 0 || entry.state == State::Closing;
            if range.contains(fd) && is_busy {
                busy.push(*fd);
                entry.state = if entry.users > 0 { State::Abandoned } else { State::Closing };
            }
            is_busy || !range.contains(fd)
        });
        process::close_all_but(&busy, range);
        Ok(Outcome::of(Ok(0)))
    }
}

fn examine(fd: RawFd) -> Entry {
    let state = if process::reaches_memory(fd) { State::ReachesMemory } else { State::Harmless };
    Entry { state, users: 0 }
}
