//! Requests and replies as records that pass through the host.
//!
//! Each member has a key for each direction, which follows from the run's key and its id. Its
//! requests are numbered, so one that is dropped, repeated or moved fails like one that is altered.
//! A reply is bound to the number of its request.

use crate::{Asker, Coordinator, Id, Message};
use alloc::{collections::BTreeMap, vec::Vec};
use ratel_secrets::records::{Forged, Records, TAG_SIZE};
use serde::{Serialize, de::DeserializeOwned};
use zeroize::Zeroizing;

/// The most text in one record. A longer message takes several.
const MOST_TEXT: usize = 80 << 10;

/// The text, a byte that says whether it is the last, and the tag.
pub const LARGEST_RECORD: usize = MOST_TEXT + 1 + TAG_SIZE;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("each list has a known length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    postcard::from_bytes(bytes).expect("an enclave like this one has written it")
}

/// A member's.
#[derive(Clone)]
pub struct Keys {
    /// For its requests, and for its replies. `None` turns the cipher off, in a test of the attack.
    pub both: Option<Zeroizing<[[u8; 16]; 2]>>,
}

/// One message, as it is sent or received.
pub struct Parts {
    cipher: Option<Records>,
    text: Vec<u8>,
}

impl Keys {
    fn parts(&self, direction: usize, ticket: u64) -> Parts {
        let cipher = self.both.as_ref().map(|keys| Records::salted(keys[direction], 0, ticket));
        Parts { cipher, text: Vec::new() }
    }

    pub fn request(&self, ticket: u64) -> Parts {
        self.parts(0, ticket)
    }

    pub fn reply(&self, ticket: u64) -> Parts {
        self.parts(1, ticket)
    }
}

impl Parts {
    pub fn seal(mut self, text: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let count = text.len().div_ceil(MOST_TEXT);
        text.chunks(MOST_TEXT).zip(1..).map(move |(part, number)| {
            let mut record = [part, &[u8::from(number == count)], &[0; TAG_SIZE]].concat();
            self.cipher.iter_mut().for_each(|cipher| cipher.seal(&mut record));
            record
        })
    }

    /// Gives the message with its last record.
    pub fn open(&mut self, mut record: Vec<u8>) -> Result<Option<Vec<u8>>, Forged> {
        self.cipher.iter_mut().try_for_each(|cipher| cipher.open(&mut record))?;
        record.truncate(record.len().saturating_sub(TAG_SIZE));
        let is_last = record.pop().ok_or(Forged)? != 0;
        if self.text.is_empty() {
            self.text = record
        } else {
            self.text.extend(record)
        }
        Ok(is_last.then(|| core::mem::take(&mut self.text)))
    }
}

/// What a member seals.
pub fn request_text(thread: u16, wants_reply: bool, message: &Message) -> Vec<u8> {
    encode(&(thread, wants_reply, message))
}

struct Session {
    keys: Keys,
    ticket: u64,
    next: Parts,
}

/// The coordinator's side.
pub struct Server<K> {
    pub state: Coordinator,
    keys_of: K,
    sessions: BTreeMap<Id, Session>,
}

/// A record for one thread of a member.
pub type Outgoing = (Asker, Vec<u8>);

impl<K: Fn(Id) -> Keys> Server<K> {
    /// The member that has handed the state over goes on with this ticket. All others start with 0.
    pub fn new(state: Coordinator, keys_of: K, first: Id, ticket: u64) -> Self {
        let mut server = Self { state, keys_of, sessions: BTreeMap::new() };
        server.begin_session(first, ticket);
        server
    }

    fn begin_session(&mut self, member: Id, ticket: u64) -> &mut Session {
        self.sessions.entry(member).or_insert_with(|| {
            let keys = (self.keys_of)(member);
            Session { next: keys.request(ticket), keys, ticket }
        })
    }

    /// The host says who has sent it. With no record, the host says that this member is gone.
    pub fn receive(
        &mut self,
        member: Id,
        record: Option<Vec<u8>>,
    ) -> Result<Vec<Outgoing>, Forged> {
        let replies = match record {
            None => {
                self.sessions.remove(&member);
                self.state.hang_up(member)
            }
            Some(_) if !self.state.hears(member) => Vec::new(),
            Some(record) => {
                let session = self.begin_session(member, 0);
                let Some(text) = session.next.open(record)? else { return Ok(Vec::new()) };
                let ((thread, wants_reply, message), ticket) = (decode(&text), session.ticket);
                session.ticket += 1;
                session.next = session.keys.request(session.ticket);
                let ticket = bool::then_some(wants_reply, ticket);
                self.state.serve(Asker { member, thread, ticket }, message)
            }
        };
        let mut records = Vec::new();
        for (asker, text) in replies {
            if let Some((session, ticket)) = self.sessions.get(&asker.member).zip(asker.ticket) {
                records.extend(session.keys.reply(ticket).seal(&text).map(|it| (asker, it)));
            }
        }
        Ok(records)
    }
}
