//! Reads one file in format 1: a header, and six trees of pages that hold its blocks in order.

use super::{Tag, tag_of};
use crate::blocks::Pointer;
use crate::keys::Envelope;
use crate::{BLOCK, BLOCK_SIZE, Disk, Error, FileIo, Keys, MAGIC, MOST_AT_ONCE, Part, Result};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const HEADER_SIZE: u64 = 512;
const FANOUT: u64 = 128;
const MOST_BLOCKS: usize = MOST_AT_ONCE / BLOCK;

/// A page's key and its tag, or zeros for a hole.
type Link = [[u8; 16]; 2];

#[derive(FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
struct Body {
    id: [u8; 16],
    generation: u64,
    /// The page at which the journal starts.
    journal: u64,
    size: u64,
    mode: u32,
    journal_pages: u32,
    /// The directory that it was made in, and the paths from there that it may have.
    home: Tag,
    names: [Tag; 9],
    tops: [Link; 6],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    envelope: Envelope,
    body: Body,
    tag: [u8; 32],
}

/// A node, or at height 0 a block. A node is stored before all that is under it.
#[derive(Clone, Copy, Default)]
struct Position {
    height: u32,
    page: u64,
    first_block: u64,
}

impl Position {
    /// What follows all that is under it.
    fn next(self) -> Self {
        let pages = (FANOUT.pow(self.height + 1) - 1) / (FANOUT - 1);
        Self {
            page: self.page + pages,
            first_block: self.first_block + FANOUT.pow(self.height),
            ..self
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct File {
    path: Vec<u8>,
    body: Body,
    /// The pages that a write has left in the journal.
    journal: Vec<u64>,
}

fn offset_of(page: u64) -> u64 {
    HEADER_SIZE + page * BLOCK_SIZE
}

impl File {
    pub fn open(disk: &mut dyn Disk, keys: &[&dyn Keys], path: &[u8]) -> Result<Self> {
        let mut read = |step| disk.run(Part::Old(path), &mut [step]).map_err(Error::Unreadable);
        let (mut header, mut journal) = (Header::new_zeroed(), [0u64; BLOCK / 8]);
        read(FileIo::Read(0, header.as_mut_bytes()))?;
        let Header { envelope, mut body, tag } = header;
        if envelope.magic != MAGIC {
            return Err(Error::NotEncrypted);
        } else if envelope.version != 1 {
            return Err(Error::NewerFormat);
        }
        let cipher = envelope.cipher(&envelope.find_key(keys)?.1);
        cipher
            .decrypt_in_place(body.as_mut_bytes(), &tag, envelope.as_bytes())
            .or(Err(Error::Damaged))?;
        // These numbers need no tag, since each page is checked against its link.
        let journal = journal.get_mut(..body.journal_pages as usize).ok_or(Error::Damaged)?;
        if !journal.is_empty() {
            let step = FileIo::Read(offset_of(body.journal), journal.as_mut_bytes());
            disk.run(Part::Old(path), &mut [step]).map_err(Error::Unreadable)?;
        }
        Ok(Self { path: path.into(), body, journal: journal.into() })
    }

    pub fn size(&self) -> u64 {
        self.body.size
    }

    /// As in `struct stat`.
    pub fn mode(&self) -> u32 {
        self.body.mode
    }

    /// All names of one file have the same.
    pub fn id(&self) -> [u8; 16] {
        self.body.id
    }

    pub fn home(&self) -> Tag {
        self.body.home
    }

    /// `path` starts with a slash, at the top of the encrypted directory.
    pub fn has_name(&self, path: &[u8]) -> bool {
        self.body.names.contains(&tag_of(path))
    }

    fn read_pages(&self, disk: &mut dyn Disk, pages: &[(Position, Link)]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; pages.len() * BLOCK];
        let steps = pages.iter().zip(bytes.chunks_mut(BLOCK)).map(|((position, _), into)| {
            let newer =
                (self.body.journal + 1..).zip(&self.journal).find(|it| *it.1 == position.page);
            FileIo::Read(offset_of(newer.map_or(position.page, |it| it.0)), into)
        });
        disk.run(Part::Old(&self.path), &mut Vec::from_iter(steps)).map_err(Error::Unreadable)?;
        for (&(_, [key, tag]), page) in pages.iter().zip(bytes.chunks_mut(BLOCK)) {
            Pointer { address: 0, key, tag }.open(page)?;
        }
        Ok(bytes)
    }

    fn find(
        &self,
        disk: &mut dyn Disk,
        (position, link): (Position, Link),
        wanted: &Range<u64>,
        found: &mut Vec<(Position, Link)>,
    ) -> Result<()> {
        let is_outside =
            position.first_block >= wanted.end || position.next().first_block <= wanted.start;
        if link == Link::default() || is_outside || found.len() == MOST_BLOCKS {
            return Ok(());
        } else if position.height == 0 {
            found.push((position, link));
            return Ok(());
        }
        let mut child =
            Position { height: position.height - 1, page: position.page + 1, ..position };
        for link in self.read_pages(disk, &[(position, link)])?.as_chunks::<32>().0 {
            self.find(disk, (child, zerocopy::transmute!(*link)), wanted, found)?;
            child = child.next();
        }
        Ok(())
    }

    /// The first of these blocks that are no holes: their numbers, and all their bytes.
    fn read_blocks(&self, disk: &mut dyn Disk, wanted: Range<u64>) -> Result<(Vec<u64>, Vec<u8>)> {
        let (mut top, mut found) = (Position::default(), Vec::new());
        for link in self.body.tops {
            self.find(disk, (top, link), &wanted, &mut found)?;
            top = Position { height: top.height + 1, ..top.next() };
        }
        Ok((found.iter().map(|it| it.0.first_block).collect(), self.read_pages(disk, &found)?))
    }

    /// The bytes must lie in the file, and be at most [`MOST_AT_ONCE`].
    pub fn read(&self, disk: &mut dyn Disk, bytes: Range<u64>) -> Result<Vec<u8>> {
        let (start, mut all, mut next) =
            (bytes.start / BLOCK_SIZE * BLOCK_SIZE, Vec::new(), bytes.start);
        while let Some((offset, part)) = self.next_data(disk, next..bytes.end)? {
            all.resize((offset - start) as usize, 0);
            next = offset + part.len() as u64;
            all.extend(part);
        }
        all.resize((bytes.end - start) as usize, 0);
        Ok(all.split_off((bytes.start - start) as usize))
    }

    /// The first stretch of blocks with any of these bytes that is no hole, and its offset.
    pub fn next_data(
        &self,
        disk: &mut dyn Disk,
        bytes: Range<u64>,
    ) -> Result<Option<(u64, Vec<u8>)>> {
        let end = bytes.end.min(self.size());
        if end <= bytes.start {
            return Ok(None);
        }
        let (numbers, mut data) =
            self.read_blocks(disk, bytes.start / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE))?;
        Ok(numbers.chunk_by(|left, right| left + 1 == *right).next().map(|run| {
            let offset = run[0] * BLOCK_SIZE;
            data.truncate((run.len() * BLOCK).min((self.size() - offset) as usize));
            (offset, data)
        }))
    }
}
