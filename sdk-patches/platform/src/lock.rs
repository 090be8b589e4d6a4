//! The runtime's lock. Its word stays inside, so the host can delay it but never grant it.

use crate::Host;
use core::hint::spin_loop;
use ratel_abi::ocall::Yield;
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// About the cost of an exit.
const SPINS: u32 = 300;

pub type Guard<'a, T> = SpinMutexGuard<'a, T>;

#[derive(Default)]
pub struct Mutex<T>(SpinMutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub fn lock(&self, host: &Host) -> Guard<'_, T> {
        let try_lock = || if self.0.is_locked() { None } else { self.0.try_lock() };
        self.0.try_lock().unwrap_or_else(|| host.spin_until(try_lock))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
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
