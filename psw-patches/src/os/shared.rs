//! Words that a process shares with all that it forks.

use super::ocall_buffer::reserve;
use std::io;
use std::sync::atomic::AtomicU64;

pub type Words = &'static [AtomicU64];

pub fn zeros(count: usize) -> io::Result<Words> {
    let start = reserve(8 * count as u64, libc::MAP_SHARED)?;
    // SAFETY: the mapping is new, aligned and never unmapped, and is only used atomically.
    Ok(unsafe { std::slice::from_raw_parts(start as *const AtomicU64, count) })
}

/// From now on this process has zeros of its own in their place.
pub fn leave(words: Words) -> io::Result<()> {
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let (start, rights) = (words.as_ptr() as u64, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: `zeros` made this mapping, and any bytes are valid there.
    unsafe { super::mmap(start, size_of_val(words) as u64, rights, flags, -1, 0) }.map(drop)
}
