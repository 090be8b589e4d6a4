//! The profiler's timer of one thread's CPU time, and its counters of the kernel's functions.

use super::{check, timers};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

/// What the timer's signal carries.
pub(super) const VALUE: u64 = u64::from_be_bytes(*b"Ratel:sa");

pub struct Sampler(i32);

impl Sampler {
    /// For the calling thread. Both times are in nanoseconds.
    pub fn start(first: i64, interval: i64) -> io::Result<Self> {
        let id = timers::for_this_thread(libc::CLOCK_THREAD_CPUTIME_ID, VALUE)?;
        timers::set(id, first, interval)?;
        Ok(Self(id))
    }

    /// Not in a forked child, where its number may be another timer's.
    pub fn stop(self) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

/// Each read of the file gives eight bytes: how often this CPU has entered the function so far.
pub fn count_calls(kprobe_type: u32, function: &CStr, cpu: usize) -> io::Result<File> {
    const CLOSE_ON_EXEC: usize = 8;
    // `struct perf_event_attr`: the type with the structure's size, and `config1`.
    let mut attributes = [0u64; 16];
    (attributes[0], attributes[7]) = (u64::from(kprobe_type) | 128 << 32, function.as_ptr() as u64);
    // SAFETY: Linux only reads the structure and the name, and the new descriptor is nobody else's.
    unsafe {
        let fd = check(libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            -1,
            cpu,
            -1,
            CLOSE_ON_EXEC,
        ))?;
        Ok(File::from_raw_fd(fd as i32))
    }
}
