//! Keeps shared copies of a file coherent with the file. A page is dirty while it is writable.

use super::{Backing, Memory, Pager, Prot, Region, intersect, page_ceil, page_floor, pieces, size};
use crate::memory_file::MemoryInode;
use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// A device and an inode.
type FileKey = (u64, u64);

impl<P: Pager + ?Sized> Memory<P> {
    /// False if no call on a file need look for copies of it.
    pub fn may_have_shared_copies(&self) -> bool {
        self.has_shared_copies
    }

    pub fn has_public_mappings(&self) -> bool {
        !self.is_free(&self.bounds(super::Zone::Public))
    }

    /// `msync`
    pub fn sync(&mut self, range: Range<u64>, wait: bool, reload: bool) -> Result<(), Errno> {
        for (piece, region) in self.regions_in(&range) {
            match &region.backing {
                Backing::Public(_) => self.pager.sync_public(piece, wait)?,
                Backing::SharedCopy(Some(target)) => {
                    self.write_back(&piece);
                    if wait {
                        target.file.sync()?;
                    }
                    if reload {
                        self.discard(piece);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The shared mappings that can change a file which outlasts the run.
    pub fn durable_mappings(&self, range: &Range<u64>) -> Vec<(Range<u64>, Arc<MemoryInode>)> {
        let all = self.regions.overlapping(range).filter(|(_, it)| it.backing.is_shared());
        let durable = all.filter_map(|(range, region)| {
            let file =
                region.backing.file().filter(|it| it.file.identity().writable)?.in_memory()?;
            file.inode.is_durable().then(|| (range.clone(), file.inode.clone()))
        });
        durable.collect()
    }

    pub fn has_durable_mappings(&self) -> bool {
        (self.has_leases || self.has_shared_copies)
            && !self.durable_mappings(&(0..u64::MAX)).is_empty()
    }

    /// Writes back what has been stored in them, so that a kill does not lose it.
    pub fn write_back_durable_mappings(&mut self) {
        for (range, _) in self.durable_mappings(&(0..u64::MAX)) {
            self.return_pages(&range, true);
            self.write_back_copies(&range);
        }
    }

    /// Writes back the copies of one file, or of all, before the host uses it.
    pub fn write_back_file(&mut self, file: Option<FileKey>) {
        for copy in self.copies_of(file, 0..u64::MAX) {
            self.write_back(&copy);
        }
    }

    /// Drops the copies of these bytes of one file, or of all, after the host has changed them.
    pub fn reload_file(&mut self, file: Option<FileKey>, offsets: Range<u64>) {
        for copy in self.copies_of(file, offsets) {
            self.discard(copy);
        }
    }

    /// A file has been cut to `length`. As on Linux, even written private pages past that are lost.
    pub fn truncate_file(&mut self, file: FileKey, length: u64) {
        let lost = self.regions.iter().filter_map(|(range, region)| {
            let Backing::PrivateCopy(source) = &region.backing else { return None };
            let kept = page_ceil(length)?.saturating_sub(source.offset_of(range.start));
            let is_cut = source.file.identity().key() == file && kept < size(range);
            is_cut.then(|| range.start + kept..range.end)
        });
        Vec::from_iter(lost).into_iter().for_each(|range| self.discard(range));
    }

    /// Whether a new shared copy of these bytes could disagree with one that exists: a page
    /// cannot be at two addresses. `replaced` is where the new one goes.
    pub fn would_alias(
        &self,
        file: FileKey,
        offsets: Range<u64>,
        writable: bool,
        replaced: &Range<u64>,
    ) -> bool {
        self.copies_of(Some(file), offsets).iter().any(|copy| {
            let other = self.regions.get(&copy.start).and_then(|region| region.backing.file());
            intersect(copy, replaced) != *copy
                && (writable || other.is_some_and(|other| other.file.identity().writable))
        })
    }

    /// Whether a public mapping holds any of these bytes.
    pub fn has_public_mapping_of(&self, file: FileKey, offsets: Range<u64>) -> bool {
        let is_public = |it: &Region| matches!(it.backing, Backing::Public(_));
        self.has_public_mappings()
            && self.shared_mappings_of(Some(file), offsets).iter().any(|(_, it)| is_public(it))
    }

    /// Pages under a lease are given up too.
    pub(super) fn write_back(&mut self, range: &Range<u64>) {
        self.return_pages(range, false);
        self.write_back_copies(range);
    }

    fn write_back_copies(&mut self, range: &Range<u64>) {
        if !self.has_shared_copies {
            return;
        }
        for (piece, region) in self.regions_in(range) {
            let Some(target) = region.backing.written_back_to() else { continue };
            for (run, page) in pieces(&self.pages, &piece) {
                if page.current && page.rights.contains(Prot::WRITE) {
                    // Closed first, so that another thread's write makes the page dirty again.
                    self.set_rights(&run, |_| Prot::READ);
                    self.in_stages(run, |memory, stage, buffer| {
                        memory.pager.load(stage.start, buffer);
                        target.file.write(target.offset_of(stage.start), buffer);
                        true
                    });
                }
            }
        }
    }

    /// The pages of shared copies that hold any of these bytes.
    fn copies_of(&self, file: Option<FileKey>, offsets: Range<u64>) -> Vec<Range<u64>> {
        let all = self.shared_mappings_of(file, offsets).into_iter();
        all.filter(|(_, it)| it.backing.written_back_to().is_some()).map(|it| it.0).collect()
    }

    /// The same, with those of public mappings.
    pub(super) fn shared_mappings_of(
        &self,
        file: Option<FileKey>,
        offsets: Range<u64>,
    ) -> Vec<(Range<u64>, Region)> {
        let end = page_floor(offsets.end.saturating_add(PAGE_SIZE - 1));
        let offsets = page_floor(offsets.start)..end;
        let copies = self.regions.iter().filter_map(|(range, region)| {
            let (Backing::SharedCopy(Some(source)) | Backing::Public(Some(source))) =
                &region.backing
            else {
                return None;
            };
            let first = source.offset_of(range.start);
            let held = intersect(&(first..first + size(range)), &offsets);
            let part = || range.start + (held.start - first)..range.start + (held.end - first);
            let matches = || file.is_none_or(|key| key == source.file.identity().key());
            (!held.is_empty() && region.is_shared() && matches()).then(|| (part(), region.clone()))
        });
        copies.collect()
    }
}
