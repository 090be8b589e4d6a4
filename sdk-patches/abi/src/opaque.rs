//! What the translator needs to know of a VEX or EVEX instruction that its own tables lack.
//! `opaque.c` in its overlay has the same structures.

use zerocopy::{Immutable, IntoBytes};

// The bits of an access.
pub const READS: u8 = 1;
pub const WRITES: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Register {
    /// In bytes, but 1 for a mask register, and 0 for none.
    pub size: u8,
    pub number: u8,
    pub access: u8,
}

#[derive(Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Opaque {
    /// The VEX or EVEX prefix, and the opcode.
    pub start: [u8; 5],
    pub modrm: u8,
    pub immediate: u8,
    pub has_immediate: bool,
    /// The whole address, if that is relative to RIP.
    pub displacement: u64,
    pub length: u8,
    /// Where such an address lies in the instruction, or 0.
    pub relative_at: u8,
    /// To the six arithmetic flags.
    pub flags_access: u8,
    pub memory_access: u8,
    pub memory_size: u8,
    /// The prefix for FS or GS, or 0.
    pub segment: u8,
    pub scale: u8,
    pub base: Register,
    pub index: Register,
    /// Its other operands and its mask, without the tiles.
    pub registers: [Register; 5],
    pub unused: [u8; 4],
}
