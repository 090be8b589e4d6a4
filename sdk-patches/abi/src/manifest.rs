//! A manifest as the runtime reads it, from [`crate::config::Config::manifest`]. `ratel check`
//! reads it from older images too, so a new field goes last and means nothing if it is zero.

use alloc::{string::String, vec::Vec};
use serde::{Deserialize, Serialize};

pub type Hash = [u8; 32];

/// From signal 1 on. The real-time signals go by their numbers.
#[rustfmt::skip]
pub const SIGNAL_NAMES: [&str; 31] = [
    "SIGHUP", "SIGINT", "SIGQUIT", "SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL",
    "SIGUSR1", "SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM", "SIGSTKFLT", "SIGCHLD",
    "SIGCONT", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGXCPU", "SIGXFSZ",
    "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO", "SIGPWR", "SIGSYS",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// For `--root`: it gives a tree of files, keeps no secret, and leaves the rest to the host.
    pub is_only_a_root: bool,
    /// A path in the enclave.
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
    pub runs_plain_code: bool,
    /// Whether the host is told of a path that the program was denied.
    pub explains_denials: bool,
    pub encrypted_directories: Vec<Vec<u8>>,
    pub has_tls_identity: bool,
    pub key_server: Option<KeyServer>,
    pub channels: Vec<Channel>,
    pub encrypts_pipes: bool,
    pub catalog: CatalogRoot,
    /// In seconds since 1970: when all that the catalog lists is said to have been written.
    pub time_of_files: u64,
    /// The trusted files that may be opened for writing, though no write succeeds.
    pub opened_for_writing: Vec<Vec<u8>>,
    /// Patterns. To open a plain file with such a name for reading counts as running it.
    pub code_names: Vec<Vec<u8>>,
    /// Bits of [`host_ipc`].
    pub host_ipc: u8,
    /// The loopback ports that are the run's own even before it listens on them.
    pub private_ports: Vec<u16>,
    /// One for each of `encrypted_directories`. An image that writes format 1 has none.
    pub volumes: Vec<VolumeRules>,
    /// The subject alternative names for RA-TLS, in DER.
    pub tls_names: Vec<u8>,
    /// The point of P-256 to which cores are encrypted, or nothing.
    pub core_key: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Key {
    /// Sealed to MRSIGNER.
    Signer,
    /// Sealed to MRENCLAVE.
    Enclave,
    Provisioned(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeRules {
    pub is_read_only: bool,
    /// A volume that is still under this key is moved to its directory's own.
    pub previous_key: Option<Key>,
    /// The name under which the key server keeps its latest root.
    pub name: Option<String>,
    /// For how many milliseconds commits may go on that the server has not acknowledged.
    pub rollback_window: u64,
}

impl VolumeRules {
    /// The host has the clock, so a window also ends after this many commits.
    pub const LONGEST_WINDOW: usize = 10_000;
}

/// What a manifest can let the host's kernel keep in the clear.
pub mod host_ipc {
    pub const MESSAGE_QUEUES: u8 = 1;
    pub const SEMAPHORES: u8 = 2;
    pub const KEYRINGS: u8 = 4;

    pub const NAMES: [(&str, u8); 3] =
        [("message_queues", MESSAGE_QUEUES), ("semaphores", SEMAPHORES), ("keyrings", KEYRINGS)];
}

/// A socket's path, and who may be at its other end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub path: Vec<u8>,
    pub mrenclave: Option<Hash>,
    /// With the product's id.
    pub mrsigner: Option<(Hash, u16)>,
    pub min_version: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyServer {
    /// A point of P-256, from its certificate.
    pub public_key: Vec<u8>,
    /// The keys to ask for.
    pub names: Vec<String>,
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
