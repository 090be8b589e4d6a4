//! A file whose hashes were signed. Each chunk is checked after it has been copied in.

use super::catalog::Checked;
use crate::arch::lock::Mutex;
use crate::enclave;
use crate::host::{self, shown};
use alloc::{vec, vec::Vec};
use ratel_abi::config::defence;
use ratel_catalog::{CHUNK, Catalog, File, hash, walk::Place};
use ratel_syscalls::Errno;
use ratel_vault::MOST_AT_ONCE;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Trusted {
    pub path: Vec<u8>,
    pub inode: u64,
    pub file: File,
    /// The last chunk that was read and its offset, since the next read often starts in it.
    #[serde(skip)]
    latest: Mutex<(u64, Vec<u8>)>,
}

impl Trusted {
    pub fn new(place: &Place, file: File) -> Self {
        Self { path: place.path.clone(), inode: place.inode, file, latest: Mutex::default() }
    }

    /// For a file that the host cannot open.
    pub fn explain(&self, errno: Errno) -> Errno {
        if matches!(errno, Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::EINTR) {
            return errno;
        }
        host::log_once(format_args!(
            "the host cannot open the trusted file {}: {errno}\n\
             help: put it where the manifest says; relative paths start at --base",
            shown(&self.path)
        ));
        Errno::EIO
    }

    /// Gives the bytes from `offset`, up to `length`, [`MOST_AT_ONCE`] or the end. `fetch` fills a
    /// buffer from the host's file.
    pub fn read(
        &self,
        offset: u64,
        length: usize,
        fetch: impl FnOnce(u64, &mut [u8]) -> Result<(), Errno>,
    ) -> Result<Vec<u8>, Errno> {
        let end = offset.saturating_add(length.min(MOST_AT_ONCE) as u64).min(self.file.size);
        if end <= offset {
            return Ok(Vec::new());
        }
        let start = offset - offset % CHUNK as u64;
        let wanted = (offset - start) as usize..(end - start) as usize;
        let mut latest = self.latest.lock();
        if let Some(bytes) = latest.1.get(wanted.clone()).filter(|_| latest.0 == start) {
            return Ok(bytes.into());
        }
        let mut bytes =
            vec![0; (end.next_multiple_of(CHUNK as u64).min(self.file.size) - start) as usize];
        fetch(start, &mut bytes)?;
        for (index, chunk) in (start / CHUNK as u64..).zip(bytes.chunks(CHUNK)) {
            if hash(chunk) != Checked.chunk_hash(self.file.hashes, index)
                && enclave::defends(defence::FILE_HASHES)
            {
                host::log_once(format_args!(
                    "the trusted file {} has changed since it was signed\n\
                     help: put the signed one back, or sign again",
                    shown(&self.path)
                ));
                return Err(Errno::EIO);
            }
        }
        let last = (bytes.len() - 1) / CHUNK * CHUNK;
        *latest = (start + last as u64, bytes[last..].into());
        bytes.truncate(wanted.end);
        bytes.drain(..wanted.start);
        Ok(bytes)
    }
}
