//! Pages that the program has given up, kept on SGX2 for its next use of their addresses.
//!
//! A spare page holds zeros and has no rights, so it faults as an absent one does. It comes back by
//! one EMODPE, which needs neither the host nor the kernel.

use super::forking::is_blank;
use super::paging::Page;
use super::{Memory, Pager, Prot, Region, intersect, pieces, size};
use alloc::vec::Vec;
use core::ops::Range;
use rangemap::RangeSet;

const MOST_SPARE_BYTES: u64 = 8 << 20;

/// A new mapping up to this size gets its spare pages at once, which saves a fault.
const SMALL_MAPPING: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct Spares {
    ranges: RangeSet<u64>,
    bytes: u64,
}

impl Spares {
    fn within(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        self.ranges.overlapping(range).map(|run| intersect(run, range)).collect()
    }

    /// The pages of `range` are to be used or removed.
    pub fn take(&mut self, range: &Range<u64>) -> Vec<Range<u64>> {
        let taken = self.within(range);
        for run in &taken {
            self.bytes -= size(run);
            self.ranges.remove(run.clone());
        }
        taken
    }

    pub fn run_at(&self, address: u64) -> Option<&Range<u64>> {
        self.ranges.get(&address)
    }
}

impl<P: Pager + ?Sized> Memory<P> {
    /// Makes spares of the writable pages of `range`, as far as there is room, and removes the
    /// rest.
    pub(super) fn retire(&mut self, range: &Range<u64>) {
        let (mut room, mut kept, mut dropped) = (MOST_SPARE_BYTES, Vec::new(), RangeSet::new());
        // Mappings are placed from the top, so the highest pages are the first to be wanted again.
        for (run, page) in pieces(&self.pages, range).into_iter().rev().filter(|it| it.1.current) {
            let bytes = if page.rights == Prot::READ_WRITE { size(&run).min(room) } else { 0 };
            let edge = run.end - bytes;
            room -= bytes;
            kept.extend(Some(edge..run.end).filter(|part| !part.is_empty()));
            dropped.extend(Some(run.start..edge).filter(|part| !part.is_empty()));
        }
        dropped.into_iter().for_each(|run| self.remove_pages(run));
        self.limit_spares(room);
        kept.into_iter().for_each(|run| self.make_spare(run));
    }

    fn make_spare(&mut self, run: Range<u64>) {
        self.pager.store(run.clone(), None);
        if self.pager.has_other_threads() {
            // One of them may have written since.
            self.set_rights(&run, |_| Prot::READ);
            let mut are_blank = true;
            self.in_stages(run.clone(), |memory, stage, buffer| {
                memory.pager.load(stage.start, buffer);
                are_blank = buffer.as_chunks().0.iter().all(is_blank);
                are_blank
            });
            if !are_blank {
                return self.remove_pages(run);
            }
        }
        self.set_rights(&run, |_| Prot::NONE);
        self.pages.insert(run.clone(), Page::stale(Prot::NONE));
        self.spares.bytes += size(&run);
        self.spares.ranges.insert(run);
    }

    pub(super) fn limit_spares(&mut self, bytes: u64) {
        while self.spares.bytes > bytes {
            let lowest = self.spares.ranges.first().expect("there are some").clone();
            self.remove_spares(&lowest);
        }
    }

    pub(super) fn remove_spares(&mut self, range: &Range<u64>) {
        self.spares.take(range).into_iter().for_each(|run| self.remove_pages(run));
    }

    fn remove_pages(&mut self, run: Range<u64>) {
        self.pager.remove(run.clone());
        self.pages.remove(run);
    }

    /// For a mapping that has just been made.
    pub(super) fn offer_spares(&mut self, range: &Range<u64>, region: &Region) {
        if region.is_plain() && size(range) <= SMALL_MAPPING {
            for run in self.spares.within(range) {
                self.install(run, Prot::READ_WRITE, None);
            }
        }
    }
}
