//! Each thread remembers the pages that it last found ready, so that a call with small buffers
//! needs neither the memory manager's lock nor its maps.

use crate::threads::current;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ratel_core::memory::Access;
use ratel_sgx_arch::PAGE_SIZE;

const SLOTS: usize = 16;
const LARGEST_BUFFER: u64 = 2 * PAGE_SIZE;

/// Rises, under the memory manager's lock, before each change that could take a page away.
static EPOCH: AtomicU64 = AtomicU64::new(1);

/// For reads and for writes: a page's number, and the epoch in which it was ready.
#[derive(Default)]
pub struct ReadyPages([[[AtomicU64; 2]; SLOTS]; 2]);

pub(super) fn forget_all() {
    EPOCH.store(EPOCH.load(Relaxed) + 1, Release);
}

fn pages(buffer: &Range<u64>) -> Option<Range<u64>> {
    let is_small = (1..=LARGEST_BUFFER).contains(&(buffer.end - buffer.start));
    is_small.then(|| buffer.start / PAGE_SIZE..buffer.end.div_ceil(PAGE_SIZE))
}

fn slot(page: u64, access: Access) -> &'static [AtomicU64; 2] {
    &current().ready_pages.0[access as usize][page as usize % SLOTS]
}

pub(super) fn is_known(buffer: &Range<u64>, access: Access) -> bool {
    let now = EPOCH.load(Acquire);
    let is_ready = |page| slot(page, access).each_ref().map(|it| it.load(Relaxed)) == [page, now];
    pages(buffer).is_some_and(|mut pages| pages.all(is_ready))
}

/// Call this under the memory manager's lock.
pub(super) fn remember(buffer: &Range<u64>, access: Access) {
    for page in pages(buffer).unwrap_or_default() {
        let [number, epoch] = slot(page, access);
        number.store(page, Relaxed);
        epoch.store(EPOCH.load(Relaxed), Relaxed);
    }
}
