//! Applies the log that a kill or a loss of power has left.
//!
//! All up to the last flush is on the disk. What follows is all there after a kill, but a loss of
//! power may have kept any part of it. So it counts only if every block that it leads to opens.

use crate::blocks::{Pointer, segment_of};
use crate::log::{Log, Reader};
use crate::space::Space;
use crate::store::{Change, Store, run_of};
use crate::{BLOCK, Error, Result, decode};
use alloc::{collections::BTreeSet, vec, vec::Vec};

/// The inode, the first block and the pointers of a change to a file's blocks.
fn blocks_of(change: &Change) -> Option<(u64, u64, Vec<Pointer>)> {
    let Change::Blocks { inode, first, pointers } = change else { return None };
    Some((*inode, *first, run_of(pointers)[..pointers.len() / size_of::<Pointer>()].into()))
}

impl Store {
    /// Shows `each` the changes from `log` up to the offset `end`, and gives that place.
    fn read_log(
        &mut self,
        mut log: Log,
        end: u64,
        mut each: impl FnMut(&mut Self, Change) -> Result<()>,
    ) -> Result<Log> {
        let reader = &mut Reader::default();
        while log.offset < end {
            let text = log.next(&mut self.tree.blocks, reader)?.ok_or(Error::Damaged)?;
            let changes = if text.is_empty() { vec![Change::Commit] } else { decode(&text)? };
            changes.into_iter().try_for_each(|change| each(self, change))?;
        }
        Ok(log)
    }

    /// Gives the last place that is known to have been flushed, and the offset of the end.
    fn measure_log(&mut self) -> Result<(Log, u64)> {
        let (mut log, reader) = (self.log.clone(), &mut Reader::default());
        let mut flushed = log.clone();
        loop {
            let before = log.clone();
            let has_next = log.next(&mut self.tree.blocks, reader)?.is_some();
            // Nothing is written after the record of a flush until that flush is over.
            if !before.is_open && has_next || before.offset <= self.root.state.log_flushed {
                flushed = before;
            }
            if !has_next {
                return Ok((flushed, log.offset));
            }
        }
    }

    fn replay(&mut self, end: u64, segments: &mut BTreeSet<u32>) -> Result<()> {
        let state = &self.root.state;
        self.tree.reset(state.top);
        self.history = state.history;
        self.space = self.space.as_ref().map(|_| Space::new(state.first_with_room, true));
        let start = Log::new(state.log_key);
        self.log = self.read_log(start, end, |store, change| {
            let pointers = blocks_of(&change).into_iter().flat_map(|it| it.2);
            segments.extend(pointers.filter(|it| it.address != 0).map(|it| segment_of(it.address)));
            match (store.apply(change), &mut store.tree.damage_count) {
                (Err(_), Some(count)) => *count += 1,
                (outcome, _) => outcome?,
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Reads the blocks of a change, but for those that a later one has replaced.
    fn check_blocks(&mut self, change: Change) -> Result<()> {
        let Some((inode, first, mut pointers)) = blocks_of(&change) else { return Ok(()) };
        let current = self.pointers(inode, first..first + pointers.len() as u64)?;
        pointers.retain(|pointer| current.contains(pointer));
        self.tree.blocks.read(&pointers, &mut vec![0; pointers.len() * BLOCK])
    }

    /// `is_settled` is false if the root may not be durable yet. It writes nothing, and gives the
    /// segments for [`Self::settle`], if that is needed.
    pub fn recover(&mut self, is_settled: bool) -> Result<Option<BTreeSet<u32>>> {
        let ((flushed, end), mut segments) = (self.measure_log()?, BTreeSet::new());
        if end < self.root.state.log_flushed {
            *self.tree.damage_count.as_mut().ok_or(Error::Damaged)? += 1;
        } else if end == self.log.offset && is_settled {
            return Ok(None);
        }
        self.replay(end, &mut segments)?;
        match self.read_log(flushed.clone(), end, Self::check_blocks) {
            Err(Error::Damaged) => self.replay(flushed.offset, &mut segments)?,
            outcome => _ = outcome?,
        }
        Ok(Some(segments))
    }

    /// Makes what has been recovered durable.
    pub fn settle(&mut self, mut segments: BTreeSet<u32>) -> Result<()> {
        let Some(space) = &mut self.space else { return Ok(()) };
        space.suspect(&mut self.tree, segments.iter().copied())?;
        self.tree.blocks.unflushed.append(&mut segments);
        // An older state may be all that is durable, so no block is written before this flush.
        self.root.state.log_flushed = 0;
        self.sync()?;
        self.tidy()
    }
}
