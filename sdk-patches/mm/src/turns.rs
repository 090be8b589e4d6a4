//! Lets a busy process keep contended pages for a while.
//!
//! A server's workers touch the same few pages in each request, and a handover costs as much as many
//! requests. So they take turns: one keeps all its pages while it goes on reading and writing. A
//! process that only spins or sleeps may be waiting for another's store, and gets no turn.

use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use ratel_platform::Host;

/// In ticks of the time-stamp counter: a few milliseconds.
const LENGTH: u64 = 12_000_000;
/// A process has turns only so long after a recall.
const CONTENTION: u64 = 16 * LENGTH;
/// How many grants may pass between two transfers of a busy process.
const MOST_CREDIT: u32 = 8;
/// For [`Host::pause`]: about 0.2 ms.
const BETWEEN_LOOKS: u32 = 5;
/// Two processes may each wait for a page of the other's.
const LOOKS_WHILE_ASKING: u32 = 4;

#[derive(Default)]
pub(crate) struct Turns {
    ends_at: AtomicU64,
    recalled_at: AtomicU64,
    has_transferred: AtomicBool,
    has_new_pages: AtomicBool,
    credit: AtomicU32,
    /// How many threads wait for a grant.
    pub asking: AtomicU32,
}

impl Turns {
    #[inline]
    pub fn note_transfer(&self) {
        if !self.has_transferred.load(Relaxed) {
            self.has_transferred.store(true, Relaxed);
        }
    }

    fn take_transfer(&self) -> bool {
        let has_transferred = self.has_transferred.swap(false, Relaxed);
        if has_transferred {
            self.credit.store(MOST_CREDIT, Relaxed);
        }
        has_transferred
    }

    pub fn note_grant(&self, now: u64) {
        self.take_transfer();
        self.has_new_pages.store(true, Relaxed);
        let is_busy = self.credit.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok();
        let is_contended = now.wrapping_sub(self.recalled_at.load(Relaxed)) < CONTENTION;
        if is_busy && is_contended && now >= self.ends_at.load(Relaxed) {
            self.ends_at.store(now.saturating_add(LENGTH), Relaxed);
        }
    }

    /// Comes before a recall. The turn ends early if the process is no longer busy.
    pub fn await_end(&self, host: &Host, now: impl Fn() -> u64) {
        let (end, mut idle_looks) = (self.ends_at.load(Relaxed), 0);
        while now() < end {
            self.has_new_pages.store(false, Relaxed);
            host.pause(BETWEEN_LOOKS);
            let is_busy = self.take_transfer() || self.has_new_pages.load(Relaxed);
            idle_looks = if is_busy { 0 } else { idle_looks + 1 };
            if idle_looks > if self.asking.load(Relaxed) != 0 { LOOKS_WHILE_ASKING } else { 0 } {
                break;
            }
        }
        self.ends_at.store(0, Relaxed);
        self.recalled_at.store(now(), Relaxed);
    }
}
