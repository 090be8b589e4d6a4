//! An inode, and who may do what to it.

use crate::store::Change;
use crate::tree::Kind;
use crate::{Result, Volume, decode};
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

/// The number of the top directory. No number is used twice.
pub const TOP: u64 = 1;

/// Seconds and nanoseconds.
pub type Time = [u64; 2];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inode {
    pub number: u64,
    pub mode: u32,
    /// The user and the group.
    pub owner: [u32; 2],
    /// As `stat` counts them.
    pub links: u64,
    pub size: u64,
    pub blocks: u64,
    /// Of the last access, modification and change.
    pub times: [Time; 3],
    /// For a directory: the one that it lies in, and the hash of its name there.
    pub parent: (u64, u64),
    /// Some of [`crate::FLAGS`].
    pub flags: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct User {
    pub id: u32,
    pub group: u32,
    pub groups: Vec<u32>,
}

/// Who makes a change, and when.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Actor {
    pub user: Arc<User>,
    pub now: Time,
    /// It is set only for a change that makes a file.
    pub umask: u32,
}

impl User {
    pub fn is_root(&self) -> bool {
        self.id == 0
    }

    pub fn is_in(&self, group: u32) -> bool {
        self.group == group || self.groups.contains(&group)
    }

    pub fn acts_as_owner(&self, inode: &Inode) -> bool {
        self.is_root() || self.id == inode.owner[0]
    }

    /// `wanted` is as for `access`.
    pub fn check(&self, mode: u32, [user, group]: [u32; 2], wanted: u32) -> Result<(), Errno> {
        let rights = match self.id {
            0 if mode & 0o111 != 0 || mode & S_IFMT == S_IFDIR => R_OK | W_OK | X_OK,
            0 => R_OK | W_OK,
            id if id == user => mode >> 6,
            _ if self.is_in(group) => mode >> 3,
            _ => mode,
        };
        if wanted & !rights == 0 { Ok(()) } else { Err(Errno::EACCES) }
    }
}

impl Inode {
    /// `S_IFREG` or the like.
    pub fn kind(&self) -> u32 {
        self.mode & S_IFMT
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == S_IFDIR
    }

    /// Whether it is immutable or append-only. Its names and attributes cannot change then.
    pub fn is_frozen(&self) -> bool {
        self.flags & (FS_IMMUTABLE_FL | FS_APPEND_FL) != 0
    }

    pub(crate) fn set_rights(&mut self, user: &User, mode: u32) {
        let dropped = if user.is_root() || user.is_in(self.owner[1]) { 0 } else { S_ISGID };
        self.mode = self.kind() | mode & 0o7777 & !dropped;
    }

    pub(crate) fn drop_privileges(&mut self) {
        self.mode &= !(S_ISUID | if self.mode & S_IXGRP != 0 { S_ISGID } else { 0 });
    }

    /// Its contents or its entries have changed.
    pub(crate) fn touch(&mut self, Actor { user, now, .. }: &Actor) {
        self.times[1..].fill(*now);
        if !user.is_root() && !self.is_directory() {
            self.drop_privileges();
        }
    }
}

impl Volume {
    fn with_owners_swapped(&self, mut inode: Inode) -> Inode {
        for (at, id) in inode.owner.iter_mut().enumerate() {
            let [then, now] = self.owners.map(|owner| owner[at]);
            *id = if *id == then {
                now
            } else if *id == now {
                then
            } else {
                *id
            };
        }
        inode
    }

    pub fn inode(&mut self, number: u64) -> Result<Inode> {
        let stored = decode(self.store.tree.get(Kind::Inode.of(number, 0))?.ok_or(Errno::ENOENT)?)?;
        Ok(self.with_owners_swapped(stored))
    }

    /// The inode with the next number that is in use, whether it has a name or not.
    pub fn inode_after(&mut self, number: u64) -> Result<Option<Inode>> {
        let mut number = number + 1;
        let keys = |number| Kind::Inode.of(number, 0)..Kind::Inode.of(u64::MAX, 0);
        while let Some((key, _)) = self.store.tree.first(keys(number), 1)?.pop() {
            if key.kind == Kind::Inode {
                return self.inode(key.inode).map(Some);
            }
            number = key.inode + 1;
        }
        Ok(None)
    }

    pub(crate) fn put_inode(&self, inode: &Inode) -> Change {
        Change::put(Kind::Inode.of(inode.number, 0), &self.with_owners_swapped(inode.clone()))
    }

    /// `wanted` is as for `access`.
    pub fn check(&mut self, user: &User, inode: &Inode, wanted: u32) -> Result<()> {
        if wanted & W_OK != 0 && !matches!(inode.kind(), S_IFIFO | S_IFSOCK) {
            self.check_writable()?;
        }
        if wanted & W_OK != 0 && inode.flags & FS_IMMUTABLE_FL != 0 {
            return Err(Errno::EPERM.into());
        }
        self.check_rights(user, inode, wanted)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_writable() { Ok(()) } else { Err(Errno::EROFS.into()) }
    }
}
