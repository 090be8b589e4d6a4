//! The calls on a program's TCP socket that `rustix` lacks. None waits.

use super::check;
use std::os::fd::RawFd;
use std::{io, ptr};

/// One whose value is an `int`.
pub fn option(fd: RawFd, level: i32, name: i32) -> io::Result<i32> {
    let (mut value, mut length) = (0, 4);
    // SAFETY: Linux writes at most `length` bytes to `value`.
    check(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut length) })?;
    Ok(value)
}

/// Takes bytes without copying them.
pub fn discard(fd: RawFd, length: usize) -> io::Result<u64> {
    let flags = libc::MSG_TRUNC | libc::MSG_DONTWAIT;
    // SAFETY: TCP writes nothing, and any other socket faults on page zero.
    check(unsafe {
        libc::syscall(libc::SYS_recvfrom, fd, ptr::null::<u8>(), length, flags, 0usize, 0usize)
    })
}

pub fn poll(entries: &mut [libc::pollfd]) -> io::Result<u64> {
    // SAFETY: the pointer and the count are those of a slice.
    check(unsafe { libc::syscall(libc::SYS_poll, entries.as_mut_ptr(), entries.len(), 0) })
}
