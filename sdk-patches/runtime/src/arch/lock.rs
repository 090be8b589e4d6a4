//! The heap's lock. It waits as the runtime's other locks do.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use lock_api::{GuardSend, RawMutex};

pub struct RawLock(AtomicBool);

// SAFETY: only the thread whose swap finds the flag clear holds the lock, until it clears it.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardSend;

    fn lock(&self) {
        if !self.try_lock() {
            crate::host().spin_until(|| self.try_lock().then_some(()));
        }
    }

    fn try_lock(&self) -> bool {
        !self.0.load(Relaxed) && !self.0.swap(true, Acquire)
    }

    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}
