//! The memory that a broker shares with its jail: a first page, the queue, then room for every buffer.

use super::lock;
use super::ocall_buffer::{self, advise};
use ratel_abi::ocall::MAX_THREADS;
use std::io;
use std::sync::Mutex;

/// Each thread may also have one for a `vfork` child.
const BUFFERS: u64 = 2 * MAX_THREADS as u64;
/// The first page takes the place of a buffer.
const SIZE: u64 = (1 + BUFFERS) * ocall_buffer::SIZE;

pub struct BufferPool {
    start: u64,
    /// The buffers that were given back, and the number of the last that was ever taken.
    free: Mutex<(Vec<u64>, u64)>,
}

impl BufferPool {
    /// It is never unmapped.
    pub fn reserve() -> io::Result<&'static Self> {
        let start = ocall_buffer::reserve(SIZE, libc::MAP_SHARED)?;
        advise(start, SIZE, libc::MADV_DONTDUMP);
        Ok(Box::leak(Box::new(Self { start, free: Mutex::default() })))
    }

    pub fn keep_from_children(&self) {
        advise(self.start, SIZE, libc::MADV_DONTFORK);
    }

    pub(super) fn first_page(&self) -> u64 {
        self.start
    }

    pub(super) fn has_buffer_at(&self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset.is_multiple_of(ocall_buffer::SIZE) && (ocall_buffer::SIZE..SIZE).contains(&offset)
    }

    pub(super) fn take(&self) -> io::Result<u64> {
        let (returned, last) = &mut *lock(&self.free);
        if returned.is_empty() && *last < BUFFERS {
            *last += 1;
            returned.push(self.start + *last * ocall_buffer::SIZE);
        }
        returned.pop().ok_or_else(|| io::Error::from_raw_os_error(libc::EAGAIN))
    }

    pub(super) fn give_back(&self, address: u64) {
        advise(address, ocall_buffer::SIZE, libc::MADV_REMOVE);
        lock(&self.free).0.push(address);
    }
}
