//! What the trusted runtime agrees on with the code around it: the loader ([`config`]), the host
//! ([`ocall`], `messages`) and the translator ([`gate`]).
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "messages")]
extern crate alloc;

pub mod config;
#[cfg(feature = "messages")]
pub mod core_dump;
#[cfg(feature = "messages")]
pub mod debugger;
pub mod gate;
pub mod isolation;
#[cfg(feature = "messages")]
pub mod manifest;
#[cfg(feature = "messages")]
pub mod messages;
pub mod ocall;
pub mod opaque;
pub mod profile;
pub mod stub;
pub mod watchpoint;

/// Exit statuses of Ratel's own failures, as `env` has them.
pub mod exit_status {
    pub const RATEL_FAILED: u8 = 125;
    pub const CANNOT_EXECUTE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
}
