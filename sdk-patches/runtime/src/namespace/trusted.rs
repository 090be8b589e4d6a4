//! A file whose hashes were signed. Each chunk is checked after it has been copied in. Programs take
//! an errno for the end of a file, or for its absence, so any failure to read one ends the run.

use super::catalog::{self, Checked};
use crate::arch::lock::Mutex;
use crate::enclave;
use crate::files::hidden;
use crate::host::{self, shown};
use alloc::{vec, vec::Vec};
use ratel_abi::config::defence;
use ratel_catalog::{CHUNK, Catalog, File, hash, walk::ResolvedPath};
use ratel_syscalls::Errno;
use ratel_vault::MOST_AT_ONCE;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Flaw {
    Changed,
    /// With the host's errno.
    Unreadable(u16),
}

#[derive(Serialize, Deserialize)]
pub struct Trusted {
    pub path: Vec<u8>,
    pub inode: u64,
    pub file: File,
    pub is_carried: bool,
    pub is_led_by_host: bool,
    /// What was wrong when it was opened. It counts only if the program wants the contents.
    flaw: Option<Flaw>,
    /// The last chunk that was read and its offset, since the next read often starts in it.
    #[serde(skip)]
    latest: Mutex<(u64, Vec<u8>)>,
}

impl Trusted {
    /// `opened` is the host's descriptor for it. A carried file needs none.
    pub fn new(place: &ResolvedPath, file: File, opened: Option<Result<i32, Errno>>) -> Self {
        let flaw = opened.and_then(|opened| match opened.and_then(hidden::status) {
            Ok(found) if found.size == file.size || !enclave::defends(defence::FILE_HASHES) => None,
            Ok(_) => Some(Flaw::Changed),
            Err(Errno(errno)) => Some(Flaw::Unreadable(errno)),
        });
        let ResolvedPath { inode, is_carried, is_led_by_host, .. } = *place;
        let (path, latest) = (place.path.clone(), Mutex::default());
        Self { path, inode, file, is_carried, is_led_by_host, flaw, latest }
    }

    pub fn end_run(&self, flaw: Flaw) -> ! {
        let path = shown(&self.path);
        match flaw {
            Flaw::Changed => host::end_run(format_args!(
                "the trusted file {path} has changed since it was signed; put the signed one back, \
                 or sign again"
            )),
            Flaw::Unreadable(errno) => host::end_run(format_args!(
                "the host cannot read the trusted file {path}: {}; `ratel check IMAGE` says where \
                 it must be",
                Errno(errno)
            )),
        }
    }

    /// For what the host does on the way to the contents.
    pub fn require<T>(&self, outcome: Result<T, Errno>) -> T {
        self.flaw.inspect(|flaw| self.end_run(*flaw));
        outcome.unwrap_or_else(|Errno(errno)| self.end_run(Flaw::Unreadable(errno)))
    }

    /// Gives the bytes from `offset`, up to `length`, [`MOST_AT_ONCE`] or the end. `fetch` fills a
    /// buffer from the host's file.
    pub fn read(
        &self,
        offset: u64,
        length: usize,
        fetch: impl FnOnce(u64, &mut [u8]) -> Result<(), Errno>,
    ) -> Vec<u8> {
        self.require(Ok(()));
        let end = offset.saturating_add(length.min(MOST_AT_ONCE) as u64).min(self.file.size);
        if end <= offset {
            return Vec::new();
        } else if self.is_carried {
            return catalog::read_uncached(self.file.offset + offset..self.file.offset + end);
        }
        let start = offset - offset % CHUNK as u64;
        let wanted = (offset - start) as usize..(end - start) as usize;
        let mut latest = self.latest.lock();
        if let Some(bytes) = latest.1.get(wanted.clone()).filter(|_| latest.0 == start) {
            return bytes.into();
        }
        let mut bytes =
            vec![0; (end.next_multiple_of(CHUNK as u64).min(self.file.size) - start) as usize];
        self.require(fetch(start, &mut bytes));
        for (index, chunk) in (start / CHUNK as u64..).zip(bytes.chunks(CHUNK)) {
            if hash(chunk) != Checked.chunk_hash(self.file, index)
                && enclave::defends(defence::FILE_HASHES)
            {
                self.end_run(Flaw::Changed);
            }
        }
        let last = (bytes.len() - 1) / CHUNK * CHUNK;
        *latest = (start + last as u64, bytes[last..].into());
        bytes.truncate(wanted.end);
        bytes.drain(..wanted.start);
        bytes
    }
}
