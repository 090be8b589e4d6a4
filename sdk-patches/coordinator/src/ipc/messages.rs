//! System V's message queues.

use super::Stored;
use super::system_v::{Access, Body, IPC_NOWAIT, Kind};
use crate::request::Stop;
use crate::{Asker, Bytes, Coordinator, Outcome, Request};
use alloc::{collections::VecDeque, vec, vec::Vec};
use linux_raw_sys::general::{R_OK, W_OK};
use ratel_syscalls::Errno;
use ratel_volume::User;
use serde::{Deserialize, Serialize};

/// MSGMAX
pub const LONGEST: u64 = 8192;
/// MSGMNB
pub const USUAL_CAPACITY: u64 = 16384;
const MSG_NOERROR: u32 = 0o10000;
const MSG_EXCEPT: u32 = 0o20000;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Queue {
    pub messages: VecDeque<Stored>,
    pub bytes: u64,
    /// `None` for the usual one.
    capacity: Option<u64>,
    /// The time and the process of the last sending, and those of the last receipt.
    last: [(u64, i32); 2],
}

impl Queue {
    fn capacity(&self) -> u64 {
        self.capacity.unwrap_or(USUAL_CAPACITY)
    }

    pub fn set_capacity(&mut self, user: &User, capacity: u64) -> Result<(), Errno> {
        let is_allowed = capacity <= USUAL_CAPACITY || user.is_root();
        is_allowed.then(|| self.capacity = Some(capacity)).ok_or(Errno::EPERM)
    }

    pub fn status(&self, changed: u64) -> Vec<u64> {
        let ([(sent, sender), (received, receiver)], count) =
            (self.last, self.messages.len() as u64);
        let processes = (receiver as u64) << 32 | sender as u64;
        vec![sent, received, changed, self.bytes, count, self.capacity(), processes, 0, 0]
    }
}

fn queue<'a>(
    state: &'a mut Coordinator,
    by: &mut Access,
    wanted: u32,
) -> Result<&'a mut Queue, Errno> {
    match &mut state.object(by, Kind::Queue, wanted)?.body {
        Body::Queue(queue) => Ok(queue),
        Body::Set(_) => unreachable!("its kind has been checked"),
    }
}

fn wait_or(flags: u32, errno: Errno) -> Stop {
    if flags & IPC_NOWAIT == 0 { Stop::Wait } else { errno.into() }
}

/// `msgsnd`
#[derive(Serialize, Deserialize)]
pub struct SendMessage {
    pub by: Access,
    pub kind: i64,
    pub text: Bytes,
    pub flags: u32,
}

impl Request for SendMessage {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let (it, length) = (queue(state, &mut self.by, W_OK)?, self.text.len() as u64);
        if (it.bytes + length).max(it.messages.len() as u64 + 1) > it.capacity() {
            return Err(wait_or(self.flags, Errno::EAGAIN));
        }
        let message = state.store_message(self.kind, &self.text)?;
        let it = queue(state, &mut self.by, 0)?;
        it.messages.push_back(message);
        (it.bytes, it.last[0]) = (it.bytes + length, (self.by.actor.now[0], self.by.pid));
        Ok(())
    }
}

/// `msgrcv`. Gives the type and the text.
#[derive(Serialize, Deserialize)]
pub struct ReceiveMessage {
    pub by: Access,
    pub selector: i64,
    pub room: usize,
    pub flags: u32,
}

impl Request for ReceiveMessage {
    type Reply = (i64, Bytes);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let (it, selector) = (queue(state, &mut self.by, R_OK)?, self.selector);
        let mut ranks = it.messages.iter().map(|it| it.rank).enumerate();
        let found = match selector {
            0 => ranks.next(),
            1.. => ranks.find(|(_, rank)| (*rank == selector) == (self.flags & MSG_EXCEPT == 0)),
            _ => ranks.filter(|it| it.1 <= selector.saturating_neg()).min_by_key(|it| it.1),
        };
        let (at, rank) = found.ok_or(wait_or(self.flags, Errno::ENOMSG))?;
        if it.messages[at].length > self.room && self.flags & MSG_NOERROR == 0 {
            return Err(Errno::E2BIG.into());
        }
        let message = it.messages.remove(at).expect("it was found");
        it.bytes -= message.length as u64;
        it.last[1] = (self.by.actor.now[0], self.by.pid);
        Ok((rank, state.take_message(message, self.room)))
    }
}
