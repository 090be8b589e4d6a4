//! The tables of threads that have stopped sharing their descriptors.
//!
//! The host keeps one table for a process, with Ratel's own descriptors in it. So the other tables
//! are views of that one: a descriptor stays open on the host until every table has closed it, and
//! its number is not used again before then.

use crate::{Caller, HostCall, descriptor_calls};
use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::SeqCst;
use ratel_syscalls::Errno;

/// Each word has a bit for each table, by its number. A copy is for a process that has one table.
#[derive(Default)]
pub struct Sharers {
    tables: u64,
    /// Empty while there is only one table.
    pub(crate) holders: BTreeMap<i32, u64>,
}

impl Clone for Sharers {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Sharers {
    pub(crate) fn lacked_by(&self, table: u32) -> impl Iterator<Item = i32> {
        self.holders.iter().filter(move |(_, holders)| **holders >> table & 1 == 0).map(|it| *it.0)
    }
}

impl Caller {
    fn own_table(&self) -> u64 {
        1 << self.task.table_number()
    }

    /// For a new descriptor.
    pub(crate) fn note_holder(&self, sharers: &mut Sharers, fd: i32) {
        if sharers.tables != 0 {
            sharers.holders.insert(fd, self.own_table());
        }
    }

    /// `adopt` is given the number of a new table, which has the caller's descriptors.
    pub fn copy_table(&self, adopt: impl FnOnce(u32)) -> Result<(), Errno> {
        let (own, table) = (self.own_table(), &mut *self.table());
        let (open, sharers) = (Vec::from_iter(table.numbers()), &mut table.sharers);
        let all = sharers.tables | own;
        let new = 1u64.checked_shl(all.trailing_ones()).ok_or(Errno::ENOMEM)?;
        for fd in open {
            let holders = sharers.holders.entry(fd).or_insert(all);
            *holders |= if *holders & own != 0 { new } else { 0 };
        }
        sharers.tables = all | new;
        self.files.is_unshared.store(true, SeqCst);
        adopt(new.trailing_zeros());
        Ok(())
    }

    pub fn is_closed_here(&self, fd: i32) -> bool {
        let own = self.own_table();
        self.table().sharers.holders.get(&fd).is_some_and(|holders| holders & own == 0)
    }

    pub fn is_open_elsewhere(&self, fd: i32) -> bool {
        let own = self.own_table();
        self.table().sharers.holders.get(&fd).is_some_and(|holders| holders & !own != 0)
    }

    pub fn close_here(&self, fds: RangeInclusive<i32>) {
        self.drop_holders(fds, self.own_table());
    }

    /// For a thread that has left its table. `in_use` gives those that any thread still has.
    pub fn keep_only_tables(&self, in_use: impl FnOnce() -> u64) {
        if !self.files.is_unshared.load(SeqCst) {
            return;
        }
        let known = self.table().sharers.tables;
        let unused = known & !in_use();
        self.drop_holders(0..=i32::MAX, unused);
        let sharers = &mut self.table().sharers;
        sharers.tables &= !unused;
        if sharers.tables.count_ones() <= 1 {
            *sharers = Sharers::default();
            self.files.is_unshared.store(false, SeqCst);
        }
    }

    fn drop_holders(&self, fds: RangeInclusive<i32>, tables: u64) {
        let loses_last = |(fd, holders): (&i32, &mut u64)| {
            let before = core::mem::replace(holders, *holders & !tables);
            (before != 0 && *holders == 0).then_some(*fd)
        };
        let unheld =
            Vec::from_iter(self.table().sharers.holders.range_mut(fds).filter_map(loses_last));
        for fd in unheld {
            descriptor_calls::close_any(HostCall::new(*self).go_to_the_end(), fd);
        }
    }
}
