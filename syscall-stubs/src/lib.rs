//! One table declares each system call. Both halves of the marshalling and the trace derive from it.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod errno;
mod guest;

pub use errno::Errno;
pub use guest::{Failure, Guest, Interruption, Lie, ProgramMemory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub number: u64,
    pub args: [u64; 6],
}
