//! What an enclave gives the host of a process that has crashed. The host makes an ELF core of it,
//! or the image's owner does, if it is encrypted.
//!
//! It is a stream of [`Record`]s, each after its length as a `u32`. That is cut into chunks of one
//! size, so that no length can be seen in the ciphertext.

use crate::debugger::{Registers, SigInfo};
use alloc::vec::Vec;
use serde::{Deserialize, Serialize};

pub const CHUNK: usize = 64 << 10;

/// An encrypted core starts with this.
pub const MAGIC: &[u8; 11] = b"Ratel core\0";

/// They come in this order. A report of denied paths has only the first kind and the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// With one of [`crate::ocall::denial`].
    Denied(Vec<u8>, u64),
    Process(Process),
    /// The first one is that which has got the signal.
    Thread {
        tid: i32,
        blocked_signals: u64,
        registers: Registers,
    },
    Mapping(Mapping),
    /// The bytes follow the record. Those of a dumped mapping that none gives are zeros.
    Memory {
        address: u64,
        length: u32,
    },
    End,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub uid: u32,
    pub signal: SigInfo,
    pub path: Vec<u8>,
    /// The start of them, with a NUL after each.
    pub arguments: Vec<u8>,
    pub auxiliary: Vec<[u64; 2]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub start: u64,
    pub size: u64,
    /// So many bytes from its start are in the core.
    pub dumped: u64,
    pub prot: u64,
    /// Its path, and the offset in it.
    pub file: Option<(Vec<u8>, u64)>,
}
