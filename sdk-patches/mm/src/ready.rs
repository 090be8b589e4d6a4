//! Each thread remembers the pages that it last found ready, so that a call with small buffers
//! needs neither the map nor its lock.

use crate::map::Access;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ratel_sgx_arch::PAGE_SIZE;

const SLOTS: usize = 16;
const LARGEST_BUFFER: u64 = 2 * PAGE_SIZE;

/// Rises, under the map's lock, before each change that could take a page away.
pub struct Epoch(AtomicU64);

impl Epoch {
    pub fn new() -> Self {
        Self(AtomicU64::new(1))
    }

    pub fn advance(&self) {
        self.0.store(self.0.load(Relaxed) + 1, Release);
    }
}

/// For reads and for writes: a page's number, and the epoch in which it was ready.
#[derive(Default)]
pub struct ReadyPages([[[AtomicU64; 2]; SLOTS]; 2]);

fn pages(buffer: &Range<u64>) -> Option<Range<u64>> {
    let is_small = (1..=LARGEST_BUFFER).contains(&(buffer.end - buffer.start));
    is_small.then(|| buffer.start / PAGE_SIZE..buffer.end.div_ceil(PAGE_SIZE))
}

impl ReadyPages {
    fn slot(&self, page: u64, access: Access) -> &[AtomicU64; 2] {
        &self.0[access as usize][page as usize % SLOTS]
    }

    #[inline]
    pub fn hold(&self, epoch: &Epoch, buffer: &Range<u64>, access: Access) -> bool {
        let now = epoch.0.load(Acquire);
        let is_ready =
            |page| self.slot(page, access).each_ref().map(|it| it.load(Relaxed)) == [page, now];
        pages(buffer).is_some_and(|mut pages| pages.all(is_ready))
    }

    /// Call this under the map's lock.
    pub fn remember(&self, epoch: &Epoch, buffer: &Range<u64>, access: Access) {
        for page in pages(buffer).unwrap_or_default() {
            let [number, when] = self.slot(page, access);
            number.store(page, Relaxed);
            when.store(epoch.0.load(Relaxed), Relaxed);
        }
    }
}
