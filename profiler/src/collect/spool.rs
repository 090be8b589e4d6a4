//! Records that wait to be written, in a file that has no name.

use crate::Result;
use ratel_host::profile::{LONGEST_RECORD, Record};
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use zerocopy::IntoBytes;

/// In words.
const PIECE: u64 = 2 * LONGEST_RECORD as u64;

pub struct Spool {
    file: File,
    /// In words, and at the end of a record.
    length: AtomicU64,
    records: AtomicU64,
}

pub struct Reader<'a> {
    spool: &'a Spool,
    position: u64,
    records: u64,
    piece: Vec<u64>,
}

impl Spool {
    pub fn beside(path: &Path) -> io::Result<Self> {
        let file = tempfile::tempfile_in(Path::new(".").join(path).with_file_name(""))?;
        Ok(Self { file, length: 0.into(), records: 0.into() })
    }

    /// On a full disk the records are never read, and so count as lost.
    pub fn append(&self, words: &[u64], records: u64) {
        self.records.fetch_add(records, SeqCst);
        if self.file.write_all_at(words.as_bytes(), 8 * self.length.load(SeqCst)).is_ok() {
            self.length.fetch_add(words.len() as u64, SeqCst);
        }
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { spool: self, position: 0, records: 0, piece: Vec::new() }
    }
}

impl Reader<'_> {
    pub fn unread(&self) -> u64 {
        self.spool.records.load(SeqCst) - self.records
    }

    /// Gives how many it has read.
    pub fn read(&mut self, most: u64, mut take: impl FnMut(Record) -> Result<()>) -> Result<u64> {
        let before = self.records;
        while self.records - before < most
            && let left @ 1.. = self.spool.length.load(SeqCst) - self.position
        {
            self.piece.resize(left.min(PIECE) as usize, 0);
            self.spool.file.read_exact_at(self.piece.as_mut_bytes(), 8 * self.position)?;
            let (mut rest, start) = (&self.piece[..], self.position);
            while self.records - before < most
                && let Some(record) = Record::take(&mut rest)
            {
                self.records += 1;
                take(record)?;
            }
            self.position += (self.piece.len() - rest.len()) as u64;
            // Not every file system can give the room back.
            let _ = fallocate(
                &self.spool.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                8 * start,
                8 * (self.position - start),
            );
        }
        Ok(self.records - before)
    }
}
