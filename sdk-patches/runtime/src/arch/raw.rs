//! Access to memory that is not the runtime's own: the guest's and the host's.
//!
//! No reference to either is ever made, since other threads and the host change them at will.
//! Every function checks that it stays clear of the runtime, and survives a fault.

use super::image;
use core::arch::global_asm;
use core::ops::Range;
use ratel_syscalls::Errno;

const WORD: u64 = 8;

global_asm!(
    "
    .globl ratel_may_fault, ratel_faulted
    ratel_may_fault:
    ratel_copy_bytes:
        mov rcx, rdx
        rep movsb
        xor eax, eax
        ret
    ratel_copy_words:
        xor eax, eax
        mov rcx, rdx
        cmp rdx, 32
        jb 3f
        rep movsq
        ret
    2:  mov rcx, [rsi]
        mov [rdi], rcx
        add rsi, 8
        add rdi, 8
    3:  sub rdx, 1
        jae 2b
        ret
    ratel_compare_exchange:
        mov eax, esi
        lock cmpxchg [rdi], edx
        ret
    ratel_load_u32:
        mov eax, [rdi]
        ret
    ratel_faulted:
        mov rax, -1
        ret
    "
);

// Each gives -1 after a fault, because the primary handler sends it on to `ratel_faulted`.
unsafe extern "C" {
    static ratel_may_fault: u8;
    static ratel_faulted: u8;
    fn ratel_copy_bytes(to: u64, from: u64, count: u64) -> i64;
    fn ratel_copy_words(to: u64, from: u64, count: u64) -> i64;
    fn ratel_compare_exchange(address: u64, expected: u32, new: u32) -> i64;
    fn ratel_load_u32(address: u64) -> i64;
}

/// The instructions that may fault. After a fault they go on at the end of the range.
pub(super) fn faulting_code() -> Range<u64> {
    &raw const ratel_may_fault as u64..&raw const ratel_faulted as u64
}

fn outcome(result: i64) -> Result<u32, Errno> {
    u32::try_from(result).map_err(|_| Errno::EFAULT)
}

/// Bytes outside the runtime, or a buffer of its own that is borrowed for the copy.
pub struct Bytes<'a, const WRITABLE: bool> {
    start: u64,
    len: u64,
    borrow: core::marker::PhantomData<&'a ()>,
}

pub type Source<'a> = Bytes<'a, false>;
pub type Target<'a> = Bytes<'a, true>;

impl<const WRITABLE: bool> Bytes<'_, WRITABLE> {
    fn new(start: u64, len: u64) -> Self {
        Self { start, len, borrow: core::marker::PhantomData }
    }

    /// Memory of the program, the translator or the host.
    pub fn foreign(start: u64, len: u64) -> Self {
        let config = image::config();
        assert!(start + len <= config.runtime_heap.start || start >= config.enclave_size);
        Self::new(start, len)
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr() as u64, bytes.len() as u64)
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr() as u64, bytes.len() as u64)
    }
}

pub fn copy(to: Target, from: Source) -> Result<(), Errno> {
    assert_eq!(to.len, from.len);
    // SAFETY: each side is either borrowed with the right access or outside the runtime.
    outcome(unsafe { ratel_copy_bytes(to.start, from.start, to.len) }).map(drop)
}

/// Splits a copy into the part before the first whole word of host memory, whole words, and the
/// rest. Narrower accesses to host memory can leak stale data (INTEL-SA-00615 and -00657).
fn split_at_words(host: u64, len: u64) -> [Range<u64>; 3] {
    assert!(host >= image::config().enclave_size && host.checked_add(len + WORD).is_some());
    let head = (host.next_multiple_of(WORD) - host).min(len);
    let body = head + (len - head) / WORD * WORD;
    [0..head, head..body, body..len]
}

pub fn copy_from_host(to: Target, host: u64) -> Result<(), Errno> {
    let [head, body, tail] = split_at_words(host, to.len);
    for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
        let at = host + part.start;
        let word = load_host_word(at & !(WORD - 1)).to_ne_bytes();
        let len = part.end - part.start;
        copy(
            Target::new(to.start + part.start, len),
            word[(at % WORD) as usize..][..len as usize].into(),
        )?;
    }
    let words = (body.end - body.start) / WORD;
    // SAFETY: the words lie within `to`, and their source is outside the enclave.
    outcome(unsafe { ratel_copy_words(to.start + body.start, host + body.start, words) }).map(drop)
}

pub fn copy_to_host(host: u64, from: Source) -> Result<(), Errno> {
    let [head, body, tail] = split_at_words(host, from.len);
    for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
        let at = host + part.start;
        let mut word = load_host_word(at & !(WORD - 1)).to_ne_bytes();
        let len = part.end - part.start;
        copy(
            (&mut word[(at % WORD) as usize..][..len as usize]).into(),
            Source::new(from.start + part.start, len),
        )?;
        store_host_word(at & !(WORD - 1), u64::from_ne_bytes(word));
    }
    let words = (body.end - body.start) / WORD;
    // SAFETY: the words lie within `from`, and their target is outside the enclave.
    outcome(unsafe { ratel_copy_words(host + body.start, from.start + body.start, words) })
        .map(drop)
}

fn host_word(address: u64) -> *mut u64 {
    assert!(address >= image::config().enclave_size && address.is_multiple_of(WORD));
    address as *mut u64
}

/// A fault here stops the enclave: the host has taken away memory that it gave.
pub fn load_host_word(address: u64) -> u64 {
    // SAFETY: the word is aligned and outside the enclave, and any value is a valid `u64`.
    unsafe { host_word(address).read_volatile() }
}

pub fn store_host_word(address: u64, value: u64) {
    // SAFETY: the word is aligned and outside the enclave.
    unsafe { host_word(address).write_volatile(value) }
}

pub fn load_u32(word: Source) -> Result<u32, Errno> {
    assert_eq!(word.len, 4);
    // SAFETY: the four bytes are borrowed or outside the runtime.
    outcome(unsafe { ratel_load_u32(word.start) })
}

/// Gives what the word held before.
pub fn compare_exchange(word: Target, expected: u32, new: u32) -> Result<u32, Errno> {
    assert_eq!(word.len, 4);
    // SAFETY: the four bytes are mutably borrowed or outside the runtime.
    outcome(unsafe { ratel_compare_exchange(word.start, expected, new) })
}

/// A fault here stops the enclave.
pub fn zero(to: Target) {
    // SAFETY: the bytes are mutably borrowed or outside the runtime.
    unsafe { zero_unchecked(to.start..to.start + to.len) }
}

/// # Safety
/// No reference to `range` may exist.
pub(super) unsafe fn zero_unchecked(range: Range<u64>) {
    // SAFETY: the caller owns the range.
    unsafe { (range.start as *mut u8).write_bytes(0, (range.end - range.start) as usize) }
}
