//! The catalog: the file tree that a manifest gives the program.
//!
//! It holds every trusted file with the hash of each chunk, and the places where something else is
//! mounted. The enclave reads it from the host as needed, and checks it chunk by chunk too, so its
//! size costs nothing at the start.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

mod entry;
pub mod pattern;
#[cfg(test)]
mod tests;
pub mod tree;
pub mod walk;

pub use entry::{Catalog, Children, Device, Entry, File, Kind, MachineFile, Mount};
pub use entry::{IN_PRIVATE_DIRECTORY, PATTERNS};

pub use ratel_abi::manifest::Key;

use ratel_abi::manifest::Hash;

/// Trusted files and the catalog are hashed in pieces of this size. The last may be shorter.
pub const CHUNK: usize = 16 << 10;

pub fn hash(chunk: &[u8]) -> Hash {
    blake3::hash(chunk).into()
}
