//! The heap's lock. It waits as the runtime's other locks do.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use lock_api::{GuardSend, RawMutex};
use ratel_platform::Sleepers;

pub struct RawLock(AtomicBool, Sleepers);

// SAFETY: only the thread whose swap finds the flag clear holds the lock, until it clears it.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self(AtomicBool::new(false), Sleepers::new());
    type GuardMarker = GuardSend;

    fn lock(&self) {
        let attempt = || self.try_lock().then_some(());
        while attempt().or_else(|| self.1.try_or_sleep(crate::host(), attempt)).is_none() {}
    }

    fn try_lock(&self) -> bool {
        !self.0.load(Relaxed) && !self.0.swap(true, Acquire)
    }

    unsafe fn unlock(&self) {
        self.0.store(false, Release);
        self.1.wake_one(crate::host());
    }
}
