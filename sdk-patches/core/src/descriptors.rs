//! The program's descriptor table. Its numbers are the host's; this says which are open, so that
//! the host cannot hand out one twice, and which stand for a file inside the enclave.

use alloc::collections::BTreeMap;
use core::ops::RangeInclusive;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Descriptors<F> {
    limit: i32,
    open: BTreeMap<i32, Option<F>>,
}

impl<F: Clone> Descriptors<F> {
    pub const fn new(limit: i32) -> Self {
        Self { limit, open: BTreeMap::new() }
    }

    pub fn limit(&self) -> i32 {
        self.limit
    }

    pub fn is_open(&self, fd: i32) -> bool {
        self.open.contains_key(&fd)
    }

    /// In rising order.
    pub fn numbers(&self) -> impl Iterator<Item = i32> {
        self.open.keys().copied()
    }

    pub fn map<G>(&self, mut change: impl FnMut(&F) -> G) -> Descriptors<G> {
        let open = self.open.iter().map(|(fd, file)| (*fd, file.as_ref().map(&mut change)));
        Descriptors { limit: self.limit, open: open.collect() }
    }

    pub fn inner_file(&self, fd: i32) -> Option<F> {
        self.open.get(&fd).cloned().flatten()
    }

    /// Records a descriptor that the host says is new. False if it cannot be.
    pub fn add(&mut self, fd: i32, copy_of: Option<i32>) -> bool {
        let fresh = (0..self.limit).contains(&fd) && !self.is_open(fd);
        if fresh {
            self.set(fd, copy_of.and_then(|original| self.inner_file(original)));
        }
        fresh
    }

    pub fn set(&mut self, fd: i32, inner_file: Option<F>) {
        self.open.insert(fd, inner_file);
    }

    pub fn remove(&mut self, fds: RangeInclusive<i32>) {
        self.open.extract_if(fds, |_, _| true).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_fresh_only_once_and_only_below_the_limit() {
        let mut table = Descriptors::<u8>::new(8);
        assert_eq!([3, 3, 8, -1].map(|fd| table.add(fd, None)), [true, false, false, false]);
        table.remove(3..=3);
        assert!(table.add(3, None));
    }

    #[test]
    fn a_copy_stands_for_the_same_inner_file() {
        let mut table = Descriptors::new(8);
        table.set(3, Some('m'));
        assert!(table.add(4, Some(3)));
        table.remove(3..=3);
        assert_eq!((table.inner_file(3), table.inner_file(4)), (None, Some('m')));
    }
}
