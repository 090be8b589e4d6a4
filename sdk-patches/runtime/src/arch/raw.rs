//! Access to memory that is not the runtime's own: the guest's and the host's.
//!
//! No reference to either is ever made, since other threads and the host change them at will.
//! Every function checks that it stays clear of the runtime, and survives a fault.
//!
//! Host memory is reached only in aligned words, since a narrower access can leak stale data
//! (INTEL-SA-00615 and -00657). [`Bytes`] cannot name it.

use super::image;
use core::arch::global_asm;
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_syscalls::Errno;

const WORD: u64 = 8;

global_asm!(
    "
    .macro may_fault number, instruction:vararg
    .globl ratel_fault_site_\\number
    ratel_fault_site_\\number: \\instruction
    .endm

    .globl ratel_copy_bytes, ratel_faulted
    ratel_copy_bytes:
        mov rcx, rdx
        may_fault 0, rep movsb
        xor eax, eax
        ret
    ratel_copy_words:
        xor eax, eax
        mov rcx, rdx
        cmp rdx, 32
        jb 3f
        may_fault 1, rep movsq
        ret
    2:  may_fault 2, mov rcx, [rsi]
        may_fault 3, mov [rdi], rcx
        add rsi, 8
        add rdi, 8
    3:  sub rdx, 1
        jae 2b
        ret
    ratel_compare_exchange:
        mov rax, rsi
        may_fault 4, lock cmpxchg [rdi], rdx
        mov rdx, rax
        xor eax, eax
        ret
    ratel_load:
        may_fault 5, mov rdx, [rdi]
        xor eax, eax
        ret
    ratel_faulted:
        mov eax, 1
        ret
    "
);

#[repr(C)]
struct Outcome {
    has_faulted: u64,
    value: u64,
}

unsafe extern "C" {
    static ratel_fault_site_0: u8;
    static ratel_fault_site_1: u8;
    static ratel_fault_site_2: u8;
    static ratel_fault_site_3: u8;
    static ratel_fault_site_4: u8;
    static ratel_fault_site_5: u8;
    static ratel_faulted: u8;
    fn ratel_copy_bytes(to: u64, from: u64, count: u64) -> Outcome;
    fn ratel_copy_words(to: u64, from: u64, count: u64) -> Outcome;
    fn ratel_compare_exchange(address: u64, expected: u64, new: u64) -> Outcome;
    fn ratel_load(address: u64) -> Outcome;
}

/// Where the instruction at `pc` goes on after a fault, if it may have one. The next instruction may
/// not: the caller would then repeat an update that has been made.
pub(super) fn after_fault_at(pc: u64) -> Option<u64> {
    let sites = [
        &raw const ratel_fault_site_0,
        &raw const ratel_fault_site_1,
        &raw const ratel_fault_site_2,
        &raw const ratel_fault_site_3,
        &raw const ratel_fault_site_4,
        &raw const ratel_fault_site_5,
    ];
    let end = &raw const ratel_faulted as u64;
    let is_site = match image::defends(defence::FAULT_SITES) {
        true => sites.contains(&(pc as *const u8)),
        false => (sites[0] as u64..end).contains(&pc),
    };
    is_site.then_some(end)
}

fn outcome(Outcome { has_faulted, value }: Outcome) -> Result<u64, Errno> {
    if has_faulted == 0 { Ok(value) } else { Err(Errno::EFAULT) }
}

/// Bytes of the enclave's outside the runtime, or a buffer of its own that is borrowed for the copy.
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

    /// Memory of the program or the translator.
    pub fn foreign(start: u64, len: u64) -> Self {
        assert!(start + len <= image::config().runtime_heap.start);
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
/// rest.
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
        let word = load_word(at & !(WORD - 1))?.to_ne_bytes();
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
        let (at, len, mut bytes) = (host + part.start, part.end - part.start, [0; WORD as usize]);
        copy((&mut bytes[..len as usize]).into(), Source::new(from.start + part.start, len))?;
        update_part(at, len, |_| Some(u64::from_le_bytes(bytes)))?;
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

/// Of the guest's or the host's.
fn foreign_word(address: u64) -> u64 {
    let config = image::config();
    assert!(address < config.runtime_heap.start || address >= config.enclave_size);
    assert!(address.is_multiple_of(WORD));
    address
}

fn load_word(address: u64) -> Result<u64, Errno> {
    // SAFETY: the word is aligned and outside the runtime.
    outcome(unsafe { ratel_load(foreign_word(address)) })
}

/// Atomically changes up to 7 bytes that lie in one word, unless `change` declines, and gives what
/// they were. Another thread or process may be writing the rest of the word.
pub fn update_part(
    address: u64,
    len: u64,
    change: impl Fn(u64) -> Option<u64>,
) -> Result<u64, Errno> {
    if address % WORD + len > WORD {
        return Err(Errno::EINVAL);
    }
    let (word, shift) = (address & !(WORD - 1), 8 * (address % WORD));
    let (mask, mut old) = (((1 << (8 * len)) - 1) << shift, load_word(word)?);
    loop {
        let part = (old & mask) >> shift;
        let Some(new) = change(part) else { return Ok(part) };
        // SAFETY: `load_word` has found the word aligned and outside the runtime.
        let found =
            outcome(unsafe { ratel_compare_exchange(word, old, old & !mask | new << shift) })?;
        if core::mem::replace(&mut old, found) == found {
            return Ok(part);
        }
    }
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
