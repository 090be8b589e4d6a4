//! Puts the pages of shared memory in place when they are granted, and takes them away again. That
//! is done in the EPCM, so a host that leaves a page in its tables gains nothing.

use super::paging::Page;
use super::{Access, Backing, FileRef, Memory, Pager, Prot, Zone, intersect, pieces, size};
use alloc::vec::Vec;
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_coordinator::Id;
use ratel_sgx_arch::PAGE_SIZE;

/// The most that is asked for at once.
const MOST_BYTES: u64 = 32 * PAGE_SIZE;
/// A run of this many that ends at the missing page will likely go on.
const SHORTEST_RUN: u64 = 4 * PAGE_SIZE;

impl<P: Pager + ?Sized> Memory<P> {
    /// False if no mapping can be [`Backing::Leased`].
    pub fn may_have_leases(&self) -> bool {
        self.has_leases
    }

    pub fn leased_at(&self, address: u64) -> Option<&FileRef> {
        match &self.region(address)?.1.backing {
            Backing::Leased(file) => Some(file),
            _ => None,
        }
    }

    pub fn leased_word(&self, address: u64) -> Option<(Id, u64)> {
        let file = self.leased_at(address)?;
        Some((file.leased()?.inode.0.id, file.offset_of(address)))
    }

    /// The end of the run of pages from `address` on that allow this access now.
    pub(super) fn held_until(&self, address: u64, access: Access) -> Option<u64> {
        let (run, page) = self.pages.get_key_value(&address)?;
        let allows = page.current && (access == Access::Read || page.rights.contains(Prot::WRITE));
        allows.then_some(run.end)
    }

    /// The pages to ask for, when `range` starts on one that is missing.
    pub fn pages_to_lease(&self, range: &Range<u64>, access: Access) -> Range<u64> {
        let (start, mapped) = (super::page_floor(range.start), self.region(range.start));
        let mapped = mapped.expect("it needs a lease").0;
        let before = self
            .pages
            .get_key_value(&(start - 1))
            .filter(|_| self.held_until(start - 1, access).is_some());
        let run = before.map_or(0, |(run, _)| size(&intersect(run, &(mapped.start..start))));
        let ahead = if run >= SHORTEST_RUN { run } else { 0 };
        let end = range.end.min(mapped.end).next_multiple_of(PAGE_SIZE).max(start + ahead);
        start..end.min(start + MOST_BYTES).min(mapped.end)
    }

    /// `range` was `file`'s when it was asked for. What no longer is goes back at once.
    pub fn install_grant(
        &mut self,
        file: &FileRef,
        range: Range<u64>,
        access: Access,
        contents: &[u8],
    ) {
        let rights = if access == Access::Write { Prot::READ_WRITE } else { Prot::READ };
        let mut placed = rangemap::RangeSet::new();
        for (piece, region) in self.regions_in(&range) {
            if self.leased_at(piece.start) != Some(file) || !region.allows(access) {
                continue;
            }
            placed.insert(piece.clone());
            for (run, page) in pieces(&self.pages, &piece) {
                match page.current {
                    true => self.set_rights(&run, |_| rights),
                    false => self.remove_stale(run),
                }
            }
            for run in Vec::from_iter(self.pages.gaps(&piece)) {
                if contents.is_empty() {
                    self.install(run, rights, None);
                    continue;
                }
                self.in_stages(run, |memory, stage, buffer| {
                    buffer.copy_from_slice(
                        &contents[(stage.start - range.start) as usize..][..buffer.len()],
                    );
                    memory.install(stage, rights, Some(buffer));
                    true
                });
            }
        }
        self.pager.finish_changes(&range);
        placed.gaps(&range).for_each(|run| give_back(file, &run, &[], false));
    }

    fn remove_stale(&mut self, run: Range<u64>) {
        self.pager.remove_unreachable(run.clone());
        self.pages.remove(run);
    }

    /// For a recall. The numbers are those of the file's pages.
    pub fn recall(&mut self, mapping: Id, numbers: Range<u64>, keeps_reading: bool) {
        let wanted = numbers.start * PAGE_SIZE..numbers.end * PAGE_SIZE;
        let parts = self.regions.iter().filter_map(|(range, region)| {
            let Backing::Leased(file) = &region.backing else { return None };
            let first = file.offset_of(range.start);
            let held = intersect(&(first..first + size(range)), &wanted);
            let part = range.start + (held.start - first)..range.start + (held.end - first);
            (file.leased()?.id() == mapping).then_some(part)
        });
        Vec::from_iter(parts).iter().for_each(|part| self.return_pages(part, keeps_reading));
    }

    /// As the process forks or ends.
    pub fn return_all_pages(&mut self) {
        self.reopen_public(&self.bounds(Zone::Public));
        self.return_pages(&self.bounds(Zone::Program), false);
    }

    pub(super) fn return_pages(&mut self, range: &Range<u64>, keeps_reading: bool) {
        if !self.has_leases {
            return;
        }
        for (piece, region) in self.regions_in(range) {
            let Backing::Leased(file) = &region.backing else { continue };
            for (run, page) in pieces(&self.pages, &piece).into_iter().filter(|it| it.1.current) {
                if page.rights.contains(Prot::WRITE) {
                    // First, so that no thread writes after the copy.
                    self.set_rights(&run, |_| Prot::READ);
                    self.in_stages(run, |memory, stage, buffer| {
                        memory.pager.load(stage.start, buffer);
                        if !keeps_reading {
                            memory.take_away(&stage);
                        }
                        give_back(file, &stage, buffer, keeps_reading);
                        true
                    });
                } else if !keeps_reading {
                    self.take_away(&run);
                    give_back(file, &run, &[], false);
                }
            }
        }
    }

    /// For pages of one mapping. Nothing will tell of a change to them afterwards.
    pub(super) fn take_away(&mut self, run: &Range<u64>) {
        if self.region(run.start).is_some_and(|(_, it)| it.prot.contains(Prot::EXEC)) {
            self.pager.retranslate(run.clone());
        }
        self.count_departure(run);
        if ratel_platform::defends(&self.config, defence::PAGE_REMOVAL) {
            self.pager.remove(run.clone());
            self.pages.remove(run.clone());
        } else {
            self.pager.set_reachable(run.clone(), false);
            self.pages.insert(run.clone(), Page::stale(Prot::READ));
        }
        self.pager.finish_changes(run);
    }
}

fn give_back(file: &FileRef, run: &Range<u64>, contents: &[u8], keeps_reading: bool) {
    let mapping = file.leased().expect("its backing says so");
    mapping.give_back(file.offset_of(run.start)..file.offset_of(run.end), contents, keeps_reading);
}
