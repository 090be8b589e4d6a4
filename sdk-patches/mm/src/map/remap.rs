//! `mremap`. An enclave's pages cannot change address, so a move copies those that were touched.

use super::{
    Backing, Memory, Pager, Placement, Prot, Region, Request, Zone, intersect, pieces, size,
};
use core::ops::Range;
use ratel_syscalls::Errno;

/// A move gives back the old pages as it goes.
const MOST_BYTES_TWICE: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    InPlace,
    Anywhere,
    At(u64),
}

impl<P: Pager + ?Sized> Memory<P> {
    /// Gives the mapping's new address. `old` is not empty, and sizes are whole pages.
    pub fn remap(
        &mut self,
        old: Range<u64>,
        new_size: u64,
        destination: Destination,
    ) -> Result<u64, Errno> {
        let (mapped, region) = self.region(old.start).ok_or(Errno::EFAULT)?;
        let (mapped, region) = (mapped.clone(), region.clone());
        let zone = self.zone_of(&mapped).ok_or(Errno::EFAULT)?;
        let kept = old.start..old.start + size(&old).min(new_size);
        let fixed = matches!(destination, Destination::At(_));
        if new_size <= size(&old) && !fixed {
            self.unmap(zone, kept.end..old.end);
            return Ok(old.start);
        }
        if kept.end > mapped.end {
            return Err(Errno::EFAULT);
        }
        self.check_limit(new_size.saturating_sub(size(&old)))?;
        if zone == Zone::Program {
            self.check_more_data(new_size.saturating_sub(size(&old)), &region)?;
        }
        if let Some(source) = region.backing.written_back_to() {
            let (identity, first) = (source.file.identity(), source.offset_of(old.start));
            let gained = first + size(&kept)..first.saturating_add(new_size);
            if self.would_alias(identity.key(), gained, identity.writable, &(0..0)) {
                self.allow_aliases().then_some(()).ok_or(Errno::ENOMEM)?;
            }
        } else if zone == Zone::Public {
            self.reopen_public(&mapped);
        }

        let grown = old.start..old.start.checked_add(new_size).ok_or(Errno::ENOMEM)?;
        if !fixed && self.zone_of(&grown) == Some(zone) && self.is_free(&(old.end..grown.end)) {
            if zone == Zone::Public {
                self.pager.move_public(old.clone(), grown.clone())?;
            }
            self.map(old.end..grown.end, region);
            return Ok(old.start);
        }
        let new = self.copy_mapping(&old, &region, zone, new_size, destination)?;
        self.unmap(zone, old);
        Ok(new)
    }

    /// Like a move, but the old mapping stays, without its private pages. An empty `old` only
    /// says where in a shared mapping the new one starts. A shared copy cannot be at two addresses.
    pub fn remap_keeping(
        &mut self,
        old: Range<u64>,
        new_size: u64,
        destination: Destination,
    ) -> Result<u64, Errno> {
        let (mapped, region) = self.region(old.start).ok_or(Errno::EFAULT)?;
        let (mapped, region) = (mapped.clone(), region.clone());
        let zone = self.zone_of(&mapped).filter(|_| old.end <= mapped.end).ok_or(Errno::EFAULT)?;
        let can_be_twice = matches!(region.backing, Backing::Public(_) | Backing::Leased(_));
        self.reopen_public(&mapped);
        if !can_be_twice && (old.is_empty() || region.backing.is_shared()) {
            return Err(Errno::EINVAL);
        }
        self.check_limit(new_size)?;
        self.check_more_data(new_size, &region)?;
        let new = self.copy_mapping(&old, &region, zone, new_size, destination)?;
        self.discard(old);
        Ok(new)
    }

    fn copy_mapping(
        &mut self,
        old: &Range<u64>,
        region: &Region,
        zone: Zone,
        new_size: u64,
        destination: Destination,
    ) -> Result<u64, Errno> {
        let kept = old.start..old.start + size(old).min(new_size);
        let new = match destination {
            Destination::InPlace => return Err(Errno::ENOMEM),
            Destination::At(start) => self.place(Request {
                zone,
                placement: Placement::Replacing(start),
                size: new_size,
            })?,
            // With room above it, what has grown once can grow again without another copy.
            Destination::Anywhere => [new_size.saturating_mul(2), new_size]
                .into_iter()
                .find_map(|wanted| self.highest_gap(zone, wanted, u64::MAX))
                .map(|gap| gap.start..gap.start + new_size)
                .ok_or(Errno::ENOMEM)?,
        };
        if !intersect(&new, old).is_empty() {
            return Err(Errno::EINVAL);
        }
        if zone == Zone::Public {
            self.pager.move_public(kept.clone(), new.clone())?;
        }
        self.write_back(&kept);
        self.forget(&new, super::spares::Fate::Emptied);
        let moved =
            Region { backing: region.backing.moved(old.start, new.start), ..region.clone() };
        self.record(new.clone(), moved.clone());
        self.copy_pages(&kept, new.start, self.clean_rights(&new, &moved));
        self.settle(new.clone());
        Ok(new.start)
    }

    fn copy_pages(&mut self, from: &Range<u64>, to: u64, rights: Prot) {
        for (run, _) in pieces(&self.pages, from).into_iter().filter(|(_, page)| page.current) {
            self.set_rights(&run, |rights| rights | Prot::READ);
            let mut kept_from = run.start;
            self.in_stages(run, |memory, stage, buffer| {
                memory.pager.load(stage.start, buffer);
                let start = to + (stage.start - from.start);
                memory.install(start..start + size(&stage), rights, Some(buffer));
                if stage.end - kept_from >= MOST_BYTES_TWICE && memory.grows_on_demand() {
                    memory.take_away(&(core::mem::replace(&mut kept_from, stage.end)..stage.end));
                }
                true
            });
        }
    }
}
