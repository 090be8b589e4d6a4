//! The bytes in the run's pipes and sockets.
//!
//! The host has a real pipe or socket for each, which carries as many zeros. That *shadow* decides
//! when a call waits, so capacity and readiness are exactly Linux's. What is read, and whether a
//! stream has ended, is decided here.
//!
//! A writer [`Offer`]s bytes, writes their zeros, and [`Commit`]s as many as the shadow took. A
//! reader reads zeros, and then [`Take`]s as many bytes. So the bytes are always here first.

use crate::store::Blob;
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request, wait_until};
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::mem::take;
use serde::{Deserialize, Serialize};

/// Descriptors that go with some bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rights {
    /// Their files, as the sender has saved them.
    pub files: Bytes,
    /// The objects that those refer to.
    pub handles: Vec<Id>,
}

/// One datagram, or some bytes of a stream.
#[derive(Serialize, Deserialize)]
struct Chunk {
    blob: Blob,
    /// The part that has not been read.
    start: usize,
    end: usize,
    sender: Bytes,
    rights: Option<Rights>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Framing {
    #[default]
    Bytes,
    Packets,
    /// Messages without a connection, so the stream does not end with its writers.
    Datagrams,
}

/// Why a stream cannot end cleanly.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// A writer has died of this signal, which came from the host.
    Signal(u32),
    Other,
}

/// One direction.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Queue {
    chunks: VecDeque<Chunk>,
    /// In bytes, or in messages.
    pub length: usize,
    framing: Framing,
    readers: u32,
    writers: u32,
    /// How many ends of a FIFO have ever been opened, for reading and for writing.
    openings: [u64; 2],
    /// The member whose offer is open, and how much of `length` the last offer has added.
    offering: Option<Id>,
    offered: usize,
    /// The members that have read from it.
    takers: BTreeSet<Id>,
    /// A member has died between the shadow and this, so there may be bytes that have no zeros.
    is_ahead: bool,
    is_shut: bool,
    /// Why it cannot end cleanly.
    cut: Option<Cause>,
    /// The host has lied about the shadow, so that bytes would be repeated.
    is_forged: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct End {
    pub incoming: Option<Id>,
    pub outgoing: Option<Id>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Streams {
    pub ends: BTreeMap<Id, End>,
    pub queues: BTreeMap<Id, Queue>,
}

impl Streams {
    pub fn open(&mut self, id: Id, end: End, framing: Framing) {
        self.ends.insert(id, end);
        for (side, id) in [end.incoming, end.outgoing].into_iter().enumerate() {
            let new = || Queue { framing, ..Queue::default() };
            if let Some(queue) = id.map(|id| self.queues.entry(id).or_insert_with(new)) {
                *[&mut queue.readers, &mut queue.writers][side] += 1;
                queue.openings[side] += 1;
            }
        }
    }

    /// The queue that an end reads, or the one that it writes.
    fn of(&mut self, end: Id, writes: bool) -> Option<&mut Queue> {
        let end = self.ends.get(&end)?;
        self.queues.get_mut(&if writes { end.outgoing } else { end.incoming }?)
    }

    /// What this end writes can no longer end cleanly, unless it has ended already.
    pub fn cut(&mut self, end: Id, cause: Cause) {
        if let Some(queue) = self.of(end, true).filter(|it| !it.is_shut) {
            queue.cut =
                Some(if queue.cut.is_none_or(|it| it == cause) { cause } else { Cause::Other });
        }
    }

    /// For an offer to a socket's address, or else through `end`.
    fn target(&mut self, end: Id, to: Option<Id>) -> Option<&mut Queue> {
        match to {
            Some(to) => self.queues.get_mut(&to),
            None => self.of(end, true),
        }
    }
}

impl Queue {
    fn has_ended(&self) -> bool {
        self.writers == 0 && self.framing != Framing::Datagrams || self.is_shut
    }

    fn has_messages(&self) -> bool {
        self.framing != Framing::Bytes
    }
}

impl Coordinator {
    fn discard(&mut self, chunks: impl IntoIterator<Item = Chunk>) {
        for Chunk { blob, rights, .. } in chunks {
            self.store.free(Some(blob));
            self.drop_rights(rights);
        }
    }

    fn drop_rights(&mut self, rights: Option<Rights>) {
        rights.into_iter().flat_map(|it| it.handles).for_each(|id| self.release(id));
    }

    /// If `id` is an end, this closes it.
    pub(crate) fn close_end(&mut self, id: Id) {
        let Some(End { incoming, outgoing }) = self.streams.ends.remove(&id) else { return };
        for (side, id) in [incoming, outgoing].into_iter().enumerate() {
            let Some((id, queue)) = id.and_then(|id| Some((id, self.streams.queues.get_mut(&id)?)))
            else {
                continue;
            };
            *[&mut queue.readers, &mut queue.writers][side] -= 1;
            // A FIFO keeps its bytes for the next reader, but a socket drops the descriptors in it.
            let has_rights = || queue.chunks.iter().any(|it| it.rights.is_some());
            if queue.readers == 0 && (queue.writers == 0 || has_rights()) {
                let chunks = take(&mut queue.chunks);
                (queue.length, queue.offered) = (0, 0);
                if queue.writers == 0 {
                    self.streams.queues.remove(&id);
                }
                self.discard(chunks);
            }
        }
    }

    /// For a member that departs with these objects.
    pub(crate) fn leave_streams(
        &mut self,
        member: Id,
        handles: impl Iterator<Item = Id>,
        cut: Option<Cause>,
        is_sudden: bool,
    ) {
        if let Some(cause) = cut {
            handles.for_each(|id| self.streams.cut(id, cause));
        }
        for queue in self.streams.queues.values_mut() {
            let was_offering = queue.offering.take_if(|it| *it == member).is_some();
            queue.is_ahead |= queue.takers.remove(&member) && is_sudden || was_offering;
            queue.offered = if was_offering { 0 } else { queue.offered };
        }
    }
}

/// The pipe that a new end belongs to.
#[derive(Serialize, Deserialize)]
pub enum Pipe {
    /// A new id, or the inode of a FIFO.
    Named(Id),
    OfEnd(Id),
}

/// Makes an end, to which the asker gets a reference. For [`Ended`], it gives the count of ends of
/// the other kind that have been closed already.
#[derive(Serialize, Deserialize)]
pub struct OpenPipe {
    pub id: Id,
    pub pipe: Pipe,
    pub reads: bool,
    pub writes: bool,
}

impl Request for OpenPipe {
    type Reply = u64;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<u64> {
        let pipe = match self.pipe {
            Pipe::Named(id) => Some(id),
            Pipe::OfEnd(end) => {
                state.streams.ends[&end].incoming.or(state.streams.ends[&end].outgoing)
            }
        };
        let [incoming, outgoing] = [self.reads, self.writes].map(|does| pipe.filter(|_| does));
        state.streams.open(self.id, End { incoming, outgoing }, Framing::Bytes);
        state.hold(asker.member, self.id);
        let queue = pipe.and_then(|id| state.streams.queues.get(&id));
        Ok(queue.map_or(0, |it| it.openings[1] - u64::from(it.writers)))
    }
}

/// Waits until no other offer is open. If the reply is true, no other writer can come unless the
/// asker lets it. The asker then need not wait for the reply to its next offer, nor commit one that
/// the shadow has taken whole.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub end: Id,
    /// What [`crate::sockets::Route`] has given, for a datagram with an address.
    pub to: Option<Id>,
    pub bytes: Bytes,
    pub sender: Bytes,
    pub rights: Option<Rights>,
}

impl Request for Offer {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<bool> {
        let is_fifo = state.streams.ends.get(&self.end).and_then(|it| it.outgoing);
        let is_fifo = is_fifo.is_some_and(|id| state.inodes.all.contains_key(&id));
        let is_alone = state.objects.references.get(&self.end) == Some(&1) && !is_fifo;
        // The shadow refuses what has no reader.
        let Some(queue) = state.streams.target(self.end, self.to) else { return Ok(false) };
        wait_until(queue.offering.is_none())?;
        let has_messages = queue.has_messages();
        queue.offering = asker.ticket.map(|_| asker.member);
        queue.offered = if has_messages { 1 } else { self.bytes.len() };
        queue.length += queue.offered;
        let (length, rights) = (self.bytes.len(), self.rights.take());
        let last = queue.chunks.back_mut().filter(|_| !has_messages && rights.is_none());
        match last.filter(|last| state.store.extend(&last.blob, last.end, &self.bytes)) {
            Some(last) => last.end += length,
            None => {
                let (blob, sender) =
                    (state.store.put(take(&mut self.bytes).into_vec()), take(&mut self.sender));
                queue.chunks.push_back(Chunk {
                    blob,
                    start: 0,
                    end: length,
                    sender,
                    rights: rights.clone(),
                });
            }
        }
        let is_alone = is_alone && queue.writers == 1 && self.to.is_none();
        rights.into_iter().flat_map(|it| it.handles).for_each(|id| state.refer(id));
        Ok(is_alone)
    }
}

/// Ends an offer.
#[derive(Serialize, Deserialize)]
pub struct Commit {
    pub end: Id,
    pub to: Option<Id>,
    /// How many of its bytes the shadow has not taken. For a message, 0 or 1.
    pub unsent: usize,
}

impl Request for Commit {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let Some(queue) = state.streams.target(self.end, self.to) else { return Ok(()) };
        (queue.offering, queue.offered) = (None, 0);
        let has_messages = queue.has_messages();
        queue.is_forged |= self.unsent > queue.length && queue.readers != 0;
        if let Some(last) = queue.chunks.back_mut().filter(|_| self.unsent != 0) {
            let unsent = if has_messages { last.end } else { self.unsent };
            last.end -= unsent.min(last.end - last.start);
            queue.length -= self.unsent.min(queue.length);
            let emptied = queue.chunks.pop_back_if(|last| last.start == last.end);
            state.discard(emptied);
        }
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Data {
    pub bytes: Bytes,
    /// Of the whole message.
    pub length: usize,
    pub sender: Bytes,
    /// The asker gets a reference to each of their objects.
    pub rights: Option<Rights>,
}

#[derive(Serialize, Deserialize)]
pub enum Taken {
    Data(Data),
    End,
    /// It is over, but the run does not know that all of its bytes have come.
    Cut(Cause),
    /// The shadow does not agree with the stream, at least not yet.
    Nothing,
}

#[derive(Serialize, Deserialize)]
pub struct Take {
    pub end: Id,
    /// How many zeros the shadow has given: 0 for its end.
    pub zeros: usize,
    pub room: usize,
    pub peeks: bool,
    /// Whether the shadow has given descriptors too.
    pub has_rights: bool,
}

impl Request for Take {
    type Reply = Taken;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Taken> {
        let Some(queue) = state.streams.of(self.end, false) else { return Ok(Taken::Nothing) };
        let settled = queue.length.saturating_sub(queue.offered);
        let mut wanted = match queue.length {
            _ if queue.is_forged => return Ok(Taken::Cut(Cause::Other)),
            0 if self.zeros != 0 || !queue.has_ended() => return Ok(Taken::Nothing),
            0 => return Ok(queue.cut.map_or(Taken::End, Taken::Cut)),
            all if self.zeros == 0 && queue.has_ended() => all.min(self.room.max(1)),
            _ if self.zeros == 0 => return Ok(Taken::Nothing),
            all if queue.is_ahead => self.zeros.max(settled.min(self.room)).min(all),
            all => self.zeros.min(all),
        };
        queue.takers.insert(asker.member);
        let has_messages = queue.has_messages();
        let (mut data, mut passed, mut finished) = (Data::default(), Vec::new(), 0);
        for chunk in &mut queue.chunks {
            let rest = chunk.end - chunk.start;
            let length = rest.min(if has_messages { self.room } else { wanted });
            state.store.read(&chunk.blob, chunk.start, length, &mut data.bytes);
            passed.extend(if self.peeks { chunk.rights.clone() } else { chunk.rights.take() });
            finished += usize::from(length == rest || has_messages);
            chunk.start += if self.peeks { 0 } else { length };
            if has_messages {
                (data.length, data.sender) = (rest, chunk.sender.clone());
                break;
            }
            (wanted, data.length) = (wanted - length, data.length + length);
            if wanted == 0 {
                break;
            }
        }
        let finished = Vec::from_iter(queue.chunks.drain(..if self.peeks { 0 } else { finished }));
        queue.length -= match has_messages {
            true => finished.len(),
            false if self.peeks => 0,
            false => data.length,
        };
        data.rights = passed.first().filter(|_| self.has_rights).cloned();
        data.rights.iter().flat_map(|it| &it.handles).for_each(|id| state.hold(asker.member, *id));
        passed.into_iter().filter(|_| !self.peeks).for_each(|it| state.drop_rights(Some(it)));
        state.discard(finished);
        Ok(Taken::Data(data))
    }
}

/// FIONREAD, given what the shadow says to that. A shadow may lack only the last offer's bytes.
#[derive(Serialize, Deserialize)]
pub struct Available {
    pub end: Id,
    pub zeros: usize,
    /// For a datagram socket, which counts only the next message.
    pub of_first: bool,
}

impl Request for Available {
    type Reply = usize;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<usize> {
        let Some(queue) = state.streams.of(self.end, false) else { return Ok(0) };
        let lengths = queue.chunks.iter().map(|it| it.end - it.start);
        let all = lengths.take(if self.of_first { 1 } else { usize::MAX }).sum();
        let unsure = if queue.has_ended() || queue.has_messages() { 0 } else { queue.offered };
        Ok(self.zeros.clamp(usize::saturating_sub(all, unsure), all))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Ending {
    /// Nothing more will be written to the end.
    pub has_no_writer: bool,
    /// Nothing that the end writes will be read.
    pub has_no_reader: bool,
    /// A read would give bytes, or would show that the stream is cut.
    pub is_readable: bool,
    /// How many ends have ever been opened for writing to it.
    pub writers_ever: u64,
}

/// For checking what the host says of a shadow.
#[derive(Serialize, Deserialize)]
pub struct Ended(pub Id);

impl Request for Ended {
    type Reply = Ending;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Ending> {
        let has_no_reader = state.streams.of(self.0, true).is_some_and(|it| it.readers == 0);
        let incoming = state.streams.of(self.0, false).map(|it| &*it);
        Ok(Ending {
            has_no_writer: incoming.is_some_and(Queue::has_ended),
            has_no_reader,
            is_readable: incoming.is_some_and(|it| it.length != 0 || it.cut.is_some()),
            writers_ever: incoming.map_or(0, |it| it.openings[1]),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Shutdown {
    pub end: Id,
    pub reads: bool,
    pub writes: bool,
}

impl Request for Shutdown {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        for (writes, is_meant) in [(false, self.reads), (true, self.writes)] {
            state.streams.of(self.end, writes).into_iter().for_each(|it| it.is_shut |= is_meant);
        }
        Ok(())
    }
}

/// The host has said that the socket is broken. Its writer may now stop short, so what it has sent
/// must not seem whole.
#[derive(Serialize, Deserialize)]
pub struct Failed(pub Id);

impl Request for Failed {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        state.streams.cut(self.0, Cause::Other);
        Ok(())
    }
}
