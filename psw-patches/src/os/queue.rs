//! The host's end of the queue, in which the enclave leaves calls for the next exit.

use super::{buffer_pool::BufferPool, ocall_buffer};
use ratel_abi::ocall::batch::{Entry, LARGEST_SEND, queue};
use ratel_driver::Confinement;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{io, ptr};

/// It is never unmapped, and a child does not have it.
#[derive(Clone, Copy)]
pub struct Queue(u64);

impl Queue {
    pub fn new() -> io::Result<Self> {
        let start = ocall_buffer::reserve(queue::SIZE, libc::MAP_PRIVATE)?;
        ocall_buffer::advise(start, queue::SIZE, libc::MADV_DONTFORK);
        Ok(Self(start))
    }

    /// The one that a broker shares with its jail.
    pub fn in_pool(pool: &'static BufferPool) -> Self {
        Self(pool.first_page() + ratel_sgx_arch::PAGE_SIZE)
    }

    pub fn open_to_all(self, confinement: Option<Confinement>) -> io::Result<Self> {
        let (range, prot) = (self.0..self.0 + queue::SIZE, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the host copies whatever it checks out of the queue first.
        confinement.map_or(Ok(()), |it| unsafe { it.publish(range, prot) }).map(|()| self)
    }

    pub fn address(self) -> u64 {
        self.0
    }

    fn word(self, offset: u64) -> &'static AtomicU64 {
        // SAFETY: callers name a word before the ring. Those are aligned, and only used atomically.
        unsafe { &*((self.0 + offset) as *const AtomicU64) }
    }

    pub fn clock(self) -> u64 {
        self.word(queue::CLOCK).load(SeqCst)
    }

    pub fn is_empty(self) -> bool {
        self.word(queue::ADDED).load(SeqCst) == self.word(queue::DONE).load(SeqCst)
    }

    /// Shows `make` each entry that is there now, with the bytes of a send. An entry is done only once
    /// that has returned. Only one thread may call this at a time.
    pub fn work_through(self, mut make: impl FnMut(Entry, &[u8])) {
        let (added, done) = (self.word(queue::ADDED).load(SeqCst), self.word(queue::DONE));
        let mut left = added.wrapping_sub(done.load(SeqCst)).min(queue::RING_SIZE);
        while left != 0 {
            let start = self.0 + queue::RING + (added.wrapping_sub(left) & !7) % queue::RING_SIZE;
            // SAFETY: the start is aligned and in the ring, after which there is room for the largest
            // entry. The enclave can change the bytes meanwhile, but only the kernel reads those.
            let (entry, bytes) = unsafe {
                let entry = ptr::read_volatile(start as *const Entry);
                let bytes = (start as *const u8).add(size_of::<Entry>());
                (entry, std::slice::from_raw_parts(bytes, entry.length.min(LARGEST_SEND) as usize))
            };
            make(entry, bytes);
            left = left.saturating_sub(entry.size());
        }
        done.store(added, SeqCst);
    }
}
