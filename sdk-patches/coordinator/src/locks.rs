//! The locks of `fcntl` and `flock`, on files that are not the host's to decide about.

use crate::{Asker, Coordinator, Id, Message, Outcome, Request, wait_until};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

/// Locks of different families never conflict.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    Records,
    Flock,
    /// The pages of which a mapping is a copy.
    Copies,
}

/// What the enclave knows a file by.
pub type FileKey = (u128, Family);

#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    /// A member or an object. The lock goes when that does.
    pub owner: Id,
    /// What F_GETLK shows: -1 unless the owner is a member.
    pub pid: i32,
    pub bytes: Range<u64>,
    pub is_exclusive: bool,
}

impl Coordinator {
    pub(crate) fn unlock_all(&mut self, owner: Id) {
        self.locks.retain(|_, held| {
            held.retain(|it| it.owner != owner);
            !held.is_empty()
        });
    }

    fn conflict(&self, file: FileKey, wanted: &Held) -> Option<&Held> {
        self.locks.get(&file)?.iter().find(|it| {
            it.owner != wanted.owner
                && (it.is_exclusive || wanted.is_exclusive)
                && it.bytes.start < wanted.bytes.end
                && wanted.bytes.start < it.bytes.end
        })
    }

    /// Whether `owner` waits, through others, for a lock of `asker`'s. Linux looks as far.
    fn waits_for(&self, owner: Id, asker: Id) -> bool {
        let next = |owner: &Id| {
            self.waiting.iter().find_map(|(_, message)| match message {
                Message::Lock(it) if it.lock.owner == *owner => self.conflict(it.file, &it.lock),
                _ => None,
            })
        };
        let chain = core::iter::successors(Some(owner), |owner| next(owner).map(|it| it.owner));
        chain.take(10).any(|owner| owner == asker)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Locking {
    Unlocks,
    Tries,
    Waits,
    /// The host has granted it. If that was honest, whoever holds it here is about to let go.
    FollowsHost,
}

#[derive(Serialize, Deserialize)]
pub struct Lock {
    pub file: FileKey,
    pub lock: Held,
    pub how: Locking,
}

impl Request for Lock {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let mut new = self.lock.clone();
        match (state.conflict(self.file, &new), self.how) {
            (None, _) | (_, Locking::Unlocks) => {}
            (_, Locking::Tries) => return Err(Errno::EAGAIN.into()),
            (Some(other), Locking::Waits)
                if new.pid > 0 && state.waits_for(other.owner, new.owner) =>
            {
                return Err(Errno::EDEADLK.into());
            }
            _ => wait_until(false)?,
        }
        let (cut, mut kept) = (new.bytes.clone(), Vec::new());
        for old in state.locks.remove(&self.file).unwrap_or_default() {
            let Range { start, end } = old.bytes;
            if old.owner != new.owner || end < cut.start || cut.end < start {
                kept.push(old);
            } else if old.is_exclusive == new.is_exclusive && self.how != Locking::Unlocks {
                new.bytes = new.bytes.start.min(start)..new.bytes.end.max(end);
            } else {
                let rest = vec![start..cut.start, cut.end..end].into_iter();
                kept.extend(rest.filter(|it| !it.is_empty()).map(|bytes| Held { bytes, ..old }));
            }
        }
        kept.extend((self.how != Locking::Unlocks).then_some(new));
        kept.sort_by_key(|it| it.bytes.start);
        state.locks.extend((!kept.is_empty()).then_some((self.file, kept)));
        Ok(())
    }
}

/// F_GETLK
#[derive(Serialize, Deserialize)]
pub struct Conflict {
    pub file: FileKey,
    pub lock: Held,
}

impl Request for Conflict {
    type Reply = Option<Held>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Option<Held>> {
        Ok(state.conflict(self.file, &self.lock).cloned())
    }
}

/// Drops the owner's lock if it is of the other kind, as `flock` does before it tries.
#[derive(Serialize, Deserialize)]
pub struct Convert {
    pub file: FileKey,
    pub lock: Held,
}

impl Request for Convert {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let Held { owner, is_exclusive, .. } = self.lock;
        if let Some(held) = state.locks.get_mut(&self.file) {
            held.retain(|it| it.owner != owner || it.is_exclusive == is_exclusive);
        }
        Ok(())
    }
}
