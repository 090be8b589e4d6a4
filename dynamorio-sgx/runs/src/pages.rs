//! The program's pages that have runs, and what becomes of those when a page changes.
//!
//! A page that has changed once gets a *snapshot*, from which its runs are made. After each later
//! change, only the runs whose bytes differ are given up.

use crate::emit::Request;
use crate::outline::{SOURCE_SIZE, WINDOW};
use crate::steps::Kind;
use crate::{Cache, NONE, Outcome, PAGE_SIZE, System};
use core::ops::Range;
use ratel_skim::LONGEST_INSTRUCTION;

pub const CHAINS: usize = 4096;
/// The last instruction may end in the next page.
const OVERHANG: usize = LONGEST_INSTRUCTION - 1;
const SNAPSHOT_SIZE: usize = PAGE_SIZE as usize + 16;

/// What DynamoRIO has found out about a page.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Access {
    /// Nothing, since it last changed.
    #[default]
    Unknown,
    /// It will report a change.
    Watched,
    /// It may change at any time, so its runs compare their bytes as they go.
    Writable,
}

#[derive(Clone, Copy, Default)]
pub struct Page {
    address: u64,
    next: u32,
    access: Access,
    has_changed: bool,
    /// The snapshot has been compared since the last change.
    is_current: bool,
    /// One of its runs ends in the next page.
    overhangs: bool,
    /// Whether its runs compare their bytes.
    compares: bool,
    snapshot: u32,
    // The first of each list.
    runs: u32,
    pub links: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Run {
    pub pc: u64,
    pub code: u32,
    pub steps: u32,
    /// The next of its page.
    next: u32,
    /// Of the program's bytes.
    pub length: u16,
    /// It can be entered at each instruction.
    pub is_open: bool,
}

fn page_of(pc: u64) -> u64 {
    pc & !(PAGE_SIZE - 1)
}

fn chain_of(address: u64) -> usize {
    (address / PAGE_SIZE) as usize % CHAINS
}

/// What a page's runs have for a pc.
#[derive(Default)]
struct Found {
    code: Option<u64>,
    landing: Option<u64>,
    /// The first instruction after it that has a translation.
    limit: u64,
}

impl<S: System> Cache<S> {
    fn page(&self, address: u64) -> Option<usize> {
        let mut at = self.page_chains[chain_of(address)];
        while self.pages.get(at as usize)?.address != address {
            at = self.pages[at as usize].next;
        }
        Some(at as usize)
    }

    fn access(&self, address: u64) -> Access {
        self.page(address).map_or(Access::Unknown, |page| self.pages[page].access)
    }

    /// DynamoRIO has found that the page may run. It will call [`Self::invalidate`] before that
    /// or `access` ceases to hold.
    pub fn admit(&mut self, address: u64, access: Access) -> Result<(), Outcome> {
        let page = match self.page(address) {
            Some(page) => page,
            None => {
                self.pages.reserve(&self.system, 1)?;
                let (next, [snapshot, runs, links]) =
                    (self.page_chains[chain_of(address)], [NONE; 3]);
                let new = Page { address, next, snapshot, runs, links, ..Page::default() };
                self.page_chains[chain_of(address)] = self.pages.push(new);
                self.pages.len() - 1
            }
        };
        self.pages[page].access = access;
        Ok(())
    }

    /// No branch leads into these pages any more, until they have been admitted again.
    pub fn invalidate(&mut self, range: Range<u64>) {
        let first = page_of(range.start);
        let before = self.page(first.wrapping_sub(PAGE_SIZE));
        before.into_iter().for_each(|page| self.invalidate_overhang(page));
        if (range.end - first) / PAGE_SIZE < self.pages.len() as u64 {
            for address in (first..range.end).step_by(PAGE_SIZE as usize) {
                self.page(address).into_iter().for_each(|page| self.invalidate_page(page));
            }
            return;
        }
        for page in 0..self.pages.len() {
            if (first..range.end).contains(&self.pages[page].address) {
                self.invalidate_page(page);
            }
        }
    }

    fn invalidate_page(&mut self, page: usize) {
        if self.pages[page].access != Access::Unknown {
            self.close(page);
            // A breakpoint changes none of the bytes.
            if self.options.is_debugged {
                self.drop_runs(page, |_, _| true);
            }
            let page = &mut self.pages[page];
            (page.access, page.has_changed, page.is_current) = (Access::Unknown, true, false);
        }
    }

    fn invalidate_overhang(&mut self, page: usize) {
        if self.pages[page].overhangs {
            let end = self.pages[page].address + PAGE_SIZE;
            self.drop_runs(page, |_, run| run.pc + u64::from(run.length) > end);
            self.pages[page].overhangs = false;
        }
    }

    /// Cuts every way into the page's runs.
    fn close(&mut self, page: usize) {
        self.unlink_all(page);
        let mut run = self.pages[page].runs;
        while run != NONE {
            self.unchain_landings(run);
            run = self.runs[run as usize].next;
        }
    }

    fn unchain_landings(&mut self, run: u32) {
        let mut walk = self.walk(run);
        while let Some(step) = walk.next(&self.steps) {
            if step.kind == Kind::Landing {
                self.unchain(step.pc, step.code + self.landing_entry());
            }
        }
    }

    fn drop_runs(&mut self, page: usize, is_stale: impl Fn(&Self, Run) -> bool) {
        let mut at = core::mem::replace(&mut self.pages[page].runs, NONE);
        while at != NONE {
            let run = self.runs[at as usize];
            if is_stale(self, run) {
                self.unlink_all(page);
                self.unchain_landings(at);
            } else {
                self.runs[at as usize].next = core::mem::replace(&mut self.pages[page].runs, at);
            }
            at = run.next;
        }
    }

    /// The pc's page, all of whose runs are of its present bytes.
    pub(crate) fn ready_page(&mut self, pc: u64) -> Result<usize, Outcome> {
        if self.is_foreign(pc) {
            return Err(Outcome::Special);
        }
        let page = self.page(page_of(pc)).filter(|it| self.pages[*it].access != Access::Unknown);
        let page = page.ok_or(Outcome::NeedsPage(page_of(pc)))?;
        let Page { access, has_changed, is_current, .. } = self.pages[page];
        if access == Access::Writable || has_changed && !is_current {
            self.compare_with_snapshot(page)?;
        }
        Ok(page)
    }

    #[inline(never)]
    fn compare_with_snapshot(&mut self, page: usize) -> Result<(), Outcome> {
        let Page { address, access, snapshot, compares, overhangs, .. } = self.pages[page];
        let mut now = [0; SNAPSHOT_SIZE];
        if !self.system.read(address, &mut now[..PAGE_SIZE as usize]) {
            return Err(Outcome::Special);
        }
        if overhangs {
            self.invalidate_overhang(page);
        }
        let is_writable = access == Access::Writable;
        if snapshot == NONE {
            self.drop_runs(page, |_, _| true);
            self.snapshots.reserve(&self.system, SNAPSHOT_SIZE)?;
            self.pages[page].snapshot = self.snapshots.len() as u32;
            self.snapshots.extend(&now);
        } else if compares != is_writable || self.snapshot(page) != now {
            self.drop_runs(page, |cache, run| {
                let start = (run.pc - address) as usize;
                let part = start..start + usize::from(run.length);
                let differs = cache.snapshot(page)[part.clone()] != now[part];
                if differs {
                    cache.system.note_change(run.pc);
                }
                differs || compares != is_writable
            });
            self.snapshots[snapshot as usize..][..SNAPSHOT_SIZE].copy_from_slice(&now);
        }
        (self.pages[page].is_current, self.pages[page].compares) = (true, is_writable);
        Ok(())
    }

    fn snapshot(&self, page: usize) -> &[u8] {
        &self.snapshots[self.pages[page].snapshot as usize..][..SNAPSHOT_SIZE]
    }

    fn find(&self, page: usize, pc: u64) -> Found {
        let mut found = Found { limit: page_of(pc) + PAGE_SIZE, ..Found::default() };
        let mut at = self.pages[page].runs;
        while at != NONE {
            let run = &self.runs[at as usize];
            if run.pc > pc {
                found.limit = found.limit.min(run.pc);
            } else if pc <= run.pc + u64::from(run.length) {
                self.find_in_run(at, pc, &mut found);
            }
            at = run.next;
        }
        found
    }

    fn find_in_run(&self, index: u32, pc: u64, found: &mut Found) {
        let run = &self.runs[index as usize];
        for step in self.steps_of(index).skip_while(|step| step.pc < pc) {
            let is_entry = step.kind == Kind::Entry || step.is_instruction() && run.is_open;
            if step.kind == Kind::Landing && step.pc == pc {
                found.landing = Some(step.code + self.landing_entry());
            } else if is_entry && step.pc == pc {
                return found.code = Some(step.code);
            } else if is_entry {
                return found.limit = found.limit.min(step.pc);
            }
        }
    }

    /// The code for `pc`, or the entry of a landing for it.
    pub(crate) fn find_or_make(
        &mut self,
        page: usize,
        pc: u64,
        needs_landing: bool,
    ) -> Result<u64, Outcome> {
        let found = self.find(page, pc);
        let run = match (needs_landing, found.landing, found.code) {
            (true, Some(code), _) | (false, _, Some(code)) => return Ok(code),
            // A second translation is faster than a jump from a landing to the first.
            _ => self.translate(page, pc, found.limit, needs_landing)?,
        };
        self.runs[run as usize].next = core::mem::replace(&mut self.pages[page].runs, run);
        let start = self.code.start + u64::from(self.runs[run as usize].code);
        Ok(start + if needs_landing { self.landing_entry() } else { 0 })
    }

    fn translate(&mut self, page: usize, pc: u64, limit: u64, lands: bool) -> Result<u32, Outcome> {
        let (Page { address, snapshot, compares, .. }, mut source) =
            (self.pages[page], [0; SOURCE_SIZE]);
        let limit =
            if self.options.is_debugged { limit.min(self.system.next_checked(pc)) } else { limit };
        let (room, limit) =
            ((address + PAGE_SIZE - pc) as usize, ((limit - pc) as usize).min(WINDOW));
        let mut length = room.min(limit + OVERHANG);
        if snapshot != NONE {
            source[..length]
                .copy_from_slice(&self.snapshot(page)[(pc - address) as usize..][..length]);
        } else if !self.system.read(pc, &mut source[..length]) {
            return Err(Outcome::Special);
        }
        // The next page is looked at only for an instruction that is about to run.
        if room <= OVERHANG && ratel_skim::skim(&source[..length]).is_none() {
            let next = address + PAGE_SIZE;
            match self.access(next) {
                Access::Unknown => return Err(Outcome::NeedsPage(next)),
                Access::Watched
                    if !compares && self.system.read(next, &mut source[room..][..OVERHANG]) => {}
                _ => return Err(Outcome::Special),
            }
            length = room + OVERHANG;
            self.pages[page].overhangs = true;
        }
        self.emit_run(Request { page, pc, source: &source, length, limit, lands, compares })
    }

    pub(crate) fn add_run(&mut self, pc: u64, is_open: bool) -> u32 {
        let (code, steps) = (self.code.len() as u32, self.steps.len() as u32);
        self.runs.push(Run { pc, code, steps, next: NONE, length: 0, is_open })
    }
}
