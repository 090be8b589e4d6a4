//! The area of host memory through which a thread makes its OCALLs.

use crate::{Hardware, Host};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use ratel_abi::ocall::{Extent, area};
use zerocopy::{FromBytes, IntoBytes};

/// An address in an [`OcallArea`]. Only an area makes one, so it never lies in the enclave.
#[derive(Clone, Copy)]
pub struct HostAddress(u64);

impl HostAddress {
    pub fn get(self) -> u64 {
        self.0
    }

    /// The start of some of the `length` bytes that this was made for.
    #[inline]
    pub fn part(self, offsets: &core::ops::Range<u64>, length: u64) -> Self {
        assert!(offsets.start <= offsets.end && offsets.end <= length);
        Self(self.0 + offsets.start)
    }
}

/// The part of a thread that its OCALLs use. Other threads and the primary handler may touch it.
#[derive(Default)]
pub struct HostThread {
    area: [AtomicU64; 2],
    pub index: usize,
    /// It runs no code of the program's, and only gives up pages of shared memory.
    pub is_service: AtomicBool,
    /// A signal or another event may need handling before the program runs again or waits.
    pub work_pending: AtomicBool,
    /// The signals that the program blocks, and those that the host was last told of.
    pub mask: AtomicU64,
    pub host_mask: AtomicU64,
    /// When the program's current call first waited, or 0. See [`area::BEGAN`].
    pub wait_began: AtomicU64,
    /// See [`area::CAUSE`].
    pub cause: AtomicU64,
    /// The id of the `vfork` child that is running on the thread, or 0.
    pub vfork_child: AtomicI32,
}

impl HostThread {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn mask(&self) -> u64 {
        self.mask.load(SeqCst)
    }

    pub fn has_work(&self) -> bool {
        self.work_pending.load(SeqCst)
    }

    pub fn note_work(&self) {
        self.work_pending.store(true, SeqCst);
    }

    pub fn take_work(&self) -> bool {
        self.has_work() && self.work_pending.swap(false, SeqCst)
    }

    pub fn set_area(&self, area: OcallArea) {
        self.area[0].store(area.start, Relaxed);
        self.area[1].store(area.size, Relaxed);
    }
}

/// A range of host memory, wholly above the enclave and its public window, laid out as in [`area`].
#[derive(Clone, Copy)]
pub struct OcallArea {
    hardware: &'static dyn Hardware,
    start: u64,
    size: u64,
}

impl Host {
    /// `None` unless the host's extent is fit for an area.
    pub fn checked_area(&self, [start, size]: Extent) -> Option<OcallArea> {
        self.checked_range(start, size).filter(|_| size >= area::CALL + area::MIN_CALL_SIZE)
    }

    /// The same, for host memory with another layout.
    pub(crate) fn checked_range(&self, start: u64, size: u64) -> Option<OcallArea> {
        let is_valid = start >= 2 * self.config.enclave_size
            && start.is_multiple_of(8)
            && start.checked_add(size).is_some_and(|end| end < 1 << 47);
        self.hardware.speculation_barrier();
        is_valid.then_some(OcallArea { hardware: self.hardware, start, size })
    }

    /// The calling thread's.
    #[inline]
    pub fn area(&self) -> OcallArea {
        self.area_of(self.thread())
    }

    #[inline]
    pub(crate) fn area_of(&self, thread: &HostThread) -> OcallArea {
        let [start, size] = thread.area.each_ref().map(|word| word.load(Relaxed));
        OcallArea { hardware: self.hardware, start, size }
    }

    /// Has the host apply the program's signal mask at this thread's next OCALL.
    pub fn publish_mask(&self) {
        let thread = self.thread();
        let mask = thread.mask();
        thread.host_mask.store(mask, Relaxed);
        self.area_of(thread).set_word(area::BLOCKED, mask);
    }

    pub fn is_vfork_child(&self) -> bool {
        self.thread().vfork_child.load(Relaxed) != 0
    }
}

impl OcallArea {
    pub fn call_buffer_size(self) -> u64 {
        self.size - area::CALL
    }

    #[inline]
    pub fn address(self, offset: u64, length: u64) -> HostAddress {
        assert!(offset + length <= self.size);
        HostAddress(self.start + offset)
    }

    #[inline]
    pub fn word(self, offset: u64) -> u64 {
        self.hardware.load_word(self.address(offset, 8))
    }

    #[inline]
    pub fn set_word(self, offset: u64, value: u64) {
        self.set_words(offset, &[value]);
    }

    #[inline]
    pub fn set_words(self, offset: u64, words: &[u64]) {
        self.hardware.store_words(self.address(offset, size_of_val(words) as u64), words);
    }

    #[inline]
    pub fn put(self, offset: u64, bytes: &[u8]) {
        self.hardware.copy_to_host(self.address(offset, bytes.len() as u64), bytes);
    }

    #[inline]
    pub fn get(self, offset: u64, into: &mut [u8]) {
        self.hardware.copy_from_host(self.address(offset, into.len() as u64), into);
    }

    pub fn value<T: FromBytes + IntoBytes>(self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        self.get(offset, value.as_mut_bytes());
        value
    }
}
