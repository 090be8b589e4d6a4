//! Transactions on the tree, and the two ways in which they become durable.
//!
//! A transaction writes its blocks and appends one record to the log, so it survives a kill. A
//! *sync* flushes both. A *checkpoint* writes the dirty nodes and a root with an empty log.

use crate::blocks::{Pointer, write_error};
use crate::log::{self, Log};
use crate::root::Root;
use crate::space::Space;
use crate::tree::{Key, Kind, LARGEST_VALUE, Tree};
use crate::{BLOCK_SIZE, Branch, Error, FileIo, History, Part, Record, Result, Time, encode};
use alloc::{vec, vec::Vec};
use core::mem::take;
use core::ops::Range;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zerocopy::IntoBytes;

/// How many blocks an item of [`Kind::Run`] is for.
pub const RUN: u64 = 16;
const LONGEST_LOG: u64 = 8 << 20;
/// In seconds. A loss of power can undo all that has not been synced, and Linux waits as long.
const LONGEST_UNSYNCED: u64 = 30;
/// In blocks: more than the nodes that one transaction and a checkpoint's bitmaps make dirty.
const MARGIN: u64 = 32;
/// With this many stale blocks, giving them back is worth a flush.
const MOST_STALE: u32 = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    /// With `None`, it removes the item.
    Set(Key, Option<ByteBuf>),
    /// New pointers, from this block on, which all belong to one run.
    Blocks { inode: u64, first: u64, pointers: ByteBuf },
    /// Comes before a writer's first commit.
    Branch(History),
    /// The log has an empty record for this.
    Commit,
}

impl Change {
    pub fn put(key: Key, value: &impl Serialize) -> Self {
        Self::Set(key, Some(encode(value).into()))
    }

    pub fn of_blocks(
        inode: u64,
        mut first: u64,
        mut pointers: &[Pointer],
    ) -> impl Iterator<Item = Self> {
        core::iter::from_fn(move || {
            let count = pointers.len().min((RUN - first % RUN) as usize);
            let part = pointers.split_off(..count).filter(|_| count != 0)?;
            first += count as u64;
            Some(Self::Blocks {
                inode,
                first: first - count as u64,
                pointers: part.as_bytes().to_vec().into(),
            })
        })
    }

    /// For a value of any length, which takes the keys from this one on.
    pub fn of_long_value(first: Key, value: &[u8]) -> impl Iterator<Item = Self> {
        let parts = (first.offset..).zip(value.chunks(LARGEST_VALUE));
        parts.map(move |(offset, part)| {
            Self::Set(Key { offset, ..first }, Some(part.to_vec().into()))
        })
    }
}

/// The pointers in an item. Holes at its end are not stored.
pub fn run_of(bytes: &[u8]) -> [Pointer; RUN as usize] {
    let mut run = [Pointer::HOLE; RUN as usize];
    run.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    run
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Adds,
    /// It may use the reserve, since it leads to more room.
    Removes,
}

fn is_full<T>(outcome: &Result<T>) -> bool {
    matches!(outcome, Err(Error::Errno(Errno::ENOSPC | Errno::EDQUOT)))
}

#[derive(Serialize, Deserialize)]
pub struct Store {
    pub tree: Tree,
    /// `None` if it is read-only.
    pub space: Option<Space>,
    pub root: Root,
    /// Its end. It stays empty if the root is not on the host.
    pub log: Log,
    /// How much of the root's file has room on the disk. What lies past the log is the *reserve*,
    /// which lets a checkpoint be made on a full disk.
    reserved: u64,
    most_dirty: usize,
    unsynced_since: Option<u64>,
    /// Why it takes no more changes. After a failed flush, nobody knows what the disk has.
    pub failure: Option<u16>,
    pub history: History,
    /// Until this writer's first commit.
    new_branch: Option<Branch>,
    /// As the key server had it when this writer took its epoch.
    pub record: Option<Record>,
}

impl Store {
    pub fn new(mut tree: Tree, root: Root, is_writable: bool, most_dirty: usize) -> Self {
        let space = is_writable.then(|| Space::new(root.state.first_with_room, root.is_on_host()));
        let log = Log::new(root.state.log_key);
        Self {
            history: root.state.history,
            new_branch: is_writable.then(|| tree.blocks.fresh_key()),
            record: None,
            tree,
            space,
            root,
            log,
            reserved: 0,
            most_dirty,
            unsynced_since: None,
            failure: None,
        }
    }

    fn space(&mut self) -> (&mut Space, &mut Tree) {
        (self.space.as_mut().expect("it is writable"), &mut self.tree)
    }

    fn check_health(&self) -> Result<()> {
        self.failure.map_or(Ok(()), |errno| Err(write_error(Errno(errno))))
    }

    pub fn pointers(&mut self, inode: u64, blocks: Range<u64>) -> Result<Vec<Pointer>> {
        let mut all = Vec::with_capacity((blocks.end - blocks.start) as usize);
        for number in blocks.start / RUN..blocks.end.div_ceil(RUN) {
            let run = run_of(self.tree.get(Kind::Run.of(inode, number))?.unwrap_or_default());
            let within = |block: u64| block.saturating_sub(number * RUN).min(RUN) as usize;
            all.extend(&run[within(blocks.start)..within(blocks.end)]);
        }
        Ok(all)
    }

    pub fn long_value(&mut self, keys: Range<Key>) -> Result<Vec<u8>> {
        Ok(self.tree.first(keys, usize::MAX)?.into_iter().flat_map(|(_, part)| part).collect())
    }

    /// Changes the tree, and nothing on the host.
    pub fn apply(&mut self, change: Change) -> Result<()> {
        let (key, patch) = match change {
            Change::Branch(history) => {
                self.history = history;
                return Ok(());
            }
            Change::Commit => {
                self.history.advance();
                return Ok(());
            }
            Change::Set(key, None) if key.kind == Kind::Run => (key, None),
            Change::Set(key, value) => {
                self.root.state.next_inode = self.root.state.next_inode.max(key.inode + 1);
                return self.tree.set(key, value);
            }
            Change::Blocks { inode, first, pointers } => {
                (Kind::Run.of(inode, first / RUN), Some(((first % RUN) as usize, pointers)))
            }
        };
        let old = run_of(self.tree.get(key)?.unwrap_or_default());
        let mut new = if patch.is_some() { old } else { run_of(&[]) };
        if let Some((at, pointers)) = patch {
            new[at..].as_mut_bytes()[..pointers.len()].copy_from_slice(&pointers);
        }
        if let Some(space) = &mut self.space {
            for (old, new) in old.iter().zip(&new).filter(|(old, new)| old.address != new.address) {
                if old.address != 0 {
                    space.free(&mut self.tree, old.address)?;
                }
                if new.address != 0 {
                    space.take(&mut self.tree, new.address)?;
                }
            }
        }
        let last = new.iter().rposition(|it| it.address != 0);
        self.tree.set(key, last.map(|last| new[..=last].as_bytes().to_vec().into()))
    }

    pub fn commit(&mut self, changes: Vec<Change>, purpose: Purpose, now: Time) -> Result<()> {
        self.with_room(purpose, now, |store| store.record(&changes))?;
        changes.into_iter().try_for_each(|change| self.apply(change))
    }

    /// One transaction, which makes these changes and gives a file new blocks in place of
    /// `pointers`. With no `bytes`, they only get room. On success, `pointers` are the new ones.
    pub fn commit_blocks(
        &mut self,
        mut changes: Vec<Change>,
        (inode, first): (u64, u64),
        (pointers, bytes): (&mut [Pointer], Option<&[u8]>),
        (purpose, now): (Purpose, Time),
    ) -> Result<()> {
        let (old, count) = (pointers.to_vec(), changes.len());
        // One that has room and is not written holds nothing, so it is written where it is.
        let moves = |old: &Pointer| old.address == 0 || old.is_written() && bytes.is_some();
        self.with_room(purpose, now, |store| {
            let (space, tree) = store.space();
            for (new, _) in pointers.iter_mut().zip(&old).filter(|(_, old)| moves(old)) {
                new.address = space.allocate(tree)?;
            }
            let written = match bytes {
                Some(bytes) => tree.blocks.write(pointers, bytes),
                None => tree.blocks.allocate(pointers),
            };
            changes.truncate(count);
            changes.extend(Change::of_blocks(inode, first, pointers));
            let outcome = written.and_then(|()| store.record(&changes));
            let (space, tree) = store.space();
            for (new, _) in
                pointers.iter().zip(&old).filter(|(_, old)| outcome.is_err() && moves(old))
            {
                space.free(tree, new.address)?;
            }
            outcome
        })?;
        changes.into_iter().try_for_each(|change| self.apply(change))
    }

    fn record(&mut self, changes: &[Change]) -> Result<()> {
        match self.root.is_on_host() {
            true => self.log.append(&mut self.tree.blocks, &encode(&changes)),
            false => Ok(()),
        }
    }

    /// If the disk is full, it makes what room it can, and tries once more.
    fn with_room(
        &mut self,
        purpose: Purpose,
        [seconds, _]: Time,
        mut attempt: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.space.as_ref().ok_or(Errno::EROFS)?;
        self.check_health()?;
        let outcome = self.prepare(seconds).and_then(|()| attempt(self));
        if !is_full(&outcome) {
            return outcome;
        }
        self.tidy()?;
        match self.prepare(seconds) {
            prepared if is_full(&prepared) && purpose == Purpose::Removes => attempt(self),
            prepared => prepared.and_then(|()| attempt(self)),
        }
    }

    fn prepare(&mut self, seconds: u64) -> Result<()> {
        let is_large = self.log.offset > LONGEST_LOG || self.tree.counts.dirty > self.most_dirty;
        if is_large || self.root.is_outdated {
            self.checkpoint()?;
        } else if self
            .unsynced_since
            .is_some_and(|since| since.abs_diff(seconds) >= LONGEST_UNSYNCED)
        {
            self.sync()?;
        }
        self.unsynced_since.get_or_insert(seconds);
        self.reserve()
    }

    fn reserve(&mut self) -> Result<()> {
        let needed = self.log.offset + (self.tree.counts.dirty as u64 + MARGIN) * BLOCK_SIZE;
        if self.root.is_on_host() && needed > self.reserved {
            let end = (needed + needed / 8).next_multiple_of(BLOCK_SIZE);
            let steps = &mut [FileIo::Allocate(self.reserved, end - self.reserved)];
            self.tree.blocks.disk().run(Part::Root, steps).map_err(write_error)?;
            self.reserved = end;
        }
        Ok(())
    }

    fn cut_root_file(&mut self) {
        self.reserved = self.log.offset;
        if self.root.is_on_host() {
            let _ = self.tree.blocks.disk().run(Part::Root, &mut [FileIo::Truncate(self.reserved)]);
        }
    }

    /// Flushes all that has been written, and only then writes a root that counts on it.
    pub fn publish(&mut self) -> Result<()> {
        if self.root.is_on_host() {
            let blocks = &mut self.tree.blocks;
            let outcome = blocks.flush().and_then(|()| self.root.flush_and_write(blocks.disk()));
            self.failure = self.failure.or(outcome.err().map(|Errno(errno)| errno));
        }
        self.check_health()
    }

    fn is_synced(&self) -> bool {
        self.log.offset == self.root.state.log_flushed
    }

    fn branched(&self) -> Option<History> {
        self.new_branch.map(|branch| self.history.branched(branch, self.record.as_ref()))
    }

    /// For a writer that has taken its epoch. Only once the server has a root can the volume say that
    /// it has had one, or a crash in between would bar the next start.
    pub fn commit_first(&mut self) -> Result<()> {
        // On a full disk, the last run's reserve has room for these.
        let _ = self.reserve();
        self.sync()?;
        if let Some(record) = self.record.as_mut().filter(|it| it.root.is_none()) {
            (record.root, record.restored_as) = (Some(self.history.newest()), None);
            self.new_branch = Some(self.tree.blocks.fresh_key());
        }
        self.sync()
    }

    fn tell_server(&mut self) {
        if self.record.is_some() {
            self.tree.blocks.disk().advance_root(self.history.newest());
        }
    }

    pub fn sync(&mut self) -> Result<()> {
        self.check_health()?;
        self.unsynced_since = None;
        if self.space.is_none() {
            return Ok(());
        }
        // With a server, even a writer that changes nothing must leave the last one behind.
        if let Some(history) = self.branched().filter(|_| self.log.is_open || self.record.is_some())
        {
            self.record(&[Change::Branch(history)])?;
            (self.history, self.new_branch) = (history, None);
        }
        if !self.is_synced() {
            if self.log.is_open {
                self.log.append(&mut self.tree.blocks, &[])?;
                self.history.advance();
            }
            self.root.state.log_flushed = self.log.offset;
            self.publish()?;
            self.space().0.pin();
        }
        self.tell_server();
        Ok(())
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        self.check_health()?;
        let ((space, tree), mut addresses, mut replaced) = (self.space(), vec![], vec![]);
        // Giving the nodes blocks changes the bitmaps, which may make more nodes dirty.
        loop {
            for address in take(&mut tree.counts.replaced) {
                space.free(tree, address)?;
                replaced.push(address);
            }
            while addresses.len() < tree.counts.dirty {
                addresses.push(space.allocate(tree)?);
            }
            if !space.store(tree)? {
                break;
            }
        }
        let written = tree.write(&addresses);
        if written.is_err() {
            addresses.iter().try_for_each(|address| space.free(tree, *address))?;
            replaced.iter().try_for_each(|address| space.take(tree, *address))?;
            tree.counts.replaced = replaced;
        }
        let (top, first_with_room, log_key) =
            (written?, space.first_with_room(), tree.blocks.fresh_key());
        (self.history, self.new_branch) = (self.branched().unwrap_or(self.history), None);
        self.history.advance();
        let state = &mut self.root.state;
        (state.top, state.first_with_room) = (top, first_with_room);
        (state.log_key, state.log_flushed, state.history) = (log_key, log::START, self.history);
        // The second time makes the first slot durable, and leaves no slot with the older tree.
        self.publish().and_then(|()| self.publish())?;
        (self.log, self.unsynced_since) = (Log::new(log_key), None);
        let (space, _) = self.space();
        space.pin();
        space.drop_clean();
        self.tell_server();
        Ok(())
    }

    fn trim(&mut self) {
        let (space, tree) = self.space();
        space.trim(&mut tree.blocks);
    }

    /// After blocks have been freed for good.
    pub fn give_room_back(&mut self) -> Result<()> {
        let (stale, pinned) = self.space().0.count_stale();
        if pinned >= MOST_STALE / 2 {
            self.sync()?;
        }
        if stale >= MOST_STALE {
            self.trim();
        }
        Ok(())
    }

    /// Takes as little room on the host as it can. A full disk leaves it synced, with its log.
    pub fn tidy(&mut self) -> Result<()> {
        let is_clean = self.tree.counts.dirty == 0 && self.log.offset == log::START;
        let mut outcome = if is_clean { Ok(()) } else { self.checkpoint() };
        if is_full(&outcome) {
            self.trim();
            self.sync()?;
            self.trim();
            self.cut_root_file();
            outcome = self.checkpoint();
        }
        if !is_full(&outcome) {
            outcome?;
        }
        self.trim();
        self.cut_root_file();
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        // Nothing has been changed unless room was reserved for it.
        if self.space.is_none() || self.reserved == 0 || !self.root.is_on_host() {
            return Ok(());
        }
        self.tidy()?;
        let (space, tree) = self.space();
        space.remove_empty_segments(&mut tree.blocks);
        // So that the next run can remove files, even if others have filled the disk.
        let _ = self.reserve();
        Ok(())
    }
}
