//! Pages that the program has given up, kept on SGX2 for its next use of their addresses.
//!
//! A spare page keeps its rights in the EPCM, and only the host's page tables close it. A host that
//! cheats can so hide the fault of a program that touches unmapped memory, and no more: no mapping
//! ever lies over a spare, which is zeroed or removed as one is made.

use super::paging::Page;
use super::{Memory, Pager, Prot, intersect, pieces, size};
use alloc::{collections::VecDeque, vec::Vec};
use core::ops::Range;
use rangemap::{RangeMap, RangeSet};

const MOST_SPARE_BYTES: u64 = 8 << 20;
const REMEMBERED_DISCARDS: usize = 16;

/// What becomes of the mapping whose pages are given up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Unmapped,
    /// Or it is replaced. Pages that are kept then count as the program's again, so that is only
    /// for those that it keeps coming back to.
    Emptied,
}

#[derive(Default)]
pub(super) struct Spares {
    /// Whether each is still open, as it is until the change of the map is complete.
    ranges: RangeMap<u64, bool>,
    bytes: u64,
    discarded: VecDeque<Range<u64>>,
    kept_in_mappings: RangeSet<u64>,
}

impl Spares {
    fn is_worth_keeping(&mut self, run: &Range<u64>) -> bool {
        let is_repeated = self.discarded.iter().any(|old| !intersect(old, run).is_empty());
        self.discarded.truncate(REMEMBERED_DISCARDS);
        self.discarded.push_front(run.clone());
        let kept = self.kept_in_mappings.iter().cloned().chain(self.kept_in_mappings.gaps(run));
        let is_kept = is_repeated && kept.map(|it| size(&it)).sum::<u64>() <= MOST_SPARE_BYTES;
        if is_kept {
            self.kept_in_mappings.insert(run.clone());
        }
        is_kept
    }
}

impl<P: Pager + ?Sized> Memory<P> {
    /// Makes spares of the writable pages of `range`, as far as there is room, and removes the
    /// rest. [`Self::settle_spares`] must follow.
    pub(super) fn retire(&mut self, range: &Range<u64>, fate: Fate) {
        let (mut room, mut kept, mut dropped) = (MOST_SPARE_BYTES, Vec::new(), RangeSet::new());
        if fate == Fate::Unmapped {
            self.spares.kept_in_mappings.remove(range.clone());
        }
        // Mappings are placed from the top, so the highest pages are the first to be wanted again.
        for (run, page) in pieces(&self.pages, range).into_iter().rev().filter(|it| it.1.current) {
            let is_wanted = page.rights == Prot::READ_WRITE
                && (fate == Fate::Unmapped || self.spares.is_worth_keeping(&run));
            let edge = run.end - if is_wanted { size(&run).min(room) } else { 0 };
            room -= run.end - edge;
            kept.extend(Some(edge..run.end).filter(|part| !part.is_empty()));
            dropped.extend(Some(run.start..edge).filter(|part| !part.is_empty()));
        }
        dropped.into_iter().for_each(|run| self.remove_pages(run));
        if fate == Fate::Unmapped {
            self.limit_spares(room);
        }
        kept.into_iter().for_each(|run| self.add_spare(run));
    }

    pub(super) fn add_spare(&mut self, run: Range<u64>) {
        self.pages.insert(run.clone(), Page::stale(Prot::READ_WRITE));
        self.spares.bytes += size(&run);
        self.spares.ranges.insert(run, true);
    }

    /// Removes the program's pages but for the spares that they make, in at most so many ranges.
    pub(super) fn keep_program_pages(&mut self, most: usize) -> Vec<Range<u64>> {
        self.limit_spares(0);
        self.retire(&self.bounds(super::Zone::Program), Fate::Unmapped);
        let mut kept = Vec::from_iter(self.spares.ranges.iter().rev().map(|(run, _)| run.clone()));
        kept.split_off(most.min(kept.len())).into_iter().for_each(|run| self.remove_spare(run));
        kept
    }

    /// After the map has changed in `range`.
    pub(super) fn settle_spares(&mut self, range: &Range<u64>) {
        for (run, is_open) in pieces(&self.spares.ranges, range) {
            for gap in Vec::from_iter(self.regions.gaps(&run).filter(|_| is_open)) {
                self.pager.set_reachable(gap.clone(), false);
                self.spares.ranges.insert(gap, false);
            }
            for (piece, region) in self.regions_in(&run) {
                match region.is_plain() {
                    true => self.install(piece, Prot::READ_WRITE, None),
                    false => self.remove_spare(piece),
                }
            }
        }
    }

    /// The spares in `range` are to be used.
    pub(super) fn take_spares(&mut self, range: &Range<u64>) {
        for (run, is_open) in pieces(&self.spares.ranges, range) {
            if !is_open {
                self.pager.set_reachable(run.clone(), true);
            }
            self.spares.bytes -= size(&run);
            self.spares.ranges.remove(run);
        }
    }

    pub(super) fn limit_spares(&mut self, bytes: u64) {
        while self.spares.bytes > bytes {
            let (lowest, _) = self.spares.ranges.first_range_value().expect("there are some");
            let excess = (self.spares.bytes - bytes).min(size(lowest));
            self.remove_spare(lowest.start..lowest.start + excess);
        }
    }

    fn remove_spare(&mut self, run: Range<u64>) {
        for (piece, is_open) in pieces(&self.spares.ranges, &run) {
            match is_open {
                true => self.pager.remove(piece),
                false => self.pager.remove_unreachable(piece),
            }
        }
        self.spares.bytes -= size(&run);
        self.spares.ranges.remove(run.clone());
        self.pages.remove(run);
    }

    fn remove_pages(&mut self, run: Range<u64>) {
        self.pager.remove(run.clone());
        self.pages.remove(run);
    }
}
