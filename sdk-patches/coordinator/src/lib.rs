//! The state that the processes of a run share: memory, volumes, streams, queues, locks, statuses
//! and signals.
//!
//! It has one owner. That is the first process until it has a child, and from then on an enclave
//! that runs no program. Each request is a type, in the module that serves it. This crate does no
//! I/O of its own: [`wire`] turns requests and replies into records that the host can only delay or cut off.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod files;
pub mod futexes;
pub mod inodes;
pub mod ipc;
pub mod leases;
pub mod locks;
pub mod members;
pub mod objects;
mod request;
pub mod signals;
pub mod sockets;
mod store;
pub mod streams;
pub mod turns;
pub mod wire;

pub use request::{Cancel, Message, Request, decode_reply};
pub use serde_bytes::ByteBuf as Bytes;
pub use store::Spill;

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::{boxed::Box, vec::Vec};
use ratel_syscalls::Errno;
use request::{Outcome, Stop};
use serde::{Deserialize, Serialize};

/// Names a member or an object. Its maker picks it at random, so none is used twice.
pub type Id = u64;

pub const PAGE: usize = 4096;

/// Who has made a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asker {
    pub member: Id,
    pub thread: u16,
    /// Counts the member's requests. `None` for one that wants no reply.
    pub ticket: Option<u64>,
}

impl Asker {
    fn is_thread_of(self, other: Self) -> bool {
        (self.member, self.thread) == (other.member, other.thread)
    }
}

/// How much the owner's heap has room for.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// More of the contents of pages and streams than this go to the [`Spill`].
    pub bytes_inside: usize,
    pub pages: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Coordinator {
    members: members::Members,
    objects: objects::Objects,
    inodes: inodes::Inodes,
    files: files::Files,
    ipc: ipc::Ipc,
    mappings: BTreeMap<Id, leases::Mapping>,
    /// By inode.
    turns: BTreeMap<Id, turns::Turn>,
    futexes: Vec<futexes::Waiter>,
    locks: BTreeMap<locks::FileKey, Vec<locks::Held>>,
    streams: streams::Streams,
    bindings: BTreeMap<sockets::Name, sockets::Binding>,
    udp_ports: BTreeSet<u16>,
    store: store::Store,
    /// The requests that cannot be served yet, the oldest first.
    waiting: VecDeque<(Asker, Message)>,
    #[serde(skip)]
    limits: Limits,
    #[serde(skip)]
    replies: Vec<(Asker, Vec<u8>)>,
}

impl Coordinator {
    /// With the run's first process as its only member.
    pub fn new(first: Id, pid: i32) -> Self {
        Self { members: members::Members::first(first, pid), ..Self::default() }
    }

    /// Each owner calls this before any request.
    pub fn configure(&mut self, limits: Limits, spill: Box<dyn Spill>) {
        (self.limits, self.store.spill) = (limits, Some(spill));
    }

    /// False once it has left or has been declared dead. Nothing that it sends counts after that.
    pub fn hears(&self, member: Id) -> bool {
        self.members.alive.get(&member).is_some_and(|it| it.has_inherited)
    }

    /// Whether there is any object.
    pub fn is_in_use(&self) -> bool {
        !self.objects.references.is_empty()
    }

    /// Those whose requests have had no reply yet.
    pub fn waiting_threads(&self) -> Vec<u16> {
        let queued = self.futexes.iter().map(|it| it.asker);
        self.waiting.iter().map(|it| it.0).chain(queued).map(|asker| asker.thread).collect()
    }

    pub fn is_deserted(&self) -> bool {
        self.members.alive.is_empty()
    }

    /// Gives the replies that are due now, to this request and to earlier ones.
    pub fn serve(&mut self, asker: Asker, message: Message) -> Vec<(Asker, Vec<u8>)> {
        if self.hears(asker.member) {
            self.attempt(asker, message);
        }
        self.settle()
    }

    /// The host says that the member's process is gone. It may be lying.
    pub fn hang_up(&mut self, member: Id) -> Vec<(Asker, Vec<u8>)> {
        self.members.note_hang_up(member);
        self.vanish(member);
        self.settle()
    }

    /// Says whether it is over. One that must wait has changed nothing that it cannot do again.
    fn attempt(&mut self, asker: Asker, mut message: Message) -> bool {
        let is_over = message.serve(self, asker);
        if !is_over {
            self.waiting.push_back((asker, message));
        }
        is_over
    }

    fn settle(&mut self) -> Vec<(Asker, Vec<u8>)> {
        let mut has_moved = true;
        while core::mem::take(&mut has_moved) {
            for _ in 0..self.waiting.len() {
                let Some((asker, message)) = self.waiting.pop_front() else { break };
                has_moved |= self.hears(asker.member) && self.attempt(asker, message);
            }
            has_moved |= core::mem::take(&mut self.members.has_new_notices);
        }
        self.store.shrink_to(self.limits.bytes_inside);
        core::mem::take(&mut self.replies)
    }

    fn reply(&mut self, asker: Asker, reply: Result<impl Serialize, Errno>) {
        if asker.ticket.is_some() {
            self.replies.push((asker, wire::encode(&reply.map_err(|Errno(errno)| errno))));
        }
    }
}

/// For a request that can be served only once this holds.
fn wait_until(holds: bool) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Stop::Wait) }
}
