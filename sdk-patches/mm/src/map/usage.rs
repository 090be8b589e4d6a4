//! How much memory the program has mapped and touched, in bytes. Ratel's own is not counted.

use super::mapping::{is_data, is_stack};
use super::{Backing, Marks, Memory, Pager, Prot, Region, Zone, intersect, size};
use core::ops::{AddAssign, Range};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resident {
    pub anonymous: u64,
    /// Pages that their file could give again.
    pub file: u64,
    /// Shared, and of no file.
    pub shared: u64,
}

impl Resident {
    pub fn total(&self) -> u64 {
        self.anonymous + self.file + self.shared
    }
}

impl AddAssign for Resident {
    fn add_assign(&mut self, more: Self) {
        self.anonymous += more.anonymous;
        self.file += more.file;
        self.shared += more.shared;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub mapped: u64,
    pub peak_mapped: u64,
    pub resident: Resident,
    pub peak_resident: u64,
    /// Private and writable, apart from the stack.
    pub data: u64,
    pub stack: u64,
    pub locked: u64,
    /// Executable and not writable.
    pub executable: u64,
    pub heap_start: u64,
}

/// What it takes to know the peaks.
#[derive(Default)]
pub(super) struct Tally {
    resident: u64,
    peak_resident: u64,
    peak_mapped: u64,
}

impl<P: Pager + ?Sized> Memory<P> {
    pub fn usage(&self) -> Usage {
        let mut usage = Usage {
            mapped: self.mapped_bytes,
            peak_mapped: self.tally.peak_mapped.max(self.mapped_bytes),
            peak_resident: self.tally.peak_resident,
            heap_start: self.heap.start,
            ..Usage::default()
        };
        for (range, region) in self.program_regions() {
            usage.resident += self.resident(&range, region);
            usage.locked += if region.marks.contains(Marks::LOCKED) { size(&range) } else { 0 };
            let is_writable = region.granted().contains(Prot::WRITE);
            if is_stack(region) {
                usage.stack += size(&range);
            } else if is_data(region) {
                usage.data += size(&range);
            } else if !is_writable && region.prot.contains(Prot::EXEC) {
                usage.executable += size(&range);
            }
        }
        usage
    }

    pub(super) fn regions_of(&self, zone: Zone) -> impl Iterator<Item = (Range<u64>, &Region)> {
        let bounds = self.bounds(zone);
        let regions = self.regions.overlapping(bounds.clone());
        regions.map(move |(range, region)| (intersect(range, &bounds), region))
    }

    pub fn program_regions(&self) -> impl Iterator<Item = (Range<u64>, &Region)> {
        self.regions_of(Zone::Program).chain(self.regions_of(Zone::Public))
    }

    pub(super) fn resident(&self, range: &Range<u64>, region: &Region) -> Resident {
        let (bytes, none) = (self.current_bytes(range), Resident::default());
        match region.backing.file() {
            _ if matches!(region.backing, Backing::Leased(_)) => Resident { shared: bytes, ..none },
            Some(_) if !region.marks.contains(Marks::CHANGED) => Resident { file: bytes, ..none },
            None if region.backing.is_shared() => Resident { shared: bytes, ..none },
            _ => Resident { anonymous: bytes, ..none },
        }
    }

    /// Call this before the pages of `range` become current.
    pub(super) fn count_arrival(&mut self, range: &Range<u64>) {
        let own = intersect(range, &self.bounds(Zone::Program));
        self.tally.resident += size(&own) - self.current_bytes(&own);
        self.tally.peak_resident = self.tally.peak_resident.max(self.tally.resident);
        self.pager.note_resident(self.tally.resident);
    }

    /// Call this before the pages of `range` are released, or it is unmapped.
    pub(super) fn count_departure(&mut self, range: &Range<u64>) {
        self.tally.resident -= self.current_bytes(&intersect(range, &self.bounds(Zone::Program)));
        self.tally.peak_mapped = self.tally.peak_mapped.max(self.mapped_bytes);
        self.pager.note_resident(self.tally.resident);
    }

    fn current_bytes(&self, range: &Range<u64>) -> u64 {
        let current = self.pages.overlapping(range).filter(|(_, page)| page.current);
        current.map(|(run, _)| size(&intersect(run, range))).sum()
    }
}
