//! The `ratel` command: it parses options, then lays out, measures and signs an enclave and hands
//! it to the untrusted runtime.
//!
//! Its layers are `util`, `config`, `keys`, `attestation`, `image` and `commands`. Each uses only
//! those before it.
#![forbid(unsafe_code)]

mod attestation;
mod commands;
mod config;
mod container;
mod gramine;
mod image;
mod keys;
mod util;

use std::ffi::OsString;
use util::failure::Failure;

/// Returns the exit status, unless a program was started.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    commands::cli::parse(arguments).and_then(commands::execute).unwrap_or_else(Failure::report)
}
