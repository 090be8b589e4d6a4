//! Encrypted files. `docs/reference/encrypted-files.md` has the format.
//!
//! A file is a header and trees of pages. Each page is encrypted under a key of its own, which its
//! parent holds with its tag, so the header vouches for every byte. Each change is a transaction:
//! whenever it is cut short, the file reads as before it or as after it.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

mod file;
mod header;
mod journal;
pub mod names;
#[cfg(test)]
mod tests;
mod tree;

pub use file::{File, MOST_AT_ONCE, Session};
pub use header::{KeyRequest, KeySource, MAGIC, Metadata, Tag, is_usual_size, may_be_link, tag_of};
pub use tree::LARGEST_SIZE;

use ratel_syscalls::Errno;

pub const PAGE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Host(Errno),
    NotEncrypted,
    NewerFormat,
    /// It was written under another kind of key.
    OtherSource,
    /// It was sealed by a later version of the enclave, or of the CPU.
    NewerEnclave,
    NewerCpu,
    WrongKey,
    Altered,
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Host(errno)
    }
}

/// Something to do to the stored file, at an offset.
pub enum FileIo<'a> {
    /// Zeros stand for what lies past the end.
    Read(u64, &'a mut [u8]),
    Write(u64, &'a [u8]),
    Truncate(u64),
    /// Takes room on the disk for this many bytes, and changes none.
    Allocate(u64, u64),
    /// Keeps other processes from changing the file, or also from reading it.
    Lock {
        is_exclusive: bool,
    },
    Unlock,
}

/// What a file needs of the world around it.
pub trait Store {
    /// Does the steps in order, up to the first that fails.
    fn run(&mut self, steps: &mut [FileIo]) -> Result<(), Errno>;
    /// The request for the newest key.
    fn key_request(&self) -> KeyRequest;
    fn key(&self, request: &KeyRequest) -> Result<MasterKey, Error>;
    fn random(&self, into: &mut [u8]);
}

pub type MasterKey = zeroize::Zeroizing<[u8; 32]>;

/// The key for what a key server or the CPU has given.
pub fn master_key(secret: &[u8]) -> MasterKey {
    blake3::derive_key("Ratel encrypted files 1: master key", secret).into()
}
