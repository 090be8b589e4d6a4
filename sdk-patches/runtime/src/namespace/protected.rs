//! A file that the host keeps, but cannot change unnoticed. `fd` is always the host's descriptor.

use super::encrypted::Encrypted;
use super::steps;
use super::trusted::Trusted;
use alloc::vec::Vec;
use ratel_syscalls::Errno;
use ratel_vault::FileIo;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Protected {
    Trusted(Trusted),
    Encrypted(Encrypted),
}

/// Calls `read` until `into` is full or the file ends, and says how much that gave.
pub fn fill(offset: u64, into: &mut [u8], read: impl Fn(u64, usize) -> Vec<u8>) -> usize {
    let mut done = 0;
    while done < into.len() {
        let bytes = read(offset.saturating_add(done as u64), into.len() - done);
        into[done..][..bytes.len()].copy_from_slice(&bytes);
        done += bytes.len();
        if bytes.is_empty() {
            break;
        }
    }
    done
}

impl Protected {
    /// For what the host does on the way to the contents.
    pub fn require<T>(&self, outcome: Result<T, Errno>) -> T {
        match self {
            Self::Trusted(trusted) => trusted.require(outcome),
            Self::Encrypted(file) => outcome.unwrap_or_else(|errno| file.end_run(errno.into())),
        }
    }

    pub fn size(&self, fd: i32) -> Result<u64, Errno> {
        match self {
            Self::Trusted(trusted) => Ok(trusted.file.size),
            Self::Encrypted(encrypted) => encrypted.metadata(fd).map(|metadata| metadata.size),
        }
    }

    /// At most [`ratel_vault::MOST_AT_ONCE`] bytes. A failure ends the run.
    pub fn read(&self, fd: i32, offset: u64, length: usize) -> Vec<u8> {
        match self {
            Self::Trusted(trusted) => {
                let fetch = |at, into: &mut [u8]| steps::run(fd, &mut [FileIo::Read(at, into)]);
                trusted.read(offset, length, fetch)
            }
            Self::Encrypted(encrypted) => encrypted.read(fd, offset, length),
        }
    }

    pub fn read_into(&self, fd: i32, offset: u64, into: &mut [u8]) -> usize {
        fill(offset, into, |offset, length| self.read(fd, offset, length))
    }
}
