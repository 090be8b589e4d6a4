//! Open file descriptions, and their leases. Each is an object, whose value is its position.

use super::names::Found;
use super::{Located, Location, Name, id_of};
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request};
use alloc::{format, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use ratel_syscalls::files::{FileOp, check_open};
use ratel_volume::{Actor, Inode, User};
use serde::{Deserialize, Serialize};

/// Who is told that a lease is to end, and how.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LeaseHolder {
    pub pid: i32,
    /// As F_SETSIG has set it.
    pub signal: u32,
    pub fd: i32,
}

#[derive(Serialize, Deserialize)]
struct Lease {
    holder: LeaseHolder,
    /// F_RDLCK or F_WRLCK, and what it must become if it is being broken.
    kind: u32,
    target: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub inode: Id,
    pub flags: u32,
    executes: bool,
    /// A directory needs none.
    pub name: Option<Name>,
    /// Once that name has been removed: the nearest directory that is left, and the path from there.
    pub removed: Option<Name>,
    lease: Option<Lease>,
}

impl Description {
    fn writes(&self) -> bool {
        self.flags & O_PATH == 0 && matches!(self.flags & O_ACCMODE, O_WRONLY | O_RDWR)
    }
}

impl Coordinator {
    fn each_description(&mut self, inode: Id, mut each: impl FnMut(Id, &mut Description)) {
        for (_, id) in self.files.open.range((inode, 0)..=(inode, Id::MAX)) {
            each(*id, self.files.descriptions.get_mut(id).expect("it is open"));
        }
    }

    fn any_description(&self, inode: Id, is_meant: impl Fn(Id, &Description) -> bool) -> bool {
        let mut all = self.files.open.range((inode, 0)..=(inode, Id::MAX));
        all.any(|(_, id)| is_meant(*id, &self.files.descriptions[id]))
    }

    fn path_of(&mut self, (directory, name): &Name) -> Vec<u8> {
        let above = self.files.with_inode(*directory, |volume, inode| volume.path_of(inode.number));
        [&above.unwrap_or_default(), &b"/"[..], name].concat()
    }

    pub(super) fn orphan_descriptions(&mut self, inode: Id, is_directory: bool, name: &Name) {
        self.each_description(inode, |_, it| {
            if it.removed.is_none() && it.name.as_ref().is_none_or(|own| own == name) {
                it.removed = Some(name.clone());
            }
        });
        let all = self.files.descriptions.values_mut().take_while(|_| is_directory);
        for removed in all.filter_map(|it| it.removed.as_mut()).filter(|it| it.0 == inode) {
            *removed = (name.0, [&name.1, &b"/"[..], &removed.1].concat());
        }
    }

    pub(super) fn rename_descriptions(&mut self, inode: Id, [old, new]: [&Option<Name>; 2]) {
        self.each_description(inode, |_, it| {
            if it.name == *old && it.removed.is_none() {
                it.name = new.clone();
            }
        });
    }

    /// Only a file from O_TMPFILE can get a name when it has none.
    pub(super) fn may_get_first_name(&self, inode: Id) -> bool {
        self.any_description(inode, |_, it| it.flags & (__O_TMPFILE | O_EXCL) == __O_TMPFILE)
    }

    pub(super) fn close_description(&mut self, id: Id) {
        let Some(it) = self.files.descriptions.get(&id) else { return };
        let inode = it.inode;
        if it.flags & O_PATH == 0 {
            self.notify_through(id, if it.writes() { IN_CLOSE_WRITE } else { IN_CLOSE_NOWRITE });
        }
        self.files.descriptions.remove(&id);
        self.files.open.remove(&(inode, id));
        self.release(inode);
    }

    /// `None` if no lease is in the way. Otherwise those who have not been told yet.
    fn break_leases(&mut self, inode: Id, writes: bool, forces: bool) -> Option<Vec<LeaseHolder>> {
        let (target, mut untold) = (if writes { F_UNLCK } else { F_RDLCK }, None);
        self.each_description(inode, |_, it| {
            it.lease.take_if(|_| forces && writes);
            match it.lease.as_mut().filter(|lease| lease.kind != target) {
                Some(lease) if forces => (lease.kind, lease.target) = (target, None),
                Some(lease) => {
                    let is_news = lease.target != Some(F_UNLCK)
                        && lease.target.replace(target) != Some(target);
                    untold.get_or_insert_with(Vec::new).extend(is_news.then_some(lease.holder));
                }
                None => {}
            }
        });
        untold
    }
}

#[derive(Serialize, Deserialize)]
pub enum Opening {
    /// The asker has a reference to the description. It says too whether the file is new.
    Done(Found, bool),
    /// The asker is to signal these, and to ask again.
    Leased(Vec<LeaseHolder>),
}

/// It leaves O_TRUNC to the asker, but for the right to write.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenFile {
    /// For the new description.
    pub id: Id,
    pub at: Location,
    pub actor: Actor,
    pub flags: u32,
    pub mode: u32,
    /// It is for `execve`.
    pub executes: bool,
    /// The holders of leases have had their time.
    pub ends_leases: bool,
}

impl OpenFile {
    fn check(&self, state: &mut Coordinator, id: Id, inode: &Inode) -> Result<(), Errno> {
        let (flags, user) = (self.flags, &self.actor.user);
        check_open(inode.kind(), flags)?;
        let writes = FileOp::Open { flags, mode: 0 }.writes();
        let wanted = match flags & (O_ACCMODE | O_PATH) {
            _ if self.executes && inode.kind() != S_IFREG => return Err(Errno::EACCES),
            _ if self.executes => X_OK,
            O_PATH => return Ok(()),
            O_WRONLY => W_OK,
            _ => R_OK | if writes { W_OK } else { 0 },
        };
        state.files.with_inode(id, |volume, inode| volume.check(user, &inode, wanted))?;
        let overwrites = writes && flags & (O_APPEND | O_TRUNC) != O_APPEND;
        if flags & O_NOATIME != 0 && !user.acts_as_owner(inode) || overwrites && inode.is_frozen() {
            return Err(Errno::EPERM);
        }
        let is_busy = state
            .any_description(id, |_, it| it.executes && writes || it.writes() && self.executes);
        if is_busy { Err(Errno::ETXTBSY) } else { Ok(()) }
    }
}

impl Request for OpenFile {
    type Reply = Opening;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Opening> {
        let (Self { actor, flags, mode, .. }, op) =
            (&*self, FileOp::Open { flags: self.flags, mode: 0 });
        let Located { volume, place, mut name } = state.files.locate(&self.at, &actor.user)?;
        let is_reopened = place.name.is_none();
        let mut removed = state
            .files
            .descriptions
            .get(&self.at.start)
            .filter(|_| is_reopened)
            .and_then(|it| it.removed.clone());
        let inode = match &place.found {
            Some(directory) if flags & __O_TMPFILE != 0 => {
                check_open(directory.kind(), O_DIRECTORY)?;
                let new =
                    state.files.with(volume, |it| it.create_unnamed(actor, directory, *mode))?;
                let made_up = (id_of(volume, directory.number), format!("#{}", new.number).into());
                removed = Some(name.insert(made_up).clone());
                new
            }
            Some(found) => {
                let id = id_of(volume, found.number);
                self.check(state, id, found)?;
                if flags & O_PATH == 0
                    && let Some(untold) = state.break_leases(id, op.writes(), self.ends_leases)
                {
                    return Ok(Opening::Leased(untold));
                }
                found.clone()
            }
            None if op.creates() => {
                let new =
                    state.files.with(volume, |it| it.create(actor, &place, S_IFREG | mode, &[]))?;
                state.notify_directory(name.as_ref(), &new, IN_CREATE, 0);
                new
            }
            None => return Err(Errno::ENOENT.into()),
        };
        let (id, is_new) = (id_of(volume, inode.number), place.found.as_ref() != Some(&inode));
        let (name, executes) = (name.filter(|_| !inode.is_directory()), self.executes);
        let description =
            Description { inode: id, flags: *flags, executes, name, removed, lease: None };
        state.files.descriptions.insert(self.id, description);
        state.files.open.insert((id, self.id));
        state.inodes.all.entry(id).or_default();
        state.refer(id);
        state.hold(asker.member, self.id);
        if flags & O_PATH == 0 {
            state.notify_through(self.id, IN_OPEN);
        }
        Ok(Opening::Done(Found { id, inode, target: Bytes::new() }, is_new))
    }
}

/// Gives a description's path from the top of its volume, and whether that has been removed.
#[derive(Serialize, Deserialize)]
pub struct PathOf(pub Id);

impl Request for PathOf {
    type Reply = (Bytes, bool);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let Description { inode, name, removed, .. } = &state.files.descriptions[&self.0];
        let is_removed = removed.is_some();
        let path = match removed.as_ref().or(name.as_ref()).cloned() {
            Some(name) => Ok(state.path_of(&name)),
            None => state.files.with_inode(*inode, |volume, inode| volume.path_of(inode.number)),
        };
        // A directory may have been opened after it was removed.
        Ok((path.clone().unwrap_or_default().into(), is_removed || path.is_err()))
    }
}

/// F_SETLEASE. With no `kind` it is F_GETLEASE, which also takes note of a new signal.
#[derive(Serialize, Deserialize)]
pub struct SetLease {
    pub description: Id,
    pub user: Arc<User>,
    pub kind: Option<u32>,
    pub holder: LeaseHolder,
}

impl Request for SetLease {
    type Reply = u32;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<u32> {
        let id = state.files.descriptions[&self.description].inode;
        let inode = state.files.with_inode(id, |_, inode| Ok(inode))?;
        let is_refused = state.any_description(id, |other, it| {
            let is_breaking = it.lease.as_ref().is_some_and(|it| it.target == Some(F_UNLCK));
            let is_another = other != self.description && it.flags & O_PATH == 0;
            if self.kind == Some(F_RDLCK) {
                it.writes() || is_another && is_breaking
            } else {
                is_another
            }
        });
        let lease =
            &mut state.files.descriptions.get_mut(&self.description).expect("it is open").lease;
        let Some(kind) = self.kind else {
            lease.iter_mut().for_each(|it| it.holder.signal = self.holder.signal);
            return Ok(lease.as_ref().map_or(F_UNLCK, |it| it.target.unwrap_or(it.kind)));
        };
        let target = lease.as_ref().and_then(|it| it.target).filter(|it| *it != kind);
        *lease = match kind {
            _ if !self.user.acts_as_owner(&inode) => Err(Errno::EACCES),
            _ if inode.kind() != S_IFREG || kind > F_UNLCK => Err(Errno::EINVAL),
            F_UNLCK if lease.is_some() => Ok(None),
            _ if kind == F_UNLCK || is_refused => Err(Errno::EAGAIN),
            _ => Ok(Some(Lease { holder: self.holder, kind, target })),
        }?;
        Ok(0)
    }
}
