//! The runtime's lock. Its word stays inside, so the host can delay it but never grant it.

use crate::Host;
use core::hint::spin_loop;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ratel_abi::ocall::{AwaitUnlock, Unlocked, Yield};
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// About the cost of an exit.
const SPINS: u32 = 300;
const SLEEPS_UNTIL_STARVING: usize = 4;
const YIELDS_BEFORE_SLEEPING: u32 = 4;
/// The longest sleep for a lock, in nanoseconds.
const PATIENCE: u64 = 50_000_000;

/// Counts the threads that sleep until a lock is free, less those that have been woken.
#[derive(Default)]
pub struct Sleepers(AtomicU32);

impl Sleepers {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    fn name(&self) -> u64 {
        core::ptr::from_ref(self).addr() as u64
    }

    fn take_one(&self) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok()
    }

    /// Tries for the lock, and sleeps once if that fails.
    #[cold]
    pub fn try_or_sleep<T>(&self, host: &Host, attempt: impl Fn() -> Option<T>) -> Option<T> {
        // The holder reads the count without a fence, to keep unlocking cheap. So the second spin
        // gives its store time to arrive, and the sleep is limited in case that was too little.
        spin(&attempt).or_else(|| {
            self.0.fetch_add(1, SeqCst);
            let taken = spin(&attempt);
            let sleep = AwaitUnlock { lock: self.name(), nanoseconds: PATIENCE };
            if taken.is_none() && host.call_unchecked(sleep) == 0 {
                return None;
            }
            self.take_one();
            taken
        })
    }

    /// Call this after unlocking.
    #[inline]
    pub fn wake_one(&self, host: &Host) {
        core::sync::atomic::compiler_fence(SeqCst);
        if self.0.load(Relaxed) != 0 && self.take_one() {
            host.call_unchecked(Unlocked { lock: self.name() });
        }
    }
}

fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    (0..SPINS).find_map(|_| attempt().ok_or_else(spin_loop).ok())
}

#[derive(Default)]
pub struct Mutex<T> {
    inner: SpinMutex<T>,
    sleepers: Sleepers,
    /// How many threads have waited for long. Others then stand back once before they try.
    starving: AtomicU32,
}

/// Fields are dropped in their order, so the lock is free before a sleeper is woken.
pub struct Guard<'a, T> {
    inner: SpinMutexGuard<'a, T>,
    _waker: Waker<'a>,
}

struct Waker<'a>(&'a Sleepers, &'a Host);

impl Drop for Waker<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.wake_one(self.1);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        let (sleepers, starving) = (Sleepers::new(), AtomicU32::new(0));
        Self { inner: SpinMutex::new(value), sleepers, starving }
    }

    #[inline]
    pub fn lock<'a>(&'a self, host: &'a Host) -> Guard<'a, T> {
        let at_once = if self.starving.load(Relaxed) == 0 { self.inner.try_lock() } else { None };
        let inner = at_once.unwrap_or_else(|| self.wait(host));
        Guard { inner, _waker: Waker(&self.sleepers, host) }
    }

    #[cold]
    fn wait(&self, host: &Host) -> SpinMutexGuard<'_, T> {
        if self.starving.load(Relaxed) != 0 {
            host.call_unchecked(Yield {});
        }
        let attempt = || if self.inner.is_locked() { None } else { self.inner.try_lock() };
        let mut rounds = core::iter::repeat_with(|| self.sleepers.try_or_sleep(host, attempt));
        if let Some(guard) = rounds.by_ref().take(SLEEPS_UNTIL_STARVING).flatten().next() {
            return guard;
        }
        self.starving.fetch_add(1, Relaxed);
        let guard = rounds.flatten().next().expect("the rounds have no end");
        self.starving.fetch_sub(1, Relaxed);
        guard
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut()
    }
}

impl Host {
    /// Waits for a step that another thread is about to take, and that it does not announce.
    #[cold]
    pub fn spin_until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let mut round = 0u32;
        loop {
            if let Some(value) = spin(&mut attempt) {
                return value;
            }
            self.stand_back(round);
            round = round.saturating_add(1);
        }
    }

    /// Gives up the CPU and the TCS, for longer in each round.
    pub fn stand_back(&self, round: u32) {
        match round.checked_sub(YIELDS_BEFORE_SLEEPING) {
            None => self.call_unchecked(Yield {}),
            Some(sleeps) => {
                self.call_unchecked(AwaitUnlock { lock: 0, nanoseconds: 20_000 << sleeps.min(6) })
            }
        };
    }
}
