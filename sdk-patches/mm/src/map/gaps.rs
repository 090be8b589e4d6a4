//! The free parts of the address space, in which room is found in logarithmic time.

use super::{intersect, size};
use alloc::collections::BTreeSet;
use core::ops::Range;
use rangemap::RangeSet;

/// Linux takes the highest gap that fits. After so many that do not, the smallest that does is taken.
const HIGHEST_GAPS: usize = 32;

#[derive(Default)]
pub struct Gaps {
    by_address: RangeSet<u64>,
    /// The size and the start of each.
    by_size: BTreeSet<(u64, u64)>,
}

impl Gaps {
    pub fn insert(&mut self, range: Range<u64>) {
        self.change(range, RangeSet::insert);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        self.change(range, RangeSet::remove);
    }

    fn change(&mut self, range: Range<u64>, change: fn(&mut RangeSet<u64>, Range<u64>)) {
        let near = range.start.saturating_sub(1)..range.end.saturating_add(1);
        for gap in self.by_address.overlapping(&near) {
            self.by_size.remove(&(size(gap), gap.start));
        }
        change(&mut self.by_address, range);
        self.by_size.extend(self.by_address.overlapping(&near).map(|gap| (size(gap), gap.start)));
    }

    /// Those that have `wanted` bytes within these bounds, cut to them, the best first.
    pub fn fitting(&self, within: Range<u64>, wanted: u64) -> impl Iterator<Item = Range<u64>> {
        let highest = self.by_address.overlapping(within.clone()).rev().take(HIGHEST_GAPS);
        let smallest = self.by_size.range((wanted, 0)..).map(|(size, start)| *start..start + size);
        let all = highest.cloned().chain(smallest).map(move |gap| intersect(&gap, &within));
        all.filter(move |gap| size(gap) >= wanted)
    }
}
