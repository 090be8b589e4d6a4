//! Keeps a descriptor's number from changing its meaning under a call.
//!
//! Linux holds a call's file for the length of the call. Here the host is given the number, so a
//! `close` or `dup2` in another thread could send the call's bytes to another file: plaintext to an
//! encrypted one, for example. So those wait for the calls that are under way, and make any that
//! are blocked start over.

use crate::{Caller, Class, FdTable};
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use linux_raw_sys::general::*;
use ratel_abi::ocall::Interrupt;
use ratel_syscalls::Call;

/// How many times a thread looks before it interrupts the others again.
const PATIENCE: u32 = 1000;

/// The threads that have to do with one descriptor, by their indexes. A copy has none.
#[derive(Default)]
pub(crate) struct Users {
    /// With each, whether it only reads or waits on a file of the host's. Such a call may stay
    /// blocked when its descriptor is closed, as on Linux.
    calls: Vec<(usize, bool)>,
    replaced_by: Option<usize>,
}

impl Clone for Users {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// Dropping it ends the use.
pub struct InUse {
    cx: Caller,
    thread: usize,
    used: Vec<i32>,
    replaced: Vec<i32>,
}

/// The descriptors that a call closes, or puts another file in the place of.
fn replaced_by(call: &Call) -> Option<RangeInclusive<i32>> {
    const CLOSE_RANGE_CLOEXEC: u64 = 4;
    let [first, second] = [0, 1].map(|at| (call.args[at] as u32).min(i32::MAX as u32) as i32);
    match call.number as u32 {
        __NR_close => Some(first..=first),
        __NR_dup2 | __NR_dup3 if first != second => Some(second..=second),
        __NR_close_range if first <= second && call.args[2] & CLOSE_RANGE_CLOEXEC == 0 => {
            Some(first..=second)
        }
        _ => None,
    }
}

/// Whether it could change a file, or make another descriptor for one.
fn has_effect(call: &Call) -> bool {
    matches!(
        call.number as u32,
        __NR_write
            | __NR_writev
            | __NR_pwrite64
            | __NR_pwritev
            | __NR_pwritev2
            | __NR_vmsplice
            | __NR_sendfile
            | __NR_splice
            | __NR_copy_file_range
            | __NR_ftruncate
            | __NR_fallocate
            | __NR_dup
            | __NR_dup2
            | __NR_dup3
            | __NR_mmap
    ) || call.number == __NR_fcntl.into()
        && matches!(call.args[1] as u32, F_DUPFD | F_DUPFD_CLOEXEC)
}

impl Caller {
    /// For the length of a call that takes these descriptors. `None` where no other thread can get
    /// in the way, or the host's numbers lead to nothing protected.
    #[inline]
    pub fn use_descriptors<I: Iterator<Item = i32>>(
        &self,
        call: &Call,
        descriptors: impl FnOnce() -> I,
    ) -> Option<InUse> {
        if self.vfs.has_host_root() {
            return None;
        }
        Some(InUse::begin(*self, self.task.index_among_threads()?, call, descriptors().collect()))
    }
}

impl InUse {
    fn begin(cx: Caller, thread: usize, call: &Call, mut used: Vec<i32>) -> Self {
        let range = replaced_by(call);
        used.retain(|fd| range.as_ref().is_none_or(|range| !range.contains(fd)));
        let mut this = Self { cx, thread, used, replaced: Vec::new() };
        let names_inside =
            spin_until(cx, || this.try_to_begin(&mut cx.table(), call, range.clone()));
        if !this.replaced.is_empty() {
            this.wait_for_others(names_inside);
        }
        this
    }

    /// It takes all or nothing, so that no two threads wait for each other. Says whether it uses a
    /// file that is not the host's.
    fn try_to_begin(
        &mut self,
        table: &mut FdTable,
        call: &Call,
        range: Option<RangeInclusive<i32>>,
    ) -> Option<bool> {
        let replaced = Vec::from_iter(range.into_iter().flat_map(|range| table.numbers_in(range)));
        let mut all = self.used.iter().chain(&replaced);
        if all.any(|fd| table.users(*fd).is_some_and(|users| users.replaced_by.is_some())) {
            return None;
        }
        let names_inside =
            self.used.iter().any(|fd| table.class(*fd).is_some_and(|it| it != Class::Host));
        for fd in &self.used {
            if let Some(users) = table.users(*fd) {
                users.calls.push((self.thread, !names_inside && !has_effect(call)));
            }
        }
        for fd in &replaced {
            table.users(*fd).expect("it is open").replaced_by = Some(self.thread);
        }
        self.replaced = replaced;
        Some(names_inside)
    }

    /// A call that only reads must be waited for too, if ciphertext is to come under its number.
    fn wait_for_others(&self, includes_readers: bool) {
        let (host, mut looks) = (self.cx.host, 0);
        spin_until(self.cx, || {
            let mut table = self.cx.table();
            let thread = self.replaced.iter().find_map(|fd| {
                let mut calls = table.users(*fd)?.calls.iter();
                calls.find(|(_, only_reads)| includes_readers || !only_reads).map(|it| it.0)
            });
            drop(table);
            let Some(thread) = thread else { return Some(()) };
            looks += 1;
            if looks % PATIENCE == 0 {
                host.call_unchecked(Interrupt { thread });
            }
            None
        });
    }
}

/// The other thread may have been ended by `execve`, and then this one is to end too.
fn spin_until<T>(cx: Caller, mut attempt: impl FnMut() -> Option<T>) -> T {
    cx.host.spin_until(|| {
        let outcome = attempt();
        if outcome.is_none() && cx.host.thread().has_work() {
            cx.task.must_stop_waiting();
        }
        outcome
    })
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut table = self.cx.table();
        for fd in self.used.iter().chain(&self.replaced) {
            if let Some(users) = table.users(*fd) {
                users.calls.retain(|(thread, _)| *thread != self.thread);
                users.replaced_by.take_if(|thread| *thread == self.thread);
            }
        }
    }
}
