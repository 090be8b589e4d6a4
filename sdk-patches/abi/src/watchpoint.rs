//! Memory that a debugger watches. The monitors put the checks for it into translated code.

use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "messages", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Watchpoint {
    pub address: u64,
    pub length: u32,
    /// [`Self::READS`], [`Self::WRITES`] or both.
    pub accesses: u32,
}

impl Watchpoint {
    pub const MOST: usize = 16;
    pub const READS: u32 = 1;
    pub const WRITES: u32 = 2;
}
