//! The host's own mapping of a file that the enclave holds a copy of.
//!
//! It keeps the file open without a descriptor, whose closing would drop the program's locks.
//! Its bytes move by system call, so that a page past the end of the file is an error here rather
//! than SIGBUS.

use super::{check, mmap};
use libc::{MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE, iovec};
use ratel_sgx_arch::PAGE_SIZE;
use std::io;
use std::os::fd::RawFd;

type Transfer = unsafe extern "C" fn(i32, *const iovec, u64, *const iovec, u64, u64) -> isize;

pub struct View {
    address: u64,
    offset: u64,
    size: u64,
    /// The device and the inode, if the mapping is shared.
    shared_file: Option<(u64, u64)>,
    /// A write-back that failed, for the next `sync` to report.
    lost_write: Option<io::Error>,
}

impl View {
    /// Fails as the program's `mmap` would.
    pub fn open(fd: RawFd, offset: u64, size: u64, prot: i32, shared: bool) -> io::Result<Self> {
        let (checked, flags) = match shared {
            true => (prot & (PROT_WRITE | PROT_EXEC), MAP_SHARED),
            false => (prot & PROT_EXEC, MAP_PRIVATE),
        };
        // SAFETY: the kernel picks the address.
        let address = unsafe { mmap(0, size, PROT_READ | checked, flags, fd, offset) }?;
        let shared_file = shared.then(|| super::call::identify(fd).ok()).flatten();
        let shared_file = shared_file.map(|(device, inode, _)| (device, inode));
        let view = Self { address, offset, size, shared_file, lost_write: None };
        // SAFETY: the mapping is the view's own. Writing is refused if the file is read-only, and
        // the enclave then never asks for it.
        unsafe {
            if checked & PROT_EXEC != 0 {
                libc::mprotect(address as _, size as usize, PROT_READ);
            }
            if shared {
                libc::mprotect(address as _, size as usize, PROT_READ | PROT_WRITE);
            }
        }
        Ok(view)
    }

    /// Whether this shares all the bytes that the other does.
    pub fn covers(&self, other: &Self) -> bool {
        self.shared_file.is_some_and(|file| other.shared_file == Some(file))
            && self.offset <= other.offset
            && other.offset + other.size <= self.offset + self.size
    }

    pub fn read(&mut self, offset: u64, into: &mut [u8]) -> io::Result<u64> {
        let count = self.transfer(libc::process_vm_readv, offset, into)?;
        // The enclave has its own copy now; the page cache keeps the file's.
        self.drop_pages(offset, count);
        Ok(count)
    }

    pub fn write(&mut self, offset: u64, from: &mut [u8]) -> io::Result<u64> {
        self.transfer(libc::process_vm_writev, offset, from).or_else(|error| {
            self.lost_write = Some(error);
            Ok(0)
        })
    }

    pub fn sync(&mut self) -> io::Result<u64> {
        self.lost_write.take().map_or(Ok(()), Err)?;
        // SAFETY: the mapping is the view's own.
        check(unsafe { libc::msync(self.address as _, self.size as usize, libc::MS_SYNC) })
    }

    pub fn punch(&mut self, offset: u64, size: u64) -> io::Result<u64> {
        let start = self.reach(offset, size)?;
        // SAFETY: the range is within the view, to which no reference exists.
        check(unsafe { libc::madvise(start as _, size as usize, libc::MADV_REMOVE) })
    }

    /// Gives a byte for each page from `offset` on, which says whether it is in the page cache.
    pub fn probe(&mut self, offset: u64, pages: &mut [u8]) -> io::Result<u64> {
        let size = pages.len() * PAGE_SIZE as usize;
        let start = self.reach(offset, size as u64)?;
        // SAFETY: `pages` has a byte for each page of the range.
        check(unsafe { libc::mincore(start as _, size, pages.as_mut_ptr()) })
    }

    /// The address of these bytes of the file, once the view holds them all.
    fn reach(&mut self, offset: u64, size: u64) -> io::Result<u64> {
        let start = offset.checked_sub(self.offset).filter(|start| start | size < 1 << 47);
        let start = start.ok_or_else(|| io::Error::from_raw_os_error(libc::EINVAL))?;
        self.grow_to(start + size)?;
        Ok(self.address + start)
    }

    fn drop_pages(&self, offset: u64, size: u64) {
        let start = self.address + (offset - self.offset);
        // SAFETY: the range is within the view, to which no reference exists.
        unsafe { libc::madvise(start as _, size as usize, libc::MADV_DONTNEED) };
    }

    /// Stops at the first page past the end of the file.
    fn transfer(&mut self, transfer: Transfer, offset: u64, buffer: &mut [u8]) -> io::Result<u64> {
        let start = self.reach(offset, buffer.len() as u64)?;
        let local = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let remote = iovec { iov_base: start as _, iov_len: buffer.len() };
        // SAFETY: one side is `buffer`, and the other lies within the view.
        match check(unsafe { transfer(libc::gettid(), &local, 1, &remote, 1, 0) } as i64) {
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(0),
            outcome => outcome.map(|count| count / PAGE_SIZE * PAGE_SIZE),
        }
    }

    /// The program may have grown its mapping with `mremap`.
    fn grow_to(&mut self, size: u64) -> io::Result<()> {
        if size > self.size {
            let (old, new) = (self.size as usize, size as usize);
            // SAFETY: the mapping is the view's own, and no reference to it exists.
            let moved = unsafe { libc::mremap(self.address as _, old, new, libc::MREMAP_MAYMOVE) };
            (self.address, self.size) = (check(moved as i64)?, size);
        }
        Ok(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the mapping is the view's own.
        unsafe { libc::munmap(self.address as _, self.size as usize) };
    }
}
