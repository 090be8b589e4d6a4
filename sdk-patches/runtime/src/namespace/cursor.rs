//! The position in a protected file or stream. Were it the host's, the host could make the program skip a
//! line of a trusted script.
//!
//! Once a child has the descriptor too, each move is written to a file that both have, with a tag.
//! The host can then hide another process's move, but can make up none, and undo none of this one's.

use super::steps;
use crate::files::hidden::HiddenFile;
use crate::{enclave, host, random};
use alloc::vec::Vec;
use ratel_abi::config::defence;
use ratel_syscalls::Errno;
use ratel_vault::FileIo;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// A read can overlap another process's write.
const ATTEMPTS: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct Cursor {
    position: u64,
    moves: u64,
    shared: Option<(HiddenFile, [u8; 32])>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    position_and_moves: [u64; 2],
    tag: [u8; 32],
}

impl Cursor {
    pub fn share(&mut self) -> Result<(), Errno> {
        if self.shared.is_none() {
            self.shared = Some((HiddenFile::in_memory()?, random::key()));
        }
        Ok(())
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub fn get(&mut self) -> Result<u64, Errno> {
        self.load(None)
    }

    /// Also keeps the other processes waiting, until [`Self::put_back`].
    pub fn take(&mut self) -> Result<u64, Errno> {
        self.load(Some(FileIo::Lock { is_exclusive: true }))
    }

    /// After [`Self::get`].
    pub fn set(&mut self, position: u64) -> Result<(), Errno> {
        self.store(position, None)
    }

    pub fn put_back(&mut self, position: u64) -> Result<(), Errno> {
        self.store(position, Some(FileIo::Unlock))
    }

    fn load(&mut self, mut first: Option<FileIo<'static>>) -> Result<u64, Errno> {
        let Some((file, key)) = &self.shared else { return Ok(self.position) };
        for _ in 0..ATTEMPTS {
            let mut record = Record::new_zeroed();
            let first: Option<FileIo> = first.take();
            let all = first.into_iter().chain([FileIo::Read(0, record.as_mut_bytes())]);
            steps::run(file.descriptor(), &mut Vec::from_iter(all))?;
            let [position, moves] = record.position_and_moves;
            if moves <= self.moves {
                return Ok(self.position);
            }
            if blake3::keyed_hash(key, record.position_and_moves.as_bytes()) == record.tag
                || !enclave::defends(defence::FILE_POSITIONS)
            {
                (self.position, self.moves) = (position, moves);
                return Ok(position);
            }
        }
        host::lied("the position in a file")
    }

    fn store(&mut self, position: u64, last: Option<FileIo>) -> Result<(), Errno> {
        if let Some((file, key)) = &self.shared {
            let has_moved = position != self.position;
            self.moves += u64::from(has_moved);
            let position_and_moves = [position, self.moves];
            let tag = blake3::keyed_hash(key, position_and_moves.as_bytes()).into();
            let record = Record { position_and_moves, tag };
            let write = has_moved.then(|| FileIo::Write(0, record.as_bytes()));
            steps::run(file.descriptor(), &mut Vec::from_iter(write.into_iter().chain(last)))?;
        }
        self.position = position;
        Ok(())
    }
}
