//! AMX's registers. Neither the runtime nor the translator uses them, so they stay in the CPU until
//! their thread leaves the enclave or takes a signal.

use alloc::boxed::Box;
use ratel_sgx_arch::xfrm;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

// In an XSAVE image of the standard format.
pub const CONFIG_OFFSET: usize = 2752;
pub const DATA_OFFSET: usize = 2816;
pub const CONFIG_SIZE: usize = DATA_OFFSET - CONFIG_OFFSET;
pub const DATA_SIZE: usize = 8192;

const COMPACTED: u64 = 1 << 63;

/// An XSAVE image of only these, in the compacted format.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub struct Tiles {
    legacy: [u8; 512],
    /// XSTATE_BV: those that are not in their initial state.
    pub components: u64,
    format: u64,
    reserved: [u64; 6],
    pub config: [u8; CONFIG_SIZE],
    pub data: [u8; DATA_SIZE],
}

impl Tiles {
    /// The registers of these components are zeros. XRSTOR accepts any others too.
    pub fn new(components: u64) -> Box<Self> {
        let mut tiles = Box::new(Self::new_zeroed());
        (tiles.components, tiles.format) = (components & xfrm::AMX, COMPACTED | xfrm::AMX);
        tiles
    }
}
