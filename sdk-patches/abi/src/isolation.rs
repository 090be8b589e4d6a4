//! How the monitors ask the runtime which checks a block needs under `--isolate`. See
//! [`crate::gate::PLAN_CHECKS`].
//!
//! A general register is named by the number that encodes it, and so is any other kind.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const NO_REGISTER: u8 = 0xff;
pub const FS: u8 = 4;
pub const GS: u8 = 5;

/// A base that takes a negative displacement must be at least this, or the sum could wrap.
pub const LOWEST_BASE: u32 = 0x8000;

/// One instruction, as it will be in the code cache.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Step {
    /// The address to which `code` is relative.
    pub ip: u64,
    pub code: [u8; 21],
    /// How many steps on its branch leads, if that is a later one. Otherwise 0.
    pub ahead: u8,
    /// 0 stands for code that is not to be checked, and that may do anything or be jumped to.
    pub length: u8,
    /// Bits of [`seen`].
    pub seen: u8,
}

/// What the translator takes an instruction for. One that is not as it seems is refused.
pub mod seen {
    /// It is a branch or a system call, and the translator keeps control.
    pub const BRANCH: u8 = 1;
    /// It has an operand to which the translator adds the program's FS or GS base.
    pub const VIRTUAL_SEGMENT: u8 = 2;
    /// Control may come to it from anywhere.
    pub const ENTRY: u8 = 4;
    /// Control goes on from it to code that is not the next step.
    pub const LAST: u8 = 8;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Plan {
    pub checks: [Check; 2],
    pub action: Action,
    /// For a repeated instruction: it may run in one go if its count is below 2 to this power.
    pub count_bits: u8,
    pub padding: [u8; 6],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Action {
    #[default]
    Run,
    /// The same, with checks that depend on no other instruction's.
    RunAlone,
    /// A string instruction with REP. Each round that runs singly is checked.
    Repeat,
    RepeatWhileEqual,
    RepeatWhileUnequal,
    /// A hint, which must not fault.
    Drop,
    /// Its accesses cannot be described, so it becomes an illegal instruction.
    Refuse,
}

/// The address is `base + index * scale + displacement + term`. It passes if it has no bit of the
/// mask. The runtime takes UD1 for a check that has failed: see [`trap`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Check {
    /// It fits 32 bits, unless it is the whole address.
    pub displacement: i64,
    pub method: Method,
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    /// 4 or 8.
    pub address_bytes: u8,
    pub writes: bool,
    /// The register that the method borrows, and whether its slot holds its value already.
    pub scratch: u8,
    pub is_saved: bool,

    pub term: Term,
    pub term_register: u8,
    pub term_bytes: u8,
    pub lanes: u8,
    pub condition: Condition,
    pub condition_register: u8,
    /// Of a vector of signs: its size, and that of an element.
    pub vector_bytes: u8,
    pub element_bytes: u8,

    pub shortcut: Shortcut,
    pub padding: [u8; 6],
}

/// What is enough for [`Method::Sum`] to pass, unless it is all zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Shortcut {
    /// The base has no bit of the mask,
    pub tests_base: bool,
    /// and the index is below 2 to this power, unless that is 0.
    pub index_bits: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Method {
    #[default]
    None,
    // These three change the arithmetic flags.
    Base,
    /// The base must also reach [`LOWEST_BASE`].
    HighBase,
    Sum,
    // These borrow RCX instead.
    BaseKeepingFlags,
    SumKeepingFlags,
    /// The only one that takes a term, a condition or a wide displacement.
    General,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Term {
    #[default]
    None,
    /// The base of [`FS`] or [`GS`].
    Segment,
    /// AL, for XLAT.
    LowByte,
    /// The word that holds the bit with this signed number, for BT and its like.
    BitOffset,
    /// Each element of a vector in turn, signed and scaled, for a gather or scatter.
    Lanes,
}

/// Without this there is no access, and so no fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Condition {
    #[default]
    Always,
    /// RCX is not 0.
    Count,
    /// An AVX-512 mask has the lane's bit, or without lanes any bit.
    Mask,
    /// The same, of the signs of a vector's elements.
    Signs,
}

/// Bits in the number of UD1's register. Its other operand is the forbidden memory.
pub mod trap {
    pub const WRITES: u8 = 1;
    /// The operand only holds the forbidden address.
    pub const INDIRECT: u8 = 2;
}
