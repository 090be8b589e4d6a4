//! What a ring holds. A record is a word with its length, and then its bytes up to a whole word.

use super::Use;
use ratel_abi::messages::decode;
use ratel_abi::profile::Cause;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// In the first word.
pub(super) const IS_CALL: u64 = 1 << 32;

/// An OCALL. Threads and places have numbers from 1 on, and 0 stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Call {
    pub start: u64,
    /// 0 if it never returned.
    pub end: u64,
    pub result: i64,
    pub bytes: u64,
    /// By the whole process, so far.
    pub pages_accepted: u64,
    /// For a sleep: when another thread asked for its end.
    pub woken_at: u64,
    pub woken_by: u32,
    pub thread: u32,
    pub place: u32,
    /// Since the thread's call before.
    pub aex: u32,
    pub pages_given_up: u32,
    pub op: u16,
    /// That of a forwarded call. For a `ReceiveReply`, it is 1 in a service thread.
    pub number: u16,
    /// The low half of its [`Cause`].
    pub cause: u32,
    pub is_exitless: u32,
}

impl Call {
    /// In place of the operation: a signal came first, and the enclave is going to ask again.
    pub const NOT_BEGUN: u16 = 0;

    pub fn cause(&self) -> Cause {
        Cause::from_word(u64::from(self.place) << 32 | u64::from(self.cause))
    }
}

/// What a call of the program's works on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    /// As in the profile's table `targets`.
    pub kind: String,
    pub name: Vec<u8>,
    pub appends: bool,
    pub syncs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Program,
    Translator,
    /// In a release image, this stands for all three.
    Runtime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// `mapper` is the process that has the enclave, which may be a jail.
    ThreadBegan {
        thread: u32,
        pid: u32,
        tid: u32,
        mapper: u32,
        time: u64,
    },
    /// `aex` are those after its last call. The `late` of its exitless calls needed an exit after all.
    ThreadEnded {
        thread: u32,
        time: u64,
        aex: u64,
        late: u64,
    },
    Phase {
        thread: u32,
        time: u64,
        is_working: bool,
    },
    Sample {
        thread: u32,
        time: u64,
        state: State,
        places: Vec<u32>,
        cause: u64,
    },
    Target(u32, Target),
    /// The bytes are those of [`ratel_abi::profile::Tally`].
    Tallies {
        thread: u32,
        bytes: Vec<u8>,
    },
    /// A thread has written to the perf map of the process `pid`.
    PerfMap {
        thread: u32,
        pid: u32,
        time: u64,
        bytes: Vec<u8>,
    },
    /// Offsets in the file, or with no path, addresses.
    Place {
        place: u32,
        pid: u32,
        time: u64,
        path: Vec<u8>,
        offset: u64,
        function_start: Option<u64>,
    },
    Program {
        pid: u32,
        time: u64,
        path: Vec<u8>,
    },
    UsedCall(u64),
    UsedPath(Use, Vec<u8>),
    /// With its inode.
    UsedCatalogEntry(u64),
    ServiceThread(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Call(Call),
    Event(Event),
    /// A subverted enclave can write anything to a ring.
    Damaged,
}

impl Record {
    /// In words, by the first of them.
    pub fn length(head: u64) -> usize {
        1 + (head as u32).div_ceil(8) as usize
    }

    /// `None` unless the words start with a whole record.
    pub fn take(words: &mut &[u64]) -> Option<Self> {
        let (head, body) = words.split_off(..Self::length(*words.first()?))?.split_first()?;
        let bytes = &body.as_bytes()[..*head as u32 as usize];
        let record = match head & IS_CALL {
            0 => decode(bytes).map(Self::Event),
            _ => Call::read_from_bytes(bytes).ok().map(Self::Call),
        };
        Some(record.unwrap_or(Self::Damaged))
    }
}
