//! A manifest as the runtime reads it, from [`crate::config::Config::manifest`]. An image holds the
//! runtime that reads it, so this form can change freely. The host never looks at it.

use alloc::vec::Vec;
use serde::{Deserialize, Serialize};

pub type Hash = [u8; 32];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// An absolute path in the enclave.
    pub program: Vec<u8>,
    /// From the program's name on.
    pub arguments: Vec<Vec<u8>>,
    /// Whether the host's arguments, but for the first, follow those.
    pub takes_host_arguments: bool,
    /// Each is `NAME=VALUE`.
    pub environment: Vec<Vec<u8>>,
    /// The names of the variables that the host may set or replace.
    pub host_variables: Vec<Vec<u8>>,
    /// The first working directory.
    pub directory: Vec<u8>,
    /// The signals that may come from outside the run. Bit 0 is signal 1.
    pub host_signals: u64,
    pub takes_host_name: bool,
    /// Whether the host is told of a path that the program was denied.
    pub explains_denials: bool,
    pub catalog: CatalogRoot,
}

/// What pins the catalog, which holds the file tree and stays outside the enclave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CatalogRoot {
    pub size: u64,
    /// Where the entry of `/` is.
    pub top: u64,
    /// One for each chunk.
    pub hashes: Vec<Hash>,
}
