//! The bytes of regular files. What a file's last block has past its end is always zeros.

use crate::blocks::Pointer;
use crate::store::{Change, Purpose, RUN, run_of};
use crate::tree::Kind;
use crate::{Actor, BLOCK, BLOCK_SIZE, Error, Inode, Result, Time, Volume, decode, format1};
use alloc::{borrow::Cow, vec, vec::Vec};
use core::ops::Range;
use ratel_syscalls::Errno;

pub const LARGEST_SIZE: u64 = 1 << 47;
/// The most bytes of one read or write.
pub const MOST_AT_ONCE: usize = 128 << 10;
/// How many items one transaction removes.
const MOST_REMOVED: usize = 32;

fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_SIZE..bytes.end.div_ceil(BLOCK_SIZE)
}

fn count_holes(pointers: &[Pointer]) -> u64 {
    pointers.iter().filter(|it| it.address == 0).count() as u64
}

impl Volume {
    /// Gives fewer bytes only at the end, or past [`MOST_AT_ONCE`].
    pub fn read(&mut self, inode: &Inode, offset: u64, length: usize) -> Result<Vec<u8>> {
        let end = offset.saturating_add(length.min(MOST_AT_ONCE) as u64).min(inode.size);
        if end <= offset {
            return Ok(Vec::new());
        }
        let (blocks, length) = (blocks_of(&(offset..end)), (end - offset) as usize);
        let (skipped, number) = ((offset % BLOCK_SIZE) as usize, inode.number);
        if self.is_in_place {
            let old: format1::File = decode(&self.target(inode)?)?;
            return old.read(self.store.tree.blocks.disk(), offset..end);
        }
        let last_read = core::mem::replace(&mut self.cache.last_read, (number, blocks.end));
        let mut pointers = self.store.pointers(number, blocks.clone())?;
        let cached = blocks.clone().zip(&pointers).map(|(at, it)| self.cache.get(number, at, it));
        let mut bytes = match cached.collect::<Option<Vec<_>>>() {
            Some(cached) if let [block] = cached[..] => {
                return Ok(block[skipped..][..length].into());
            }
            Some(cached) => cached.iter().map(|it| &it[..]).collect::<Vec<_>>().concat(),
            None => {
                // A large read would only push others' blocks out.
                let is_small = pointers.len() < RUN as usize;
                if is_small && last_read == (number, blocks.start) {
                    let ahead = (blocks.start + RUN).min(inode.size.div_ceil(BLOCK_SIZE));
                    pointers.extend(self.store.pointers(number, blocks.end..ahead)?);
                }
                let mut bytes = vec![0; pointers.len() * BLOCK];
                self.store.tree.blocks.read(&pointers, &mut bytes)?;
                if is_small {
                    self.cache.put(number, blocks.start, &pointers, &bytes);
                }
                bytes
            }
        };
        bytes.truncate(skipped + length);
        bytes.drain(..skipped);
        Ok(bytes)
    }

    /// One transaction, of at most [`MOST_AT_ONCE`] bytes.
    pub fn write(
        &mut self,
        actor: &Actor,
        inode: &mut Inode,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        assert!(bytes.len() <= MOST_AT_ONCE);
        if bytes.is_empty() {
            return Ok(());
        }
        let end = offset.checked_add(bytes.len() as u64).filter(|end| *end <= LARGEST_SIZE);
        let mut new = Inode { size: inode.size.max(end.ok_or(Errno::EFBIG)?), ..inode.clone() };
        new.touch(actor);
        self.overwrite((inode, new), (offset, bytes), vec![], (Purpose::Adds, actor.now))
    }

    /// Makes `inode` the `new` one, together with these bytes and these other changes.
    fn overwrite(
        &mut self,
        (inode, mut new): (&mut Inode, Inode),
        (offset, bytes): (u64, &[u8]),
        mut changes: Vec<Change>,
        how: (Purpose, Time),
    ) -> Result<()> {
        let end = offset + bytes.len() as u64;
        let (blocks, mut whole) = (blocks_of(&(offset..end)), Cow::Borrowed(bytes));
        if !(offset | end).is_multiple_of(BLOCK_SIZE) {
            let mut padded =
                self.read(inode, blocks.start * BLOCK_SIZE, (offset % BLOCK_SIZE) as usize)?;
            padded.resize((offset % BLOCK_SIZE) as usize, 0);
            padded.extend_from_slice(bytes);
            padded.extend(self.read(inode, end, (blocks.end * BLOCK_SIZE - end) as usize)?);
            padded.resize(padded.len().next_multiple_of(BLOCK), 0);
            whole = padded.into();
        }
        let mut pointers = self.store.pointers(inode.number, blocks.clone())?;
        new.blocks += count_holes(&pointers);
        changes.extend((new != *inode).then(|| self.put_inode(&new)));
        let place = (inode.number, blocks.start);
        self.store.commit_blocks(changes, place, (&mut pointers, Some(&whole)), how)?;
        // The next append will need it.
        if !end.is_multiple_of(BLOCK_SIZE) {
            let last = pointers.len() - 1;
            self.cache.put(inode.number, blocks.end - 1, &pointers[last..], &whole[last * BLOCK..]);
        }
        *inode = new;
        Ok(())
    }

    /// As [`Self::overwrite`], for zeros within one block, which may need no writing.
    fn erase(
        &mut self,
        (inode, new): (&mut Inode, Inode),
        bytes: Range<u64>,
        mut changes: Vec<Change>,
        now: Time,
    ) -> Result<()> {
        let old = self.read(inode, bytes.start, bytes.end.saturating_sub(bytes.start) as usize)?;
        if old.iter().any(|byte| *byte != 0) {
            let zeros = (bytes.start, &[0; BLOCK][..old.len()]);
            return self.overwrite((inode, new), zeros, changes, (Purpose::Removes, now));
        }
        changes.push(self.put_inode(&new));
        self.store.commit(changes, Purpose::Removes, now).map(|()| *inode = new)
    }

    pub fn truncate(&mut self, actor: &Actor, mut inode: Inode, size: u64) -> Result<()> {
        if size > LARGEST_SIZE {
            return Err(Errno::EFBIG.into());
        }
        let mut new = Inode { size, ..inode.clone() };
        new.touch(actor);
        // The blocks may be too many for one transaction, so they go afterwards.
        let frees = size <= inode.size && inode.blocks != 0;
        let changes = Vec::from_iter(frees.then(|| Self::put_orphan(&new)));
        self.erase((&mut inode, new), size..size.next_multiple_of(BLOCK_SIZE), changes, actor.now)?;
        let outcome = if frees { self.finish_truncation(inode, actor.now) } else { Ok(()) };
        if let Err(Error::Errno(Errno(errno))) = outcome {
            // If the file grew again, it would have its old bytes. The next run finishes this.
            self.store.failure = Some(errno);
        }
        outcome.and_then(|()| self.store.give_room_back())
    }

    pub(crate) fn put_orphan(inode: &Inode) -> Change {
        Change::put(Kind::Orphan.of(0, inode.number), &())
    }

    fn finish_truncation(&mut self, mut inode: Inode, now: Time) -> Result<()> {
        let past_the_end = inode.size.div_ceil(BLOCK_SIZE)..u64::MAX / 2;
        let finished =
            (inode.links != 0).then(|| Change::Set(Kind::Orphan.of(0, inode.number), None));
        self.drop_blocks(&mut inode, past_the_end, finished, now)
    }

    /// `last` goes with the last of its transactions.
    fn drop_blocks(
        &mut self,
        inode: &mut Inode,
        mut blocks: Range<u64>,
        mut last: Option<Change>,
        now: Time,
    ) -> Result<()> {
        loop {
            let keys = [blocks.start / RUN, blocks.end.div_ceil(RUN)]
                .map(|it| Kind::Run.of(inode.number, it));
            let (runs, mut changes) =
                (self.store.tree.first(keys[0]..keys[1], MOST_REMOVED)?, vec![]);
            for (key, run) in &runs {
                let start = key.offset * RUN;
                let dropped = blocks.start.max(start)..blocks.end.min(start + RUN);
                let old =
                    &run_of(run)[(dropped.start - start) as usize..(dropped.end - start) as usize];
                inode.blocks -= old.len() as u64 - count_holes(old);
                match old.len() as u64 {
                    RUN => changes.push(Change::Set(*key, None)),
                    _ => changes.extend(Change::of_blocks(
                        inode.number,
                        dropped.start,
                        &run_of(&[])[..old.len()],
                    )),
                }
                blocks.start = dropped.end;
            }
            let is_over = runs.len() < MOST_REMOVED || blocks.is_empty();
            changes.extend([self.put_inode(inode)].into_iter().chain(last.take_if(|_| is_over)));
            self.store.commit(changes, Purpose::Removes, now)?;
            if is_over {
                return Ok(());
            }
        }
    }

    /// Makes zeros of these bytes, and frees the blocks among them.
    pub fn punch(&mut self, actor: &Actor, mut inode: Inode, bytes: Range<u64>) -> Result<()> {
        let first = bytes.start.next_multiple_of(BLOCK_SIZE).min(bytes.end);
        let last = (bytes.end / BLOCK_SIZE * BLOCK_SIZE).max(first);
        inode.touch(actor);
        self.drop_blocks(&mut inode, first / BLOCK_SIZE..last / BLOCK_SIZE, None, actor.now)?;
        for part in [bytes.start..first, last..bytes.end].into_iter().filter(|it| !it.is_empty()) {
            let same = inode.clone();
            self.erase((&mut inode, same), part, vec![], actor.now)?;
        }
        self.store.give_room_back()
    }

    /// Takes room on the host for the first write to each of these bytes.
    pub fn allocate(
        &mut self,
        actor: &Actor,
        mut inode: Inode,
        bytes: Range<u64>,
        grows: bool,
    ) -> Result<()> {
        if bytes.end > LARGEST_SIZE {
            return Err(Errno::EFBIG.into());
        }
        const STEP: u64 = 16 * RUN;
        inode.touch(actor);
        let blocks = blocks_of(&bytes);
        for first in blocks.clone().step_by(STEP as usize) {
            let end = blocks.end.min(first + STEP);
            let mut pointers = self.store.pointers(inode.number, first..end)?;
            inode.blocks += count_holes(&pointers);
            inode.size = inode.size.max(if grows { bytes.end.min(end * BLOCK_SIZE) } else { 0 });
            let (changes, how) = (vec![self.put_inode(&inode)], (Purpose::Adds, actor.now));
            self.store.commit_blocks(changes, (inode.number, first), (&mut pointers, None), how)?;
        }
        Ok(())
    }

    /// SEEK_DATA, or else SEEK_HOLE.
    pub fn seek(&mut self, inode: &Inode, offset: u64, wants_data: bool) -> Result<u64> {
        let (mut block, end) = (offset / BLOCK_SIZE, inode.size.div_ceil(BLOCK_SIZE));
        if self.is_in_place {
            block = if wants_data { block } else { end };
        }
        while block < end && !self.is_in_place {
            let is_data = self.store.pointers(inode.number, block..block + 1)?[0].is_written();
            if is_data == wants_data {
                break;
            }
            block += 1;
            if wants_data && block.is_multiple_of(RUN) {
                let next = self.store.tree.first(Kind::Run.from(inode.number, block / RUN), 1)?;
                block = next.first().map_or(end, |(key, _)| key.offset * RUN);
            }
        }
        match offset.max(block * BLOCK_SIZE) {
            found if found < inode.size => Ok(found),
            _ if wants_data || offset >= inode.size => Err(Errno::ENXIO.into()),
            _ => Ok(inode.size),
        }
    }

    /// How many of these blocks it can read without the host.
    pub fn count_cached(&mut self, inode: &Inode, blocks: Range<u64>) -> Result<u64> {
        let (mut count, mut offset) = (0, blocks.start.saturating_mul(BLOCK_SIZE));
        let seek = |this: &mut Self, offset| match this.seek(inode, offset, true) {
            Err(Error::Errno(Errno::ENXIO)) => Ok(None),
            found => found.map(Some),
        };
        while let Some(start) = seek(self, offset)?
            && let part = (start / BLOCK_SIZE..blocks.end.min(start / BLOCK_SIZE + RUN))
            && !part.is_empty()
        {
            let pointers = part.clone().zip(self.store.pointers(inode.number, part.clone())?);
            count +=
                pointers.filter(|(at, it)| self.cache.get(inode.number, *at, it).is_some()).count();
            offset = part.end * BLOCK_SIZE;
        }
        Ok(count as u64)
    }

    /// For an inode that nobody has open. If it has no name either, it goes, and this says so.
    pub fn release(&mut self, number: u64, now: Time) -> Result<bool> {
        if self.inode(number)?.links != 0 {
            return Ok(false);
        }
        let keys = Kind::Target.of(number, 0)..Kind::Inode.of(number + 1, 0);
        let mut has_blocks = false;
        loop {
            let items = self.store.tree.first(keys.clone(), MOST_REMOVED)?;
            let last = [Kind::Inode.of(number, 0), Kind::Orphan.of(0, number)];
            let (is_over, removed) = (items.len() < MOST_REMOVED, items.iter().map(|it| it.0));
            let removed = removed.chain(last.into_iter().filter(|_| is_over));
            has_blocks |= items.last().is_some_and(|it| it.0.kind == Kind::Run);
            self.store.commit(
                removed.map(|key| Change::Set(key, None)).collect(),
                Purpose::Removes,
                now,
            )?;
            if is_over {
                return if has_blocks { self.store.give_room_back() } else { Ok(()) }
                    .map(|()| true);
            }
        }
    }

    /// Frees what the last run had not got to.
    pub(crate) fn release_orphans(&mut self, now: Time) -> Result<()> {
        while let Some((key, _)) = self.store.tree.first(Kind::Orphan.from(0, 0), 1)?.pop() {
            if !self.release(key.offset, now)? {
                let inode = self.inode(key.offset)?;
                self.finish_truncation(inode, now)?;
            }
        }
        Ok(())
    }
}
