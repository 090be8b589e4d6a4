//! The position in a file or stream that the enclave serves. Were it the host's, the host could
//! make the program skip a line of a trusted script.
//!
//! Once a child has the descriptor too, each move is written to a file that both have, with a tag.
//! The host can then hide another process's move, but can make up none, and undo none of this
//! one's.

use crate::Caller;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use ratel_abi::config::defence;
use ratel_platform::{Host, HostFd, Loader, Save, Saver};
use ratel_syscalls::Errno;
use ratel_vault::FileIo;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::Zeroizing;

/// A read can overlap another process's write.
const ATTEMPTS: usize = 100;

/// While a process has fewer files of positions than this, each `fork` starts another. That keeps
/// them shorter than any likely RLIMIT_FSIZE.
const SHORT_FILES: usize = 8;
const RECORDS_PER_FILE: u64 = 256;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    offset_and_moves: [u64; 2],
    tag: [u8; 32],
}

/// The files in which a process has made room for shared positions. Each holds many, so that open
/// files do not use up Ratel's descriptors. A file is closed with the last of its positions.
#[derive(Default)]
pub struct PositionFiles {
    files: Vec<Weak<HostFd>>,
    /// How many more records fit in the last.
    room: u64,
}

impl PositionFiles {
    pub(crate) fn begin_fork(&mut self) {
        if self.files.last().is_none_or(|last| last.strong_count() == 0) {
            self.room = 0;
        }
        self.files.retain(|file| file.strong_count() != 0);
        if self.files.len() < SHORT_FILES {
            self.room = 0;
        }
    }

    fn allocate(&mut self, host: &'static Host) -> Result<(Arc<HostFd>, u64), Errno> {
        let file = match self.files.last().filter(|_| self.room != 0).and_then(Weak::upgrade) {
            Some(file) => file,
            None => {
                let file = Arc::new(HostFd::in_memory(host)?);
                self.files.push(Arc::downgrade(&file));
                self.room = RECORDS_PER_FILE;
                file
            }
        };
        let index = RECORDS_PER_FILE - self.room;
        self.room -= 1;
        Ok((file, index * size_of::<Record>() as u64))
    }
}

struct SharedRecord {
    file: Arc<HostFd>,
    /// Where the record is. Its first byte is also the one that is locked.
    start: u64,
    key: Zeroizing<[u8; 32]>,
    /// In a signed image, where the program would take an errno for the end of a file.
    failure_ends_run: bool,
}

impl SharedRecord {
    fn run(&self, host: &Host, batch: &mut [FileIo]) -> Result<(), Errno> {
        match host.io_batch(self.file.number(), self.start, batch) {
            Err(errno) if self.failure_ends_run => host.end_run(format_args!(
                "the host cannot keep the position in a file that two processes share: {errno}\n\
                 help: with EFBIG, raise `ulimit -f`"
            )),
            outcome => outcome,
        }
    }
}

#[derive(Default)]
pub struct Position {
    offset: u64,
    moves: u64,
    shared: Option<SharedRecord>,
}

impl Position {
    pub fn share(&mut self, cx: &Caller, is_of_a_file: bool) -> Result<(), Errno> {
        if self.shared.is_none() {
            let (file, start) = cx.files.positions.lock(cx.host).allocate(cx.host)?;
            let (key, failure_ends_run) =
                (cx.host.random_key().into(), is_of_a_file && cx.run().is_signed());
            self.shared = Some(SharedRecord { file, start, key, failure_ends_run });
        }
        Ok(())
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub fn get(&mut self, host: &Host) -> Result<u64, Errno> {
        self.fetch(host, None)
    }

    /// Also keeps the other processes waiting, until [`Self::set_and_unlock`].
    pub fn lock_and_get(&mut self, host: &Host) -> Result<u64, Errno> {
        self.fetch(host, Some(FileIo::Lock { is_exclusive: true }))
    }

    /// After [`Self::get`].
    pub fn set(&mut self, host: &Host, offset: u64) -> Result<(), Errno> {
        self.store(host, offset, None)
    }

    pub fn set_and_unlock(&mut self, host: &Host, offset: u64) -> Result<(), Errno> {
        self.store(host, offset, Some(FileIo::Unlock))
    }

    fn fetch(&mut self, host: &Host, mut first: Option<FileIo<'static>>) -> Result<u64, Errno> {
        let Some(shared) = &self.shared else { return Ok(self.offset) };
        for _ in 0..ATTEMPTS {
            let mut record = Record::new_zeroed();
            let first: Option<FileIo> = first.take();
            let read = FileIo::Read(shared.start, record.as_mut_bytes());
            shared.run(host, &mut Vec::from_iter(first.into_iter().chain([read])))?;
            let [offset, moves] = record.offset_and_moves;
            if moves <= self.moves {
                return Ok(self.offset);
            }
            if blake3::keyed_hash(&shared.key, record.offset_and_moves.as_bytes()) == record.tag
                || !host.defends(defence::FILE_POSITIONS)
            {
                (self.offset, self.moves) = (offset, moves);
                return Ok(offset);
            }
        }
        host.lied("the position in a file")
    }

    fn store(&mut self, host: &Host, offset: u64, last: Option<FileIo>) -> Result<(), Errno> {
        if let Some(shared) = &self.shared {
            let has_moved = offset != self.offset;
            self.moves += u64::from(has_moved);
            let offset_and_moves = [offset, self.moves];
            let tag = blake3::keyed_hash(&shared.key, offset_and_moves.as_bytes()).into();
            let record = Record { offset_and_moves, tag };
            let write = has_moved.then(|| FileIo::Write(shared.start, record.as_bytes()));
            shared.run(host, &mut Vec::from_iter(write.into_iter().chain(last)))?;
        }
        self.offset = offset;
        Ok(())
    }
}

impl Save for Position {
    fn save(&self, to: &mut Saver) {
        let Self { offset, moves, shared } = self;
        to.put(&(*offset, *moves));
        to.each(shared, |to, SharedRecord { file, start, key, failure_ends_run }| {
            to.shared(file);
            to.put(&(*start, key.clone(), *failure_ends_run));
        });
    }

    fn load(from: &mut Loader) -> Self {
        let (offset, moves) = from.get();
        let mut shared = from.each(|from| {
            let (file, (start, key, failure_ends_run)) = (from.shared(), from.get());
            SharedRecord { file, start, key, failure_ends_run }
        });
        Self { offset, moves, shared: shared.pop() }
    }
}
