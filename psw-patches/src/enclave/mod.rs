//! Builds an enclave, and enters it on the host's threads until one of them makes an OCALL.

mod construct;
pub mod counters;
#[cfg(feature = "test-hooks")]
mod hostile;
pub mod image;
pub mod profile;
pub mod runner;
mod tcs_pool;
pub mod threads;

pub use construct::Recipe;
