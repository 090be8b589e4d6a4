//! The runtime's lock. Its word stays inside, so the host can delay it but never grant it.

use crate::Host;
use core::hint::spin_loop;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use ratel_abi::ocall::Yield;
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// About the cost of an exit.
const SPINS: u32 = 300;
const TRIES_UNTIL_STARVING: u64 = 8 * SPINS as u64;

pub type Guard<'a, T> = SpinMutexGuard<'a, T>;

#[derive(Default)]
pub struct Mutex<T> {
    inner: SpinMutex<T>,
    /// How many threads have waited for long. Others then stand back once before they try.
    starving: AtomicU32,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { inner: SpinMutex::new(value), starving: AtomicU32::new(0) }
    }

    #[inline]
    pub fn lock(&self, host: &Host) -> Guard<'_, T> {
        let at_once = if self.starving.load(Relaxed) == 0 { self.inner.try_lock() } else { None };
        at_once.unwrap_or_else(|| self.wait(host))
    }

    #[cold]
    fn wait(&self, host: &Host) -> Guard<'_, T> {
        if self.starving.load(Relaxed) != 0 {
            host.call_unchecked(Yield {});
        }
        let mut tries = 0u64;
        let guard = host.spin_until(|| {
            tries += 1;
            if tries == TRIES_UNTIL_STARVING {
                self.starving.fetch_add(1, Relaxed);
            }
            if self.inner.is_locked() { None } else { self.inner.try_lock() }
        });
        if tries >= TRIES_UNTIL_STARVING {
            self.starving.fetch_sub(1, Relaxed);
        }
        guard
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut()
    }
}

impl Host {
    /// Waits for a lock.
    #[cold]
    pub fn spin_until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            for _ in 0..SPINS {
                if let Some(value) = attempt() {
                    return value;
                }
                spin_loop();
            }
            // The holder may be waiting for this CPU, or for this TCS.
            self.call_unchecked(Yield {});
        }
    }
}
