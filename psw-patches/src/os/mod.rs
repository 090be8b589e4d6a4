//! What the host needs of Linux: descriptors, mappings, signals and raw system calls. All `unsafe`
//! code is here.

pub mod abort_pipe;
pub mod buffer_pool;
pub mod call;
pub mod channel;
pub mod cmdline;
pub mod core_flag;
pub mod cpu_time;
pub mod death_watch;
pub mod descriptors;
pub mod device_opener;
pub mod error;
pub mod fault_check;
pub mod file_io;
pub mod heap;
pub mod helper_process;
pub mod jail_queue;
pub mod mapped;
pub mod messages;
pub mod ocall_buffer;
pub mod passing;
pub mod process;
pub mod public_window;
pub mod queue;
pub mod queue_timer;
pub mod relay;
pub mod requests;
pub mod sampler;
pub mod shared;
pub mod tcp;
#[cfg(feature = "test-hooks")]
pub mod test_hooks;
pub mod timers;
pub mod user;
pub mod view;
pub mod watcher_pipe;

use std::io;
use std::sync::{Mutex, MutexGuard};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

pub fn errno<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

/// The result of a libc function that gives -1 and sets `errno` when it fails.
fn check(result: impl Into<i64>) -> io::Result<u64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value as u64),
    }
}

/// # Safety
/// With MAP_FIXED, whatever is at `address` must be the caller's to replace.
unsafe fn mmap(
    address: u64,
    size: u64,
    prot: i32,
    flags: i32,
    fd: i32,
    offset: u64,
) -> io::Result<u64> {
    // SAFETY: the caller vouches for a fixed address; otherwise the kernel picks a free one.
    check(unsafe { libc::mmap(address as _, size as usize, prot, flags, fd, offset as i64) } as i64)
}
