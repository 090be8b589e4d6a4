//! The untrusted runtime: it builds the enclave, runs its threads, serves its OCALLs and relays
//! signals to it.
//!
//! Its layers are `os`, `enclave`, `services`, `sandbox` and `launch`. Each uses only those before it.
#![deny(unsafe_code)]

mod enclave;
mod launch;
#[allow(unsafe_code)]
mod os;
mod sandbox;
mod services;

pub use enclave::{counters::Totals, image, profile};
pub use launch::{Launch, run};
pub use os::core_flag::die_as;
pub use os::error::Error;
pub use os::fault_check::store_after_fault;
pub use os::helper_process;
pub use os::mapped::{keep_copy, map_file};
pub use os::process::{fork, kill};
pub use os::user::{User, become_user, pose_as_user};
pub use sandbox::policy;
pub use services::profile::symbols;
pub use services::quoting::finding as quoting_finding;
pub use services::signed::ImageSettings;
pub use services::watch;
pub use services::{cores, debugger};
