//! Who holds each page of shared memory: any number of readers, or one writer.
//!
//! A holder is a mapping, not a process, since an enclave cannot have one page at two addresses.

use crate::files::is_stored;
use crate::members::Notice;
use crate::store::Blob;
use crate::turns::Claim;
use crate::{Asker, Bytes, Coordinator, Id, Outcome, PAGE, Request, wait_until};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::{F_SEAL_FUTURE_WRITE, F_SEAL_WRITE};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Mapping {
    member: Id,
    inode: Id,
    may_write: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Holder {
    mapping: Id,
    writes: bool,
    /// The number of the grant, among its member's.
    grant: u64,
    is_recalled: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Page {
    /// `None` for zeros, or for what its volume has. While there is a writer, these bytes are out of date.
    pub contents: Option<Blob>,
    pub holders: Vec<Holder>,
    /// Its writer has vanished with it.
    pub is_lost: bool,
}

impl Holder {
    fn is_in_the_way(&self, of: Option<Id>, writes: bool) -> bool {
        Some(self.mapping) != of && (writes || self.writes)
    }
}

impl Coordinator {
    pub(crate) fn is_lost(&self, id: Id, number: u64) -> bool {
        self.inodes.all.get(&id).and_then(|it| it.pages.get(&number)).is_some_and(|it| it.is_lost)
    }

    /// Adds its bytes to `into`.
    pub(crate) fn read_page(
        &mut self,
        id: Id,
        number: u64,
        into: &mut Vec<u8>,
    ) -> Result<(), Errno> {
        match self.inodes.all[&id].pages.get(&number) {
            Some(page) if page.is_lost => return Err(Errno::EIO),
            Some(Page { contents: Some(blob), .. }) => self.store.read(blob, 0, PAGE, into),
            _ if is_stored(id) => self.read_stored_page(id, number, into)?,
            _ => into.resize(into.len() + PAGE, 0),
        }
        Ok(())
    }

    pub(crate) fn add_page(&mut self, id: Id, number: u64) -> Result<&mut Page, Errno> {
        if !self.inodes.get(id).pages.contains_key(&number) {
            if self.inodes.page_count >= self.limits.pages {
                return Err(Errno::ENOSPC);
            }
            self.inodes.page_count += 1;
        }
        Ok(self.inodes.get(id).pages.entry(number).or_default())
    }

    pub(crate) fn store_page(&mut self, id: Id, number: u64, bytes: &[u8]) {
        let is_blank = bytes.as_chunks().0.iter().all(|it| u128::from_ne_bytes(*it) == 0);
        let new = (!is_blank || is_stored(id)).then(|| self.store.put(bytes.into()));
        let page = self.inodes.get(id).pages.get_mut(&number).expect("it has been added");
        page.is_lost = false;
        self.store.free(core::mem::replace(&mut page.contents, new));
    }

    /// Asks for these pages from those whose leases are in the way of a reader or a writer. Says
    /// whether there are none.
    pub(crate) fn recall(
        &mut self,
        id: Id,
        pages: Range<u64>,
        of: Option<Id>,
        writes: bool,
    ) -> bool {
        self.recall_if(id, pages, !writes, |holder| holder.is_in_the_way(of, writes))
    }

    pub(crate) fn is_mapping_of(&self, mapping: Id, member: Id) -> bool {
        self.mappings.get(&mapping).is_some_and(|it| it.member == member)
    }

    /// When the run has as many pages as it can, a volume's file gives some of its own up.
    fn make_room_for(&mut self, id: Id) -> Outcome<()> {
        const AT_ONCE: usize = 1024;
        if !is_stored(id) || self.inodes.page_count < self.limits.pages {
            return Ok(());
        }
        let end = self.inodes.get(id).pages.keys().nth(AT_ONCE).copied().unwrap_or(u64::MAX);
        wait_until(self.recall(id, 0..end, None, true))
    }

    /// Says whether there is none left to ask for.
    fn recall_if(
        &mut self,
        id: Id,
        pages: Range<u64>,
        keeps_reading: bool,
        is_wanted: impl Fn(&Holder) -> bool,
    ) -> bool {
        let (mut runs, mut is_free) = (Vec::<(Id, Range<u64>)>::new(), true);
        for (number, page) in self.inodes.get(id).pages.range_mut(pages) {
            for holder in page.holders.iter_mut().filter(|it| is_wanted(it)) {
                is_free = false;
                if !core::mem::replace(&mut holder.is_recalled, true) {
                    match runs.iter_mut().rfind(|(mapping, _)| *mapping == holder.mapping) {
                        Some((_, run)) if run.end == *number => run.end += 1,
                        _ => runs.push((holder.mapping, *number..number + 1)),
                    }
                }
            }
        }
        for (mapping, pages) in runs {
            let member = self.mappings[&mapping].member;
            let after = self.members.get(member).grants;
            self.members.notify(member, Notice::Recall { mapping, pages, keeps_reading, after });
        }
        is_free
    }

    /// Says whether the member holds none.
    pub(crate) fn recall_all(&mut self, member: Id) -> bool {
        self.end_turns(member);
        let own = self.mappings.iter().filter(|(_, it)| it.member == member);
        let mut is_free = true;
        for (id, inode) in Vec::from_iter(own.map(|(id, it)| (*id, it.inode))) {
            is_free &= self.recall_if(inode, 0..u64::MAX, false, |it| it.mapping == id);
        }
        is_free
    }

    /// Waits until the first of these pages is free, and gives as many as are. While a page is being
    /// recalled it is free for nobody, so that readers cannot starve a writer.
    pub(crate) fn free_pages(
        &mut self,
        id: Id,
        wanted: Range<u64>,
        of: Option<Id>,
        writes: bool,
    ) -> Outcome<Range<u64>> {
        let is_taken = |it: &Holder| it.is_recalled || it.is_in_the_way(of, writes);
        let mut pages = self.inodes.get(id).pages.range(wanted.clone());
        let taken = pages.find(|(_, it)| it.holders.iter().any(is_taken)).map(|it| *it.0);
        if taken == Some(wanted.start) {
            self.recall(id, wanted.clone(), of, writes);
        }
        wait_until(taken != Some(wanted.start)).map(|()| wanted.start..taken.unwrap_or(wanted.end))
    }

    /// If `id` is a mapping, this ends it.
    pub(crate) fn unmap(&mut self, id: Id, loses_pages: bool) {
        let Some(Mapping { member, inode, may_write }) = self.mappings.remove(&id) else { return };
        let mapped = self.inodes.get(inode);
        for page in mapped.pages.values_mut() {
            let mut own = page.holders.extract_if(.., |it| it.mapping == id);
            page.is_lost |= own.next().is_some_and(|it| it.writes) && loses_pages;
        }
        mapped.attributes.mappings -= 1;
        mapped.attributes.writable_mappings -= u64::from(may_write);
        if is_stored(inode) {
            self.drop_idle_pages(inode, 0..u64::MAX);
        }
        self.end_turns(member);
        let member = self.members.get(member);
        member.mappings -= 1;
        member.paused_by.take_if(|_| member.mappings == 0);
        self.release(inode);
    }
}

/// Makes a mapping, to which the asker gets a reference.
#[derive(Serialize, Deserialize)]
pub struct Map {
    pub id: Id,
    pub inode: Id,
    pub may_write: bool,
    /// A copy of a mapping keeps its right to write, whatever seal has come since.
    pub is_copy: bool,
}

impl Request for Map {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, Asker { member, .. }: Asker) -> Outcome<()> {
        let Self { id, inode, may_write, is_copy } = *self;
        let attributes = &mut state.inodes.get(inode).attributes;
        if may_write && !is_copy {
            attributes.forbid(F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)?;
        }
        attributes.mappings += 1;
        attributes.writable_mappings += u64::from(may_write);
        state.mappings.insert(id, Mapping { member, inode, may_write });
        state.members.get(member).mappings += 1;
        state.refer(inode);
        state.hold(member, id);
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Grant {
    /// A member puts its grants in place in the order of their numbers, from 1.
    pub number: u64,
    pub pages: Range<u64>,
    /// No bytes stand for zeros.
    pub contents: Bytes,
    pub has_turn: bool,
}

/// It grants the first page, and as many more as it can at once. It gives `None` if another thread
/// has just been granted the first, and fails for one that is lost or past the end.
#[derive(Serialize, Deserialize)]
pub struct Acquire {
    pub mapping: Id,
    pub pages: Range<u64>,
    pub writes: bool,
    pub claim: Claim,
}

impl Request for Acquire {
    type Reply = Option<Grant>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Option<Grant>> {
        let Self { mapping, writes, .. } = *self;
        let (id, first) = (state.mappings[&mapping].inode, self.pages.start);
        wait_until(state.members.get(asker.member).paused_by.is_none() && !state.is_recalling(id))?;
        state.make_room_for(id)?;
        let end = self.pages.end.min(state.size_of(id)?.div_ceil(PAGE as u64));
        let inode = state.inodes.get(id);
        if end <= first {
            return Err(Errno::ENXIO.into());
        }
        let suffices = |it: &Holder| it.mapping == mapping && (it.writes || !writes);
        let held = inode.pages.range(first..end).find(|(_, it)| it.holders.iter().any(suffices));
        let end = held.map_or(end, |(number, _)| *number);
        if end == first {
            return Ok(None);
        }
        let holders =
            state.inodes.all[&id].pages.get(&first).into_iter().flat_map(|it| &it.holders);
        let in_the_way =
            holders.filter(|it| !it.is_recalled && it.is_in_the_way(Some(mapping), writes));
        let members = Vec::from_iter(in_the_way.map(|it| state.mappings[&it.mapping].member));
        let has_turn = state.respect_turn(id, asker.member, &members, &mut self.claim)?;
        let free = state.free_pages(id, first..end, Some(mapping), writes)?;
        let has_bytes = |page: &Page| page.contents.is_some() || page.is_lost;
        let is_blank = !is_stored(id)
            && !state.inodes.get(id).pages.range(free.clone()).any(|it| has_bytes(it.1));
        let grant = state.members.get(asker.member).grants + 1;
        let (mut pages, mut contents) = (first..first, Vec::new());
        for number in free {
            let read = if is_blank { Ok(()) } else { state.read_page(id, number, &mut contents) };
            let holders = match read.and_then(|()| state.add_page(id, number)) {
                Ok(page) => &mut page.holders,
                Err(errno) if number == first => return Err(errno.into()),
                Err(_) => break,
            };
            holders.retain(|it| it.mapping != mapping);
            holders.reserve_exact(1);
            holders.push(Holder { mapping, writes, grant, is_recalled: false });
            pages.end += 1;
        }
        state.members.get(asker.member).grants = grant;
        Ok(Some(Grant { number: grant, pages, contents: contents.into(), has_turn }))
    }
}

/// The pages are out of the program's reach, or with `keeps_reading` cannot be written.
#[derive(Serialize, Deserialize)]
pub struct Return {
    pub mapping: Id,
    pub pages: Range<u64>,
    /// No bytes if they are unchanged.
    pub contents: Bytes,
    pub keeps_reading: bool,
    /// How many grants the member has put in place. A later one has crossed this request.
    pub after: u64,
}

impl Request for Return {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let (id, mut contents) = (state.mappings[&self.mapping].inode, self.contents.chunks(PAGE));
        let is_meant = |it: &Holder| it.mapping == self.mapping && it.grant <= self.after;
        for number in self.pages.clone() {
            let (bytes, page) = (contents.next(), state.inodes.get(id).pages.get_mut(&number));
            let holders = &mut page.expect("a page stays while it is held").holders;
            let Some(at) = holders.iter().position(is_meant) else { continue };
            (holders[at].writes, holders[at].is_recalled) = (false, false);
            if !self.keeps_reading {
                holders.remove(at);
            }
            bytes.inspect(|bytes| state.store_page(id, number, bytes));
        }
        // The next `fsync` tells of a failure.
        if is_stored(id) { Ok(state.write_back(id, self.pages.clone())?) } else { Ok(()) }
    }
}
