//! A thread's timer that has the queue emptied, even if the program only computes.

use super::{call, check};
use std::io;

/// What its signal carries.
pub(super) const VALUE: u64 = u64::from_be_bytes(*b"Ratel:qt");

pub struct QueueTimer(i32);

impl QueueTimer {
    /// For the calling thread.
    pub fn new() -> io::Result<Self> {
        super::timers::for_this_thread(libc::CLOCK_MONOTONIC, VALUE).map(Self)
    }

    pub fn id(&self) -> i32 {
        self.0
    }

    /// With 0 it stops.
    pub fn expire_in(&self, nanoseconds: u64) -> io::Result<()> {
        let times = [0, nanoseconds as i64].map(call::timespec);
        // SAFETY: `times` is a `struct itimerspec`, and no old value is asked for.
        check(unsafe {
            libc::syscall(libc::SYS_timer_settime, self.0, 0, &raw const times, 0usize)
        })
        .map(drop)
    }
}

impl Drop for QueueTimer {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}
