//! The transactions since the last checkpoint, which follow the root's slots in its file.
//!
//! Each record is bound to the tag of the one before it, under a key that only this checkpoint's
//! root has. So the host can cut the log short, and can do nothing else to it.

use crate::blocks::{BlockKey, Blocks, write_error};
use crate::{BLOCK_SIZE, Error, FileIo, Part, Result};
use aegis::aegis128l::Aegis128L;
use alloc::vec::Vec;
use serde::{Deserialize, Serialize};

pub const START: u64 = 2 * BLOCK_SIZE;
/// A length and a nonce come before the ciphertext, and a tag after it.
const HEAD: usize = 4 + 16;
const TAG: usize = 16;
const LARGEST_RECORD: usize = 128 << 10;

/// A place in the log, where a record starts or would.
#[derive(Clone, Serialize, Deserialize)]
pub struct Log {
    key: BlockKey,
    pub offset: u64,
    last_tag: [u8; TAG],
    /// Whether the last record is a transaction, rather than the empty one that stands for a flush.
    pub is_open: bool,
}

/// Reads ahead.
#[derive(Default)]
pub struct Reader {
    start: u64,
    bytes: Vec<u8>,
}

impl Reader {
    fn read(&mut self, blocks: &mut Blocks, offset: u64, length: usize) -> Result<&[u8]> {
        if offset < self.start || offset + length as u64 > self.start + self.bytes.len() as u64 {
            // Most logs are empty.
            let ahead = if offset == START { length } else { LARGEST_RECORD };
            self.start = offset;
            self.bytes.resize(ahead, 0);
            let steps = &mut [FileIo::Read(offset, &mut self.bytes)];
            blocks.disk().run(Part::Root, steps).map_err(Error::Unreadable)?;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..length])
    }
}

impl Log {
    pub fn new(key: BlockKey) -> Self {
        Self { key, offset: START, last_tag: [0; TAG], is_open: false }
    }

    /// What follows a flush starts a new block, so that a torn write cannot reach back.
    fn advance(&mut self, length: usize, tag: [u8; TAG]) {
        let end = self.offset + (HEAD + length + TAG) as u64;
        self.offset = if length == 0 { end.next_multiple_of(BLOCK_SIZE) } else { end };
        (self.last_tag, self.is_open) = (tag, length != 0);
    }

    pub fn append(&mut self, blocks: &mut Blocks, text: &[u8]) -> Result<()> {
        let nonce = blocks.fresh_key();
        let mut record = [&(text.len() as u32).to_le_bytes(), &nonce[..], text, &[0; TAG]].concat();
        assert!(record.len() <= LARGEST_RECORD);
        let (text, tag) = record[HEAD..].split_last_chunk_mut().expect("it ends with a tag");
        *tag = Aegis128L::<TAG>::new(&self.key, &nonce).encrypt_in_place(text, &self.last_tag);
        let (length, tag) = (text.len(), *tag);
        blocks
            .disk()
            .run(Part::Root, &mut [FileIo::Write(self.offset, &record)])
            .map_err(write_error)?;
        self.advance(length, tag);
        Ok(())
    }

    /// Moves past the next record, unless the log ends here.
    pub fn next(&mut self, blocks: &mut Blocks, reader: &mut Reader) -> Result<Option<Vec<u8>>> {
        let head = reader.read(blocks, self.offset, HEAD)?;
        let length = u32::from_le_bytes(*head.first_chunk().expect("it starts with that")) as usize;
        if HEAD + length + TAG > LARGEST_RECORD {
            return Ok(None);
        }
        let record = reader.read(blocks, self.offset, HEAD + length + TAG)?;
        let (nonce, rest) = record[4..].split_first_chunk().expect("it has a nonce");
        let (text, tag) = rest.split_last_chunk().expect("it has a tag");
        let (mut text, cipher) = (text.to_vec(), Aegis128L::<TAG>::new(&self.key, nonce));
        let opened = cipher.decrypt_in_place(&mut text, tag, &self.last_tag).ok();
        Ok(opened.map(|()| self.advance(length, *tag)).and(Some(text)))
    }
}
