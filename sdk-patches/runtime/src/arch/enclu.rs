//! The ENCLU leaves that the runtime uses, other than EEXIT.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_sgx_arch::{PAGE_SIZE, enclu_page_loop, leaf, secinfo};

static PAGES_ACCEPTED: AtomicU64 = AtomicU64::new(0);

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
            enclu_page_loop!(),
            "xchg rbx, r10",
            in("r8") leaf,
            in("r9") pages.end,
            in("r10") &raw const info,
            inout("rcx") pages.start => reached,
            inout("rdx") source => _,
            out("rax") _,
            options(nostack),
        );
    }
    if reached == pages.end { Ok(()) } else { Err(Refused) }
}

/// The XFRM that the host chose, which the measurement does not cover.
pub fn own_xfrm() -> u64 {
    #[repr(C, align(512))]
    struct Operand([u64; 64]);
    const XFRM_WORD: usize = 7;

    // Zeros serve as both the TARGETINFO and the report data.
    let zeros = Operand([0; 64]);
    let mut report = Operand([0; 64]);
    // SAFETY: EREPORT writes 432 bytes to `report`; all operands are aligned and in the enclave.
    unsafe {
        asm!(
            "xchg rbx, r10",
            "enclu",
            "xchg rbx, r10",
            inout("eax") leaf::EREPORT => _,
            in("r10") &raw const zeros,
            in("rcx") &raw const zeros,
            in("rdx") &raw mut report,
            options(nostack),
        );
    }
    report.0[XFRM_WORD]
}
