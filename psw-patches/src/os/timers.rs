//! Ratel's own timers, which count the process's CPU time and send Ratel's own signal.

use super::{call, check, relay::OWN_SIGNAL};
use std::io;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

pub struct Timer {
    id: AtomicI32,
    /// What its signal carries.
    pub(super) value: u64,
}

/// For the translator's samples.
pub static PROFILE: Timer = Timer::new(*b"Ratel:pt");
/// Makes a jail's running threads report to the broker.
pub static HEARTBEAT: Timer = Timer::new(*b"Ratel:up");

impl Timer {
    const fn new(value: [u8; 8]) -> Self {
        Self { id: AtomicI32::new(-1), value: u64::from_be_bytes(value) }
    }

    /// For when the process has lost its timers.
    pub fn forget(&self) {
        self.id.store(-1, SeqCst);
    }

    pub fn repeat_every(&self, nanoseconds: i64) -> io::Result<()> {
        if self.id.load(SeqCst) < 0 {
            // `struct sigevent`: the value, the signal with SIGEV_SIGNAL, and padding.
            let (event, mut id) = ([self.value, OWN_SIGNAL as u64, 0, 0, 0, 0, 0, 0], -1);
            let clock = libc::CLOCK_PROCESS_CPUTIME_ID;
            // SAFETY: the pointers are to locals of the right size.
            check(unsafe {
                libc::syscall(libc::SYS_timer_create, clock, &raw const event, &raw mut id)
            })?;
            self.id.store(id, SeqCst);
        }
        let (id, times) = (self.id.load(SeqCst), [call::timespec(nanoseconds); 2]);
        // SAFETY: `times` is a `struct itimerspec`, and no old value is asked for.
        check(unsafe { libc::syscall(libc::SYS_timer_settime, id, 0, &raw const times, 0usize) })
            .map(drop)
    }
}

/// Makes a timer whose signal goes to the calling thread and carries `value`, and gives its id.
pub(super) fn for_this_thread(clock: i32, value: u64) -> io::Result<i32> {
    let (tid, mut id) = (rustix::thread::gettid().as_raw_pid() as u64, -1);
    // `struct sigevent`: the value, the signal with SIGEV_THREAD_ID, the thread, and padding.
    let event =
        [value, OWN_SIGNAL as u64 | (libc::SIGEV_THREAD_ID as u64) << 32, tid, 0, 0, 0, 0, 0];
    // SAFETY: the pointers are to locals of the right size.
    check(unsafe { libc::syscall(libc::SYS_timer_create, clock, &raw const event, &raw mut id) })?;
    Ok(id)
}

/// Both times are in nanoseconds. With a `first` of 0 it stops.
pub(super) fn set(id: i32, first: i64, interval: i64) -> io::Result<()> {
    let times = [interval, first].map(call::timespec);
    // SAFETY: `times` is a `struct itimerspec`, and no old value is asked for.
    check(unsafe { libc::syscall(libc::SYS_timer_settime, id, 0, &raw const times, 0usize) })
        .map(drop)
}
