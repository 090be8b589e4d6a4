//! Extended attributes. Each is a long value under the hash of its name: the name, a NUL and the
//! value itself.

use crate::acl::{self, Acl};
use crate::store::{Change, Purpose};
use crate::tree::{Key, Kind};
use crate::{Actor, Inode, Result, User, Volume};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;

/// Of a value, and of the list of an inode's names.
pub const LARGEST_XATTR: usize = 64 << 10;
/// How many keys each may take.
const PARTS: u64 = 128;

fn is_acl(name: &[u8]) -> bool {
    name == acl::ACCESS || name == acl::DEFAULT
}

/// Changes the mode to go with a new list, and gives the value to keep, if any.
fn adopt_acl(user: &User, inode: &mut Inode, name: &[u8], value: &[u8]) -> Result<Option<Vec<u8>>> {
    let Some(acl) = Acl::parse(value)? else { return Ok(None) };
    if name == acl::DEFAULT {
        return Ok(Some(inode.is_directory().then(|| acl.to_bytes()).ok_or(Errno::EACCES)?));
    }
    inode.set_rights(user, inode.mode & 0o7000 | acl.mode());
    Ok((!acl.is_plain()).then(|| acl.to_bytes()))
}

impl Volume {
    fn xattr_keys(&self, inode: &Inode, name: &[u8]) -> Range<Key> {
        let first = self.hash_of(name) / PARTS * PARTS;
        Kind::Xattr.of(inode.number, first)..Kind::Xattr.of(inode.number, first + PARTS)
    }

    pub(crate) fn stored_xattr(&mut self, inode: &Inode, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let stored = self.store.long_value(self.xattr_keys(inode, name))?;
        Ok(stored.strip_prefix(&[name, &[0]].concat()[..]).map(Vec::from))
    }

    pub(crate) fn put_xattr(&self, inode: &Inode, name: &[u8], value: &[u8]) -> Vec<Change> {
        let first = self.xattr_keys(inode, name).start;
        Change::of_long_value(first, &[name, &[0], value].concat()).collect()
    }

    fn check_xattr(&mut self, user: &User, inode: &Inode, name: &[u8], wanted: u32) -> Result<()> {
        let refusal = if wanted == W_OK { Errno::EPERM } else { Errno::ENODATA };
        let (class, rest) =
            name.split_at(name.iter().position(|it| *it == b'.').map_or(0, |at| at + 1));
        let is_guarded = inode.is_directory() && inode.mode & S_ISVTX != 0 && wanted == W_OK;
        let is_allowed = match class {
            _ if wanted == W_OK && inode.is_frozen() => false,
            _ if is_acl(name) && inode.kind() != S_IFLNK => {
                wanted == R_OK || user.acts_as_owner(inode)
            }
            b"user." if !matches!(inode.kind(), S_IFREG | S_IFDIR) => false,
            b"user." if is_guarded && !user.acts_as_owner(inode) => false,
            b"user." => self.check(user, inode, wanted).map(|()| true)?,
            b"trusted." => user.is_root(),
            b"security." => user.is_root() || wanted == R_OK,
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        match (is_allowed, rest) {
            (false, _) => Err(refusal.into()),
            (_, []) => Err(Errno::EINVAL.into()),
            _ => Ok(()),
        }
    }

    pub fn xattr(&mut self, user: &User, inode: &Inode, name: &[u8]) -> Result<Vec<u8>> {
        self.check_xattr(user, inode, name, R_OK)?;
        let value = match is_acl(name) {
            true => self.acl(inode, name)?.map(|it| it.to_bytes()),
            false => self.stored_xattr(inode, name)?,
        };
        Ok(value.ok_or(Errno::ENODATA)?)
    }

    /// Each name with a NUL after it.
    pub fn xattr_names(&mut self, user: &User, inode: &Inode) -> Result<Vec<u8>> {
        let (mut names, mut offset) = (Vec::new(), 0);
        while let Some((key, part)) =
            self.store.tree.first(Kind::Xattr.from(inode.number, offset), 1)?.pop()
        {
            let name = part.split_inclusive(|byte| *byte == 0).next().unwrap_or_default();
            if user.is_root() || !name.starts_with(b"trusted.") {
                names.extend(name);
            }
            offset = key.offset + PARTS;
        }
        Ok(names)
    }

    /// With no value, it removes the attribute. `flags` are those of `setxattr`.
    pub fn set_xattr(
        &mut self,
        actor: &Actor,
        mut inode: Inode,
        (name, mut value): (&[u8], Option<&[u8]>),
        mut flags: u32,
    ) -> Result<()> {
        self.check_writable()?;
        self.check_xattr(&actor.user, &inode, name, W_OK)?;
        let list;
        if is_acl(name) {
            list = adopt_acl(&actor.user, &mut inode, name, value.unwrap_or_default())?;
            (value, flags) = (list.as_deref(), 0);
        }
        let (keys, prefix) = (self.xattr_keys(&inode, name), [name, &[0]].concat());
        let old = self.store.tree.first(keys, PARTS as usize)?;
        let refusal = match old.first() {
            Some((_, part)) if !part.starts_with(&prefix) => Some(Errno::ENOSPC),
            Some(_) => (flags & XATTR_CREATE != 0).then_some(Errno::EEXIST),
            None if value.is_none() && !is_acl(name) || flags & XATTR_REPLACE != 0 => {
                Some(Errno::ENODATA)
            }
            None => {
                let listed = self.xattr_names(&User::default(), &inode)?.len();
                (listed + prefix.len() > LARGEST_XATTR).then_some(Errno::ENOSPC)
            }
        };
        refusal.map_or(Ok(()), Err)?;
        inode.times[2] = actor.now;
        let mut changes = Vec::from_iter(old.into_iter().map(|(key, _)| Change::Set(key, None)));
        if let Some(value) = value {
            changes.extend(self.put_xattr(&inode, name, value));
        }
        changes.push(self.put_inode(&inode));
        let purpose = if value.is_some() { Purpose::Adds } else { Purpose::Removes };
        self.store.commit(changes, purpose, actor.now)
    }
}
