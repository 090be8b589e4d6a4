//! A thread's area: the host memory through which its OCALLs pass.

use super::mmap;
use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};
use ratel_abi::ocall::area;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use zerocopy::FromBytes;

/// Room for the largest transfer that Linux makes in one call. Only the pages used cost memory.
const SIZE: u64 = (2 << 30) + (64 << 20);

/// The words before the service buffer, which the signal handler uses too.
pub(super) type Header = [AtomicU64; area::SERVICE as usize / 8];

pub struct Area {
    start: u64,
}

impl Area {
    pub fn new() -> io::Result<Self> {
        Self::map(MAP_PRIVATE).inspect(Self::keep_from_children)
    }

    /// One that the next child shares.
    pub fn shared() -> io::Result<Self> {
        Self::map(MAP_SHARED)
    }

    /// A child must forget its copy of this value, rather than drop it.
    pub fn keep_from_children(&self) {
        // SAFETY: the mapping is this value's own, and stays as it is in this process.
        unsafe { libc::madvise(self.start as _, SIZE as usize, libc::MADV_DONTFORK) };
    }

    fn map(sharing: i32) -> io::Result<Self> {
        let flags = sharing | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the kernel picks the address.
        unsafe { mmap(0, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0) }.map(|start| Self { start })
    }

    pub fn extent(&self) -> [u64; 2] {
        [self.start, SIZE]
    }

    pub(super) fn header(&self) -> &Header {
        // SAFETY: the mapping lives as long as `self`, and these words are only used atomically.
        unsafe { &*(self.start as *const Header) }
    }

    pub fn get(&self, offset: u64) -> u64 {
        self.header()[offset as usize / 8].load(Acquire)
    }

    pub fn set(&self, offset: u64, value: u64) {
        self.header()[offset as usize / 8].store(value, Release);
    }

    pub fn attention(&self) -> &AtomicU64 {
        &self.header()[area::ATTENTION as usize / 8]
    }

    /// Puts a signal in the mailbox, given the first words of its `siginfo_t`.
    pub fn post(&self, info: [u64; 3]) {
        super::relay::post(self.header(), &info);
    }

    /// The list of `count` descriptors in the call buffer.
    pub fn descriptors(&mut self, count: u64) -> io::Result<&mut [RawFd]> {
        let list = <[RawFd]>::mut_from_prefix_with_elems(self.call_buffer(), count as usize);
        Ok(list.map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?.0)
    }

    fn buffers(&mut self) -> &mut [u8] {
        let start = (self.start + area::SERVICE) as *mut u8;
        // SAFETY: the range is mapped, and apart from the header. The enclave's thread that owns
        // it is parked while this host thread runs.
        unsafe { std::slice::from_raw_parts_mut(start, (SIZE - area::SERVICE) as usize) }
    }

    /// The first `length` bytes of the service buffer.
    pub fn service(&mut self, length: u64) -> io::Result<&mut [u8]> {
        let bytes = self.buffers()[..area::SERVICE_SIZE as usize].get_mut(..length as usize);
        bytes.ok_or_else(|| io::Error::from_raw_os_error(libc::EINVAL))
    }

    /// Puts a short answer in the service buffer.
    pub fn leave(&mut self, bytes: &[u8]) {
        self.buffers()[..bytes.len()].copy_from_slice(bytes);
    }

    pub fn call_buffer(&mut self) -> &mut [u8] {
        &mut self.buffers()[area::SERVICE_SIZE as usize..]
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing borrows from it any more.
        unsafe { libc::munmap(self.start as _, SIZE as usize) };
    }
}
