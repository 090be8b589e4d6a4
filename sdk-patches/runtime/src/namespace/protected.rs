//! A file that the host keeps, but cannot change unnoticed. `fd` is always the host's descriptor.

use super::encrypted::Encrypted;
use super::steps;
use super::trusted::Trusted;
use alloc::vec::Vec;
use ratel_syscalls::Errno;
use ratel_vault::Step;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Protected {
    Trusted(Trusted),
    Encrypted(Encrypted),
}

/// Calls `read` until `into` is full or the file ends, and says how much that gave.
pub fn fill(
    offset: u64,
    into: &mut [u8],
    read: impl Fn(u64, usize) -> Result<Vec<u8>, Errno>,
) -> Result<usize, Errno> {
    let mut done = 0;
    while done < into.len() {
        let bytes = read(offset.saturating_add(done as u64), into.len() - done)?;
        into[done..][..bytes.len()].copy_from_slice(&bytes);
        done += bytes.len();
        if bytes.is_empty() {
            break;
        }
    }
    Ok(done)
}

impl Protected {
    pub fn size(&self, fd: i32) -> Result<u64, Errno> {
        match self {
            Self::Trusted(trusted) => Ok(trusted.file.size),
            Self::Encrypted(encrypted) => encrypted.facts(fd).map(|facts| facts.size),
        }
    }

    /// At most [`ratel_vault::MOST_AT_ONCE`] bytes.
    pub fn read(&self, fd: i32, offset: u64, length: usize) -> Result<Vec<u8>, Errno> {
        match self {
            Self::Trusted(trusted) => {
                trusted.read(offset, length, |at, into| steps::run(fd, &mut [Step::Read(at, into)]))
            }
            Self::Encrypted(encrypted) => encrypted.look(fd, |file| file.read(offset, length)),
        }
    }

    pub fn read_into(&self, fd: i32, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        fill(offset, into, |offset, length| self.read(fd, offset, length))
    }
}
