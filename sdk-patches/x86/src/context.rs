//! The registers of a thread that is not running.

use crate::tiles;
use ratel_sgx_arch::xfrm;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The components of a [`Context`]. XSAVE ignores those outside XFRM. An enclave of ours can have
/// only [the tiles](crate::tiles) besides.
pub const XSAVE_MASK: u64 = xfrm::X87_SSE | xfrm::AVX | xfrm::AVX512;

/// The size of those components in Intel's layout. AMD's is smaller.
pub const XSAVE_SIZE: usize = 2688;

pub const DIRECTION_FLAG: u64 = 0x400;
pub const DEFAULT_FCW: u16 = 0x37f;
pub const DEFAULT_MXCSR: u32 = 0x1f80;

/// The general registers, in the order of their encoding, as in an SSA frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rflags: u64,
    pub rip: u64,
}

/// An XSAVE image in the standard format.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub struct ExtendedState {
    pub fcw: u16,
    pub fsw: u16,
    pub x87_pointers: [u8; 20],
    pub mxcsr: u32,
    pub mxcsr_mask: u32,
    pub x87_and_sse: [u8; 432],
    /// Left to software: Linux describes a signal frame's image here.
    pub description: [u32; 12],
    /// XSTATE_BV
    pub components: u64,
    /// XRSTOR faults unless this is zero.
    pub reserved: [u64; 7],
    pub wide: [u8; XSAVE_SIZE - 576],
}

impl ExtendedState {
    /// As a new process or a signal handler gets it.
    pub fn initial() -> Self {
        Self { fcw: DEFAULT_FCW, mxcsr: DEFAULT_MXCSR, ..Self::new_zeroed() }
    }

    /// The size of a standard image with these components.
    pub fn size(xfrm: u64) -> usize {
        match xfrm {
            _ if xfrm & xfrm::TILE_DATA != 0 => tiles::DATA_OFFSET + tiles::DATA_SIZE,
            _ if xfrm & xfrm::TILE_CONFIG != 0 => tiles::DATA_OFFSET,
            _ if xfrm & xfrm::AVX512 != 0 => XSAVE_SIZE,
            _ if xfrm & xfrm::AVX != 0 => 832,
            _ => 576,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[repr(C)]
pub struct Context {
    #[serde(with = "crate::as_bytes")]
    pub extended: ExtendedState,
    #[serde(with = "crate::as_bytes")]
    pub registers: Registers,
}

impl Context {
    pub fn starting_at(rip: u64, rsp: u64) -> Self {
        let registers = Registers { rip, rsp, rflags: 0x202, ..Registers::default() };
        Self { extended: ExtendedState::initial(), registers }
    }
}
