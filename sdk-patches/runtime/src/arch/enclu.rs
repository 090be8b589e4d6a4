//! The ENCLU leaves that the runtime uses, other than EEXIT.

use core::arch::{asm, global_asm};
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::ocall::REPORT_SIZE;
use ratel_sgx_arch::{GprSgx, PAGE_SIZE, enclu_page_loop, leaf, secinfo};

static PAGES_ACCEPTED: AtomicU64 = AtomicU64::new(0);

// Every frequent leaf, EEXIT too, runs this one ENCLU. The simulator traps one that is alone at the
// end of a page more cheaply, and hardware does not care.
global_asm!(
    ".pushsection .text.enclu, \"ax\"",
    ".globl ratel_enclu, ratel_page_loop",
    ".balign 4096, 0xcc",
    ".fill 4096 - 3, 1, 0xcc",
    "ratel_enclu:",
    enclu_page_loop!(),
    "ret",
    "ratel_page_loop: jmp 6b",
    ".popsection",
);

unsafe extern "C" {
    static ratel_enclu: u8;
}

/// The page, if these are the registers of a leaf that is about to change one.
pub(super) fn page_being_changed(saved: &GprSgx) -> Option<u64> {
    let [rax, rcx, ..] = saved.gprs;
    let is_page_leaf = (leaf::EACCEPT..=leaf::EACCEPTCOPY).contains(&(rax as u32));
    (saved.rip == &raw const ratel_enclu as u64 && is_page_leaf).then_some(rcx)
}

#[repr(C, align(64))]
struct SecInfo([u64; 8]);

/// The EPCM is not as the host said it would be.
#[derive(Debug)]
pub struct Refused;

pub fn pages_accepted() -> u64 {
    PAGES_ACCEPTED.load(Relaxed)
}

/// Accepts absent pages as zeroed, readable and writable.
pub fn accept_new(pages: Range<u64>) -> Result<(), Refused> {
    PAGES_ACCEPTED.fetch_add((pages.end - pages.start) / PAGE_SIZE, Relaxed);
    accept(pages, secinfo::REG | secinfo::PENDING | secinfo::R | secinfo::W)
}

/// Accepts absent pages with these rights and the contents of the pages from `source` on.
pub fn accept_copy(pages: Range<u64>, rights: u64, source: u64) -> Result<(), Refused> {
    PAGES_ACCEPTED.fetch_add((pages.end - pages.start) / PAGE_SIZE, Relaxed);
    on_each_page(leaf::EACCEPTCOPY, pages, secinfo::REG | rights, source)
}

/// Accepts a change that the host has made, if it is the one that `flags` describe.
pub fn accept(pages: Range<u64>, flags: u64) -> Result<(), Refused> {
    on_each_page(leaf::EACCEPT, pages, flags, 0)
}

pub fn widen(pages: Range<u64>, rights: u64) -> Result<(), Refused> {
    on_each_page(leaf::EMODPE, pages, rights, 0)
}

fn on_each_page(leaf: u32, pages: Range<u64>, flags: u64, source: u64) -> Result<(), Refused> {
    assert!(!pages.is_empty());
    let info = SecInfo([flags, 0, 0, 0, 0, 0, 0, 0]);
    let reached: u64;
    // SAFETY: these leaves write only to pages that are still pending, to which no reference can
    // exist, and fault on a bad operand. LLVM reserves RBX, so it is swapped in and out.
    unsafe {
        asm!(
            "xchg rbx, r10",
            "call ratel_page_loop",
            "xchg rbx, r10",
            in("r8") leaf,
            in("r9") pages.end,
            in("r10") &raw const info,
            inout("rcx") pages.start => reached,
            inout("rdx") source => _,
            out("rax") _,
        );
    }
    if reached == pages.end { Ok(()) } else { Err(Refused) }
}

/// Large and aligned enough for any operand of EREPORT and EGETKEY.
#[repr(C, align(512))]
struct Operand([u8; 512]);

impl Operand {
    fn new(bytes: &[u8]) -> Self {
        let mut operand = Self([0; 512]);
        operand.0[..bytes.len()].copy_from_slice(bytes);
        operand
    }

    fn first<const N: usize>(&self) -> [u8; N] {
        *self.0.first_chunk().expect("no result is larger than its operand")
    }
}

/// Runs a leaf with its operands in RBX, RCX and RDX, and gives RAX.
fn on_operands(leaf: u32, [first, second, third]: &mut [Operand; 3]) -> u32 {
    let status;
    // SAFETY: EREPORT and EGETKEY write only within their operands, which are aligned, borrowed
    // mutably and in the enclave.
    unsafe {
        asm!(
            "xchg rbx, r10",
            "enclu",
            "xchg rbx, r10",
            inout("eax") leaf => status,
            in("r10") first,
            in("rcx") second,
            in("rdx") third,
            options(nostack),
        );
    }
    status
}

/// A REPORT that the enclave named by the TARGETINFO can verify. Short operands end in zeros.
pub fn report(target: &[u8], data: &[u8]) -> [u8; REPORT_SIZE] {
    let mut operands = [target, data, &[]].map(Operand::new);
    on_operands(leaf::EREPORT, &mut operands);
    operands[2].first()
}

/// The key that a KEYREQUEST names.
pub fn key(request: &[u8]) -> Option<[u8; 16]> {
    let mut operands = [request, &[], &[]].map(Operand::new);
    (on_operands(leaf::EGETKEY, &mut operands) == 0).then(|| operands[1].first())
}
