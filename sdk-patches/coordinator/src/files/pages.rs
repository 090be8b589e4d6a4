//! The pages of a volume's file that are mapped shared. They are leased as those of a file in memory
//! are, but the coordinator keeps a page's bytes only while the disk refuses them.

use super::split;
use crate::leases::Page;
use crate::{Asker, Bytes, Coordinator, Id, Outcome, PAGE, Request, wait_until};
use alloc::vec::Vec;
use core::ops::Range;
use ratel_syscalls::Errno;
use ratel_volume::Actor;
use serde::{Deserialize, Serialize};

pub(super) const PAGE_SIZE: u64 = PAGE as u64;

pub(super) fn pages_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE)
}

impl Coordinator {
    pub(super) fn cached_inodes(&self, ids: Range<Id>) -> Vec<Id> {
        self.inodes.all.range(ids).filter(|(_, it)| !it.pages.is_empty()).map(|it| *it.0).collect()
    }

    /// Of a file in memory too.
    pub(crate) fn size_of(&mut self, id: Id) -> Result<u64, Errno> {
        match split(id) {
            Some(_) => self.files.with_inode(id, |_, inode| Ok(inode.size)),
            None => Ok(self.inodes.get(id).attributes.size),
        }
    }

    /// Whether a request is waiting for pages of this inode.
    pub(crate) fn is_recalling(&self, id: Id) -> bool {
        self.files.recalling.iter().any(|(_, inode)| *inode == id)
    }

    /// Waits until nobody can write these pages, or with `writes` read them either.
    pub(super) fn recall_pages(
        &mut self,
        asker: Asker,
        id: Id,
        pages: Range<u64>,
        writes: bool,
    ) -> Outcome<()> {
        self.files.forget_recalls(asker);
        let is_free = !self.inodes.all.contains_key(&id) || self.recall(id, pages, None, writes);
        self.files.recalling.extend((!is_free).then_some((asker, id)));
        wait_until(is_free)
    }

    /// Those that the volume does not have as they are.
    pub(super) fn unwritten_pages(
        &self,
        id: Id,
        pages: Range<u64>,
    ) -> impl Iterator<Item = (u64, &Page)> {
        let all =
            self.inodes.all.get(&id).into_iter().flat_map(move |it| it.pages.range(pages.clone()));
        all.filter(|(_, it)| it.contents.is_some() || it.is_lost).map(|(number, it)| (*number, it))
    }

    pub(crate) fn read_stored_page(
        &mut self,
        id: Id,
        number: u64,
        into: &mut Vec<u8>,
    ) -> Result<(), Errno> {
        let end = into.len() + PAGE;
        into.extend(
            self.files
                .with_inode(id, |volume, inode| volume.read(&inode, number * PAGE_SIZE, PAGE))?,
        );
        into.resize(end, 0);
        Ok(())
    }

    /// Has the volume take the pages that have come back. One that it refuses stays here.
    pub(crate) fn write_back(&mut self, id: Id, pages: Range<u64>) -> Result<(), Errno> {
        let pending = self.unwritten_pages(id, pages.clone()).filter(|(_, it)| !it.is_lost);
        let (mut actor, mut outcome) = (None, Ok(()));
        for number in Vec::from_iter(pending.map(|(number, _)| number)) {
            let (offset, mut bytes) = (number * PAGE_SIZE, Vec::new());
            self.read_page(id, number, &mut bytes)?;
            // A lease to write is no proof of a store.
            let old =
                self.files.with_inode(id, |volume, inode| volume.read(&inode, offset, PAGE))?;
            if !bytes.starts_with(&old) {
                let actor = actor.get_or_insert_with(|| Actor {
                    now: self.files.storage().now(),
                    ..Actor::default()
                });
                outcome = self.files.with_inode(id, |it, mut inode| {
                    it.write(actor, &mut inode, offset, &bytes[..old.len()])
                });
            }
            if outcome.is_err() {
                break;
            }
            let page = self.inodes.get(id).pages.get_mut(&number).expect("it is there");
            self.store.free(page.contents.take());
        }
        self.drop_idle_pages(id, pages);
        outcome
    }

    /// A page stays lost only while there is a mapping, whose process may know what it held.
    pub(crate) fn drop_idle_pages(&mut self, id: Id, pages: Range<u64>) {
        let Some(inode) = self.inodes.all.get_mut(&id) else { return };
        let is_mapped = inode.attributes.mappings != 0;
        let is_idle = |_: &u64, it: &mut Page| {
            it.is_lost &= is_mapped;
            it.holders.is_empty() && it.contents.is_none() && !it.is_lost
        };
        self.inodes.page_count -= inode.pages.extract_if(pages, is_idle).count();
    }
}

/// For a mapping that is a copy: whole pages, as they were last written back. Its asker's map is
/// locked, so this waits for no lease.
#[derive(Serialize, Deserialize)]
pub struct ReadCopy {
    pub inode: Id,
    pub bytes: Range<u64>,
}

impl Request for ReadCopy {
    type Reply = Bytes;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Bytes> {
        Ok(state.read_bytes(self.inode, self.bytes.clone(), None)?.into())
    }
}

/// For a shared one, on SGX1. The next `fsync` tells of a failure.
#[derive(Serialize, Deserialize)]
pub struct WriteCopy {
    pub inode: Id,
    pub offset: u64,
    pub bytes: Bytes,
}

impl Request for WriteCopy {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let pages = pages_of(&(self.offset..self.offset + self.bytes.len() as u64));
        for (number, bytes) in pages.clone().zip(self.bytes.chunks(PAGE)) {
            state.add_page(self.inode, number)?;
            state.store_page(self.inode, number, bytes);
        }
        let _ = state.write_back(self.inode, pages);
        Ok(())
    }
}

/// Brings back what mappings have stored in an inode, or with none in any. With `syncs`, it then
/// makes the volume durable.
#[derive(Serialize, Deserialize)]
pub struct WriteBack {
    pub inode: Option<Id>,
    pub syncs: bool,
}

impl Request for WriteBack {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let ids = self
            .inode
            .map_or(super::id_of(0, 0)..super::id_of(super::FIRST_PRIVATE, 0), |id| id..id + 1);
        let cached = state.cached_inodes(ids.clone());
        state.files.forget_recalls(asker);
        let held = Vec::from_iter(
            cached.iter().filter(|id| !state.recall(**id, 0..u64::MAX, None, false)),
        );
        state.files.recalling.extend(held.iter().map(|id| (asker, **id)));
        wait_until(held.is_empty())?;
        let mut outcome = Ok(());
        for id in cached {
            let written = state.write_back(id, 0..u64::MAX);
            let is_lost = state.unwritten_pages(id, 0..u64::MAX).next().is_some();
            outcome = outcome.and(written).and(if is_lost { Err(Errno::EIO) } else { Ok(()) });
        }
        let [first, last] =
            [ids.start, ids.end - 1].map(|id| split(id).expect("it is an inode's").0);
        for number in Vec::from_iter(state.files.volumes.range(first..=last).map(|it| *it.0)) {
            outcome = outcome
                .and(state.files.with(number, |it| if self.syncs { it.sync() } else { Ok(()) }));
        }
        Ok(outcome?)
    }
}
