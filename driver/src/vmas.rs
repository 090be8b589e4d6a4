//! Linux's mappings of the device. Each `mprotect` splits them, and unlike those of ordinary memory
//! they never merge again, so they would use up `vm.max_map_count`.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeMap;

#[derive(Default)]
pub struct Vmas {
    protections: RangeMap<u64, i32>,
    /// The start of each mapping.
    starts: BTreeSet<u64>,
}

impl Vmas {
    pub fn count(&self) -> usize {
        self.starts.len()
    }

    /// How many mappings differ in nothing from the one below.
    pub fn surplus(&self) -> usize {
        self.count() - self.protections.len()
    }

    pub fn note_mmap(&mut self, range: Range<u64>, prot: i32) {
        self.split(range.end);
        self.starts.extract_if(range.clone(), |_| true).for_each(drop);
        self.starts.insert(range.start);
        self.protections.insert(range, prot);
    }

    pub fn note_mprotect(&mut self, range: Range<u64>, prot: i32) {
        for (piece, _) in self.pieces(&range).into_iter().filter(|(_, old)| *old != prot) {
            self.split(piece.start);
            self.split(piece.end);
            self.protections.insert(piece, prot);
        }
    }

    /// The part of each mapping that lies in `range`, and its protection.
    pub fn pieces(&self, range: &Range<u64>) -> Vec<(Range<u64>, i32)> {
        let mut pieces = Vec::new();
        for (run, &prot) in self.protections.overlapping(range) {
            let (mut start, end) = (run.start.max(range.start), run.end.min(range.end));
            for &next in self.starts.range(start + 1..end).chain([&end]) {
                pieces.push((start..next, prot));
                start = next;
            }
        }
        pieces
    }

    /// The runs of equal protection that take several mappings.
    pub fn split_runs(&self) -> Vec<(Range<u64>, i32)> {
        let is_split =
            |run: &Range<u64>| self.starts.range(run.start + 1..run.end).next().is_some();
        let runs = self.protections.iter().filter(|(run, _)| is_split(run));
        runs.map(|(run, prot)| (run.clone(), *prot)).collect()
    }

    fn split(&mut self, address: u64) {
        if self.protections.contains_key(&address) {
            self.starts.insert(address);
        }
    }
}
