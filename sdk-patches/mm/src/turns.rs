//! Says when a busy process should keep contended pages, and for how long.
//!
//! A server's workers touch the same pages in each request, and moving those costs as much as many
//! requests. So they take turns: one keeps all its pages while it goes on reading and writing. A
//! process that only spins or sleeps may be waiting for another's store, and gets no turn.

use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use ratel_coordinator::turns::Claim;
use ratel_platform::Host;

/// In ticks of the time-stamp counter: a few milliseconds, and about a tenth of a second.
const SHORTEST: u64 = 12_000_000;
const LONGEST: u64 = 25 * SHORTEST;
/// A turn grows by this many times what it has spent on getting pages.
const GROWTH: u64 = 6;
/// A process has turns only so long after a recall.
const CONTENTION: u64 = 4 * LONGEST;
/// How many grants may pass between two transfers of a busy process.
const MOST_CREDIT: u32 = 8;
/// For [`Host::pause`]: about 0.2 ms.
const BETWEEN_LOOKS: u32 = 5;

#[derive(Default)]
pub(crate) struct Turns {
    /// 0 outside a turn.
    began_at: AtomicU64,
    /// How long this turn has waited for pages.
    cost: AtomicU64,
    recalled_at: AtomicU64,
    /// Each has its own reader: the next claim, and the wait for the turn's end.
    has_transferred: [AtomicBool; 2],
    credit: AtomicU32,
    /// How many threads wait for a grant.
    pub asking: AtomicU32,
}

impl Turns {
    #[inline]
    pub fn note_transfer(&self) {
        for flag in self.has_transferred.iter().filter(|flag| !flag.load(Relaxed)) {
            flag.store(true, Relaxed);
        }
    }

    pub fn note_recall(&self, now: u64) {
        self.recalled_at.store(now, Relaxed);
    }

    pub fn claim(&self, now: u64) -> Claim {
        if self.has_transferred[0].swap(false, Relaxed) {
            self.credit.store(MOST_CREDIT, Relaxed);
        }
        let is_busy = self.credit.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok();
        let is_contended = now.wrapping_sub(self.recalled_at.load(Relaxed)) < CONTENTION;
        if is_busy && is_contended { Claim::IsBusy } else { Claim::None }
    }

    /// For a grant that has come with the turn.
    pub fn note_grant(&self, asked_at: u64, now: u64) {
        if self.began_at.compare_exchange(0, now, Relaxed, Relaxed).is_err() {
            self.cost.fetch_add(now.saturating_sub(asked_at).min(SHORTEST), Relaxed);
        }
    }

    /// The turn ends early if the process is no longer busy. The more it has cost, the later.
    pub fn await_end(&self, host: &Host, now: impl Fn() -> u64) {
        let (began_at, mut busy_at) = (self.began_at.load(Relaxed), now());
        let mut cost = self.cost.load(Relaxed);
        while now().wrapping_sub(began_at) < LONGEST.min(SHORTEST + GROWTH * cost) {
            host.pause(BETWEEN_LOOKS);
            let before = core::mem::replace(&mut cost, self.cost.load(Relaxed));
            // Two processes may each wait for a page of a file at which the other has the turn.
            let least = if self.asking.load(Relaxed) == 0 { 0 } else { SHORTEST / 4 };
            if self.has_transferred[1].swap(false, Relaxed) || cost != before {
                busy_at = now();
            } else if now().wrapping_sub(busy_at) > (cost / 4).clamp(least, SHORTEST) {
                break;
            }
        }
        self.began_at.store(0, Relaxed);
        self.cost.store(0, Relaxed);
    }
}
