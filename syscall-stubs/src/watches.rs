//! What the program has asked epoll to watch. An event's data is often a pointer, which the program
//! follows unchecked, so the host must only hand back values that were registered.

use alloc::collections::{BTreeMap, BTreeSet};
use linux_raw_sys::general::{EPOLLERR, EPOLLHUP};
use serde::{Deserialize, Serialize};

/// An epoll descriptor and one that it watches.
pub(crate) type Target = (i32, i32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Interest {
    pub data: u64,
    pub events: u32,
}

/// A watch outlives `close`, as it does in Linux while a copy of the descriptor is open. It ends
/// when it is deleted or its pair of numbers is used again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Watches {
    current: BTreeMap<Target, Interest>,
    /// Also those that the host is being told of: another thread may see their events at once.
    expected: BTreeSet<(Interest, Target)>,
}

impl Watches {
    pub const fn new() -> Self {
        Self { current: BTreeMap::new(), expected: BTreeSet::new() }
    }

    pub(crate) fn propose(&mut self, target: Target, interest: Interest) {
        self.expected.insert((interest, target));
    }

    /// Ends an `epoll_ctl` that proposed `interest`, or nothing if it deletes.
    pub(crate) fn settle(&mut self, target: Target, interest: Option<Interest>, succeeded: bool) {
        let dropped = match interest {
            _ if !succeeded => interest,
            Some(interest) => self.current.insert(target, interest),
            None => self.current.remove(&target),
        };
        if let Some(dropped) = dropped.filter(|it| self.current.get(&target) != Some(it)) {
            self.expected.remove(&(dropped, target));
        }
    }

    /// Those of one epoll descriptor, for a process that it is passed to.
    pub fn of(&self, epoll: i32) -> Self {
        let own = self.current.range((epoll, i32::MIN)..=(epoll, i32::MAX));
        Self { current: own.map(|(target, it)| (*target, *it)).collect(), ..Self::new() }
    }

    /// What they watch has no number in this process, so it gets a negative one.
    pub fn adopt(&mut self, epoll: i32, passed: Self) {
        for (fd, interest) in (i32::MIN..).zip(passed.current.into_values()) {
            self.propose((epoll, fd), interest);
            self.settle((epoll, fd), Some(interest), true);
        }
    }

    fn all_with(&self, data: u64) -> impl Iterator<Item = &(Interest, Target)> {
        let from = self.expected.range((Interest { data, events: 0 }, (i32::MIN, i32::MIN))..);
        from.take_while(move |(interest, _)| interest.data == data)
    }

    /// The events that may be reported with this data.
    pub(crate) fn events_for(&self, data: u64) -> u32 {
        self.all_with(data).fold(0, |events, (it, _)| events | it.events | EPOLLERR | EPOLLHUP)
    }

    /// The descriptor that has this data, and its events, unless several have.
    pub(crate) fn only_one_with(&self, data: u64) -> Option<(i32, u32)> {
        let mut all = self.all_with(data).map(|(interest, (_, fd))| (*fd, interest.events));
        all.next().filter(|first| all.all(|other| other.0 == first.0))
    }
}
