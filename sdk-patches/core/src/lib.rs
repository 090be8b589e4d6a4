//! The trusted runtime's logic that needs no enclave, so that `cargo test` can run it.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod attestation_tree;
pub mod branch;
pub mod clock;
pub mod context;
pub mod cpuid;
pub mod descriptors;
pub mod directory;
pub mod exception;
pub mod executable;
pub mod fault;
pub mod host_files;
pub mod initial_stack;
pub mod isolation;
pub mod machine;
pub mod memory;
pub mod plain;
pub mod proc_path;
pub mod proc_text;
pub mod signal;
pub mod signal_frame;
pub mod snapshot;
pub mod status;
