//! Builds an enclave, and enters it on the host's threads until one of them makes an OCALL.

mod construct;
pub mod counters;
#[cfg(feature = "test-hooks")]
mod hostile;
pub mod idle;
pub mod image;
mod lock_sleepers;
pub mod profile;
pub mod runner;
mod tcs_pool;
pub mod threads;

pub use construct::{Device, Recipe};
