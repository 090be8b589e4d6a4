//! Keeps the pages in step with the map.

use super::spares::Fate;
use super::{
    Access, Backing, Memory, Pager, Prot, Region, Zone, intersect, page_ceil, page_floor, pieces,
    size,
};
use alloc::vec::Vec;
use core::{mem, ops::Range};
use ratel_sgx_arch::PAGE_SIZE;

/// A second fault in a block of this size brings in all of it, and more when it continues a run of
/// pages.
const MIN_BATCH: u64 = 64 << 10;
const MAX_BATCH: u64 = 1 << 20;

/// Such a mapping of a file is likely a library's, whose pages are used together.
const SMALL_FILE: u64 = 8 << 20;

/// A program that keeps faulting on the same few guard pages does not pay for their removal.
const MOST_WILD_TOUCHES: usize = 64;

/// File contents move in pieces of this size.
const STAGING_SIZE: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Page {
    /// What the EPCM allows on SGX2, and the host's page tables on SGX1.
    pub rights: Prot,
    /// Whether the page holds its mapping's contents, rather than the host's or an earlier one's.
    pub current: bool,
}

impl Page {
    pub fn stale(rights: Prot) -> Self {
        Self { rights, current: false }
    }
}

/// Why an access must fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    Unmapped,
    Forbidden,
    /// The page lies past the end of the mapped file.
    BeyondFile,
    /// See [`Backing::Withheld`].
    Withheld,
    /// It need not fault, but another mapping may have the page. A lease is asked for with the map
    /// unlocked.
    NeedsLease,
}

impl Region {
    pub(super) fn allows(&self, access: Access) -> bool {
        match access {
            // x86 has no page that can be written or run but not read.
            Access::Read => !self.prot.is_empty(),
            Access::Write => self.prot.contains(Prot::WRITE),
        }
    }
}

impl<P: Pager + ?Sized> Memory<P> {
    /// How many bytes from the start of `range` the map allows this access to.
    pub fn accessible(&self, range: &Range<u64>, access: Access) -> u64 {
        let mut end = range.start;
        while end < range.end {
            match self.regions.get_key_value(&end) {
                Some((mapped, region)) if region.allows(access) || region.is_watched() => {
                    end = mapped.end
                }
                None if let Some((more, region)) = self.growth_to(end)
                    && region.allows(access) =>
                {
                    end = more.end
                }
                _ => break,
            }
        }
        end.min(range.end) - range.start
    }

    /// Makes the pages of `range` ready for an access, or says where and why it must fault.
    pub fn prepare(&mut self, range: Range<u64>, access: Access) -> Result<(), (u64, Violation)> {
        self.pager.finish_changes(&range);
        let mut address = range.start;
        while address < range.end {
            let Some((mapped, region)) = self.region(address) else {
                self.grow_down(address).then_some(()).ok_or((address, Violation::Unmapped))?;
                continue;
            };
            if !region.allows(access) {
                return Err((address, Violation::Forbidden));
            }
            match region.backing {
                Backing::Withheld => return Err((address, Violation::Withheld)),
                Backing::Public(_) => {
                    let rest = address..mapped.end.min(range.end);
                    match self.aliases.closed.overlapping(&rest).next() {
                        Some(closed) if access == Access::Write => {
                            return Err((closed.start.max(address), Violation::NeedsLease));
                        }
                        _ => address = mapped.end,
                    }
                    continue;
                }
                _ if self.takes_turns(region) => {
                    let held =
                        self.held_until(address, access).ok_or((address, Violation::NeedsLease))?;
                    address = held.min(mapped.end);
                    continue;
                }
                _ => {}
            }
            match self.pages.get_key_value(&address) {
                Some((run, page)) if page.current => {
                    let end = run.end.min(mapped.end);
                    if access == Access::Write && !page.rights.contains(Prot::WRITE) {
                        // The first write to a page that is to be written back.
                        let last = page_ceil(range.end).map_or(end, |last| last.min(end));
                        self.set_rights(&(page_floor(address)..last), |_| Prot::READ_WRITE);
                    }
                    address = end;
                }
                _ => {
                    let batch =
                        intersect(&self.batch_around(address, range.end, mapped, region), mapped);
                    self.fill(&batch, &region.clone());
                    if !self.is_current(address) {
                        return Err((address, Violation::BeyondFile));
                    }
                }
            }
        }
        Ok(())
    }

    /// The same, for advice. Shared memory stays where it is.
    pub fn populate(&mut self, mut range: Range<u64>, access: Access) -> Result<(), Violation> {
        loop {
            match self.prepare(range.clone(), access) {
                Err((at, Violation::NeedsLease)) => {
                    range.start = self.region(at).map_or(range.end, |it| it.0.end.min(range.end))
                }
                outcome => return outcome.map_err(|(_, violation)| violation),
            }
        }
    }

    /// Whether the pages at both ends of `range` already allow this access.
    pub fn is_ready(&self, range: &Range<u64>, access: Access) -> bool {
        let needed = if access == Access::Write { Prot::WRITE } else { Prot::READ };
        let allows = |page: &Page| page.current && page.rights.contains(needed);
        [range.start, range.end - 1].iter().all(|at| self.pages.get(at).is_some_and(allows))
    }

    /// The parts of `range` whose pages have been brought in.
    pub fn current_parts(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        pieces(&self.pages, range).into_iter().filter(|it| it.1.current).map(|it| it.0).collect()
    }

    pub fn is_current(&self, address: u64) -> bool {
        self.pages.get(&address).is_some_and(|page| page.current)
    }

    /// After a fault that ends in a signal. The driver has added a page there all the same, and only
    /// the enclave can have that removed.
    pub fn note_wild_touch(&mut self, address: u64) {
        let (page, managed) =
            (page_floor(address), self.config.program.start..self.config.translator_heap.end);
        if self.grows_on_demand() && managed.contains(&page) && !self.wild_touches.contains(&page) {
            self.wild_touches.push_back(page);
        }
        if self.wild_touches.len() > MOST_WILD_TOUCHES
            && let Some(oldest) =
                self.wild_touches.pop_front().filter(|it| !self.pages.contains_key(it))
        {
            self.pager.add(oldest..oldest + PAGE_SIZE, Prot::NONE, None);
            self.pager.remove(oldest..oldest + PAGE_SIZE);
        }
    }

    /// The pages to bring in for an access that starts on a missing one and ends at `end`.
    fn batch_around(
        &self,
        address: u64,
        end: u64,
        mapped: &Range<u64>,
        region: &Region,
    ) -> Range<u64> {
        let (page, start) = (page_floor(address), address & !(MIN_BATCH - 1));
        let end = end.min(start + (1 << 40));
        let near = start.min(page - PAGE_SIZE)..(start + MIN_BATCH).max(page + 2 * PAGE_SIZE);
        let is_library = region.backing.file().is_some()
            && (region.prot.contains(Prot::EXEC) || size(mapped) <= SMALL_FILE);
        if !is_library && !self.pages.overlapping(&near).any(|(_, page)| page.current) {
            return page..end.next_multiple_of(PAGE_SIZE);
        }
        let end = end.next_multiple_of(MIN_BATCH);
        // A run that has grown this way will likely go on: a quarter more wastes little.
        let more = |neighbour: u64| {
            let run = self.pages.get_key_value(&neighbour).filter(|(_, page)| page.current);
            run.map_or(0, |(run, _)| (size(run) / 4).min(MAX_BATCH) & !(MIN_BATCH - 1))
        };
        start.saturating_sub(more(page + PAGE_SIZE))..end + more(page - PAGE_SIZE)
    }

    /// An allocator that opens a few pages at the end of those in use is about to touch them.
    pub(super) fn anticipate_growth(&mut self, range: &Range<u64>, region: &Region) {
        let goes_on = |(whole, _): (&Range<u64>, _)| whole.start < range.start;
        if region.is_plain()
            && size(range) <= MIN_BATCH
            && self.region(range.start).is_some_and(goes_on)
            && self.is_current(range.start - 1)
        {
            self.fill(range, region);
        }
    }

    /// Does what cannot wait for a fault, after the map has changed in `range`.
    pub(super) fn settle(&mut self, range: Range<u64>) {
        self.settle_spares(&range);
        // The translator commits what it is about to use. On SGX1 the host could hide a fault, and
        // so show the program zeros in place of a file.
        if self.in_translator(&range) || !self.grows_on_demand() {
            for (piece, region) in self.regions_in(&range) {
                let has_pages = !matches!(region.backing, Backing::Public(_) | Backing::Withheld);
                if !region.prot.is_empty() && has_pages && !self.can_wait(&piece, &region) {
                    self.fill(&piece, &region);
                }
            }
            self.close_stale(range);
        }
    }

    /// The translator maps whole files to read their headers.
    fn can_wait(&self, range: &Range<u64>, region: &Region) -> bool {
        let is_view = region.prot == Prot::READ && region.backing.file().is_some();
        is_view && self.grows_on_demand() && self.pages.overlapping(range).all(|it| it.1.current)
    }

    /// Gives the pages of `range` that are not current the contents of `region`, as far as its
    /// file reaches.
    pub(super) fn fill(&mut self, range: &Range<u64>, region: &Region) {
        let rights = self.clean_rights(range, region);
        for run in self.not_current(range) {
            let Some(source) = region.backing.file() else {
                self.install(run, rights, None);
                continue;
            };
            self.in_stages(run, |memory, stage, buffer| {
                let filled = source.file.read(source.offset_of(stage.start), buffer);
                memory.install(stage.start..stage.start + filled as u64, rights, Some(buffer));
                filled == buffer.len()
            });
        }
    }

    /// Calls `step` on each piece of `range` with a buffer of its size, while it returns true.
    pub(super) fn in_stages(
        &mut self,
        range: Range<u64>,
        mut step: impl FnMut(&mut Self, Range<u64>, &mut [u8]) -> bool,
    ) {
        let mut staging = mem::take(&mut self.staging);
        staging.resize((STAGING_SIZE + PAGE_SIZE) as usize, 0);
        // EACCEPTCOPY copies from whole pages.
        let padding = staging.as_ptr().align_offset(PAGE_SIZE as usize);
        for start in range.clone().step_by(STAGING_SIZE as usize) {
            let stage = start..range.end.min(start + STAGING_SIZE);
            let buffer = &mut staging[padding..][..size(&stage) as usize];
            if !step(self, stage, buffer) {
                break;
            }
        }
        self.staging = staging;
    }

    /// Makes the pages of `range` current, with the start of `contents` or with zeros.
    pub(super) fn install(&mut self, range: Range<u64>, rights: Prot, contents: Option<&[u8]>) {
        if range.is_empty() {
            return;
        }
        self.count_arrival(&range);
        let part = |of: &Range<u64>| {
            contents.map(|all| &all[(of.start - range.start) as usize..][..size(of) as usize])
        };
        self.take_spares(&range);
        let absent = Vec::from_iter(self.pages.gaps(&range));
        for (run, page) in pieces(&self.pages, &range) {
            self.set_rights(&run, |rights| rights | Prot::READ_WRITE);
            self.pager.store(run.clone(), part(&run));
            let rights = if self.in_translator(&run) { page.rights | rights } else { rights };
            self.set_rights(&run, |_| rights);
            self.pages.insert(run, Page { rights, current: true });
        }
        for run in absent {
            self.pager.add(run.clone(), rights, part(&run));
            self.pages.insert(run, Page { rights, current: true });
        }
    }

    /// Ends the contents of `range`. Most of the program's pages go back on SGX2; others await
    /// reuse.
    pub(super) fn release(&mut self, range: &Range<u64>, fate: Fate) {
        self.pager.finish_changes(range);
        self.count_departure(range);
        if self.grows_on_demand() && !self.in_translator(range) {
            self.retire(range, fate);
        } else {
            for (run, page) in pieces(&self.pages, range) {
                if !self.is_translators_code(&run) {
                    self.pages.insert(run, Page::stale(page.rights));
                }
            }
        }
    }

    /// Makes the program fault on the pages of `range` that hold nothing of its own.
    pub(super) fn close_stale(&mut self, range: Range<u64>) {
        let below_translator = self.config.program.start..self.config.code_cache.start;
        for (run, page) in pieces(&self.pages, &intersect(&range, &below_translator)) {
            if !page.current {
                self.set_rights(&run, |_| Prot::NONE);
            }
        }
    }

    /// Gives the current pages of `range` the rights that `region` now has.
    pub(super) fn apply_rights(&mut self, range: &Range<u64>, region: &Region) {
        self.pager.finish_changes(range);
        let wanted = self.clean_rights(range, region);
        // Narrowing costs an exit, and the translator is trusted: its own pages only widen.
        let kept = if self.in_translator(range) { Prot::all() } else { Prot::NONE };
        for (run, page) in pieces(&self.pages, range) {
            if page.current {
                self.set_rights(&run, |rights| rights & kept | wanted);
            }
        }
    }

    pub(super) fn set_rights(&mut self, range: &Range<u64>, change: impl Fn(Prot) -> Prot) {
        for (run, page) in pieces(&self.pages, range) {
            let rights = change(page.rights);
            if rights != page.rights && !self.is_translators_code(&run) {
                self.pager.set_rights(run.clone(), page.rights, rights);
                self.pages.insert(run, Page { rights, ..page });
            }
        }
    }

    /// The rights of a page of `region` that has not been written since it was filled.
    pub(super) fn clean_rights(&self, range: &Range<u64>, region: &Region) -> Prot {
        if region.prot.is_empty() {
            Prot::NONE
        } else if self.in_translator(range) {
            region.prot | Prot::READ_WRITE
        } else if region.backing.written_back_to().is_some() {
            // The fault on the first write tells which pages to write back.
            Prot::READ
        } else {
            // Only translated code runs, so the program's own pages are never executable.
            region.prot & Prot::WRITE | Prot::READ
        }
    }

    fn not_current(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let stale = pieces(&self.pages, range).into_iter().filter(|(_, page)| !page.current);
        stale.map(|(run, _)| run).chain(self.pages.gaps(range)).collect()
    }

    fn in_translator(&self, range: &Range<u64>) -> bool {
        self.bounds(Zone::Translator).contains(&range.start)
    }
}
