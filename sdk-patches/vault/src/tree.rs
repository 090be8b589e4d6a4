//! Where each page lies, and how its parent vouches for it.
//!
//! The first tree is the first block alone, and each further one is a level higher. A node is
//! stored before all that is under it, so a file grows only at its end.

use crate::{Error, PAGE, header};
use aegis::aegis128l::Aegis128L;
use core::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HEIGHTS: usize = 6;
pub const FANOUT: usize = PAGE / size_of::<PageKey>();
pub const LARGEST_SIZE: u64 = 1 << 47;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PageKey {
    key: [u8; 16],
    tag: [u8; 16],
}

pub type Node = [PageKey; FANOUT];

impl PageKey {
    /// All under it is zeros, and is not stored.
    pub const HOLE: Self = Self { key: [0; 16], tag: [0; 16] };

    /// `key` must be fresh.
    pub fn seal(key: [u8; 16], page: &mut [u8]) -> Self {
        Self { key, tag: Aegis128L::<16>::new(&key, &[0; 16]).encrypt_in_place(page, &[]) }
    }

    pub fn open(&self, page: &mut [u8]) -> Result<(), Error> {
        let cipher = Aegis128L::<16>::new(&self.key, &[0; 16]);
        cipher.decrypt_in_place(page, &self.tag, &[]).map_err(|_| Error::Altered)
    }
}

/// A node, or at height 0 a block of the contents.
#[derive(Clone, Copy)]
pub struct TreePosition {
    pub height: u32,
    pub page: u64,
    pub first_block: u64,
}

fn blocks_under(height: u32) -> u64 {
    (FANOUT as u64).pow(height)
}

fn pages_under(height: u32) -> u64 {
    (blocks_under(height + 1) - 1) / (FANOUT as u64 - 1)
}

impl TreePosition {
    pub fn root(height: usize) -> Self {
        let (height, lower) = (height as u32, 0..height as u32);
        let page = lower.clone().map(pages_under).sum();
        Self { height, page, first_block: lower.map(blocks_under).sum() }
    }

    pub fn blocks(self) -> Range<u64> {
        self.first_block..self.first_block + blocks_under(self.height)
    }

    pub fn overlaps(self, blocks: &Range<u64>) -> bool {
        self.first_block.max(blocks.start) < self.blocks().end.min(blocks.end)
    }

    /// Those with any of these blocks, and their places in this node.
    pub fn children(self, blocks: &Range<u64>) -> impl Iterator<Item = (usize, Self)> + use<> {
        let height = self.height - 1;
        let (width, pages) = (blocks_under(height), pages_under(height));
        let [start, end] = [blocks.start, blocks.end].map(|it| it.saturating_sub(self.first_block));
        (start / width..end.div_ceil(width).min(FANOUT as u64)).map(move |index| {
            let (page, first_block) = (self.page + 1, self.first_block + index * width);
            (index as usize, Self { height, page: page + index * pages, first_block })
        })
    }
}

pub fn offset_of(page: u64) -> u64 {
    header::SIZE as u64 + page * PAGE as u64
}

/// How many pages a file of this size spans.
pub fn pages_for(size: u64) -> u64 {
    let Some(block) = size.div_ceil(PAGE as u64).checked_sub(1) else { return 0 };
    let last = block..block + 1;
    let mut position = (0..HEIGHTS).map(TreePosition::root).find(|root| root.overlaps(&last));
    while let Some(node) = position.filter(|position| position.height > 0) {
        position = node.children(&last).next().map(|(_, child)| child);
    }
    position.expect("the trees hold the largest file").page + 1
}
