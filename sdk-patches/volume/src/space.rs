//! Which blocks are in use. The tree has a bitmap for each segment, which is read when it is needed.
//!
//! A block that the last durable state reaches is *pinned*: even once it is freed, it is neither
//! written nor given back to the host until a later state is durable.

use crate::blocks::{Blocks, SEGMENT_BLOCKS, segment_of};
use crate::tree::{Kind, Tree};
use crate::{BLOCK_SIZE, FileIo, Part, Result};
use alloc::collections::{BTreeMap, BTreeSet, btree_map};
use alloc::{vec, vec::Vec};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

const WORDS: usize = SEGMENT_BLOCKS as usize / 64;
/// A segment with fewer free blocks is left alone, or each flush would have many files to flush.
const LEAST_ROOM: u32 = 64;

#[derive(Serialize, Deserialize)]
struct Segment {
    used: Vec<u64>,
    pinned: Vec<u64>,
    /// Those that have been freed, and still take room on the host.
    stale: Vec<u64>,
    /// About how many are neither used nor pinned.
    room: u32,
    /// Whether `used` differs from the tree's bitmap, and whether from `pinned`.
    is_unstored: bool,
    is_unsettled: bool,
}

impl Segment {
    fn count_unused(&self) -> u32 {
        self.used.iter().map(|word| word.count_zeros()).sum()
    }

    fn is_kept(&self, block: usize) -> bool {
        (self.used[block / 64] | self.pinned[block / 64]) >> (block % 64) & 1 != 0
    }

    /// Says whether the block is pinned.
    fn set_used(&mut self, address: u64, is_used: bool) -> bool {
        let (word, bit) = ((address % SEGMENT_BLOCKS / 64) as usize, 1 << (address % 64));
        let [set, cleared] = match is_used {
            true => [&mut self.used, &mut self.stale],
            false => [&mut self.stale, &mut self.used],
        };
        (set[word], cleared[word]) = (set[word] | bit, cleared[word] & !bit);
        (self.is_unstored, self.is_unsettled) = (true, true);
        self.pinned[word] & bit != 0
    }
}

#[derive(Serialize, Deserialize)]
pub struct Space {
    loaded: BTreeMap<u32, Segment>,
    /// The segment that new blocks come from.
    current: u32,
    /// Below `unexamined`, these are all the others that have room.
    with_room: BTreeSet<u32>,
    unexamined: u32,
    /// Those whose files hold nothing.
    empty: BTreeSet<u32>,
    /// False for a volume that ends with its run.
    pins: bool,
}

impl Space {
    pub fn new(first_with_room: u32, pins: bool) -> Self {
        let (loaded, with_room, empty) = Default::default();
        Self {
            loaded,
            current: first_with_room,
            with_room,
            unexamined: first_with_room + 1,
            empty,
            pins,
        }
    }

    fn load(&mut self, tree: &mut Tree, number: u32) -> Result<&mut Segment> {
        let vacant = match self.loaded.entry(number) {
            btree_map::Entry::Occupied(known) => return Ok(known.into_mut()),
            btree_map::Entry::Vacant(vacant) => vacant,
        };
        let [mut used, stale] = [(); 2].map(|()| vec![0; WORDS]);
        if let Some(bitmap) = tree.get(Kind::Bitmap.of(0, number.into()))? {
            used.as_mut_bytes().copy_from_slice(bitmap);
        }
        let pinned = if self.pins { used.clone() } else { stale.clone() };
        let mut new =
            Segment { used, pinned, stale, room: 0, is_unstored: false, is_unsettled: false };
        new.room = new.count_unused();
        Ok(vacant.insert(new))
    }

    pub fn allocate(&mut self, tree: &mut Tree) -> Result<u64> {
        loop {
            let number = self.current;
            let segment = self.load(tree, number)?;
            let taken =
                segment.used.iter().zip(&segment.pinned).map(|(used, pinned)| used | pinned);
            if let Some((word, bits)) = (0..).zip(taken).find(|(_, bits)| *bits != u64::MAX) {
                let block = 64 * word + u64::from(bits.trailing_ones());
                segment.set_used(block, true);
                segment.room = segment.room.saturating_sub(1);
                self.empty.remove(&number);
                return Ok(u64::from(number) * SEGMENT_BLOCKS + block);
            } else if !segment.is_unstored && !segment.is_unsettled {
                self.loaded.remove(&number);
            }
            self.current = self.with_room.pop_first().unwrap_or(self.unexamined);
            self.unexamined += u32::from(self.current == self.unexamined);
        }
    }

    /// For a block that was allocated in an earlier run, or was freed by mistake.
    pub fn take(&mut self, tree: &mut Tree, address: u64) -> Result<()> {
        self.load(tree, segment_of(address)).map(|segment| _ = segment.set_used(address, true))
    }

    pub fn free(&mut self, tree: &mut Tree, address: u64) -> Result<()> {
        let segment = self.load(tree, segment_of(address))?;
        segment.room += u32::from(!segment.set_used(address, false));
        if segment.room >= LEAST_ROOM && segment_of(address) != self.current {
            self.with_room.insert(segment_of(address));
        }
        Ok(())
    }

    /// The present state is durable.
    pub fn pin(&mut self) {
        for (number, segment) in self.loaded.iter_mut().filter(|it| self.pins && it.1.is_unsettled)
        {
            segment.pinned.clone_from(&segment.used);
            (segment.room, segment.is_unsettled) = (segment.count_unused(), false);
            self.with_room.extend((segment.room >= LEAST_ROOM).then_some(*number));
        }
    }

    /// Puts the bitmaps that have changed in the tree, and says whether there were any.
    pub fn store(&mut self, tree: &mut Tree) -> Result<bool> {
        let mut has_stored = false;
        for (number, segment) in self.loaded.iter_mut().filter(|it| it.1.is_unstored) {
            let bitmap = segment.used.as_bytes().to_vec();
            tree.set(Kind::Bitmap.of(0, (*number).into()), Some(bitmap.into()))?;
            (segment.is_unstored, has_stored) = (false, true);
        }
        Ok(has_stored)
    }

    /// After the bitmaps have been written.
    pub fn drop_clean(&mut self) {
        self.loaded.retain(|_, segment| segment.stale.iter().any(|word| *word != 0));
    }

    /// Where the next run is to start looking.
    pub fn first_with_room(&self) -> u32 {
        let freed = self.loaded.iter().find(|(_, it)| it.count_unused() >= LEAST_ROOM);
        let others = self.with_room.first().into_iter().chain(freed.map(|it| it.0));
        others.fold(self.current, |lowest, other| lowest.min(*other))
    }

    /// After a crash, the host may have blocks in these segments that no record tells of.
    pub fn suspect(&mut self, tree: &mut Tree, numbers: impl Iterator<Item = u32>) -> Result<()> {
        for number in numbers.chain([self.current]) {
            let segment = self.load(tree, number)?;
            segment.stale = segment.used.iter().map(|word| !word).collect();
        }
        Ok(())
    }

    /// How many blocks are stale, and how many of those are pinned.
    pub fn count_stale(&self) -> (u32, u32) {
        let words = self.loaded.values().flat_map(|it| it.stale.iter().zip(&it.pinned));
        words.fold((0, 0), |(all, held), (stale, pinned)| {
            (all + stale.count_ones(), held + (stale & pinned).count_ones())
        })
    }

    /// Gives the stale blocks back to the host, but for pinned ones. Nothing is lost if that fails.
    pub fn trim(&mut self, blocks: &mut Blocks) {
        for (number, segment) in &mut self.loaded {
            if segment.stale.iter().zip(&segment.pinned).all(|(stale, pinned)| stale & !pinned == 0)
            {
                continue;
            }
            let end = (0..SEGMENT_BLOCKS as usize)
                .rfind(|it| segment.is_kept(*it))
                .map_or(0, |it| it + 1);
            let is_stale = |block: &usize| segment.stale[block / 64] >> (block % 64) & 1 != 0;
            let holes =
                Vec::from_iter((0..end).filter(is_stale).filter(|it| !segment.is_kept(*it)));
            let holes = holes.chunk_by(|left, right| left + 1 == *right);
            let punch = |run: &[usize]| {
                FileIo::Punch(run[0] as u64 * BLOCK_SIZE, run.len() as u64 * BLOCK_SIZE)
            };
            let steps =
                [FileIo::Truncate(end as u64 * BLOCK_SIZE)].into_iter().chain(holes.map(punch));
            let _ = blocks.disk().run(Part::Segment(*number), &mut Vec::from_iter(steps));
            segment
                .stale
                .iter_mut()
                .zip(&segment.pinned)
                .for_each(|(stale, pinned)| *stale &= pinned);
            self.empty.extend((end == 0).then_some(*number));
        }
    }

    pub fn remove_empty_segments(&mut self, blocks: &mut Blocks) {
        core::mem::take(&mut self.empty).into_iter().for_each(|it| blocks.remove_segment(it));
    }
}
