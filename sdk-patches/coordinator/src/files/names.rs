//! The requests that name a file by its path.

use super::{Located, Location, id_of, split};
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request};
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use ratel_volume::{Actor, Attribute, Entry, Inode, User};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub id: Id,
    pub inode: Inode,
    /// Of a symbolic link.
    pub target: Bytes,
}

/// It fails unless the user has the `wanted` rights, which are as for `access`.
#[derive(Serialize, Deserialize)]
pub struct Examine {
    pub at: Location,
    pub user: Arc<User>,
    pub wanted: u32,
}

impl Request for Examine {
    type Reply = Found;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Found> {
        let located = state.files.locate(&self.at, &self.user)?;
        let (id, inode) = located.inode()?;
        let target = state.files.with(located.volume, |volume| {
            volume.check(&self.user, &inode, self.wanted)?;
            if inode.kind() == S_IFLNK { volume.target(&inode) } else { Ok(Vec::new()) }
        })?;
        Ok(Found { id, inode, target: target.into() })
    }
}

/// Makes a file of any kind.
#[derive(Serialize, Deserialize)]
pub struct MakeNode {
    pub at: Location,
    pub actor: Actor,
    pub mode: u32,
    pub target: Bytes,
}

impl Request for MakeNode {
    type Reply = Id;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Id> {
        let Located { volume, place, name } = state.files.locate(&self.at, &self.actor.user)?;
        let new = state
            .files
            .with(volume, |it| it.create(&self.actor, &place, self.mode, &self.target))?;
        state.notify_directory(name.as_ref(), &new, IN_CREATE, 0);
        Ok(id_of(volume, new.number))
    }
}

impl Coordinator {
    /// After the name has been removed or replaced.
    fn forget_name(&mut self, located: &Located) -> Result<(), Errno> {
        let (id, inode) = located.inode()?;
        self.orphan_descriptions(
            id,
            inode.is_directory(),
            located.name.as_ref().expect("it had a name"),
        );
        self.release_inode(id);
        Ok(())
    }
}

/// Gives what had the name.
#[derive(Serialize, Deserialize)]
pub struct RemoveName {
    pub at: Location,
    pub actor: Actor,
    pub is_directory: bool,
}

impl Request for RemoveName {
    type Reply = (Id, Inode);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let located = state.files.locate(&self.at, &self.actor.user)?;
        state
            .files
            .with(located.volume, |it| it.remove(&self.actor, &located.place, self.is_directory))?;
        let (id, inode) = located.inode()?;
        if !self.is_directory {
            state.notify_inode(id, IN_ATTRIB);
        }
        state.forget_name(&located)?;
        state.notify_directory(located.name.as_ref(), &inode, IN_DELETE, 0);
        Ok((id, inode))
    }
}

#[derive(Serialize, Deserialize)]
pub struct AddName {
    pub from: Location,
    pub to: Location,
    pub actor: Actor,
    /// Those of `renameat2`, or `None` for `link`.
    pub flags: Option<u32>,
}

impl Request for AddName {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let (actor, files) = (&self.actor, &mut state.files);
        let from = files.locate(&self.from, &actor.user)?;
        if self.flags.is_none() {
            from.inode()?;
        }
        let to = files.locate(&self.to, &actor.user)?;
        if from.volume != to.volume {
            return Err(Errno::EXDEV.into());
        }
        let (id, source) = from.inode()?;
        let Some(flags) = self.flags else {
            if source.links == 0 && !state.may_get_first_name(id) {
                return Err(Errno::ENOENT.into());
            }
            state.files.with(to.volume, |volume| volume.link(actor, &source, &to.place))?;
            state.notify_inode(id, IN_ATTRIB);
            state.notify_directory(to.name.as_ref(), &source, IN_CREATE, 0);
            return Ok(());
        };
        if files.with(to.volume, |volume| volume.rename(actor, [&from.place, &to.place], flags))? {
            let exchanges = flags & RENAME_EXCHANGE != 0;
            for (old, new) in
                [(&from, &to), (&to, &from)].into_iter().take(1 + usize::from(exchanges))
            {
                let ((id, inode), cookie) = (old.inode()?, state.files.watches.new_cookie());
                state.rename_descriptions(id, [&old.name, &new.name]);
                state.notify_directory(old.name.as_ref(), &inode, IN_MOVED_FROM, cookie);
                state.notify_directory(new.name.as_ref(), &inode, IN_MOVED_TO, cookie);
                if let (Ok((replaced, _)), false) = (new.inode(), exchanges) {
                    state.notify_inode(replaced, IN_ATTRIB);
                }
                state.notify_inode(id, IN_MOVE_SELF);
            }
            if to.place.found.is_some() && !exchanges {
                state.forget_name(&to)?;
            }
        }
        Ok(())
    }
}

/// Gives the inode as it was.
#[derive(Serialize, Deserialize)]
pub struct SetAttribute {
    pub at: Location,
    pub actor: Actor,
    pub new: Attribute,
}

impl Request for SetAttribute {
    type Reply = (Id, Inode);

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Self::Reply> {
        state.files.forget_recalls(asker);
        let located = state.files.locate(&self.at, &self.actor.user)?;
        let (id, inode) = located.inode()?;
        let event = match self.new {
            Attribute::Times([Some(_), None]) => IN_ACCESS,
            Attribute::Times([None, Some(_)]) => IN_MODIFY,
            _ => IN_ATTRIB,
        };
        if matches!(self.new, Attribute::Times(_)) {
            // Otherwise an earlier store to a mapping would move the time again.
            state.recall_pages(asker, id, 0..u64::MAX, false)?;
        }
        state
            .files
            .with(located.volume, |it| it.set_attribute(&self.actor, inode.clone(), self.new))?;
        state.notify(id, located.name.as_ref(), event);
        Ok((id, inode))
    }
}

#[derive(Serialize, Deserialize)]
pub enum XattrAction {
    List,
    Get(Bytes),
    /// The name, the value unless it is to be removed, and the flags of `setxattr`.
    Set(Bytes, Option<Bytes>, u32),
}

#[derive(Serialize, Deserialize)]
pub struct Xattr {
    pub at: Location,
    pub actor: Actor,
    pub action: XattrAction,
}

impl Request for Xattr {
    type Reply = Bytes;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Bytes> {
        let (actor, located) = (&self.actor, state.files.locate(&self.at, &self.actor.user)?);
        let (id, inode) = located.inode()?;
        let bytes = state.files.with(located.volume, |volume| match &self.action {
            XattrAction::List => volume.xattr_names(&actor.user, &inode),
            XattrAction::Get(name) => volume.xattr(&actor.user, &inode, name),
            XattrAction::Set(name, value, flags) => volume
                .set_xattr(actor, inode, (name, value.as_ref().map(|it| &it[..])), *flags)
                .map(|()| Vec::new()),
        })?;
        if matches!(self.action, XattrAction::Set(..)) {
            state.notify(id, located.name.as_ref(), IN_ATTRIB);
        }
        Ok(bytes.into())
    }
}

/// Gives each entry with the position after it.
#[derive(Serialize, Deserialize)]
pub struct ListDirectory {
    pub at: Location,
    pub actor: Actor,
    pub position: u64,
    pub most: usize,
}

impl Request for ListDirectory {
    type Reply = Vec<(Entry, u64)>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let (id, inode) = state.files.locate(&self.at, &self.actor.user)?.inode()?;
        match (inode.is_directory(), inode.links) {
            (false, _) => return Err(Errno::ENOTDIR.into()),
            (_, 0) => return Err(Errno::ENOENT.into()),
            _ => state.notify(id, None, IN_ACCESS),
        }
        Ok(state.files.with(split(id).expect("it is an inode's").0, |volume| {
            volume.note_access(&inode, self.actor.now)?;
            volume.list(inode.number, self.position, self.most)
        })?)
    }
}
