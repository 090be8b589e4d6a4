//! Serves OCALLs, with a module for each family. Every offset and range comes from the enclave, and
//! is checked. What a policy or a jail forbids is left to the sandbox.

pub mod abort;
mod clone_children;
pub mod coordinator;
pub mod cores;
mod cpu;
pub mod debugger;
mod dispatch;
mod enclave_memory;
pub mod exec;
pub mod executed;
pub mod files;
mod host;
#[cfg(feature = "test-hooks")]
pub mod hostile;
mod log;
pub mod profile;
pub mod public_memory;
pub mod quoting;
pub mod remote_memory;
mod running_programs;
pub mod shared_usage;
mod signals;
pub mod signed;
mod streams;
pub mod syscalls;
mod threads;
pub mod views;
pub mod watch;

pub use dispatch::{Context, answer, serve};
pub use host::{Host, RunConfig};
