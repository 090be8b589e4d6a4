//! Directories. An entry's key is a secret hash of its name, which is also its place in a listing,
//! so a position stays good while other entries come and go.

use crate::store::{Change, Purpose};
use crate::tree::{Key, Kind};
use crate::{Actor, BLOCK_SIZE, Inode, Result, TOP, User, Volume, decode};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// No hash is lower.
pub const FIRST_POSITION: u64 = 1 << 62;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: ByteBuf,
    pub inode: u64,
    /// `DT_*`
    pub kind: u32,
}

/// Where a path leads.
pub struct Place {
    /// The directory and the name there. An empty path has none.
    pub name: Option<(Inode, Vec<u8>)>,
    pub found: Option<Inode>,
}

impl Place {
    pub fn inode(&self) -> Result<Inode> {
        Ok(self.found.clone().ok_or(Errno::ENOENT)?)
    }

    fn named(&self) -> Result<(&Inode, &[u8])> {
        Ok(self
            .name
            .as_ref()
            .map(|(directory, name)| (directory, &name[..]))
            .ok_or(Errno::EBUSY)?)
    }
}

/// A transaction on names. One inode may have several parts in it, such as both directories'.
struct Edit<'a> {
    actor: &'a Actor,
    inodes: BTreeMap<u64, Inode>,
    changes: Vec<Change>,
}

impl<'a> Edit<'a> {
    fn new(actor: &'a Actor) -> Self {
        Self { actor, inodes: BTreeMap::new(), changes: Vec::new() }
    }

    fn inode(&mut self, inode: &Inode) -> &mut Inode {
        let changed = self.inodes.entry(inode.number).or_insert_with(|| inode.clone());
        changed.times[2] = self.actor.now;
        changed
    }

    /// Makes the name at `place` stand for `new`, or for nothing, in place of what it has.
    fn set_name(&mut self, volume: &Volume, place: &Place, new: Option<&Inode>) -> Result<()> {
        let ((directory, name), actor) = (place.named()?, self.actor);
        let (key, parent) = (volume.entry_key(directory, name), self.inode(directory));
        let count = |inode: Option<&Inode>| u64::from(inode.is_some_and(Inode::is_directory));
        parent.links = parent.links + count(new) - count(place.found.as_ref());
        parent.touch(actor);
        let Some(new) = new else {
            self.changes.push(Change::Set(key, None));
            return Ok(());
        };
        self.inode(new).parent = if new.is_directory() { (key.inode, key.offset) } else { (0, 0) };
        let entry = Entry { name: name.to_vec().into(), inode: new.number, kind: new.mode >> 12 };
        self.changes.push(Change::put(key, &entry));
        Ok(())
    }

    fn drop_link(&mut self, inode: &Inode) {
        let changed = self.inode(inode);
        changed.links = if inode.is_directory() { 0 } else { inode.links - 1 };
        if changed.links == 0 {
            self.changes.push(Volume::put_orphan(inode));
        }
    }

    fn commit(mut self, volume: &mut Volume, purpose: Purpose) -> Result<()> {
        self.changes.extend(self.inodes.values().map(|inode| volume.put_inode(inode)));
        volume.store.commit(self.changes, purpose, self.actor.now)
    }
}

impl Volume {
    pub(crate) fn hash_of(&self, name: &[u8]) -> u64 {
        let hash = blake3::keyed_hash(&self.store.root.state.name_key, name);
        FIRST_POSITION
            | u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("it is longer")) >> 3
    }

    fn entry_key(&self, directory: &Inode, name: &[u8]) -> Key {
        Kind::Entry.of(directory.number, self.hash_of(name))
    }

    fn entry(&mut self, key: Key) -> Result<Option<Entry>> {
        self.store.tree.get(key)?.map(decode).transpose()
    }

    /// Follows no link. The names in `path` are at most NAME_MAX long, and none is `.` or `..`.
    pub fn find(&mut self, user: &User, start: u64, path: &[u8]) -> Result<Place> {
        let mut place = Place { name: None, found: Some(self.inode(start)?) };
        for name in path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            let directory = place.found.ok_or(Errno::ENOENT)?;
            if !directory.is_directory() {
                return Err(Errno::ENOTDIR.into());
            }
            self.check(user, &directory, X_OK)?;
            let entry = self.entry(self.entry_key(&directory, name))?.filter(|it| it.name == name);
            let found = entry.map(|entry| self.inode(entry.inode)).transpose()?;
            place = Place { name: Some((directory, name.into())), found };
        }
        Ok(place)
    }

    /// The directory that a directory lies in, and its name there. The top has none.
    pub fn name_of(&mut self, directory: &Inode) -> Result<Option<(u64, Vec<u8>)>> {
        let (parent, hash) = directory.parent;
        let entry =
            self.entry(Kind::Entry.of(parent, hash))?.filter(|it| it.inode == directory.number);
        Ok(entry.map(|entry| (parent, entry.name.into_vec())))
    }

    /// The path of a directory from the top: empty, or from a slash on.
    pub fn path_of(&mut self, mut number: u64) -> Result<Vec<u8>> {
        let mut parts = Vec::new();
        while number != TOP {
            let directory = self.inode(number)?;
            let name;
            (number, name) = self.name_of(&directory)?.ok_or(Errno::ENOENT)?;
            parts.extend([name, vec![b'/']]);
        }
        parts.reverse();
        Ok(parts.concat())
    }

    /// Each entry from this position on, with the position after it.
    pub fn list(
        &mut self,
        directory: u64,
        position: u64,
        most: usize,
    ) -> Result<Vec<(Entry, u64)>> {
        let items = self.store.tree.first(Kind::Entry.from(directory, position), most)?;
        items.into_iter().map(|(key, entry)| Ok((decode(&entry)?, key.offset + 1))).collect()
    }

    /// Of a symbolic link.
    pub fn target(&mut self, inode: &Inode) -> Result<Vec<u8>> {
        self.store.long_value(Kind::Target.from(inode.number, 0))
    }

    fn check_creation(&mut self, user: &User, place: &Place) -> Result<()> {
        if place.found.is_some() {
            return Err(Errno::EEXIST.into());
        }
        let (directory, name) = place.named()?;
        match self.entry(self.entry_key(directory, name))? {
            _ if directory.links == 0 => Err(Errno::ENOENT.into()),
            // Another name has the same hash.
            Some(_) => Err(Errno::ENOSPC.into()),
            None => self.check(user, directory, W_OK),
        }
    }

    fn check_removal(&mut self, user: &User, place: &Place, is_directory: bool) -> Result<()> {
        let ((directory, _), inode) = (place.named()?, place.inode()?);
        self.check(user, directory, W_OK)?;
        let is_others = !user.acts_as_owner(&inode) && !user.acts_as_owner(directory);
        match (is_directory, inode.is_directory()) {
            _ if directory.is_frozen() || inode.is_frozen() => Err(Errno::EPERM.into()),
            _ if directory.mode & S_ISVTX != 0 && is_others => Err(Errno::EPERM.into()),
            (true, false) => Err(Errno::ENOTDIR.into()),
            (false, true) => Err(Errno::EISDIR.into()),
            _ => Ok(()),
        }
    }

    fn check_empty(&mut self, inode: &Inode) -> Result<()> {
        let is_empty = !inode.is_directory() || self.list(inode.number, 0, 1)?.is_empty();
        if is_empty { Ok(()) } else { Err(Errno::ENOTEMPTY.into()) }
    }

    fn new_inode(&self, Actor { user, now, .. }: &Actor, directory: &Inode, mode: u32) -> Inode {
        let (number, owner) = (self.store.root.state.next_inode, [user.id, user.group]);
        let mut new = Inode { number, mode, owner, links: 1, times: [*now; 3], ..Inode::default() };
        new.flags = directory.flags & (FS_NODUMP_FL | FS_NOATIME_FL);
        if directory.mode & S_ISGID != 0 {
            new.owner[1] = directory.owner[1];
            if new.is_directory() {
                new.mode |= S_ISGID;
            } else if mode & S_IXGRP != 0 && !user.is_root() && !user.is_in(new.owner[1]) {
                new.mode &= !S_ISGID;
            }
        }
        if new.is_directory() { Inode { links: 2, size: BLOCK_SIZE, ..new } } else { new }
    }

    /// `mode` has the kind too, and `target` is for a symbolic link.
    pub fn create(
        &mut self,
        actor: &Actor,
        place: &Place,
        mode: u32,
        target: &[u8],
    ) -> Result<Inode> {
        self.check_creation(&actor.user, place)?;
        let (mut new, mut edit) = (self.new_inode(actor, place.named()?.0, mode), Edit::new(actor));
        new.size += target.len() as u64;
        edit.changes = self.inherit_acl(place.named()?.0, &mut new, actor.umask)?;
        edit.set_name(self, place, Some(&new))?;
        edit.changes.extend(Change::of_long_value(Kind::Target.of(new.number, 0), target));
        let new = edit.inode(&new).clone();
        edit.commit(self, Purpose::Adds).map(|()| new)
    }

    /// A regular file that has no name yet. It needs [`Self::link`] or [`Self::release`].
    pub fn create_unnamed(&mut self, actor: &Actor, directory: &Inode, mode: u32) -> Result<Inode> {
        self.check(&actor.user, directory, W_OK | X_OK)?;
        let mut new = Inode { links: 0, ..self.new_inode(actor, directory, S_IFREG | mode) };
        let mut changes = self.inherit_acl(directory, &mut new, actor.umask)?;
        changes.extend([self.put_inode(&new), Self::put_orphan(&new)]);
        self.store.commit(changes, Purpose::Adds, actor.now).map(|()| new)
    }

    /// Gives an inode from another file system its first name. The directory keeps its times. In a
    /// read-only volume, this lasts only as long as the run.
    pub fn import(&mut self, place: &Place, found: &Inode, target: &[u8]) -> Result<Inode> {
        let (actor, directory) =
            (&Actor { now: found.times[2], ..Actor::default() }, place.named()?.0);
        let fresh = self.new_inode(actor, &Inode::default(), found.mode);
        let number = if found.number == 0 { fresh.number } else { found.number };
        let size = if fresh.is_directory() { fresh.size } else { found.size };
        let (new, mut edit) =
            (Inode { number, links: fresh.links, size, ..found.clone() }, Edit::new(actor));
        edit.set_name(self, place, Some(&new))?;
        edit.inode(directory).times = directory.times;
        edit.changes.extend(Change::of_long_value(Kind::Target.of(number, 0), target));
        edit.changes
            .extend((found.number != 0).then(|| Change::Set(Kind::Orphan.of(0, number), None)));
        self.commit_import(edit, &new)
    }

    /// The same for a further name.
    pub fn import_link(&mut self, place: &Place, inode: &Inode) -> Result<Inode> {
        let (actor, directory) =
            (&Actor { now: inode.times[2], ..Actor::default() }, place.named()?.0);
        let mut edit = Edit::new(actor);
        edit.set_name(self, place, Some(inode))?;
        edit.inode(directory).times = directory.times;
        edit.inode(inode).links += 1;
        self.commit_import(edit, inode)
    }

    fn commit_import(&mut self, mut edit: Edit, inode: &Inode) -> Result<Inode> {
        let inode = edit.inode(inode).clone();
        edit.changes.extend(edit.inodes.values().map(|inode| self.put_inode(inode)));
        match self.is_writable() {
            true => self.store.commit(edit.changes, Purpose::Adds, crate::Time::default())?,
            false => edit.changes.into_iter().try_for_each(|change| self.store.apply(change))?,
        }
        Ok(inode)
    }

    pub fn link(&mut self, actor: &Actor, inode: &Inode, place: &Place) -> Result<()> {
        self.check_creation(&actor.user, place)?;
        if inode.is_directory() || inode.is_frozen() {
            return Err(Errno::EPERM.into());
        }
        let mut edit = Edit::new(actor);
        edit.set_name(self, place, Some(inode))?;
        edit.inode(inode).links += 1;
        edit.changes.extend(
            (inode.links == 0).then(|| Change::Set(Kind::Orphan.of(0, inode.number), None)),
        );
        edit.commit(self, Purpose::Adds)
    }

    /// An inode that loses its last name here or in [`Self::rename`] needs [`Self::release`].
    pub fn remove(&mut self, actor: &Actor, place: &Place, is_directory: bool) -> Result<()> {
        self.check_writable()?;
        self.check_removal(&actor.user, place, is_directory)?;
        let (inode, mut edit) = (place.inode()?, Edit::new(actor));
        self.check_empty(&inode)?;
        edit.set_name(self, place, None)?;
        edit.drop_link(&inode);
        edit.commit(self, Purpose::Removes)
    }

    /// Whether the name at `place` lies somewhere under this inode.
    fn is_under(&mut self, place: &Place, top: &Inode) -> Result<bool> {
        let mut directory = place.named()?.0.clone();
        while top.is_directory() && ![top.number, TOP].contains(&directory.number) {
            directory = self.inode(directory.parent.0)?;
        }
        Ok(directory.number == top.number)
    }

    /// `flags` are those of `renameat2`. Says whether anything has changed.
    pub fn rename(&mut self, actor: &Actor, [from, to]: [&Place; 2], flags: u32) -> Result<bool> {
        self.check_writable()?;
        let (user, source, exchanges) = (&actor.user, from.inode()?, flags & RENAME_EXCHANGE != 0);
        let refusal = match &to.found {
            Some(_) if flags & RENAME_NOREPLACE != 0 => Some(Errno::EEXIST),
            None if exchanges => Some(Errno::ENOENT),
            _ if flags & RENAME_WHITEOUT != 0 || self.is_under(to, &source)? => Some(Errno::EINVAL),
            Some(target) if self.is_under(from, target)? => {
                Some(if exchanges { Errno::EINVAL } else { Errno::ENOTEMPTY })
            }
            Some(target) if target.number == source.number => return Ok(false),
            _ => None,
        };
        refusal.map_or(Ok(()), Err)?;
        self.check_removal(user, from, source.is_directory())?;
        match &to.found {
            None => self.check_creation(user, to)?,
            Some(target) => self.check_removal(
                user,
                to,
                if exchanges { target } else { &source }.is_directory(),
            )?,
        }
        let (returned, mut edit) = (to.found.as_ref().filter(|_| exchanges), Edit::new(actor));
        // Linux would have to change its `..`.
        for moved in [&source].into_iter().chain(returned).filter(|it| it.is_directory()) {
            if from.named()?.0.number != to.named()?.0.number {
                self.check(user, moved, W_OK)?;
            }
        }
        if let Some(replaced) = to.found.as_ref().filter(|_| !exchanges) {
            self.check_empty(replaced)?;
            edit.drop_link(replaced);
        }
        edit.set_name(self, to, Some(&source))?;
        edit.set_name(self, from, returned)?;
        edit.commit(self, Purpose::Removes).map(|()| true)
    }
}
