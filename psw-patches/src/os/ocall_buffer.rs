//! A thread's OCALL buffer: the host memory through which its OCALLs pass.

use super::{buffer_pool::BufferPool, mmap};
use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};
use ratel_abi::messages::{Start, encode};
use ratel_abi::ocall::{Op, area};
use ratel_driver::ThreadKey;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Call;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use zerocopy::FromBytes;

/// Room for the largest transfer that Linux makes in one call. Only the pages used cost memory.
pub(super) const SIZE: u64 = (2 << 30) + (64 << 20);

/// How much of the call buffer is never given back, and how many smaller calls in a row show that
/// the rest is no longer needed. A loop of large transfers has a few small calls between them.
const KEPT: u64 = 1 << 20;
const SMALLER_CALLS_TO_SHRINK: u32 = 16;

/// The words before the service buffer, which the signal handler uses too.
pub(super) type Header = [AtomicU64; area::SERVICE as usize / 8];

pub struct OcallBuffer {
    start: u64,
    owner: Owner,
    /// Shared with its helpers' views. There must be none when the memory goes.
    viewers: Arc<()>,
    /// Under confinement, only entries with this key reach the buffer.
    key: Option<ThreadKey>,
    /// How far the call buffer may hold memory, and how far the latest smaller calls have used it.
    used: u64,
    used_lately: u64,
    smaller_calls: u32,
}

#[derive(Clone, Copy)]
enum Owner {
    Private,
    Shared,
    BufferPool(&'static BufferPool),
    /// A jail's view of one that its broker has taken from the pool.
    Brokers,
    /// A helper's view of its caller's.
    Callers,
}

impl OcallBuffer {
    pub fn new() -> io::Result<Self> {
        let start = reserve(SIZE, MAP_PRIVATE)?;
        Ok(Self::at(start, Owner::Private)).inspect(Self::keep_from_children)
    }

    /// One that the next child shares.
    pub fn shared() -> io::Result<Self> {
        Ok(Self::at(reserve(SIZE, MAP_SHARED)?, Owner::Shared))
    }

    pub fn from_pool(pool: &'static BufferPool) -> io::Result<Self> {
        Ok(Self::at(pool.take()?, Owner::BufferPool(pool)))
    }

    /// In a jail: the buffer that the broker has named.
    pub fn of_broker(pool: &BufferPool, start: u64) -> Self {
        assert!(pool.has_buffer_at(start));
        Self::at(start, Owner::Brokers)
    }

    fn at(start: u64, owner: Owner) -> Self {
        let viewers = Arc::default();
        Self { start, owner, viewers, key: None, used: KEPT, used_lately: KEPT, smaller_calls: 0 }
    }

    /// A second view, for a thread that takes turns with this one.
    pub fn for_helper(&self) -> Self {
        let mut view = Self::at(self.start, Owner::Callers);
        view.viewers = self.viewers.clone();
        view
    }

    pub fn open_to(mut self, key: Option<ThreadKey>) -> io::Result<Self> {
        self.key = key;
        if let Some(key) = &self.key {
            // SAFETY: the host trusts nothing in a buffer, and `drop` unmaps or revokes it.
            unsafe { key.grant(self.start..self.start + SIZE) }?;
        }
        Ok(self)
    }

    pub fn key(&self) -> Option<&ThreadKey> {
        self.key.as_ref()
    }

    /// A child must forget its copy of this value, rather than drop it.
    pub fn keep_from_children(&self) {
        advise(self.start, SIZE, libc::MADV_DONTFORK);
    }

    pub fn share_with_children(&self) {
        advise(self.start, SIZE, libc::MADV_DOFORK);
    }

    /// In a child, which has this buffer but not the pool that it came from.
    pub fn inherited(mut self) -> Self {
        self.owner = Owner::Shared;
        self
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

    /// A copy of the operation and its arguments.
    pub fn request(&self) -> (Option<Op>, [u64; 7]) {
        let args = std::array::from_fn(|index| self.get(area::ARGS + 8 * index as u64));
        (Op::from_number(self.get(area::OP)), args)
    }

    /// A copy of the call that the enclave offers to its helper.
    pub fn offer(&self) -> Call {
        let [number, args @ ..]: [u64; 7] =
            std::array::from_fn(|index| self.get(area::OFFER + 8 * index as u64));
        Call { number, args }
    }

    pub fn work_pending(&self) -> &AtomicU64 {
        &self.header()[area::ATTENTION as usize / 8]
    }

    /// Puts a signal in the mailbox, given the first words of its `siginfo_t`.
    pub fn post(&self, info: [u64; 3]) {
        super::relay::post(self.header(), &info);
    }

    /// The list of `count` descriptors in the call buffer.
    pub fn descriptors(&mut self, count: usize) -> io::Result<&mut [RawFd]> {
        let list = <[RawFd]>::mut_from_prefix_with_elems(self.call_buffer(), count);
        Ok(list.map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?.0)
    }

    fn contents(&mut self) -> &mut [u8] {
        let start = (self.start + area::SERVICE) as *mut u8;
        // SAFETY: the range is mapped, and apart from the header. An honest enclave leaves it
        // alone meanwhile, and against a hostile one, whatever is checked is copied out first.
        unsafe { std::slice::from_raw_parts_mut(start, (SIZE - area::SERVICE) as usize) }
    }

    /// The first `length` bytes of the service buffer.
    pub fn service(&mut self, length: u64) -> io::Result<&mut [u8]> {
        let bytes = self.contents()[..area::SERVICE_SIZE as usize].get_mut(..length as usize);
        bytes.ok_or_else(|| io::Error::from_raw_os_error(libc::EINVAL))
    }

    /// A copy of them, which the enclave cannot change after a check.
    pub fn read_service(&mut self, length: usize) -> io::Result<Vec<u8>> {
        self.service(length as u64).map(|bytes| bytes.to_vec())
    }

    /// Puts a short answer in the service buffer.
    pub fn leave(&mut self, bytes: &[u8]) {
        self.contents()[..bytes.len()].copy_from_slice(bytes);
    }

    /// In the first thread's buffer.
    pub fn leave_start_message(&mut self, start: &Start) {
        let message = encode(start);
        self.call_buffer()[..message.len()].copy_from_slice(&message);
        self.set(area::RESULT, message.len() as u64);
        self.set(
            area::BLOCKED,
            start.first.as_ref().map_or(u64::MAX, |first| first.blocked_signals),
        );
    }

    pub fn call_buffer(&mut self) -> &mut [u8] {
        &mut self.contents()[area::SERVICE_SIZE as usize..]
    }

    /// Notes how much of the call buffer a call is about to use, and frees what calls no longer do.
    pub fn shrink_towards(&mut self, extent: u64) {
        self.used = self.used.max(extent);
        self.used_lately = self.used_lately.max(extent);
        self.smaller_calls += 1;
        if self.used_lately < self.used / 2 {
            if self.smaller_calls < SMALLER_CALLS_TO_SHRINK {
                return;
            }
            self.give_up(self.used_lately..self.used);
            self.used = self.used_lately;
        }
        (self.used_lately, self.smaller_calls) = (KEPT, 0);
    }

    /// Lets go of the call buffer's pages that start in this range. Zeros take their place.
    pub fn give_up(&mut self, range: Range<u64>) {
        let [start, end] = [range.start, range.end].map(|at| at.next_multiple_of(PAGE_SIZE));
        let is_private = matches!(self.owner, Owner::Private);
        let advice = if is_private { libc::MADV_DONTNEED } else { libc::MADV_REMOVE };
        let pages = &mut self.call_buffer()[start as usize..end as usize];
        // SAFETY: the pages stay mapped, and nothing else borrows them.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), advice) };
    }
}

impl Drop for OcallBuffer {
    fn drop(&mut self) {
        match self.owner {
            Owner::Callers => {}
            _ if Arc::strong_count(&self.viewers) > 1 => panic!("a buffer outlives its helper"),
            Owner::BufferPool(pool) => pool.give_back(self.start),
            Owner::Brokers => {
                let range = self.start..self.start + SIZE;
                // SAFETY: `open_to` granted the range, and a pool stays mapped.
                let revoked = self.key.as_ref().map(|key| unsafe { key.revoke(range) });
                revoked.transpose().expect("that splits no mapping");
            }
            // SAFETY: the mapping is this value's own, and nothing borrows from it any more.
            _ => _ = unsafe { libc::munmap(self.start as _, SIZE as usize) },
        }
    }
}

pub(super) fn reserve(size: u64, sharing: i32) -> io::Result<u64> {
    let flags = sharing | MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: the kernel picks the address.
    unsafe { mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0) }
}

pub(super) fn advise(start: u64, size: u64, advice: i32) {
    // SAFETY: callers name their own mapping, and clear it only if nothing borrows from it.
    unsafe { libc::madvise(start as _, size as usize, advice) };
}
