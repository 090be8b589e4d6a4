//! What all requests have in common, and the list of them.

use crate::files::{contents, descriptions, names, watches};
use crate::ipc::{messages, posix_queues, semaphores, system_v};
use crate::{Asker, Coordinator, futexes, inodes, leases, locks, members, objects};
use crate::{signals, sockets, streams, turns, wire};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Why a request has no value.
pub enum Stop {
    Failed(Errno),
    /// It is tried again after each later request.
    Wait,
    /// Another request will give the reply.
    Queued,
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

pub type Outcome<T> = Result<T, Stop>;

/// Members are the same measured code, so a request that names a missing object is a bug.
pub trait Request: Into<Message> {
    type Reply: Serialize + DeserializeOwned;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Self::Reply>;
}

pub fn decode_reply<R: Request>(bytes: &[u8]) -> Result<R::Reply, Errno> {
    wire::decode::<Result<_, u16>>(bytes).map_err(Errno)
}

/// Ends the wait of the asking thread's request with EINTR, unless its reply is on the way.
#[derive(Serialize, Deserialize)]
pub struct Cancel;

impl Cancel {
    /// Whether this is the reply that a cancelled request gets.
    pub fn has_ended(reply: &[u8]) -> bool {
        reply == wire::encode(&Err::<(), _>(Errno::EINTR.0))
    }
}

impl Request for Cancel {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let is_it = |other: &Asker| other.is_thread_of(asker) && other.ticket.is_some();
        let waiting = state.waiting.iter().position(|(other, _)| is_it(other));
        let waiting = waiting.and_then(|at| state.waiting.remove(at)).map(|(asker, _)| asker);
        let queued = state.futexes.extract_if(.., |it| is_it(&it.asker)).next().map(|it| it.asker);
        if let Some(cancelled) = waiting.or(queued) {
            state.reply(cancelled, Err::<(), _>(Errno::EINTR));
        }
        Ok(())
    }
}

macro_rules! messages {
    ($($module:ident { $($name:ident),* })*) => {
        /// Any request.
        #[derive(Serialize, Deserialize)]
        pub enum Message {
            $($($name($module::$name),)*)*
        }

        impl Message {
            /// False if it must wait.
            pub(crate) fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> bool {
                match self {
                    $($(Self::$name(it) => finish(it.serve(state, asker), state, asker),)*)*
                }
            }
        }

        $($(impl From<$module::$name> for Message {
            fn from(request: $module::$name) -> Self {
                Self::$name(request)
            }
        })*)*
    };
}

fn finish(outcome: Outcome<impl Serialize>, state: &mut Coordinator, asker: Asker) -> bool {
    match outcome {
        Ok(reply) => state.reply(asker, Ok(reply)),
        Err(Stop::Failed(errno)) => state.reply(asker, Err::<(), _>(errno)),
        Err(Stop::Queued) => {}
        Err(Stop::Wait) => return false,
    }
    true
}

messages! {
    self { Cancel }
    members { Admit, Inherit, Abandon, Leave, Reap, HasChild, SetThread, SetGroup, Notices, Ping }
    signals { Group, Announce, Claim, Pause, Kill, Signalled, Continued, SetDependent, Dependents }
    signals { HasOutlivedParent }
    objects { Open, Release, IsOnlyHolder, Get, Put }
    inodes { Create, Find, Change, Remove, Rename, Link, List, Read, Write, Resize, Residency, Punch }
    names { Examine, MakeNode, RemoveName, AddName, SetAttribute, Xattr, ListDirectory }
    descriptions { OpenFile, PathOf, SetLease }
    contents { ReadFile, WriteFile, Reshape, Seek, ReadCopy, WriteCopy, WriteBack }
    contents { CountCached, NextExtent }
    watches { WatcherNumber, AddWatch, RemoveWatch, TakeEvents }
    leases { Map, Acquire, Return }
    turns { EndTurn }
    futexes { Wait, AwaitAny, Unqueue, Wake }
    system_v { GetIpc, ControlIpc, CountIpc }
    messages { SendMessage, ReceiveMessage }
    semaphores { Operate, ControlSemaphores }
    posix_queues { OpenQueue, Enqueue, Dequeue, ShowLevel, QueueStatus, Listen, TakeCookie }
    locks { Lock, Conflict, Convert }
    streams { OpenPipe, Offer, Commit, Take, Available, Ended, Shutdown, Failed }
    sockets { Bind, Unbind, Pair, Connect, Connected, Accept, Route, OwnUdpPort }
}
