//! The parts of the SGX architecture that enclave code and the simulator must agree on, and that
//! the `sgx-isa` crate lacks.
#![no_std]
#![forbid(unsafe_code)]

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const PAGE_SIZE: u64 = 4096;

/// SECINFO.FLAGS.
pub mod secinfo {
    pub const R: u64 = 1;
    pub const W: u64 = 2;
    pub const X: u64 = 4;
    pub const PENDING: u64 = 8;
    pub const MODIFIED: u64 = 0x10;
    pub const PR: u64 = 0x20;
    pub const TCS: u64 = 0x100;
    pub const REG: u64 = 0x200;
    pub const TRIM: u64 = 0x400;
}

/// With AEX-Notify, ERESUME can go to the enclave's entry point. All three bits must be set for that.
pub mod aex_notify {
    /// In ATTRIBUTES.FLAGS.
    pub const ATTRIBUTE: u64 = 0x400;
    pub const TCS_FLAG: u64 = 2;
    /// In [`GprSgx::aex_notify`](super::GprSgx::aex_notify).
    pub const ENABLED: u8 = 1;
}

/// ENCLU leaves.
pub mod leaf {
    pub const EREPORT: u32 = 0;
    pub const EGETKEY: u32 = 1;
    pub const EENTER: u32 = 2;
    pub const ERESUME: u32 = 3;
    pub const EEXIT: u32 = 4;
    pub const EACCEPT: u32 = 5;
    pub const EMODPE: u32 = 6;
    pub const EACCEPTCOPY: u32 = 7;
    pub const EDECCSSA: u32 = 9;
}

/// Exception vectors.
pub mod vector {
    pub const DE: u8 = 0;
    pub const DB: u8 = 1;
    pub const BP: u8 = 3;
    pub const BR: u8 = 5;
    pub const UD: u8 = 6;
    pub const SS: u8 = 12;
    pub const GP: u8 = 13;
    pub const PF: u8 = 14;
    pub const MF: u8 = 16;
    pub const AC: u8 = 17;
    pub const XM: u8 = 19;
}

/// Bits of a page fault's error code.
pub mod page_fault {
    pub const PRESENT: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const USER: u32 = 4;
    pub const FETCH: u32 = 0x10;
    pub const PROTECTION_KEY: u32 = 0x20;
    pub const EPCM: u32 = 0x8000;
}

/// Components of XFRM and XCR0.
pub mod xfrm {
    pub const X87_SSE: u64 = 0x3;
    pub const AVX: u64 = 0x4;
    pub const AVX512: u64 = 0xe0;
    pub const PKRU: u64 = 0x200;
    pub const TILE_CONFIG: u64 = 1 << 17;
    pub const TILE_DATA: u64 = 1 << 18;
    pub const AMX: u64 = TILE_CONFIG | TILE_DATA;
}

/// The last bytes of an SSA frame, where an AEX saves the registers.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GprSgx {
    /// In the order of their encoding: RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8 to R15.
    pub gprs: [u64; 16],
    pub rflags: u64,
    pub rip: u64,
    pub ursp: u64,
    pub urbp: u64,
    /// The vector in bits 7:0, its type in 10:8, and [`EXITINFO_VALID`].
    pub exit_info: u32,
    pub reserved: [u8; 3],
    pub aex_notify: u8,
    pub fs_base: u64,
    pub gs_base: u64,
}

pub const EXITINFO_VALID: u32 = 1 << 31;

/// Details of a #PF or #GP. They lie just below [`GprSgx`] if MISCSELECT asks for them.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ExInfo {
    pub address: u64,
    pub error_code: u32,
    pub reserved: u32,
}

/// Assembly that runs one ENCLU leaf on each page of a range. The simulator knows these bytes and
/// runs all their rounds, each checked, in one trap. It is entered at label 6, so that the ENCLU
/// can come first, and be alone on its page.
///
/// In: R8D the leaf, RBX the SECINFO, RCX the first page, R9 the end, RDX the first source page.
/// Out: RCX is R9, or the page that failed with its status in RAX.
#[macro_export]
macro_rules! enclu_page_loop {
    () => {
        "2: enclu
            jz 3f
            add rcx, 4096
            add rdx, 4096
            cmp rcx, r9
            jae 3f
         6: mov eax, r8d
            test eax, eax
            jmp 2b
         3:"
    };
}
