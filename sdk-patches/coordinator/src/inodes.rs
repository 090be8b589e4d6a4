//! Files in memory: shared mappings, memfd files, System V segments and all of `/dev/shm`. An open
//! file of a volume's has an inode here too, only for the pages that are mapped.

use crate::leases::Page;
use crate::{Asker, Bytes, Coordinator, Id, Outcome, PAGE, Request, wait_until};
use alloc::{collections::BTreeMap, vec::Vec};
use core::mem::take;
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
pub use ratel_volume::Time;
use serde::{Deserialize, Serialize};

const PAGE_SIZE: u64 = PAGE as u64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub id: Id,
    pub mode: u32,
    pub owner: [u32; 2],
    pub size: u64,
    pub links: u64,
    /// Of the last access, modification and change.
    pub times: [Time; 3],
    pub seals: u32,
    /// The target of a link, or what a System V segment keeps besides.
    pub extra: Bytes,
    /// How many pages it has, and how many mappings.
    pub pages: u64,
    pub mappings: u64,
    pub writable_mappings: u64,
}

impl Attributes {
    pub fn kind(&self) -> u32 {
        self.mode & S_IFMT
    }

    pub(crate) fn forbid(&self, seals: u32) -> Result<(), Errno> {
        if self.seals & seals == 0 { Ok(()) } else { Err(Errno::EPERM) }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Inode {
    pub attributes: Attributes,
    /// A page that is not here holds zeros.
    pub pages: BTreeMap<u64, Page>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Inodes {
    pub all: BTreeMap<Id, Inode>,
    /// By absolute path.
    names: BTreeMap<Vec<u8>, Id>,
    pub page_count: usize,
}

impl Inodes {
    pub fn get(&mut self, id: Id) -> &mut Inode {
        self.all.get_mut(&id).expect("the asker refers to it")
    }

    fn under(&self, directory: &[u8]) -> impl Iterator<Item = (&Vec<u8>, &Id)> {
        self.names.range([directory, b"/"].concat()..[directory, b"0"].concat())
    }

    /// Linux's refusals to remove this name, for one who expects a directory or does not.
    fn check_removal(&self, path: &[u8], is_directory: bool) -> Result<(), Errno> {
        let id = self.names.get(path).ok_or(Errno::ENOENT)?;
        match (self.all[id].attributes.kind() == S_IFDIR, is_directory) {
            (true, false) => Err(Errno::EISDIR),
            (false, true) => Err(Errno::ENOTDIR),
            _ if self.under(path).next().is_some() => Err(Errno::ENOTEMPTY),
            _ => Ok(()),
        }
    }
}

impl Coordinator {
    fn add_name(&mut self, path: Vec<u8>, id: Id) {
        self.refer(id);
        self.inodes.get(id).attributes.links += 1;
        self.inodes.names.insert(path, id);
    }

    fn remove_name(&mut self, path: &[u8]) {
        if let Some(id) = self.inodes.names.remove(path) {
            self.inodes.get(id).attributes.links -= 1;
            self.release(id);
        }
    }

    pub(crate) fn free_inode(&mut self, id: Id) {
        if self.inodes.all.contains_key(&id) {
            self.drop_pages(id, 0..u64::MAX);
            self.inodes.all.remove(&id);
            self.free_queue(id);
        }
    }

    pub(crate) fn drop_pages(&mut self, id: Id, numbers: Range<u64>) {
        let pages = Vec::from_iter(self.inodes.get(id).pages.extract_if(numbers, |_, _| true));
        self.inodes.page_count -= pages.len();
        pages.into_iter().for_each(|(_, page)| self.store.free(page.contents));
    }

    /// For a page that nobody holds.
    fn patch(&mut self, id: Id, offset: u64, bytes: &[u8]) -> Result<(), Errno> {
        let (number, mut page) = (offset / PAGE_SIZE, Vec::new());
        if bytes.len() < PAGE {
            self.read_page(id, number, &mut page)?;
        }
        page.resize(PAGE, 0);
        page[(offset % PAGE_SIZE) as usize..][..bytes.len()].copy_from_slice(bytes);
        self.add_page(id, number)?;
        self.store_page(id, number, &page);
        Ok(())
    }

    /// Makes zeros of these bytes, once nobody holds them.
    fn erase(&mut self, id: Id, bytes: Range<u64>) -> Outcome<()> {
        let touched = bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE);
        self.recall(id, touched.clone(), None, true);
        wait_until(self.inodes.get(id).pages.range(touched).all(|(_, it)| it.holders.is_empty()))?;
        let first = bytes.start.next_multiple_of(PAGE_SIZE).min(bytes.end);
        let last = (bytes.end / PAGE_SIZE * PAGE_SIZE).max(first);
        self.drop_pages(id, first / PAGE_SIZE..last / PAGE_SIZE);
        for part in [bytes.start..first, last..bytes.end].into_iter().filter(|it| !it.is_empty()) {
            if self.inodes.get(id).pages.contains_key(&(part.start / PAGE_SIZE)) {
                // A lost page stays lost.
                let _ = self.patch(id, part.start, &[0; PAGE][..(part.end - part.start) as usize]);
            }
        }
        Ok(())
    }
}

/// The asker gets a reference to it.
#[derive(Serialize, Deserialize)]
pub struct Create {
    pub path: Option<Vec<u8>>,
    pub attributes: Attributes,
}

impl Request for Create {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let id = self.attributes.id;
        if state.inodes.all.contains_key(&id)
            || self.path.as_ref().is_some_and(|path| state.inodes.names.contains_key(path))
        {
            return Err(Errno::EEXIST.into());
        }
        let attributes = take(&mut self.attributes);
        state.inodes.all.insert(id, Inode { attributes, pages: BTreeMap::new() });
        state.hold(asker.member, id);
        self.path.take().into_iter().for_each(|path| state.add_name(path, id));
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub enum Key {
    Path(Vec<u8>),
    Id(Id),
}

/// With `holds`, the asker gets a reference to it.
#[derive(Serialize, Deserialize)]
pub struct Find {
    pub key: Key,
    pub holds: bool,
}

impl Request for Find {
    type Reply = Attributes;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Attributes> {
        let id = match &self.key {
            Key::Path(path) => *state.inodes.names.get(path).ok_or(Errno::ENOENT)?,
            Key::Id(id) => *id,
        };
        let inode = state.inodes.all.get(&id).ok_or(Errno::ENOENT)?;
        let found = Attributes { pages: inode.pages.len() as u64, ..inode.attributes.clone() };
        if self.holds {
            state.hold(asker.member, id);
        }
        Ok(found)
    }
}

/// What is `None` stays as it is.
#[derive(Default, Serialize, Deserialize)]
pub struct Change {
    pub id: Id,
    pub rights: Option<u32>,
    pub owner: [Option<u32>; 2],
    pub times: [Option<Time>; 3],
    pub more_seals: Option<u32>,
    pub extra: Option<Bytes>,
}

impl Request for Change {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let it = &mut state.inodes.all.get_mut(&self.id).ok_or(Errno::ENOENT)?.attributes;
        if let Some(seals) = self.more_seals {
            it.forbid(F_SEAL_SEAL)?;
            if seals & !it.seals & F_SEAL_WRITE != 0 && it.writable_mappings != 0 {
                return Err(Errno::EBUSY.into());
            }
            it.seals |= seals;
        }
        it.mode = self.rights.map_or(it.mode, |rights| it.kind() | rights & 0o7777);
        it.owner = [0, 1].map(|at| self.owner[at].unwrap_or(it.owner[at]));
        it.times = [0, 1, 2].map(|at| self.times[at].unwrap_or(it.times[at]));
        it.extra = self.extra.take().unwrap_or_else(|| take(&mut it.extra));
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Remove {
    pub path: Vec<u8>,
    pub is_directory: bool,
}

impl Request for Remove {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        state.inodes.check_removal(&self.path, self.is_directory)?;
        state.remove_name(&self.path);
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Rename {
    pub from: Vec<u8>,
    pub to: Vec<u8>,
    pub replaces: bool,
}

impl Request for Rename {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let (Self { from, to, replaces }, inodes) = (&*self, &state.inodes);
        let (source, target) = (inodes.names.get(from).ok_or(Errno::ENOENT)?, inodes.names.get(to));
        match target {
            Some(_) if !replaces => return Err(Errno::EEXIST.into()),
            _ if to.starts_with(&[from, &b"/"[..]].concat()) => return Err(Errno::EINVAL.into()),
            Some(target) if source == target => return Ok(()),
            Some(_) => inodes.check_removal(to, inodes.all[source].attributes.kind() == S_IFDIR)?,
            None => {}
        }
        let moved = Vec::from_iter(inodes.under(from).map(|(path, _)| path).chain([from]).cloned());
        state.remove_name(to);
        for old in moved {
            state.add_name([to, &old[from.len()..]].concat(), state.inodes.names[&old]);
            state.remove_name(&old);
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub id: Id,
    pub path: Vec<u8>,
}

impl Request for Link {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        match state.inodes.all.get(&self.id).ok_or(Errno::ENOENT)?.attributes.kind() {
            _ if state.inodes.names.contains_key(&self.path) => return Err(Errno::EEXIST.into()),
            S_IFDIR => return Err(Errno::EPERM.into()),
            _ => state.add_name(take(&mut self.path), self.id),
        }
        Ok(())
    }
}

/// Gives the name, the id and the mode of each entry of a directory.
#[derive(Serialize, Deserialize)]
pub struct List(pub Vec<u8>);

impl Request for List {
    type Reply = Vec<(Vec<u8>, Id, u32)>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let all = state.inodes.under(&self.0).map(|(path, id)| (&path[self.0.len() + 1..], *id));
        let entries = all.filter(|(name, _)| !name.contains(&b'/'));
        let mode = |id| state.inodes.all[&id].attributes.mode;
        Ok(entries.map(|(name, id)| (name.into(), id, mode(id))).collect())
    }
}

/// It gives no bytes only at the end.
#[derive(Serialize, Deserialize)]
pub struct Read {
    pub id: Id,
    pub offset: u64,
    pub length: usize,
}

impl Request for Read {
    type Reply = Bytes;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Bytes> {
        let Self { id, offset, length } = *self;
        let end = offset.saturating_add(length as u64).min(state.inodes.get(id).attributes.size);
        if end <= offset {
            return Ok(Bytes::new());
        }
        let (pages, mut bytes) = (offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE), Vec::new());
        for number in state.free_pages(id, pages, None, false)? {
            state.read_page(id, number, &mut bytes)?;
        }
        bytes.drain(..(offset % PAGE_SIZE) as usize);
        bytes.truncate((end - offset) as usize);
        Ok(bytes.into())
    }
}

/// Gives the bytes of the file that it has written, which may be fewer.
#[derive(Serialize, Deserialize)]
pub struct Write {
    pub id: Id,
    /// `None` for the end.
    pub offset: Option<u64>,
    pub bytes: Bytes,
    pub now: Time,
    /// Only root's writes leave the set-user-ID bit alone.
    pub is_roots: bool,
}

impl Request for Write {
    type Reply = Range<u64>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Range<u64>> {
        let (id, it) = (self.id, &state.inodes.get(self.id).attributes);
        let start = self.offset.unwrap_or(it.size);
        let (mut at, end) = (start, start + self.bytes.len() as u64);
        it.forbid(
            F_SEAL_WRITE | F_SEAL_FUTURE_WRITE | if end > it.size { F_SEAL_GROW } else { 0 },
        )?;
        for number in
            state.free_pages(id, start / PAGE_SIZE..end.div_ceil(PAGE_SIZE), None, true)?
        {
            let next = end.min((number + 1) * PAGE_SIZE);
            match state.patch(id, at, &self.bytes[(at - start) as usize..(next - start) as usize]) {
                Ok(()) => at = next,
                Err(errno) if at == start => return Err(errno.into()),
                Err(_) => break,
            }
        }
        let it = &mut state.inodes.get(id).attributes;
        (it.size, it.times[1], it.times[2]) = (it.size.max(at), self.now, self.now);
        if !self.is_roots {
            it.mode &= !(S_ISUID | if it.mode & S_IXGRP != 0 { S_ISGID } else { 0 });
        }
        Ok(start..at)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Resize {
    pub id: Id,
    pub size: u64,
    /// As for `fallocate`.
    pub only_grows: bool,
    pub now: Time,
}

impl Request for Resize {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let it = &mut state.inodes.get(self.id).attributes;
        let size = if self.only_grows { self.size.max(it.size) } else { self.size };
        if size != it.size {
            it.forbid(if size > it.size { F_SEAL_GROW } else { F_SEAL_SHRINK })?;
        }
        // First, so that nobody gets a page back that has to go.
        (it.size, it.times[1], it.times[2]) = (size, self.now, self.now);
        if self.only_grows { Ok(()) } else { state.erase(self.id, size..1 << 63) }
    }
}

/// Says of each page whether the file has it.
#[derive(Serialize, Deserialize)]
pub struct Residency {
    pub id: Id,
    pub pages: Range<u64>,
}

impl Request for Residency {
    type Reply = Vec<u8>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Vec<u8>> {
        let pages = &state.inodes.get(self.id).pages;
        Ok(self.pages.clone().map(|number| pages.contains_key(&number).into()).collect())
    }
}

/// Makes a hole.
#[derive(Serialize, Deserialize)]
pub struct Punch {
    pub id: Id,
    pub bytes: Range<u64>,
}

impl Request for Punch {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        if crate::files::is_stored(self.id) {
            return state.punch_stored(asker, self.id, None, self.bytes.clone());
        }
        state.inodes.get(self.id).attributes.forbid(F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)?;
        state.erase(self.id, self.bytes.clone())
    }
}
