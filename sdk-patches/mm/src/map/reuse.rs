//! Pages that outlast a process, in an enclave that is to serve another. SGX2 only.

use super::paging::Page;
use super::{Memory, Pager, Prot, Zone, pieces};
use alloc::vec::Vec;
use core::ops::Range;
use rangemap::RangeMap;

impl<P: Pager + ?Sized> Memory<P> {
    fn translator_pages(&self) -> Vec<(Range<u64>, Page)> {
        let mut pages = pieces(&self.pages, &self.bounds(Zone::Translator));
        pages.retain(|(run, _)| !self.is_translators_code(run));
        pages
    }

    /// Removes every page or fills it with zeros, unless a test has said not to. Gives those that
    /// stay, if they are at most so many ranges. The map is of no use afterwards.
    pub fn wipe(&mut self, most: usize, zeroes: bool) -> Option<Vec<(Range<u64>, Prot)>> {
        let mut kept = RangeMap::new();
        kept.extend(self.translator_pages().into_iter().map(|(run, page)| (run, page.rights)));
        let room = most.checked_sub(kept.len())?;
        kept.extend(self.keep_program_pages(room).into_iter().map(|run| (run, Prot::READ_WRITE)));
        for (run, _) in kept.iter().filter(|_| zeroes) {
            self.pager.store(run.clone(), None);
        }
        Some(kept.into_iter().collect())
    }

    /// What [`Self::wipe`] gave. The map is empty, and a copy or a [`Self::clear`] comes next.
    pub fn inherit_pages(&mut self, kept: impl Iterator<Item = (Range<u64>, Prot)>) {
        for (run, rights) in kept {
            match self.zone_of(&run) {
                Some(Zone::Program) => self.add_spare(run),
                _ => self.pages.insert(run, Page::stale(rights)),
            }
        }
    }
}
