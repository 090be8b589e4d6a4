//! x86-64 as the trusted runtime reads it: registers, CPUID, and what an instruction touches.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod accesses;
pub mod as_bytes;
pub mod branch;
pub mod context;
pub mod cpuid;
pub mod fault;
pub mod isolation;
pub mod next_access;
pub mod opaque;
pub mod tiles;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}
