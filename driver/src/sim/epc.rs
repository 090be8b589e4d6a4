//! Enclave memory: the EPCM and the host's page tables, kept as runs of equal pages. The real
//! mapping never has more protection bits than both allow.

use std::cell::Cell;
use std::ops::Range;
use std::{io, ptr};

use rangemap::{RangeMap, RangeSet};
use ratel_sgx_arch::secinfo::{MODIFIED, PENDING, R, REG, W, X};
use ratel_sgx_arch::{PAGE_SIZE, page_fault};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::fault::Fault;
use super::guards::OpenKey;
use super::stop;
use crate::confine::keys::Key;
use crate::mapping::{Buffer, Elrange, length};
use crate::signals::ENCLU;

/// SECINFO's rights have the values of `PROT_READ`, `PROT_WRITE` and `PROT_EXEC`.
pub const RIGHTS: u64 = R | W | X;
pub const PAGE_TYPE: u64 = 0xff00;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Page {
    /// The EPCM entry, as SECINFO.FLAGS; 0 for an absent page.
    pub epcm: u64,
    /// The most that the driver lets the host map.
    pub max_prot: u64,
    /// The protection of the host's mapping of the device, if there is one.
    pub mapped: Option<u64>,
    /// The page is never really executable, so that its ENCLU raises #PF. A hypervisor intercepts
    /// #UD, which then costs several times as much.
    pub traps_fetches: bool,
    /// The page tables still lead to a page that has been removed, so the driver hears of no touch.
    pub is_stale: bool,
}

impl Page {
    pub fn is_present(self) -> bool {
        self.epcm != 0
    }

    pub fn page_type(self) -> u64 {
        self.epcm & PAGE_TYPE
    }

    /// Whether no EACCEPT is needed before the page can be used.
    pub fn is_settled(self) -> bool {
        self.epcm & (PENDING | MODIFIED) == 0
    }

    /// The page after EAUG.
    pub fn augmented(self) -> Self {
        Self { epcm: REG | R | W | PENDING, max_prot: RIGHTS, ..self }
    }

    fn page_table_rights(self) -> u64 {
        // At each fault, the driver refuses a mapping that exceeds the page's `max_prot`.
        let allowed = |&mapped: &u64| self.is_present() && mapped & !self.max_prot == 0;
        self.mapped.filter(allowed).map_or(0, as_x86_grants)
    }

    fn epcm_rights(self) -> u64 {
        if self.page_type() == REG && self.is_settled() { self.epcm & RIGHTS } else { 0 }
    }

    fn rights(self) -> u64 {
        as_x86_grants(self.page_table_rights() & self.epcm_rights())
    }

    pub fn is_accessible(self) -> bool {
        self.protection() != 0
    }

    /// That of the real mapping.
    fn protection(self) -> u64 {
        self.rights() & !if self.traps_fetches { X } else { 0 }
    }
}

/// Whether a page holds nothing but INT3, and an ENCLU at its end.
pub fn has_lone_enclu(page: &[u8]) -> bool {
    page.strip_suffix(&ENCLU).is_some_and(|rest| rest.iter().all(|byte| *byte == 0xcc))
}

/// Page tables cannot deny reading a page that they allow otherwise.
fn as_x86_grants(rights: u64) -> u64 {
    if rights == 0 { 0 } else { rights | R }
}

pub fn page_of(address: u64) -> Range<u64> {
    let start = address & !(PAGE_SIZE - 1);
    start..start.saturating_add(PAGE_SIZE)
}

const HUGE_PAGE: u64 = 2 << 20;
/// A larger range may well never be written.
const POPULATED: Range<u64> = 4 * PAGE_SIZE..64 << 20;
const RECENT_PAGES: usize = 31;

pub struct Epc {
    pub elrange: Elrange,
    pages: RangeMap<u64, Page>,
    /// By page number: a page, the end of its run, and its state. Every entry and exit looks up the
    /// same few. Any change empties this.
    recent: [Cell<Option<(u64, u64, Page)>>; RECENT_PAGES],
    key: Option<Key>,
    /// Whether the driver answers a touch of an absent page with EAUG.
    pub can_grow: bool,
    /// How many pages it has added that way.
    pub augmented: u64,
    /// Grows whenever a real protection changes.
    pub generation: u64,
    /// The pages that are mapped from a file, after a handover.
    pub in_file: RangeSet<u64>,
    /// See [`Self::back`].
    backed: RangeSet<u64>,
}

impl Epc {
    pub fn new(elrange: Elrange, key: Option<Key>) -> io::Result<Self> {
        if key.is_some() && !elrange.mappable().is_empty() {
            elrange.protect_under(key, &elrange.mappable(), libc::PROT_NONE)?;
        }
        let pages = RangeMap::from_iter([(elrange.range().clone(), Page::default())]);
        let recent = Default::default();
        let (in_file, backed, augmented, generation) = Default::default();
        let mut epc = Self {
            elrange,
            pages,
            recent,
            key,
            can_grow: false,
            augmented,
            generation,
            in_file,
            backed,
        };
        // Linux joins neighbouring mappings only if they share the bookkeeping that their first
        // write creates. One write before the range is ever split gives all its parts the same.
        // A limit on writable memory may forbid that, which only costs mappings.
        let all = epc.elrange.mappable();
        let _ = epc.elrange.advise(&all, libc::MADV_NOHUGEPAGE);
        if epc.elrange.protect(&all, (R | W) as i32).is_ok() {
            let _open_key = OpenKey::new();
            // SAFETY: the byte is the enclave's, and has just been made writable.
            unsafe { (all.start as *mut u8).write_volatile(0) };
            epc.protect(&all, 0);
            epc.discard(&all);
        }
        Ok(epc)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.elrange.range().contains(&address)
    }

    pub fn page(&self, address: u64) -> Page {
        self.look_up(address).map(|(_, page)| page).unwrap_or_default()
    }

    /// The end of the run at `address`, and its state.
    fn look_up(&self, address: u64) -> Option<(u64, Page)> {
        let number = address / PAGE_SIZE;
        let recent = &self.recent[number as usize % RECENT_PAGES];
        if recent.get().is_none_or(|(known, ..)| known != number) {
            let found = self.pages.get_key_value(&address);
            recent.set(found.map(|(run, page)| (number, run.end, *page)));
        }
        recent.get().map(|(_, end, page)| (end, page))
    }

    fn insert(&mut self, run: Range<u64>, page: Page) {
        self.recent = Default::default();
        self.pages.insert(run, page);
    }

    /// The runs of equal pages that make up `range`.
    pub fn runs(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, Page)> {
        let runs = self.pages.overlapping(range);
        runs.map(|(run, &page)| (run.start.max(range.start)..run.end.min(range.end), page))
    }

    /// Where the run of pages equal to that at `address` ends.
    pub fn run_end(&self, address: u64) -> u64 {
        self.look_up(address).map_or(address, |(end, _)| end)
    }

    /// The start of `range`, as far as a leaf finds its pages equal. It takes an absent page for one
    /// that the driver has just added.
    pub fn run_alike(&self, range: Range<u64>) -> Range<u64> {
        let as_found =
            |page: Page| if page.is_present() || !self.can_grow { page } else { page.augmented() };
        let first = as_found(self.page(range.start));
        let last = self.runs(&range).take_while(|(_, page)| as_found(*page) == first).last();
        range.start..last.map_or(range.start, |(run, _)| run.end)
    }

    /// Has the kernel back these inaccessible pages, and those near them, in one step. A fault for
    /// each would take longer than all the rest of building an enclave.
    pub fn back(&mut self, pages: Range<u64>) {
        let mappable = self.elrange.mappable();
        let blocks = pages.start / HUGE_PAGE * HUGE_PAGE..pages.end.next_multiple_of(HUGE_PAGE);
        for blocks in Vec::from_iter(self.backed.gaps(&blocks)) {
            let is_closed = self.runs(&blocks).all(|(_, page)| !page.is_accessible());
            if is_closed
                && mappable.start <= blocks.start
                && blocks.end <= mappable.end
                && self.elrange.protect(&blocks, (R | W) as i32).is_ok()
            {
                // Small pages will do too. Later ones are always small, as hardware's are.
                let _ = self.elrange.advise(&blocks, libc::MADV_HUGEPAGE);
                for block in blocks.clone().step_by(HUGE_PAGE as usize) {
                    let _ = self.elrange.advise(&page_of(block), libc::MADV_POPULATE_WRITE);
                }
                let _ = self.elrange.advise(&blocks, libc::MADV_NOHUGEPAGE);
                self.protect(&blocks, 0);
            }
            self.backed.insert(blocks);
        }
    }

    pub fn update(&mut self, range: &Range<u64>, change: impl Fn(Page) -> Page) {
        let mut changes: Vec<(Range<u64>, u64)> = Vec::new();
        for (run, old) in self.runs(range).collect::<Vec<_>>() {
            let new = change(old);
            self.insert(run.clone(), new);
            match changes.last_mut() {
                Some((last, protection))
                    if last.end == run.start && *protection == new.protection() =>
                {
                    last.end = run.end;
                }
                _ if new.protection() != old.protection() => changes.push((run, new.protection())),
                _ => {}
            }
        }
        for (run, protection) in changes {
            self.generation += 1;
            self.protect(&run, protection);
        }
    }

    /// Takes an access through the page tables, with the driver's help for an absent page.
    pub fn walk(&mut self, address: u64, access: u64) -> Result<Page, Fault> {
        let mut page = self.page(address);
        // Linux asks the driver for a fetch from any mapping that can be read.
        let needed = if access == W { W } else { R };
        let invited = page.mapped.is_some_and(|mapped| as_x86_grants(mapped) & needed != 0);
        if page.is_stale && invited {
            return Err(Fault::epcm(address, access));
        } else if !page.is_present() && self.can_grow && invited {
            page = page.augmented();
            self.insert(page_of(address), page);
            self.augmented += 1;
        }
        match page.page_table_rights() {
            0 => Err(Fault::page(address, access, 0)),
            rights if rights & access == 0 => {
                Err(Fault::page(address, access, page_fault::PRESENT))
            }
            _ => Ok(page),
        }
    }

    /// Takes an access through the page tables and the EPCM.
    pub fn check(&mut self, address: u64, access: u64) -> Result<(), Fault> {
        let allowed = self.walk(address, access)?.epcm_rights() & access != 0;
        if allowed { Ok(()) } else { Err(Fault::epcm(address, access)) }
    }

    /// For when something other than an ENCLU is to run on the page.
    pub fn stop_trapping_fetches(&mut self, address: u64) {
        self.update(&page_of(address), |page| Page { traps_fetches: false, ..page });
    }

    /// Reads as much of the code at `address` as is executable.
    pub fn fetch<'a>(&self, _key: &OpenKey, address: u64, buffer: &'a mut [u8]) -> &'a [u8] {
        let (wanted, mut end) = (address.saturating_add(buffer.len() as u64), address);
        while end < wanted
            && self.elrange.mappable().contains(&end)
            && let Some((run_end, page)) = self.look_up(end)
            && page.rights() & X != 0
        {
            end = run_end.min(wanted);
        }
        let code = &mut buffer[..(end - address) as usize];
        if !code.is_empty() {
            // SAFETY: what is executable is really readable, and the key is open.
            unsafe { ptr::copy_nonoverlapping(address as _, code.as_mut_ptr(), code.len()) }
        }
        code
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, key: &OpenKey, address: u64) -> T {
        let mut value = <T as FromZeros>::new_zeroed();
        self.read_into(key, address, value.as_mut_bytes());
        value
    }

    /// Reads whatever the pages' rights are.
    pub fn read_into(&self, _key: &OpenKey, address: u64, bytes: &mut [u8]) {
        self.with_access(address, bytes.len(), R, || {
            // SAFETY: `with_access` made the source readable, and the key is open.
            unsafe { ptr::copy_nonoverlapping(address as _, bytes.as_mut_ptr(), bytes.len()) }
        });
    }

    /// Shows `action` pages that no thread is inside to change, whatever their rights are.
    pub fn view(
        &self,
        _key: &OpenKey,
        pages: &Range<u64>,
        action: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut outcome = Ok(());
        self.with_access(pages.start, length(pages), R, || {
            // SAFETY: `with_access` made the pages readable, and the key is open.
            outcome =
                action(unsafe { std::slice::from_raw_parts(pages.start as _, length(pages)) });
        });
        outcome
    }

    /// Lets a file that no other process uses hold these inaccessible pages.
    pub fn map_file(&mut self, pages: Range<u64>, file: i32, offset: u64) -> io::Result<()> {
        self.elrange.map_file(&pages, file, offset, self.key)?;
        self.in_file.insert(pages);
        Ok(())
    }

    /// Writes whatever the pages' rights are.
    pub fn write(&self, _key: &OpenKey, address: u64, bytes: &[u8]) {
        self.with_access(address, bytes.len(), W, || {
            self.populate(address..address + bytes.len() as u64);
            // SAFETY: `with_access` made the target writable, and the key is open.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), address as _, bytes.len()) }
        });
    }

    /// Fills pending pages from those at `source`. With `may_open`, it leaves them open for an
    /// [`Self::update`] that makes them accessible. Otherwise they are filled elsewhere and moved in,
    /// so that no other thread sees them half done.
    pub fn copy(&self, key: &OpenKey, target: &Range<u64>, source: u64, may_open: bool) {
        if may_open {
            self.protect(target, R | W);
            self.populate(target.clone());
            return self.with_access(source, length(target), R, || {
                // SAFETY: both ranges have been opened, and the key is open.
                unsafe { ptr::copy(source as *const u8, target.start as _, length(target)) }
            });
        }
        let moved = Buffer::populated(target.end - target.start).and_then(|mut pages| {
            self.read_into(key, source, pages.bytes());
            self.elrange.replace(target, pages, self.key)
        });
        moved.unwrap_or_else(|error| mapping_failed(&error));
    }

    /// Gives the memory back; it reads as zeros afterwards.
    pub fn discard(&mut self, range: &Range<u64>) {
        if self.in_file.overlaps(range) {
            self.in_file.remove(range.clone());
            let zeros = Buffer::new(range.end - range.start);
            let replaced = zeros.and_then(|zeros| self.elrange.replace(range, zeros, self.key));
            return replaced.unwrap_or_else(|error| mapping_failed(&error));
        }
        let mappable = self.elrange.mappable();
        let range = range.start.max(mappable.start)..range.end.min(mappable.end);
        self.elrange.advise(&range, libc::MADV_DONTNEED).unwrap_or_else(|it| mapping_failed(&it));
    }

    /// One call is cheaper than a fault for each page that is about to be written.
    pub fn populate(&self, range: Range<u64>) {
        if POPULATED.contains(&(range.end - range.start)) {
            // Linux has this from 5.14 on.
            let _ = self.elrange.advise(&range, libc::MADV_POPULATE_WRITE);
        }
    }

    /// Runs `action` with the range accessible, unless it starts where nothing can be mapped.
    fn with_access(&self, address: u64, size: usize, access: u64, action: impl FnOnce()) {
        let mappable = self.elrange.mappable();
        if size == 0 || !mappable.contains(&address) {
            return;
        }
        let range = page_of(address).start..page_of(address + size as u64 - 1).end;
        assert!(range.end <= mappable.end, "an access runs out of the enclave");
        let first = self.look_up(range.start);
        if first.is_some_and(|(end, page)| end >= range.end && page.protection() & access != 0) {
            return action();
        }
        let closed = || self.runs(&range).filter(|(_, page)| page.protection() & access == 0);
        let mut opened = false;
        for (run, page) in closed() {
            self.protect(&run, page.protection() | access | R);
            opened = true;
        }
        action();
        if opened {
            closed().for_each(|(run, page)| self.protect(&run, page.protection()));
        }
    }

    fn protect(&self, range: &Range<u64>, protection: u64) {
        self.elrange.protect(range, protection as i32).unwrap_or_else(|it| mapping_failed(&it));
    }
}

fn mapping_failed(error: &io::Error) -> ! {
    if error.raw_os_error() == Some(libc::ENOMEM) {
        stop(format_args!(
            "Linux refused another mapping for the enclave\n  cause: each run of pages with equal \
             rights takes one, and vm.max_map_count is used up (or the memory limit is)\n  help: \
             run `sudo sysctl vm.max_map_count=1048576`"
        ));
    }
    stop(format_args!("cannot change the enclave's mapping: {error}"))
}
