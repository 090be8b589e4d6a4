//! The two larger messages that cross the boundary: at the start and at the end of a run.
//! They belong to [`crate::ocall::INTERFACE_VERSION`].

use alloc::{string::String, vec::Vec};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// What an enclave is told as it starts. It is not measured, so the runtime takes it on no trust.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub pid: i32,
    /// `None` in a child process, which hears the rest from its parent's enclave.
    pub first: Option<FirstProcess>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FirstProcess {
    pub program: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
    pub descriptors: Vec<i32>,
    /// Ratel's own descriptors are at or above this.
    pub descriptor_limit: i32,
    pub blocked_signals: u64,
    pub ignored_signals: u64,
    pub settings: Settings,
}

/// What holds for every process of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Linux refuses a single writable mapping larger than this.
    pub commit_limit: u64,
    pub trace_calls: bool,
    /// Where DynamoRIO may write, if the configuration lets it.
    pub log_directory: Option<Vec<u8>>,
    /// Where a manifest's relative host paths start.
    pub base_directory: Vec<u8>,
    /// Where the host keeps the ciphertext of the run's private files, in numbered folders.
    pub private_directory: Vec<u8>,
    /// The host's policies, each an encoded `Bundle`.
    pub policies: Vec<Vec<u8>>,
    /// The customer's, for the evidence of this run.
    pub nonce: Vec<u8>,
    /// Whether the host wants to hear of all that the policies allow.
    pub learns: bool,
    pub is_profiled: bool,
    /// Whether a crash is to print the program's stack.
    pub shows_backtrace: bool,
    /// For `ratel check`: the enclave ends once it has tried its keys. Only a runtime whose
    /// manifest has a `time_of_files` knows of this.
    pub only_checks_keys: bool,
    pub is_debugged: bool,
    /// Whether the host may want the core of a process that crashes.
    pub dumps_cores: bool,
}

/// What only the enclave knows about a run. Empty unless the configuration allows diagnostics.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub committed_bytes: u64,
    pub pages_accepted: u64,
    pub stray_illegal_instructions: u64,
    pub syscalls: Vec<(String, u64)>,
    pub unsupported: Vec<Unsupported>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsupported {
    pub name: String,
    pub count: u64,
    /// Why it was refused; `None` if healthy programs try it and fall back, or this one has.
    pub reason: Option<String>,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("these messages hold only lists of known length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
