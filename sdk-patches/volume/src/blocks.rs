//! Encrypted blocks in the host's segments. Each has a fresh key of its own, which whatever points
//! to it holds with its tag. So the root vouches for every byte, and no nonce is ever used twice,
//! however often the host puts an older volume back.

use crate::{BLOCK, BLOCK_SIZE, Disk, Error, FileIo, Part, Result};
use aegis::aegis128l::Aegis128L;
use alloc::{boxed::Box, collections::BTreeSet, vec::Vec};
use core::mem::take;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A segment is 16 MiB. They are numbered from 1, so that no block is at 0.
pub const SEGMENT_BLOCKS: u64 = 4096;
const KEYS_AT_ONCE: usize = 256;

pub type BlockKey = [u8; 16];

#[derive(
    Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize,
)]
#[repr(C)]
pub struct Pointer {
    /// The block's number among those of all segments, or 0 for a hole.
    pub address: u64,
    /// Zeros for a block that has room, and has not been written.
    pub key: BlockKey,
    pub tag: [u8; 16],
}

impl Pointer {
    pub const HOLE: Self = Self { address: 0, key: [0; 16], tag: [0; 16] };

    pub fn is_written(&self) -> bool {
        self.key != [0; 16]
    }

    pub fn open(&self, block: &mut [u8]) -> Result<()> {
        let cipher = Aegis128L::<16>::new(&self.key, &[0; 16]);
        cipher.decrypt_in_place(block, &self.tag, &[]).or(Err(Error::Damaged))
    }
}

pub fn segment_of(address: u64) -> u32 {
    (address / SEGMENT_BLOCKS) as u32
}

fn offset_of(address: u64) -> u64 {
    address % SEGMENT_BLOCKS * BLOCK_SIZE
}

fn are_in_one_segment(left: &Pointer, right: &Pointer) -> bool {
    segment_of(left.address) == segment_of(right.address)
}

fn are_neighbours(left: &Pointer, right: &Pointer) -> bool {
    left.address + 1 == right.address
}

/// The host must not choose an errno that programs take for something else, such as ENOENT.
pub fn write_error(errno: Errno) -> Error {
    Error::Errno(match errno {
        Errno::ENOSPC | Errno::EDQUOT | Errno::EROFS => errno,
        Errno::EFBIG => Errno::ENOSPC,
        Errno::EACCES | Errno::EPERM => Errno::EROFS,
        _ => Errno::EIO,
    })
}

#[derive(Default, Serialize, Deserialize)]
pub struct Blocks {
    #[serde(skip)]
    disk: Option<Box<dyn Disk>>,
    pub unflushed: BTreeSet<u32>,
    /// The segments whose names are known to survive a loss of power.
    named: BTreeSet<u32>,
    #[serde(skip)]
    spare_keys: Vec<BlockKey>,
    #[serde(skip)]
    ciphertext: Vec<u8>,
}

impl Blocks {
    pub fn attach(&mut self, disk: Box<dyn Disk>) {
        self.disk = Some(disk);
    }

    pub fn disk(&mut self) -> &mut dyn Disk {
        self.disk.as_deref_mut().expect("it is attached")
    }

    pub fn fresh_key(&mut self) -> BlockKey {
        if self.spare_keys.is_empty() {
            let mut keys = take(&mut self.spare_keys);
            keys.resize(KEYS_AT_ONCE, [0; 16]);
            self.disk().random(keys.as_flattened_mut());
            self.spare_keys = keys;
        }
        self.spare_keys.pop().expect("there are some")
    }

    /// Fills one block of `into` for each pointer, but leaves it as it is for one not written.
    pub fn read(&mut self, pointers: &[Pointer], mut into: &mut [u8]) -> Result<()> {
        let is_alike = |left: &Pointer, right: &Pointer| {
            left.is_written() == right.is_written() && are_in_one_segment(left, right)
        };
        for group in pointers.chunk_by(is_alike) {
            let blocks = into.split_off_mut(..group.len() * BLOCK).expect("there is room");
            if !group[0].is_written() {
                continue;
            }
            let mut rest = &mut *blocks;
            let steps = group.chunk_by(are_neighbours).map(|run| {
                let part = rest.split_off_mut(..run.len() * BLOCK).expect("there is room");
                FileIo::Read(offset_of(run[0].address), part)
            });
            let segment = Part::Segment(segment_of(group[0].address));
            self.disk().run(segment, &mut Vec::from_iter(steps)).map_err(|errno| match errno {
                Errno::ENOENT => Error::Damaged,
                errno => Error::Unreadable(errno),
            })?;
            if self.disk().encrypts_blocks() {
                group
                    .iter()
                    .zip(blocks.chunks_mut(BLOCK))
                    .try_for_each(|(it, block)| it.open(block))?;
            }
        }
        Ok(())
    }

    /// Writes one block of `bytes` at the address of each pointer, which gets its key and its tag.
    pub fn write(&mut self, pointers: &mut [Pointer], bytes: &[u8]) -> Result<()> {
        let (mut ciphertext, encrypts) =
            (take(&mut self.ciphertext), self.disk().encrypts_blocks());
        ciphertext.clear();
        for (pointer, block) in pointers.iter_mut().zip(bytes.chunks(BLOCK)) {
            let start = ciphertext.len();
            ciphertext.extend_from_slice(block);
            ciphertext.resize(start + BLOCK, 0);
            pointer.key = self.fresh_key();
            if encrypts {
                let cipher = Aegis128L::<16>::new(&pointer.key, &[0; 16]);
                pointer.tag = cipher.encrypt_in_place(&mut ciphertext[start..], &[]);
            }
        }
        let mut rest = &ciphertext[..];
        let outcome = self.change(pointers, |offset, length| {
            FileIo::Write(offset, rest.split_off(..length as usize).expect("it has each block"))
        });
        self.ciphertext = ciphertext;
        outcome
    }

    /// Takes room on the host's disk for these blocks.
    pub fn allocate(&mut self, pointers: &[Pointer]) -> Result<()> {
        self.change(pointers, FileIo::Allocate)
    }

    fn change<'a>(
        &mut self,
        pointers: &[Pointer],
        mut step: impl FnMut(u64, u64) -> FileIo<'a>,
    ) -> Result<()> {
        for group in pointers.chunk_by(are_in_one_segment) {
            let runs = group.chunk_by(are_neighbours);
            let steps = runs.map(|run| step(offset_of(run[0].address), (run.len() * BLOCK) as u64));
            let segment = segment_of(group[0].address);
            self.unflushed.insert(segment);
            self.disk()
                .run(Part::Segment(segment), &mut Vec::from_iter(steps))
                .map_err(write_error)?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), Errno> {
        let mut has_new_names = false;
        for segment in take(&mut self.unflushed) {
            match self.disk().run(Part::Segment(segment), &mut [FileIo::Flush]) {
                // There was no room to make it.
                Err(Errno::ENOENT) => continue,
                outcome => outcome?,
            }
            has_new_names |= self.named.insert(segment);
        }
        if has_new_names { self.disk().run(Part::Directory, &mut [FileIo::Flush]) } else { Ok(()) }
    }

    /// For one that holds nothing. Nothing is lost if this fails.
    pub fn remove_segment(&mut self, segment: u32) {
        self.named.remove(&segment);
        self.unflushed.remove(&segment);
        let _ = self.disk().remove_segment(segment);
    }
}
