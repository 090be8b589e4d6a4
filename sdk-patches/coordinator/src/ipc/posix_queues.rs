//! POSIX message queues. Each is an inode in memory, whose name no path can lead to.

use super::Stored;
use crate::inodes::{Attributes, Create, Find, Key};
use crate::request::Stop;
use crate::{Asker, Bytes, Coordinator, Id, Message, Outcome, Request};
use alloc::{collections::VecDeque, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use ratel_volume::User;
use serde::{Deserialize, Serialize};

/// How many messages, and how long each may be: by default, and at most for any user but root.
const USUAL: [u64; 2] = [10, 8192];
/// For root. Linux allows longer messages.
const MOST: [u64; 2] = [65536, 1 << 20];

/// The last byte of a cookie.
const NOTIFY_WOKENUP: u8 = 1;
const NOTIFY_REMOVED: u8 = 2;

/// A process, and its descriptor.
pub type Socket = (i32, i32);
pub type Cookie = [u8; 32];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Notification {
    /// The number, which may be 0, and the value.
    Signal(u32, u64),
    Cookie(Socket, Cookie),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Listener {
    pub member: Id,
    pub pid: i32,
    pub how: Notification,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Queue {
    limits: [u64; 2],
    /// The highest priority first.
    messages: VecDeque<Stored>,
    listener: Option<Listener>,
}

impl Queue {
    /// Empty, neither, or full.
    fn level(&self) -> u64 {
        let count = self.messages.len() as u64;
        u64::from(count != 0) + u64::from(count == self.limits[0])
    }
}

impl Coordinator {
    fn queue(&mut self, id: Id) -> &mut Queue {
        self.ipc.queues.get_mut(&id).expect("the asker refers to it")
    }

    pub(crate) fn free_queue(&mut self, id: Id) {
        let Some(queue) = self.ipc.queues.remove(&id) else { return };
        self.ipc.units -= 1;
        self.files.storage().show_level(id, None);
        queue.messages.into_iter().for_each(|it| _ = self.take_message(it, 0));
    }

    /// It is done here, since an asker can be killed or stopped at any moment.
    fn show_level(&mut self, id: Id, before: Option<u64>) {
        let level = Some(self.queue(id).level());
        if level != before {
            self.files.storage().show_level(id, level);
        }
    }

    pub(crate) fn forget_listener(&mut self, member: Id) {
        for queue in self.ipc.queues.values_mut() {
            queue.listener.take_if(|it| it.member == member);
        }
    }

    fn post_cookie(&mut self, listener: Option<Listener>, cause: u8) {
        if let Some(Listener { how: Notification::Cookie(socket, mut cookie), .. }) = listener {
            cookie[31] = cause;
            self.ipc.cookies.push((socket, cookie));
        }
    }
}

/// `mq_open`. The asker gets a reference to the inode, whose id this gives.
#[derive(Serialize, Deserialize)]
pub struct OpenQueue {
    pub path: Vec<u8>,
    pub flags: u32,
    pub user: Arc<User>,
    /// For a new one.
    pub attributes: Attributes,
    pub limits: Option<[u64; 2]>,
}

impl Request for OpenQueue {
    type Reply = Id;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Id> {
        let Self { flags, ref user, .. } = *self;
        let mut find = Find { key: Key::Path(self.path.clone()), holds: false };
        if let Ok(old) = find.serve(state, asker) {
            match flags & O_ACCMODE {
                _ if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => Err(Errno::EEXIST),
                O_ACCMODE => Err(Errno::EINVAL),
                access => {
                    user.check(old.mode, old.owner, [R_OK, W_OK, R_OK | W_OK][access as usize])
                }
            }?;
            state.hold(asker.member, old.id);
            return Ok(old.id);
        }
        let (limits, most) =
            (self.limits.unwrap_or(USUAL), if user.is_root() { MOST } else { USUAL });
        match () {
            _ if flags & O_CREAT == 0 => Err(Errno::ENOENT),
            _ if (0..2).any(|at| !(1..=most[at]).contains(&limits[at])) => Err(Errno::EINVAL),
            _ => state.charge(1, Errno::ENOSPC),
        }?;
        let (id, attributes) = (self.attributes.id, self.attributes.clone());
        state.ipc.queues.insert(id, Queue { limits, messages: VecDeque::new(), listener: None });
        Create { path: Some(self.path.clone()), attributes }.serve(state, asker).map(|()| id)
    }
}

fn wait_or_fail(waits: bool) -> Stop {
    if waits { Stop::Wait } else { Errno::EAGAIN.into() }
}

/// Says whom the asker is to signal.
#[derive(Clone, Serialize, Deserialize)]
pub struct Enqueue {
    pub id: Id,
    pub priority: u32,
    pub text: Bytes,
    pub waits: bool,
}

impl Request for Enqueue {
    type Reply = Option<Listener>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let (id, level) = (self.id, state.queue(self.id).level());
        if level == 2 {
            return Err(wait_or_fail(self.waits));
        }
        let is_awaited =
            state.waiting.iter().any(|(_, it)| matches!(it, Message::Dequeue(it) if it.id == id));
        let message = state.store_message(self.priority.into(), &self.text)?;
        let it = state.queue(id);
        it.messages.insert(it.messages.partition_point(|old| old.rank >= message.rank), message);
        let listener = it.listener.take_if(|_| level == 0 && !is_awaited);
        state.post_cookie(listener, NOTIFY_WOKENUP);
        state.show_level(id, Some(level));
        Ok(listener)
    }
}

/// Gives the priority and the text.
#[derive(Serialize, Deserialize)]
pub struct Dequeue {
    pub id: Id,
    pub waits: bool,
}

impl Request for Dequeue {
    type Reply = (u32, Bytes);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let it = state.queue(self.id);
        let (level, message) =
            (it.level(), it.messages.pop_front().ok_or(wait_or_fail(self.waits))?);
        state.show_level(self.id, Some(level));
        Ok((message.rank as u32, state.take_message(message, usize::MAX)))
    }
}

/// For one whose shadow the asker has just opened.
#[derive(Serialize, Deserialize)]
pub struct ShowLevel(pub Id);

impl Request for ShowLevel {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        state.show_level(self.0, None);
        Ok(())
    }
}

/// Gives the last three words of `struct mq_attr`, how many bytes it holds, and who listens.
#[derive(Serialize, Deserialize)]
pub struct QueueStatus(pub Id);

impl Request for QueueStatus {
    type Reply = ([u64; 3], usize, Option<Listener>);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let Queue { limits, messages, listener } = state.queue(self.0);
        let bytes = messages.iter().map(|it| it.length).sum();
        Ok(([limits[0], limits[1], messages.len() as u64], bytes, *listener))
    }
}

/// `mq_notify`
#[derive(Serialize, Deserialize)]
pub struct Listen {
    pub id: Id,
    pub member: Id,
    pub pid: i32,
    pub how: Option<Notification>,
}

impl Request for Listen {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let (Self { id, member, pid, how }, listener) =
            (&*self, &mut state.queue(self.id).listener);
        match (*how, &listener) {
            (Some(_), Some(_)) => return Err(Errno::EBUSY.into()),
            (Some(how), None) => *listener = Some(Listener { member: *member, pid: *pid, how }),
            (None, _) => {
                let old = state.queue(*id).listener.take_if(|it| it.member == *member);
                state.post_cookie(old, NOTIFY_REMOVED);
            }
        }
        Ok(())
    }
}

/// Waits for what Linux would send to this socket.
#[derive(Serialize, Deserialize)]
pub struct TakeCookie(pub Socket);

impl Request for TakeCookie {
    type Reply = Cookie;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Cookie> {
        let at = state.ipc.cookies.iter().position(|it| it.0 == self.0).ok_or(Stop::Wait)?;
        Ok(state.ipc.cookies.remove(at).1)
    }
}
