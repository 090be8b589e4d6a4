//! An image's file as memory. Its catalog can be large, and a run uses little of it.

use super::{check, mmap, ocall_buffer};
use libc::iovec;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// For the life of the process. The file must not be empty.
pub fn map_file(file: &File) -> io::Result<&'static [u8]> {
    let size = file.metadata()?.len();
    // SAFETY: the kernel picks the address, and the mapping is never removed. If the file is rewritten
    // in place the bytes change, so once a run has begun only [`copy`] reads them.
    unsafe {
        let start = mmap(0, size, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd(), 0)?;
        Ok(std::slice::from_raw_parts(start as *const u8, size as usize))
    }
}

/// By a system call, so that a file that has been cut short gives an error rather than SIGBUS.
pub fn copy(from: &[u8], into: &mut [u8]) -> io::Result<()> {
    let local = iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = iovec { iov_base: from.as_ptr().cast_mut().cast(), iov_len: from.len() };
    // SAFETY: each range is one of the two slices, and only `into` is written.
    check(unsafe { libc::process_vm_readv(libc::gettid(), &local, 1, &remote, 1, 0) } as i64)
        .map(drop)
}

/// A copy that lasts as long as the process. Huge pages make it several times cheaper to fill, and
/// to pass on to a child.
pub fn keep_copy(bytes: &[u8]) -> io::Result<&'static [u8]> {
    const HUGE_PAGE: u64 = 2 << 20;
    let size = (bytes.len() as u64).next_multiple_of(HUGE_PAGE);
    let start =
        ocall_buffer::reserve(size + HUGE_PAGE, libc::MAP_PRIVATE)?.next_multiple_of(HUGE_PAGE);
    ocall_buffer::advise(start, size, libc::MADV_HUGEPAGE);
    // SAFETY: the mapping is new and writable, and is never removed.
    let copy = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, bytes.len()) };
    copy.copy_from_slice(bytes);
    Ok(copy)
}
