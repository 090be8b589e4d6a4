//! The runtime's own lock. Its word stays inside, so the host can delay it but never grant it.

use crate::host;
use core::hint::spin_loop;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use lock_api::{GuardSend, RawMutex};
use ratel_abi::ocall::Op;

/// About the cost of an exit.
const SPINS: u32 = 300;

pub type Mutex<T> = lock_api::Mutex<RawLock, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

pub struct RawLock(AtomicBool);

// SAFETY: only the thread whose swap finds the flag clear holds the lock, until it clears it.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardSend;

    fn lock(&self) {
        let mut spins = 0;
        while !self.try_lock() {
            spins += 1;
            if spins % SPINS == 0 {
                // The holder may be waiting for this CPU, or for this TCS.
                host::request(Op::Yield, &[]);
            }
            spin_loop();
        }
    }

    fn try_lock(&self) -> bool {
        !self.0.load(Relaxed) && !self.0.swap(true, Acquire)
    }

    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}
