//! Reading and changing the bytes of a volume's file, through an open file description.

use super::pages::{PAGE_SIZE, pages_of};
pub use super::pages::{ReadCopy, WriteBack, WriteCopy};
use crate::locks::Family;
use crate::objects::{POSITION, Slot};
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request, wait_until, wire};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use ratel_volume::{Actor, Inode, LARGEST_SIZE, Time};
use serde::{Deserialize, Serialize};

/// The file may have got its flags after it was opened.
fn check_flags(inode: &Inode, only_appends: bool) -> Result<(), Errno> {
    let is_refused = inode.flags & FS_IMMUTABLE_FL != 0 || inode.is_frozen() && !only_appends;
    if is_refused { Err(Errno::EPERM) } else { Ok(()) }
}

impl Coordinator {
    fn position(&self, slot: Slot) -> Outcome<u64> {
        wait_until(!self.objects.locked.contains_key(&slot))?;
        Ok(self.objects.values.get(&slot).map_or(0, |bytes| wire::decode(bytes)))
    }

    fn set_position(&mut self, slot: Slot, offset: u64) {
        self.objects.values.insert(slot, wire::encode(&offset).into());
    }

    /// With `now`, it counts as an access.
    pub(super) fn read_bytes(
        &mut self,
        id: Id,
        bytes: Range<u64>,
        now: Option<Time>,
    ) -> Result<Vec<u8>, Errno> {
        let mut read = self.files.with_inode(id, |volume, inode| {
            if inode.is_directory() {
                return Err(Errno::EISDIR.into());
            }
            now.map_or(Ok(()), |now| volume.note_access(&inode, now))?;
            volume.read(&inode, bytes.start, (bytes.end - bytes.start) as usize)
        })?;
        let bytes = bytes.start..bytes.start + read.len() as u64;
        for number in Vec::from_iter(self.unwritten_pages(id, pages_of(&bytes)).map(|it| it.0)) {
            let (start, mut page) = (bytes.start.max(number * PAGE_SIZE), Vec::new());
            self.read_page(id, number, &mut page)?;
            let newer = &page[(start % PAGE_SIZE) as usize..];
            read[(start - bytes.start) as usize..]
                .iter_mut()
                .zip(newer)
                .for_each(|(old, new)| *old = *new);
        }
        Ok(read)
    }

    /// Waits until no other thread is in the middle of a write.
    fn await_turn(&mut self, asker: Asker, id: Id) -> Outcome<()> {
        // That thread's buffer may be a mapping of this file.
        self.files.forget_recalls(asker);
        wait_until(self.files.writers.get(&id).is_none_or(|it| *it == (asker.member, asker.thread)))
    }

    /// Afterwards only the volume has these bytes, and the rest of their pages.
    fn prepare_change(&mut self, asker: Asker, id: Id, bytes: &Range<u64>) -> Outcome<()> {
        let pages = pages_of(bytes);
        if bytes.is_empty()
            || self.inodes.get(id).attributes.mappings == 0 && self.inodes.get(id).pages.is_empty()
        {
            return Ok(());
        }
        // On SGX1, another process would go on seeing the old bytes in its copy.
        let mut copies = self.locks.get(&(id.into(), Family::Copies)).into_iter().flatten();
        if copies.any(|it| {
            it.bytes.start < bytes.end
                && bytes.start < it.bytes.end
                && !self.is_mapping_of(it.owner, asker.member)
        }) {
            return Err(Errno::EBUSY.into());
        }
        self.recall_pages(asker, id, pages.clone(), true)?;
        let whole = bytes.start.div_ceil(PAGE_SIZE)..bytes.end / PAGE_SIZE;
        let (size, edges) = (self.size_of(id)?, [pages.start, pages.end - 1]);
        for edge in
            edges.into_iter().filter(|edge| !whole.contains(edge) && edge * PAGE_SIZE < size)
        {
            self.write_back(id, edge..edge + 1)?;
            if self.is_lost(id, edge) {
                return Err(Errno::EIO.into());
            }
        }
        Ok(())
    }

    /// After a change that has succeeded.
    fn finish_change(&mut self, description: Id, bytes: &Range<u64>) {
        let id = self.files.descriptions[&description].inode;
        if !bytes.is_empty() {
            self.drop_pages(id, pages_of(bytes));
        }
        self.notify_through(description, IN_MODIFY);
    }
}

/// Gives fewer bytes only at the end, or past [`ratel_volume::MOST_AT_ONCE`].
#[derive(Serialize, Deserialize)]
pub struct ReadFile {
    pub description: Id,
    /// `None` for the position.
    pub offset: Option<u64>,
    pub length: usize,
    /// `None` leaves the time of the last access alone.
    pub now: Option<Time>,
}

impl Request for ReadFile {
    type Reply = Bytes;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Bytes> {
        let (id, slot) =
            (state.files.descriptions[&self.description].inode, (self.description, POSITION));
        let start = self.offset.map_or_else(|| state.position(slot), Ok)?;
        let bytes = start..start + self.length as u64;
        state.recall_pages(asker, id, pages_of(&bytes), false)?;
        let read = state.read_bytes(id, bytes, self.now)?;
        if self.offset.is_none() {
            state.set_position(slot, start + read.len() as u64);
        }
        if !read.is_empty() {
            state.notify_through(self.description, IN_ACCESS);
        }
        Ok(read.into())
    }
}

/// Gives the bytes of the file that it has written. They are fewer only at the `limit`.
#[derive(Serialize, Deserialize)]
pub struct WriteFile {
    pub description: Id,
    pub actor: Actor,
    /// `None` for the position.
    pub offset: Option<u64>,
    pub appends: bool,
    pub bytes: Bytes,
    /// RLIMIT_FSIZE
    pub limit: u64,
    /// Unless this fails or is short, other threads' writes wait until this one has sent its last.
    pub has_more: bool,
}

impl WriteFile {
    fn write(&self, state: &mut Coordinator, asker: Asker, id: Id) -> Outcome<Range<u64>> {
        let slot = (self.description, POSITION);
        let asked = self.offset.map_or_else(|| state.position(slot), Ok)?;
        let start = if self.appends { state.size_of(id)? } else { asked };
        let bytes = start..(start + self.bytes.len() as u64).min(self.limit.min(LARGEST_SIZE));
        if self.bytes.is_empty() {
            return Ok(start..start);
        } else if bytes.is_empty() {
            return Err(Errno::EFBIG.into());
        }
        state.prepare_change(asker, id, &bytes)?;
        let taken = &self.bytes[..(bytes.end - start) as usize];
        state.files.with_inode(id, |volume, mut inode| {
            check_flags(&inode, self.appends)?;
            volume.write(&self.actor, &mut inode, start, taken)
        })?;
        state.finish_change(self.description, &bytes);
        if self.offset.is_none() {
            state.set_position(slot, bytes.end);
        }
        Ok(bytes)
    }
}

impl Request for WriteFile {
    type Reply = Range<u64>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Range<u64>> {
        let id = state.files.descriptions[&self.description].inode;
        state.await_turn(asker, id)?;
        let outcome = self.write(state, asker, id);
        match &outcome {
            Err(crate::request::Stop::Wait) => {}
            Ok(bytes) if self.has_more && bytes.end - bytes.start == self.bytes.len() as u64 => {
                state.files.writers.insert(id, (asker.member, asker.thread));
            }
            _ => _ = state.files.writers.remove(&id),
        }
        outcome
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Shape {
    Truncate(u64),
    /// With true, the file grows to hold these bytes.
    Allocate(Range<u64>, bool),
    Punch(Range<u64>),
}

/// `ftruncate` or `fallocate`.
#[derive(Serialize, Deserialize)]
pub struct Reshape {
    pub description: Id,
    pub actor: Actor,
    pub shape: Shape,
    /// RLIMIT_FSIZE
    pub limit: u64,
}

impl Coordinator {
    /// For MADV_REMOVE too.
    pub(crate) fn punch_stored(
        &mut self,
        asker: Asker,
        id: Id,
        actor: Option<&Actor>,
        bytes: Range<u64>,
    ) -> Outcome<()> {
        self.prepare_change(asker, id, &bytes)?;
        let actor = actor
            .cloned()
            .unwrap_or_else(|| Actor { now: self.files.storage().now(), ..Actor::default() });
        self.files.with_inode(id, |volume, inode| volume.punch(&actor, inode, bytes.clone()))?;
        self.drop_pages(id, pages_of(&bytes));
        Ok(())
    }
}

impl Request for Reshape {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let (id, actor) = (state.files.descriptions[&self.description].inode, &self.actor);
        state.await_turn(asker, id)?;
        let only_appends = matches!(self.shape, Shape::Allocate(..));
        state.files.with_inode(id, |_, inode| Ok(check_flags(&inode, only_appends)?))?;
        let (size, mut changed) = (state.size_of(id)?, 0..0);
        match self.shape.clone() {
            Shape::Truncate(end) | Shape::Allocate(Range { end, .. }, true)
                if end > size.max(self.limit) =>
            {
                return Err(Errno::EFBIG.into());
            }
            Shape::Truncate(new) => {
                changed = if new < size { new..LARGEST_SIZE } else { changed };
                state.prepare_change(asker, id, &changed)?;
                state.files.with_inode(id, |volume, inode| volume.truncate(actor, inode, new))?;
            }
            Shape::Allocate(bytes, grows) => {
                state
                    .files
                    .with_inode(id, |volume, inode| volume.allocate(actor, inode, bytes, grows))?;
            }
            Shape::Punch(bytes) => state.punch_stored(asker, id, Some(actor), bytes)?,
        }
        state.finish_change(self.description, &changed);
        Ok(())
    }
}

/// For `cachestat`: how many of these pages are in the owner's memory.
#[derive(Serialize, Deserialize)]
pub struct CountCached(pub Id, pub Range<u64>);

impl Request for CountCached {
    type Reply = u64;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<u64> {
        let mapped = state.inodes.get(self.0).pages.range(self.1.clone()).count() as u64;
        let read =
            state.files.with_inode(self.0, |it, inode| it.count_cached(&inode, self.1.clone()))?;
        Ok(mapped.max(read))
    }
}

/// For FS_IOC_FIEMAP: the bytes from the first data at or after an offset to the next hole.
#[derive(Serialize, Deserialize)]
pub struct NextExtent(pub Id, pub u64);

impl Request for NextExtent {
    type Reply = Range<u64>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Range<u64>> {
        state.recall_pages(asker, self.0, 0..u64::MAX, false)?;
        Ok(state.files.with_inode(self.0, |volume, inode| {
            let start = volume.seek(&inode, self.1, true)?;
            Ok(start..volume.seek(&inode, start, false)?)
        })?)
    }
}

/// `lseek`
#[derive(Serialize, Deserialize)]
pub struct Seek {
    pub description: Id,
    pub offset: i64,
    pub whence: u32,
}

impl Request for Seek {
    type Reply = u64;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<u64> {
        let (id, slot) =
            (state.files.descriptions[&self.description].inode, (self.description, POSITION));
        let (position, offset) = (state.position(slot)?, self.offset);
        let new = match self.whence {
            SEEK_SET => u64::try_from(offset).ok(),
            SEEK_CUR => position.checked_add_signed(offset),
            SEEK_END => state.size_of(id)?.checked_add_signed(offset),
            whence => {
                // A store to a mapping may have filled a hole.
                state.recall_pages(asker, id, 0..u64::MAX, false)?;
                Some(state.files.with_inode(id, |it, inode| {
                    it.seek(&inode, offset as u64, whence == SEEK_DATA)
                })?)
            }
        };
        let new = new.filter(|new| *new <= i64::MAX as u64).ok_or(Errno::EINVAL)?;
        state.set_position(slot, new);
        Ok(new)
    }
}
