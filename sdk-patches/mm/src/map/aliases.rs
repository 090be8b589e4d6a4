//! Keeps several shared mappings of the same bytes of a host file coherent, when one is a copy.
//!
//! An enclave's page has one address. So, as under leases, either one mapping has a page and may
//! write it, or any number may read it. A public mapping always has its pages, and so is closed to
//! writes while a copy exists. SGX2 only, since the host could otherwise hide the faults.

use super::{Access, Backing, Memory, Pager, Prot, Region, Violation, page_floor};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use rangemap::RangeSet;
use ratel_sgx_arch::PAGE_SIZE;

#[derive(Default)]
pub(super) struct Aliases {
    are_allowed: bool,
    /// Public pages that the program may write, but that the host's page tables keep from that.
    pub closed: RangeSet<u64>,
    reopenings: u64,
}

impl<P: Pager + ?Sized> Memory<P> {
    /// Comes before the first is made. Says whether it can be.
    pub fn allow_aliases(&mut self) -> bool {
        if !self.aliases.are_allowed && self.grows_on_demand() {
            // Nothing was closed for the pages that are in.
            self.reload_file(None, 0..u64::MAX);
            self.aliases.are_allowed = true;
        }
        self.aliases.are_allowed
    }

    /// If this has changed, a fault in public memory may have been on a page that was closed.
    pub fn public_reopenings(&self) -> u64 {
        self.aliases.reopenings
    }

    /// Whether its pages come only through [`crate::AddressSpace::lock_ready`].
    pub(super) fn takes_turns(&self, region: &Region) -> bool {
        matches!(region.backing, Backing::Leased(_))
            || self.aliases.are_allowed && region.backing.written_back_to().is_some()
    }

    /// The file and the offset, for an address in a mapping that takes turns.
    fn shared_byte(&self, address: u64) -> Option<((u64, u64), u64)> {
        let region = self.region(address).filter(|(_, it)| self.takes_turns(it))?.1;
        region.backing.file().map(|it| (it.file.identity().key(), it.offset_of(address)))
    }

    pub fn is_same_page(&self, one: u64, other: u64) -> bool {
        self.shared_byte(one).is_some_and(|it| Some(it) == self.shared_byte(other))
    }

    /// The other addresses of a page of a host file.
    fn aliases_of(&self, page: u64) -> Vec<(Range<u64>, Region)> {
        let Some(source) = self.region(page).and_then(|(_, it)| it.backing.file()) else {
            return Vec::new();
        };
        let (file, offset) = (source.file.identity().key(), source.offset_of(page));
        let mut all = self.shared_mappings_of(Some(file), offset..offset + PAGE_SIZE);
        all.retain(|(other, _)| other.start != page);
        all
    }

    /// The address by which all mappings of a byte know it. That is one that can write, if any can.
    pub fn first_alias(&self, address: u64) -> u64 {
        let own = self.region(address).filter(|(_, it)| self.aliases.are_allowed && it.is_shared());
        let Some((_, own)) = own else { return address };
        let others = self.aliases_of(page_floor(address)).into_iter();
        let all = others.map(|(page, it)| (it.prot, page.start + address % PAGE_SIZE));
        let rank = |&(prot, at): &(Prot, u64)| (!prot.contains(Prot::WRITE), prot.is_empty(), at);
        all.chain([(own.prot, address)]).min_by_key(rank).map_or(address, |(_, at)| at)
    }

    /// Makes one page of a copy or of a public mapping ready.
    pub(crate) fn claim(&mut self, address: u64, access: Access) -> Result<(), Violation> {
        let page = page_floor(address)..page_floor(address) + PAGE_SIZE;
        let region = self.region(address).ok_or(Violation::Unmapped)?.1.clone();
        if let Backing::Public(_) = region.backing {
            self.reopen_public(&page);
            return Ok(());
        }
        for (other, its) in self.aliases_of(page.start) {
            match (&its.backing, access) {
                // Nothing could keep that one from reading old bytes.
                (Backing::Public(_), Access::Write) => return Err(Violation::Forbidden),
                (Backing::Public(_), _) if its.prot.contains(Prot::WRITE) => {
                    let closed = self.pager.protect_public(other.clone(), Prot::READ);
                    closed.or(Err(Violation::BeyondFile))?;
                    self.aliases.closed.insert(other);
                }
                (_, Access::Read) => self.write_back(&other),
                (_, Access::Write) => self.drop_copy(&other),
            }
        }
        self.fill(&page, &region);
        self.is_current(address).then_some(()).ok_or(Violation::BeyondFile)?;
        if access == Access::Write {
            self.set_rights(&page, |_| Prot::READ_WRITE);
        }
        self.pager.finish_changes(&page);
        Ok(())
    }

    fn drop_copy(&mut self, page: &Range<u64>) {
        if self.is_current(page.start) {
            self.write_back(page);
            self.take_away(page);
        }
    }

    pub(crate) fn reopen_public(&mut self, range: &Range<u64>) {
        let closed = self.aliases.closed.overlapping(range).map(|it| super::intersect(it, range));
        for page in Vec::from_iter(closed.flat_map(|run| run.step_by(PAGE_SIZE as usize))) {
            self.aliases_of(page).iter().for_each(|(copy, _)| self.drop_copy(copy));
            // If the host refuses, the program gets SIGBUS.
            let _ = self.pager.protect_public(page..page + PAGE_SIZE, Prot::READ_WRITE);
            self.aliases.closed.remove(page..page + PAGE_SIZE);
            self.aliases.reopenings += 1;
        }
    }

    /// For one instruction that needs a page at two addresses. Gives what the page holds.
    pub(crate) fn copy_to_alias(&mut self, written: u64, other: u64) -> Option<Vec<u8>> {
        if !self.is_same_page(written, other) || self.pages.contains_key(&other) {
            return None;
        }
        let (mut before, page) = (vec![0; PAGE_SIZE as usize], other..other + PAGE_SIZE);
        let rights = self.region(other)?.1.prot & Prot::WRITE | Prot::READ;
        self.pager.load(written, &mut before);
        self.in_stages(page.clone(), |memory, page, buffer| {
            buffer.copy_from_slice(&before);
            memory.install(page, rights, Some(buffer));
            true
        });
        self.pager.finish_changes(&page);
        Some(before)
    }

    /// Moves the bytes that have changed in the copy to the page itself.
    pub(crate) fn merge_alias(&mut self, written: u64, other: u64, before: &[u8]) {
        if !self.is_same_page(written, other) || !self.is_current(other) {
            return;
        }
        let (mut after, page) = (vec![0; PAGE_SIZE as usize], other..other + PAGE_SIZE);
        self.set_rights(&page, |_| Prot::READ);
        self.pager.load(other, &mut after);
        self.take_away(&page);
        if self.held_until(written, Access::Write).is_some() {
            for (at, (_, new)) in
                (written..).zip(before.iter().zip(after)).filter(|(_, (old, new))| *old != new)
            {
                self.pager.store(at..at + 1, Some(&[new]));
            }
        }
    }
}
