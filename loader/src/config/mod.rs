//! Reads and checks what users write: options, manifests and policies.

pub mod enclave_options;
pub mod hashes;
pub mod manifest;
pub mod monitors;
pub mod policy_file;
pub mod profiler_flags;
pub mod public_key;
pub mod settings_file;
pub mod size;
pub mod tls_name;
