//! A thread's timer that has the queue emptied, even if the program only computes.

use super::timers;
use std::io;

/// What its signal carries.
pub(super) const VALUE: u64 = u64::from_be_bytes(*b"Ratel:qt");

pub struct QueueTimer(i32);

impl QueueTimer {
    /// For the calling thread.
    pub fn new() -> io::Result<Self> {
        timers::for_this_thread(libc::CLOCK_MONOTONIC, VALUE).map(Self)
    }

    pub fn id(&self) -> i32 {
        self.0
    }

    /// With 0 it stops.
    pub fn expire_in(&self, nanoseconds: u64) -> io::Result<()> {
        timers::set(self.0, nanoseconds as i64, 0)
    }
}

impl Drop for QueueTimer {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}
