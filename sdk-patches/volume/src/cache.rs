//! The plaintext of blocks that have been read lately. A block has a new key whenever it is written,
//! so an entry that has the right key is never out of date.

use crate::BLOCK;
use crate::blocks::{BlockKey, Pointer};
use alloc::{boxed::Box, vec::Vec};
use serde::{Deserialize, Serialize};

/// Odd, so that the files start at different slots.
const STRIDE: u64 = 0x9e37_79b9;

type Plaintext = (BlockKey, [u8; BLOCK]);

#[derive(Default, Serialize, Deserialize)]
pub struct Cache {
    capacity: usize,
    #[serde(skip)]
    slots: Vec<Option<Box<Plaintext>>>,
    /// The inode and the block at which the last read has ended.
    pub last_read: (u64, u64),
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity: capacity.max(1), ..Self::default() }
    }

    fn slot(&self, inode: u64, block: u64) -> usize {
        inode.wrapping_mul(STRIDE).wrapping_add(block) as usize % self.capacity
    }

    pub fn get(&self, inode: u64, block: u64, pointer: &Pointer) -> Option<&[u8; BLOCK]> {
        let (key, bytes) = self.slots.get(self.slot(inode, block))?.as_deref()?;
        (*key == pointer.key).then_some(bytes)
    }

    /// `bytes` has a block for each pointer.
    pub fn put(&mut self, inode: u64, first: u64, pointers: &[Pointer], bytes: &[u8]) {
        self.slots.resize_with(self.capacity, || None);
        let blocks = (first..).zip(pointers).zip(bytes.as_chunks().0);
        for ((block, pointer), bytes) in blocks.filter(|it| it.0.1.is_written()) {
            let slot = self.slot(inode, block);
            match &mut self.slots[slot] {
                Some(entry) => (entry.0, entry.1) = (pointer.key, *bytes),
                vacant => *vacant = Some(Box::new((pointer.key, *bytes))),
            }
        }
    }
}
