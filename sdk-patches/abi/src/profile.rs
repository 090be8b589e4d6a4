//! What a debug enclave tells a profiler, and what it asks in order to follow the program's stack.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const DEEPEST_STACK: usize = 64;

/// The first argument of [`crate::ocall::Op::Note`].
pub mod note {
    /// `(depth)`: the program was running. Its places are `u32`s, the innermost first.
    pub const PROGRAM_SAMPLE: u64 = 0;
    pub const TRANSLATOR_SAMPLE: u64 = 1;
    /// `(is working)`: the thread has been set up, or begins to end or to run another program.
    pub const PHASE: u64 = 2;
    /// `(number)`: the process makes this call for the first time.
    pub const FIRST_USE: u64 = 3;
    /// `(bytes)`: the program's mappings have grown to this size.
    pub const ADDRESS_SPACE: u64 = 4;
}

/// How to get from an address in the program to its caller.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    /// The profile's number for the address, or 0.
    pub place: u32,
    pub is_in_libc: u16,
    /// One of [`base`].
    pub base: u16,
    /// From that to the caller's RSP. The return address lies just below.
    pub size: i32,
    /// From the caller's RSP to its saved RBP, or 0 if RBP is unchanged.
    pub saved_rbp: i32,
}

pub mod base {
    pub const UNKNOWN: u16 = 0;
    pub const RSP: u16 = 1;
    pub const RBP: u16 = 2;
    /// RSP points to a `ucontext_t`.
    pub const SIGNAL: u16 = 3;
    pub const OUTERMOST: u16 = 4;
}
