//! Changes to the map: `mmap`, `munmap`, `mprotect`, `brk` and the stack.

use super::spares::Fate;
use super::{Backing, Label, Marks, Memory, Pager, Prot, Region, Zone, intersect, page_ceil, size};
use core::ops::Range;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// Linux keeps mappings this far below a stack, so that an overflow faults.
const STACK_GAP: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// At the hint if that is free.
    Near(u64),
    /// For MAP_32BIT.
    Below(u64),
    Replacing(u64),
    Exactly(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub zone: Zone,
    pub placement: Placement,
    /// Whole pages.
    pub size: u64,
}

impl<P: Pager + ?Sized> Memory<P> {
    /// Chooses where a mapping goes. Nothing changes until [`Self::map`].
    pub fn place(&self, request: Request) -> Result<Range<u64>, Errno> {
        let at = |start: u64| {
            let range = start..start.checked_add(request.size)?;
            (self.zone_of(&range) == Some(request.zone)).then_some(range)
        };
        let range = match request.placement {
            Placement::Near(hint) => at(hint)
                .filter(|range| self.is_free(range))
                .or_else(|| self.highest_gap(request.zone, request.size, u64::MAX)),
            Placement::Below(end) => self.highest_gap(request.zone, request.size, end),
            Placement::Replacing(start) | Placement::Exactly(start) => at(start),
        };
        let range = range.ok_or(Errno::ENOMEM)?;
        if matches!(request.placement, Placement::Exactly(_)) && !self.is_free(&range) {
            return Err(Errno::EEXIST);
        }
        if request.zone != Zone::Translator {
            self.check_limit(self.regions.gaps(&range).map(|gap| size(&gap)).sum())?;
        }
        Ok(range)
    }

    /// Makes a mapping in place of whatever is in `range`. A public one is already the host's.
    pub fn map(&mut self, range: Range<u64>, region: Region) {
        self.forget(&range, Fate::Emptied);
        self.record(range.clone(), region);
        self.settle(range);
    }

    /// Maps one page at `start`, which begins with `bytes`.
    pub fn map_holding(&mut self, start: u64, region: Region, bytes: &[u8]) {
        let page = start..start + PAGE_SIZE;
        let rights = self.clean_rights(&page, &region);
        self.map(page.clone(), region);
        self.in_stages(page, |memory, page, buffer| {
            buffer.fill(0);
            buffer[..bytes.len()].copy_from_slice(bytes);
            memory.install(page, rights, Some(buffer));
            true
        });
    }

    /// Unmaps the part of `range` that lies in `zone`.
    pub fn unmap(&mut self, zone: Zone, range: Range<u64>) {
        let range = intersect(&range, &self.bounds(zone));
        if range.is_empty() || !self.regions.overlaps(&range) {
            return;
        }
        self.forget(&range, Fate::Unmapped);
        match zone {
            Zone::Public => self.pager.unmap_public(range),
            _ => self.settle(range),
        }
    }

    /// The record of `mlock`. It changes nothing about the pages.
    pub fn set_locked(&mut self, range: Range<u64>, is_locked: bool) {
        for zone in [Zone::Program, Zone::Public] {
            let own = intersect(&range, &self.bounds(zone));
            self.mark(own, Marks::LOCKED, is_locked).expect("any mapping can have this mark");
        }
    }

    /// Unmaps everything, for `execve`.
    pub fn clear(&mut self) {
        for zone in [Zone::Program, Zone::Translator, Zone::Public] {
            self.unmap(zone, 0..u64::MAX);
        }
        self.limit_spares(0);
        (self.has_shared_copies, self.has_leases, self.locks_future) = (false, false, false);
        self.aliases = Default::default();
        self.tally = Default::default();
    }

    /// As on Linux, the part before a hole or a refusal is changed.
    pub fn protect(&mut self, range: Range<u64>, prot: Prot) -> Result<(), Errno> {
        let mut next = range.start;
        for (piece, region) in self.regions_in(&range) {
            if piece.start != next {
                break;
            }
            let shared_file = region.backing.file().filter(|_| region.backing.is_shared());
            if prot.contains(Prot::WRITE)
                && shared_file.is_some_and(|shared| !shared.file.identity().writable)
            {
                return Err(Errno::EACCES);
            }
            self.check_data_limit(&piece, &region.clone().with_prot(prot))?;
            if let Backing::Public(_) = region.backing {
                let would_leak = !region.is_shared() && self.has_secrets() && !prot.is_empty();
                if prot.contains(Prot::EXEC) || would_leak {
                    return Err(Errno::EACCES);
                }
                self.reopen_public(&piece);
                self.pager.protect_public(piece.clone(), prot)?;
            }
            let region = region.with_prot(prot);
            // To lose a page would discard its code, which the translator may just have begun to watch.
            if matches!(region.backing, Backing::Leased(_)) && !prot.is_empty() {
                self.return_pages(&piece, true);
            } else {
                self.write_back(&piece);
                self.apply_rights(&piece, &region);
            }
            self.regions.insert(piece.clone(), region.clone());
            next = piece.end;
            self.anticipate_growth(&piece, &region);
            self.settle(piece);
        }
        if next == range.end { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    /// MADV_DONTNEED: the pages go, and come back as zeros or as the file has them.
    pub fn discard(&mut self, range: Range<u64>) {
        for (piece, region) in self.regions_in(&range) {
            if region.marks.contains(Marks::PRIVATE) {
                self.pager.discard_public(piece);
            } else if !matches!(region.backing, Backing::Public(_) | Backing::SharedCopy(None)) {
                if region.prot.contains(Prot::EXEC) {
                    self.pager.retranslate(piece.clone());
                }
                self.write_back(&piece);
                self.release(&piece, Fate::Emptied);
                self.settle(piece);
            }
        }
    }

    /// Makes zeros of shared memory that has no file, for MADV_REMOVE.
    pub fn erase(&mut self, range: Range<u64>) {
        self.pager.retranslate(range.clone());
        self.release(&range, Fate::Emptied);
        self.settle(range);
    }

    /// Maps the first thread's stack below `top`, and keeps `room` bytes for it to grow into.
    pub fn map_stack(&mut self, top: u64, stack_size: u64, room: u64, prot: Prot) {
        self.mapping_ceiling = top - room.max(stack_size) - STACK_GAP;
        let backing = Backing::Zeros(Some(Label::Stack));
        self.map(top - stack_size..top, Region::new(prot, backing));
    }

    /// Extends the stack below `top` after RLIMIT_STACK has risen, as far as there is room.
    pub fn grow_stack(&mut self, top: u64, stack_size: u64) {
        let Some((stack, region)) = self.region(top - 1) else { return };
        let bottom = top.saturating_sub(stack_size).max(self.mapping_ceiling + STACK_GAP);
        let (more, region) = (bottom..stack.start, region.clone());
        if !more.is_empty() && self.is_free(&more) {
            self.map(more, region);
        }
    }

    /// Extends a mapping that was made with MAP_GROWSDOWN to an address below it, if Linux would.
    pub(super) fn grow_down(&mut self, address: u64) -> bool {
        let grown = self.growth_to(address);
        grown.map(|(more, region)| self.map(more, region)).is_some()
    }

    pub(super) fn growth_to(&self, address: u64) -> Option<(Range<u64>, Region)> {
        let (page, bounds) = (super::page_floor(address), self.bounds(Zone::Program));
        bounds.contains(&page).then_some(())?;
        let (above, region) = self.regions.overlapping(page..bounds.end).next()?;
        let is_in_the_way = |(range, it): (&Range<u64>, &Region)| {
            range.end > page || !it.prot.is_empty() && !it.marks.contains(Marks::GROWS_DOWN)
        };
        let near = page.saturating_sub(STACK_GAP)..above.start;
        let may_grow = region.marks.contains(Marks::GROWS_DOWN)
            && page < above.start
            && above.end - page <= self.stack_limit
            && !self.regions.overlapping(near).any(is_in_the_way)
            && self.check_limit(above.start - page).is_ok();
        may_grow.then(|| (page..above.start, region.clone()))
    }

    /// Whether private memory must stay inside the enclave.
    pub fn has_secrets(&self) -> bool {
        self.config.manifest.size() != 0
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped_bytes
    }

    pub fn start_heap(&mut self, start: u64) {
        self.heap = start..start;
    }

    /// `brk`: gives the new end of the heap, or the old one if it cannot move.
    pub fn set_heap_end(&mut self, end: u64) -> u64 {
        let (Some(old_top), Some(top)) = (page_ceil(self.heap.end), page_ceil(end)) else {
            return self.heap.end;
        };
        if end < self.heap.start || top >= self.mapping_ceiling {
            return self.heap.end;
        }
        if top > old_top {
            let mut more = Region::new(Prot::READ_WRITE, Backing::Zeros(Some(Label::Heap)));
            more.marks.set(Marks::LOCKED, self.locks_future);
            if !self.is_free(&(old_top..top + PAGE_SIZE))
                || self.check_limit(top - old_top).is_err()
                || self.check_data_limit(&(old_top..top), &more).is_err()
            {
                return self.heap.end;
            }
            self.map(old_top..top, more);
        } else if self.has_mark(&(top..old_top), Marks::SEALED) {
            return self.heap.end;
        } else {
            self.unmap(Zone::Program, top..old_top);
        }
        self.heap.end = end;
        end
    }

    pub(super) fn is_free(&self, range: &Range<u64>) -> bool {
        !self.regions.overlaps(range)
    }

    pub(crate) fn check_limit(&self, more: u64) -> Result<(), Errno> {
        let fits = self.mapped_bytes.saturating_add(more) <= self.address_space_limit;
        if fits { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    /// ENOMEM if `region` at `range`, in place of what is there, would exceed RLIMIT_DATA.
    pub fn check_data_limit(&self, range: &Range<u64>, region: &Region) -> Result<(), Errno> {
        if self.data_limit == u64::MAX || self.zone_of(range) != Some(Zone::Program) {
            return Ok(());
        }
        self.check_more_data(size(range) - self.data_bytes(range), region)
    }

    pub(super) fn check_more_data(&self, more: u64, like: &Region) -> Result<(), Errno> {
        let is_limited = self.data_limit != u64::MAX && more != 0 && is_data(like);
        let total = || self.data_bytes(&self.bounds(Zone::Program)).saturating_add(more);
        if is_limited && total() > self.data_limit { Err(Errno::ENOMEM) } else { Ok(()) }
    }

    fn data_bytes(&self, range: &Range<u64>) -> u64 {
        let data = self.regions.overlapping(range).filter(|(_, region)| is_data(region));
        data.map(|(piece, _)| size(&intersect(piece, range))).sum()
    }

    pub(super) fn highest_gap(&self, zone: Zone, wanted: u64, end: u64) -> Option<Range<u64>> {
        let within = match zone {
            Zone::Program => self.config.program.start..self.mapping_ceiling,
            Zone::Translator => self.config.translator_heap.range(),
            Zone::Public => self.bounds(zone),
        };
        let mut places =
            self.free.fitting(intersect(&within, &(0..end)), wanted).filter_map(|gap| {
                let grows = self.has_mark(&(gap.end..gap.end + 1), Marks::GROWS_DOWN);
                let end = gap.end.checked_sub(if grows { STACK_GAP } else { 0 })?;
                Some(end.checked_sub(wanted).filter(|start| *start >= gap.start)?..end)
            });
        // Another thread may be at work for a long time on the pages that it has just unmapped.
        let highest = places.next()?;
        [highest.clone()]
            .into_iter()
            .chain(places)
            .find(|it| !self.pager.is_changing(it))
            .or(Some(highest))
    }

    /// Enters a region in free space.
    pub(super) fn record(&mut self, range: Range<u64>, region: Region) {
        if self.zone_of(&range) != Some(Zone::Translator) {
            self.mapped_bytes += size(&range);
        }
        self.has_shared_copies |= region.backing.written_back_to().is_some();
        self.has_leases |= matches!(region.backing, Backing::Leased(_));
        self.free.remove(range.clone());
        self.regions.insert(range, region);
    }

    /// Takes `range` out of the map, and its contents out of the pages.
    pub(super) fn forget(&mut self, range: &Range<u64>, fate: Fate) {
        self.write_back(range);
        self.release(range, fate);
        self.aliases.closed.remove(range.clone());
        if self.zone_of(range) != Some(Zone::Translator) {
            let mapped = self.regions.overlapping(range).map(|(r, _)| size(&intersect(r, range)));
            self.mapped_bytes -= mapped.sum::<u64>();
        }
        self.regions.remove(range.clone());
        self.free.insert(range.clone());
    }
}

/// Whether RLIMIT_DATA counts it.
pub(super) fn is_data(region: &Region) -> bool {
    region.granted().contains(Prot::WRITE) && !region.is_shared() && !is_stack(region)
}

pub fn is_stack(region: &Region) -> bool {
    region.backing == Backing::Zeros(Some(Label::Stack)) || region.marks.contains(Marks::GROWS_DOWN)
}
