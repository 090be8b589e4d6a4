//! The public window: the addresses just above the enclave, where shared mappings go. The host
//! keeps it reserved, so nothing of its own is ever there.

use super::{check, mmap};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

const RESERVED: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

pub struct Window(Range<u64>);

impl Window {
    pub fn reserve(enclave_size: u64) -> io::Result<Self> {
        let flags = RESERVED | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: this replaces nothing.
        unsafe { mmap(enclave_size, enclave_size, PROT_NONE, flags, -1, 0) }?;
        Ok(Self(enclave_size..2 * enclave_size))
    }

    fn holds(&self, start: u64, size: u64) -> io::Result<()> {
        let is_inside = self.0.contains(&start) && size <= self.0.end - start;
        if is_inside { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EINVAL)) }
    }

    /// Public memory is never executable.
    fn rights(prot: u64) -> i32 {
        prot as i32 & (libc::PROT_READ | libc::PROT_WRITE)
    }

    /// Anonymous if `fd` is negative.
    pub fn map(&self, start: u64, size: u64, prot: u64, fd: RawFd, offset: u64) -> io::Result<()> {
        self.holds(start, size)?;
        let flags = MAP_SHARED | MAP_FIXED | if fd < 0 { MAP_ANONYMOUS } else { 0 };
        // SAFETY: the range is in the window.
        unsafe { mmap(start, size, Self::rights(prot), flags, fd, offset) }.map(drop)
    }

    pub fn unmap(&self, start: u64, size: u64) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        unsafe { mmap(start, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0) }.map(drop)
    }

    pub fn protect(&self, start: u64, size: u64, prot: u64) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        check(unsafe { libc::mprotect(start as _, size as usize, Self::rights(prot)) }).map(drop)
    }

    /// Maps the shared object at `start` again at `new_start`, which may be the same place.
    pub fn remap(&self, start: u64, size: u64, new_start: u64, new_size: u64) -> io::Result<()> {
        self.holds(start, size).and(self.holds(new_start, new_size))?;
        let (new_size, anywhere) = (new_size as usize, libc::MREMAP_MAYMOVE);
        // SAFETY: an old size of 0 makes a second mapping where the kernel likes, and that is then
        // moved into the window.
        unsafe {
            let copy = check(libc::mremap(start as _, 0, new_size, anywhere) as i64)?;
            let fixed = anywhere | libc::MREMAP_FIXED;
            check(libc::mremap(copy as _, new_size, new_size, fixed, new_start) as i64).map(drop)
        }
    }

    pub fn sync(&self, start: u64, size: u64, flags: u64) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        check(unsafe { libc::msync(start as _, size as usize, flags as i32) }).map(drop)
    }
}
