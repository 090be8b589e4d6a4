//! An array that grows in place, in memory that is committed as it is needed.

use crate::{Outcome, PAGE_SIZE, System};
use core::ops::Range;

/// Each commitment takes a trap or several, but a page that is never used costs too.
const LEAST_GROWTH: u64 = 4 * PAGE_SIZE;
const MOST_GROWTH: u64 = 64 * PAGE_SIZE;

pub struct Arena<T: 'static> {
    values: &'static mut [T],
    pub start: u64,
    length: usize,
    committed_bytes: u64,
    is_code: bool,
}

impl<T> Arena<T> {
    pub fn used(&self) -> &[T] {
        &self.values[..self.length]
    }

    pub fn used_mut(&mut self) -> &mut [T] {
        &mut self.values[..self.length]
    }
}

impl<T: Copy + Default> Arena<T> {
    /// Takes about `size` bytes from the start of `free`.
    pub fn take(system: &impl System, free: &mut Range<u64>, size: u64, is_code: bool) -> Self {
        let (start, size) = (free.start, size - size % PAGE_SIZE);
        free.start += size;
        assert!(free.start <= free.end);
        let values = system.values(start, size as usize / size_of::<T>());
        Self { values, start, length: 0, committed_bytes: 0, is_code }
    }

    /// The address of the next value.
    pub fn end(&self) -> u64 {
        self.start + (self.length * size_of::<T>()) as u64
    }

    /// Call this before so many values are added.
    #[inline]
    pub fn reserve(&mut self, system: &impl System, count: usize) -> Result<(), Outcome> {
        let needed = ((self.length + count) * size_of::<T>()) as u64;
        if needed > self.committed_bytes { self.commit(system, needed) } else { Ok(()) }
    }

    #[cold]
    fn commit(&mut self, system: &impl System, needed: u64) -> Result<(), Outcome> {
        let (old, most) = (self.committed_bytes, size_of_val(self.values) as u64);
        if needed > most {
            return Err(Outcome::Full);
        }
        let wanted = needed.max(old + (old / 4).clamp(LEAST_GROWTH, MOST_GROWTH)).min(most);
        self.committed_bytes = wanted.next_multiple_of(PAGE_SIZE);
        system.commit(self.start + old, self.committed_bytes - old, self.is_code);
        Ok(())
    }

    /// Gives its index.
    #[inline]
    pub fn push(&mut self, value: T) -> u32 {
        self.values[self.length] = value;
        self.length += 1;
        self.length as u32 - 1
    }

    #[inline]
    pub fn extend(&mut self, values: &[T]) {
        self.values[self.length..][..values.len()].copy_from_slice(values);
        self.length += values.len();
    }

    /// Adds the first `count` of `values`. A copy of a fixed size is faster, and the rest is
    /// overwritten later.
    #[inline]
    pub fn extend_with_start<const N: usize>(&mut self, values: &[T; N], count: usize) {
        self.values[self.length..][..N].copy_from_slice(values);
        self.length += count;
    }

    /// Uses all of its room.
    pub fn fill(&mut self, system: &impl System, value: T) {
        self.clear();
        self.reserve(system, self.values.len()).expect("that is its size");
        self.values.fill(value);
        self.length = self.values.len();
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }
}
