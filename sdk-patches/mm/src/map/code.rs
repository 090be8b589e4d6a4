//! Memory that the translator has translated. It takes away the right to write such memory, to hear
//! of changes; the program must not notice.

use super::{Marks, Memory, Pager, Prot, page_ceil, page_floor};
use core::ops::Range;

impl<P: Pager + ?Sized> Memory<P> {
    /// The translator's `mprotect` of the program's memory. It grants nothing that the program
    /// lacks.
    pub fn watch(&mut self, range: Range<u64>, on: bool) {
        for (piece, region) in self.regions_in(&range) {
            let is_due = if on { region.prot.contains(Prot::WRITE) } else { region.is_watched() };
            if is_due && self.protect(piece.clone(), region.prot ^ Prot::WRITE).is_ok() {
                let _ = self.mark(piece, Marks::WATCHED, on);
            }
        }
    }

    /// For a write that the translator would not see. Says whether any page was watched.
    pub fn stop_watching(&mut self, range: Range<u64>) -> bool {
        let pages = page_floor(range.start)..page_ceil(range.end).unwrap_or(range.start);
        let mut watched = self.regions_in(&pages);
        watched.retain(|(_, region)| region.is_watched());
        for (piece, _) in &watched {
            self.watch(piece.clone(), false);
            self.pager.retranslate(piece.clone());
        }
        !watched.is_empty()
    }
}
