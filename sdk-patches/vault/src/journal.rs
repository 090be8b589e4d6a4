//! Puts a transaction's pages in place, so that it can be cut short anywhere.
//!
//! A page that the old header does not vouch for is simply written. The others go first to a
//! journal past the end: a page with their numbers, and then they. Writing the header that names
//! the journal commits. The journal needs no tag, since each page is checked against its parent.

use crate::header::{self, Body, Stored};
use crate::tree::offset_of;
use crate::{Error, FileIo, PAGE, Store};
use alloc::{vec, vec::Vec};
use zerocopy::IntoBytes;

const MOST_PAGES: usize = PAGE / size_of::<u64>();

/// Encrypted pages, and their numbers.
#[derive(Default)]
pub struct Pages {
    numbers: Vec<u64>,
    bytes: Vec<u8>,
}

impl Pages {
    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    pub fn clear(&mut self) {
        self.numbers.clear();
        self.bytes.clear();
    }

    /// Gives the copy.
    pub fn push(&mut self, number: u64, page: &[u8]) -> &mut [u8] {
        let start = self.bytes.len();
        self.numbers.push(number);
        self.bytes.extend_from_slice(page);
        &mut self.bytes[start..]
    }

    pub fn get(&self, number: u64) -> Option<&[u8]> {
        let index = self.numbers.iter().position(|known| *known == number)?;
        Some(&self.bytes[index * PAGE..][..PAGE])
    }

    /// One for each run of neighbours.
    pub fn writes(&self) -> impl Iterator<Item = FileIo<'_>> {
        let runs = self.numbers.chunk_by(|left, right| left + 1 == *right);
        runs.scan(&self.bytes[..], |rest, run| {
            Some(FileIo::Write(offset_of(run[0]), rest.split_off(..run.len() * PAGE)?))
        })
    }
}

/// The pages of a transaction that was committed, but perhaps not finished.
pub fn load(store: &mut impl Store, body: &Body) -> Result<Pages, Error> {
    let count = body.metadata.journal_pages as usize;
    if count == 0 {
        return Ok(Pages::default());
    }
    let (mut numbers, mut bytes) = (vec![0u64; count.min(MOST_PAGES)], vec![0; count * PAGE]);
    store.run(&mut [
        FileIo::Read(offset_of(body.journal), numbers.as_mut_bytes()),
        FileIo::Read(offset_of(body.journal + 1), &mut bytes),
    ])?;
    let is_inside = numbers.iter().all(|number| *number < body.journal);
    if is_inside { Ok(Pages { numbers, bytes }) } else { Err(Error::Altered) }
}

/// `end` lies past the file as it was and as it will be. Gives the new header, and unlocks unless
/// it fails.
pub fn commit(
    store: &mut impl Store,
    body: Body,
    [fresh, replaced]: [&Pages; 2],
    end: u64,
    new_length: Option<u64>,
) -> Result<Stored, Error> {
    let mut steps = Vec::from_iter(fresh.writes());
    let (last, pending) = (header::seal(store, body)?, &mut [0; header::SIZE]);
    let mut numbers = Vec::new();
    if !replaced.is_empty() {
        let mut body = Body { journal: end, ..body };
        body.metadata.journal_pages = replaced.numbers.len() as u32;
        *pending = header::seal(store, body)?;
        numbers.extend(&replaced.numbers);
        steps.extend([
            FileIo::Write(offset_of(end), <[u64]>::as_bytes(&numbers)),
            FileIo::Write(offset_of(end + 1), &replaced.bytes),
            FileIo::Write(0, pending),
        ]);
        steps.extend(replaced.writes());
    }
    steps.push(FileIo::Write(0, &last));
    steps.extend(new_length.map(FileIo::Truncate).into_iter().chain([FileIo::Unlock]));
    store.run(&mut steps)?;
    drop(steps);
    Ok(last)
}
