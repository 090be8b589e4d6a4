//! What System V's queues and sets of semaphores have in common: keys, ids, owners and rights.

use super::{messages::Queue, semaphores::Set};
use crate::{Asker, Coordinator, Outcome, Request};
use alloc::vec::Vec;
use linux_raw_sys::general::{R_OK, S_IFREG};
use ratel_syscalls::Errno;
use ratel_volume::{Actor, User};
use serde::{Deserialize, Serialize};

const IPC_CREAT: u32 = 0o1000;
const IPC_EXCL: u32 = 0o2000;
pub const IPC_NOWAIT: u32 = 0o4000;
/// MSGMNI, SEMMNI and SEMMSL
pub const MOST: usize = 32000;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Queue,
    Set,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Body {
    Queue(Queue),
    Set(Set),
}

/// The start of `struct ipc64_perm`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rights {
    pub key: i32,
    pub owner: [u32; 2],
    pub creator: [u32; 2],
    pub mode: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Object {
    rights: Rights,
    pub changed: u64,
    pub body: Body,
}

/// Which object a request is for, and who makes it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    pub id: i32,
    pub actor: Actor,
    pub pid: i32,
    /// False at first.
    pub has_found: bool,
}

impl Object {
    fn kind(&self) -> Kind {
        if matches!(self.body, Body::Queue(_)) { Kind::Queue } else { Kind::Set }
    }

    /// The creator has the owner's rights too.
    fn check(&self, user: &User, wanted: u32) -> Result<(), Errno> {
        let Rights { owner, creator, mode, .. } = self.rights;
        let id = if user.id == creator[0] { creator[0] } else { owner[0] };
        let group = if user.is_in(creator[1]) { creator[1] } else { owner[1] };
        user.check(S_IFREG | mode, [id, group], wanted & 6)
    }
}

impl Coordinator {
    /// `wanted` is as for `access`.
    pub(super) fn object(
        &mut self,
        by: &mut Access,
        kind: Kind,
        wanted: u32,
    ) -> Result<&mut Object, Errno> {
        let found = self.ipc.objects.get_mut(&by.id).filter(|it| it.kind() == kind);
        let object = found.ok_or(if by.has_found { Errno::EIDRM } else { Errno::EINVAL })?;
        by.has_found = true;
        object.check(&by.actor.user, wanted).map(|()| object)
    }
}

/// `msgget` or `semget`
#[derive(Serialize, Deserialize)]
pub struct GetIpc {
    pub kind: Kind,
    pub key: i32,
    pub flags: u32,
    /// Of semaphores.
    pub count: usize,
    pub actor: Actor,
}

impl Request for GetIpc {
    type Reply = i32;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<i32> {
        let Self { kind, key, flags, count, ref actor } = *self;
        let mut keyed = state.ipc.objects.iter().take_while(|_| key != 0);
        if let Some((id, old)) = keyed.find(|(_, it)| it.rights.key == key && it.kind() == kind) {
            return Ok(match &old.body {
                _ if flags & (IPC_CREAT | IPC_EXCL) == IPC_CREAT | IPC_EXCL => Err(Errno::EEXIST),
                Body::Set(set) if count > set.len() => Err(Errno::EINVAL),
                _ => old.check(&actor.user, flags >> 6 | flags >> 3 | flags).map(|()| *id),
            }?);
        }
        let body = match kind {
            _ if key != 0 && flags & IPC_CREAT == 0 => Err(Errno::ENOENT),
            Kind::Set if count == 0 => Err(Errno::EINVAL),
            _ if state.ipc.objects.len() >= MOST || state.ipc.next_id == i32::MAX => {
                Err(Errno::ENOSPC)
            }
            Kind::Set => Ok(Body::Set(Set::new(count))),
            Kind::Queue => Ok(Body::Queue(Queue::default())),
        }?;
        state.charge(body.units(), Errno::ENOSPC)?;
        let (id, owner) = (state.ipc.next_id, [actor.user.id, actor.user.group]);
        let rights = Rights { key, owner, creator: owner, mode: flags & 0o777 };
        state.ipc.objects.insert(id, Object { rights, changed: actor.now[0], body });
        state.ipc.next_id += 1;
        Ok(id)
    }
}

impl Body {
    fn units(&self) -> usize {
        if let Self::Set(set) = self { 2 + set.len() / 8 } else { 2 }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Control {
    Remove,
    /// The last is a queue's capacity.
    Set([u32; 2], u32, u64),
    Examine,
}

/// Gives the rights, and the words that follow them in `struct msqid64_ds` or `struct semid64_ds`.
#[derive(Serialize, Deserialize)]
pub struct ControlIpc {
    pub by: Access,
    pub kind: Kind,
    pub control: Control,
}

impl Request for ControlIpc {
    type Reply = (Rights, Vec<u64>);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let (actor, only_looks) = (self.by.actor.clone(), matches!(self.control, Control::Examine));
        let it = state.object(&mut self.by, self.kind, if only_looks { R_OK } else { 0 })?;
        let rights = it.rights;
        match (&self.control, &mut it.body) {
            (Control::Examine, Body::Queue(queue)) => {
                return Ok((rights, queue.status(it.changed)));
            }
            (Control::Examine, Body::Set(set)) => return Ok((rights, set.status(it.changed))),
            _ if ![0, rights.owner[0], rights.creator[0]].contains(&actor.user.id) => {
                Err(Errno::EPERM)?
            }
            (Control::Set(owner, ..), _) if owner.contains(&u32::MAX) => Err(Errno::EINVAL)?,
            (&Control::Set(owner, mode, capacity), body) => {
                if let Body::Queue(queue) = body {
                    queue.set_capacity(&actor.user, capacity)?;
                }
                (it.rights, it.changed) =
                    (Rights { owner, mode: mode & 0o777, ..rights }, actor.now[0]);
            }
            (Control::Remove, _) => {
                let body = state.ipc.objects.remove(&self.by.id).expect("it was found").body;
                state.ipc.units -= body.units();
                if let Body::Queue(queue) = body {
                    queue.messages.into_iter().for_each(|it| _ = state.take_message(it, 0));
                }
            }
        }
        Ok((rights, Vec::new()))
    }
}

/// Gives the highest id, and how many objects, messages or semaphores, and bytes there are.
#[derive(Serialize, Deserialize)]
pub struct CountIpc(pub Kind);

impl Request for CountIpc {
    type Reply = (i32, [u32; 3]);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let all = state.ipc.objects.iter().filter(|(_, it)| it.kind() == self.0);
        Ok(all.fold((0, [0; 3]), |(_, [count, items, bytes]), (id, it)| {
            let (more_items, more_bytes) = match &it.body {
                Body::Queue(queue) => (queue.messages.len(), queue.bytes as u32),
                Body::Set(set) => (set.len(), 0),
            };
            (*id, [count + 1, items + more_items as u32, bytes.saturating_add(more_bytes)])
        }))
    }
}
