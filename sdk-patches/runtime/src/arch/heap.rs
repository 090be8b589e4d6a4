//! The runtime's heap. It is committed as it grows, so that the runtime never faults on it.

use super::{enclu, entry, image, raw, reuse};
use crate::arch::lock::RawLock;
use alloc::vec::Vec;
use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::config::tcs_slot;
use ratel_platform::Mutex;
use ratel_sgx_arch::aex_notify;
use sgx_isa::{Tcs, TcsFlags};
use talc::base::{Talc, binning::Binning};
use talc::{TalcLock, source::Source};

/// A page that is never used costs time, and so does the unused end of a piece before a TCS.
const GROWTH: [u64; 2] = [128 << 10, 512 << 10];

#[global_allocator]
static HEAP: TalcLock<RawLock, Grower> = TalcLock::new(Grower { end: 0, committed_end: 0 });

/// How much of the runtime's area has been handed out.
static USED: AtomicU64 = AtomicU64::new(0);

pub fn committed_bytes() -> u64 {
    USED.load(Relaxed)
}

pub fn bytes_left() -> u64 {
    image::config().runtime_heap.size() - committed_bytes()
}

/// Takes zeroed, writable pages from the runtime's area, for good.
fn take_pages(size: u64) -> Option<Range<u64>> {
    let config = image::config();
    let fits = |used: u64| used.checked_add(size).filter(|end| *end <= config.runtime_heap.size());
    let start = config.runtime_heap.start + USED.fetch_update(Relaxed, Relaxed, fits).ok()?;
    let accepted = config.runtime_heap.start + reuse::leftovers().heap_size;
    if config.static_pool.range().contains(&start) {
        // SAFETY: the pages are in the static pool, and nobody else was or will be given them.
        unsafe { raw::zero_unchecked(start..start + size) };
    } else if accepted < start + size {
        enclu::accept_new(start.max(accepted)..start + size).ok()?;
    }
    Some(start..start + size)
}

#[derive(Debug)]
struct Grower {
    /// The end of the newest heap, as the allocator and as [`take_pages`] have it.
    end: u64,
    committed_end: u64,
}

// SAFETY: `acquire` does not allocate, and gives the allocator only pages that nothing else uses.
unsafe impl Source for Grower {
    fn acquire<B: Binning>(talc: &mut Talc<Self, B>, layout: Layout) -> Result<(), ()> {
        let growth = GROWTH[usize::from(committed_bytes() >= GROWTH[1])];
        let size = ((layout.size() + layout.align()) as u64 + 1).next_multiple_of(growth);
        let pages = take_pages(size).ok_or(())?;
        let old_end = NonNull::new(talc.source.end as *mut u8);
        // SAFETY: the pages are the allocator's from now on, and `old_end` is what it last
        // returned.
        let end = unsafe {
            match old_end.filter(|_| talc.source.committed_end == pages.start) {
                Some(old_end) => talc.extend(old_end, pages.end as *mut u8),
                None => talc.claim(pages.start as *mut u8, size as usize).ok_or(())?,
            }
        };
        talc.source = Self { end: end.as_ptr() as u64, committed_end: pages.end };
        Ok(())
    }
}

/// The pages of one more TCS slot, the first of them filled in and ready to become the TCS.
pub fn take_tcs_slot() -> Option<u64> {
    const NO_LIMIT: u32 = 0xfff;
    let config = image::config();
    let tcs = take_pages(tcs_slot::size(config.flags))?.start;
    // SAFETY: the page was just taken, so it is writable, holds zeros, and nothing refers to it.
    let fields = unsafe { &mut *(tcs as *mut Tcs) };
    (fields.ossa, fields.nssa) = (tcs + tcs_slot::SSA, tcs_slot::ssa_frames(config.flags));
    if config.has_aex_notify() {
        // SAFETY: the crate does not name this bit, and does nothing with the bits that it lacks.
        fields.flags = unsafe { TcsFlags::from_bits_unchecked(aex_notify::TCS_FLAG) };
    }
    fields.oentry = entry::entry_point();
    (fields.ofsbasgx, fields.ogsbasgx) = (tcs + tcs_slot::LOCALS, tcs + tcs_slot::LOCALS);
    (fields.fslimit, fields.gslimit) = (NO_LIMIT, NO_LIMIT);
    ADDED_SLOTS.lock(crate::host()).push(tcs);
    Some(tcs)
}

static ADDED_SLOTS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// The sum of what translated code has counted on each TCS. A correction can make one wrap.
pub fn instructions_run() -> u64 {
    let built_in = image::config().built_in_tcs();
    let count = |slot: u64| {
        let word = slot + tcs_slot::LOCALS + ratel_abi::gate::INSTRUCTIONS_OFFSET;
        // SAFETY: a slot's pages stay for good, and this aligned word is only ever added to.
        unsafe { (word as *const u64).read_volatile() }
    };
    built_in
        .chain(ADDED_SLOTS.lock(crate::host()).iter().copied())
        .map(count)
        .fold(0, u64::wrapping_add)
}
