//! `chmod`, `chown`, `chattr` and the times.

use crate::store::Purpose;
use crate::{Actor, Error, Inode, Result, Time, Volume};
use alloc::vec;
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

/// The flags that an inode can have, which are those of tmpfs.
pub const FLAGS: u32 = FS_IMMUTABLE_FL | FS_APPEND_FL | FS_NODUMP_FL | FS_NOATIME_FL;

const DAY: u64 = 24 * 60 * 60;

/// What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Attribute {
    Mode(u32),
    Owner([Option<u32>; 2]),
    /// Of the last access and modification.
    Times([Option<Time>; 2]),
    /// Both become the present, which anyone who can write may ask for.
    PresentTimes,
    Flags(u32),
}

impl Volume {
    pub fn set_attribute(&mut self, actor: &Actor, mut inode: Inode, new: Attribute) -> Result<()> {
        self.check_writable()?;
        let (user, [old_user, old_group]) = (&actor.user, inode.owner);
        let mut is_allowed = user.acts_as_owner(&inode);
        match new {
            Attribute::Flags(flags) => {
                let changed = core::mem::replace(&mut inode.flags, flags) ^ flags;
                is_allowed &= user.is_root() || changed & (FS_IMMUTABLE_FL | FS_APPEND_FL) == 0;
                if is_allowed && flags & !FLAGS != 0 {
                    return Err(Errno::EOPNOTSUPP.into());
                }
            }
            Attribute::PresentTimes if inode.flags & FS_IMMUTABLE_FL == 0 => {
                if !core::mem::replace(&mut is_allowed, true) {
                    self.check(user, &inode, W_OK)?;
                }
                inode.times.fill(actor.now);
            }
            Attribute::PresentTimes => is_allowed = false,
            _ if inode.is_frozen() => is_allowed = false,
            Attribute::Mode(_) if inode.kind() == S_IFLNK => return Err(Errno::EOPNOTSUPP.into()),
            Attribute::Mode(mode) => inode.set_rights(user, mode),
            Attribute::Owner([id, group]) => {
                let stays_own = id.is_none_or(|it| it == old_user)
                    && group.is_none_or(|it| it == old_group || user.is_in(it));
                let old_mode = inode.mode;
                inode.owner = [id.unwrap_or(old_user), group.unwrap_or(old_group)];
                if !inode.is_directory() {
                    inode.drop_privileges();
                }
                is_allowed = user.is_root()
                    || is_allowed && stays_own
                    || id.or(group).is_none() && inode.mode == old_mode;
            }
            Attribute::Times(times) => {
                inode.times.iter_mut().zip(times).for_each(|(old, new)| *old = new.unwrap_or(*old));
            }
        }
        if !is_allowed {
            return Err(Errno::EPERM.into());
        }
        inode.times[2] = actor.now;
        self.store.commit(vec![self.put_inode(&inode)], Purpose::Adds, actor.now)
    }

    /// As Linux's `relatime` does. A run that only reads leaves the volume to older versions too.
    pub fn note_access(&mut self, inode: &Inode, now: Time) -> Result<()> {
        let [accessed, modified, changed] =
            inode.times.map(|[seconds, rest]| (seconds as i64, rest));
        let is_due =
            accessed <= modified.max(changed) || now[0].wrapping_sub(DAY) as i64 >= accessed.0;
        if !is_due
            || inode.flags & FS_NOATIME_FL != 0
            || inode.times[0] == now
            || self.store.root.is_outdated
        {
            return Ok(());
        }
        let new = Inode { times: [now, inode.times[1], inode.times[2]], ..inode.clone() };
        match self.store.commit(vec![self.put_inode(&new)], Purpose::Adds, now) {
            Err(Error::Errno(_)) => Ok(()),
            outcome => outcome,
        }
    }
}
