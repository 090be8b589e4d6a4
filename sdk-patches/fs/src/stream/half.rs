//! One direction of an encrypted stream.
//!
//! A record stays in the kernel until its last byte has been read. So `poll` stays true, and a
//! process that reads one byte leaves the rest for another.

use super::Kind;
use alloc::{vec, vec::Vec};
use ratel_abi::config::defence;
use ratel_abi::ocall::{self, area, stream};
use ratel_platform::attestation::Key;
use ratel_platform::{Host, Mutex, SysResult, saved_fields};
use ratel_secrets::records::{Records, TAG_SIZE};
use ratel_syscalls::Errno;
use ratel_vfs::{Caller, Position, Writer};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C, packed)]
struct Head {
    /// Twice the record's number, and [`AFTER_A_GAP`].
    sequence: u64,
    salt: u64,
    length: u32,
}

const OVERHEAD: usize = size_of::<Head>() + TAG_SIZE;
pub const BUFFER: usize = area::SERVICE_SIZE as usize;

/// In a writer's position: some of the records before it may not have been sent, since a process
/// was killed as it wrote.
const AFTER_A_GAP: u64 = 1;
/// A reader's position is its record's number, and in this many low bits how much of that it has
/// read.
const OFFSET_BITS: u32 = 20;
/// In place of those bits.
const BROKEN: u64 = (1 << OFFSET_BITS) - 1;

pub struct HalfStream {
    key: Key,
    /// The program's memory is never touched while this is held.
    position: Mutex<Position>,
    /// Held by whoever receives. Unlike the position, it may be held while a file is written.
    receiving: Mutex<()>,
}

saved_fields!(HalfStream { key, position } fresh |_| { receiving: Mutex::default() });

pub enum Received {
    /// With the length of the whole message. No bytes stand for the end.
    Bytes(Vec<u8>, usize),
    NothingYet {
        has_part: bool,
    },
}

impl Kind {
    /// Linux takes a record of this size whole or not at all.
    fn record_size(self) -> usize {
        match self {
            Self::Pipe => 4 << 10,
            Self::Socket => 32 << 10,
            Self::Messages => BUFFER,
        }
    }

    /// The most text that one OCALL takes.
    pub fn batch_size(self) -> usize {
        let records = if self == Self::Messages { 1 } else { BUFFER / 2 / self.record_size() + 1 };
        records * (self.record_size() - OVERHEAD)
    }

    pub fn request(self, fd: i32, action: u64, [first, second, third]: [u64; 3]) -> ocall::Stream {
        ocall::Stream { fd, is_pipe: self == Self::Pipe, action, first, second, third }
    }
}

impl HalfStream {
    pub fn new(key: Key) -> Self {
        Self { key, position: Mutex::default(), receiving: Mutex::default() }
    }

    pub fn share(&self, cx: &Caller) -> Result<(), Errno> {
        let _receiving = self.receiving.lock(cx.host);
        self.position.lock(cx.host).share(cx, false)
    }

    fn cipher(&self, host: &Host, head: &Head) -> Option<Records> {
        host.defends(defence::STREAM_CIPHER)
            .then(|| Records::salted(*self.key, head.sequence, head.salt))
    }

    /// Never waits. Gives how much of the text has gone, which is at most a batch.
    pub fn send(
        &self,
        host: &Host,
        fd: i32,
        kind: Kind,
        text: &[u8],
        flags: u32,
    ) -> Result<usize, Errno> {
        let (size, mut shared) = (kind.record_size(), self.position.lock(host));
        let (start, mut records) = (
            shared.lock_and_get(host)?,
            Vec::with_capacity(text.len() + text.len() / 64 + OVERHEAD),
        );
        let mut next = start;
        for part in text.chunks(size - OVERHEAD).chain(text.is_empty().then_some(text)) {
            let head = Head { sequence: next, salt: host.random_word(), length: part.len() as u32 };
            let body = records.len() + size_of::<Head>();
            for bytes in [head.as_bytes(), part, &[0; TAG_SIZE]] {
                records.extend_from_slice(bytes);
            }
            self.cipher(host, &head)
                .into_iter()
                .for_each(|mut cipher| cipher.seal(&mut records[body..]));
            next = (next | AFTER_A_GAP) + 1;
        }
        let length = records.len() as u64;
        let sent = shared.set(host, next | AFTER_A_GAP).and_then(|()| {
            host.put(&records);
            host.call(kind.request(fd, stream::SEND, [length, size as u64, flags.into()]))
        });
        let count = match sent {
            Ok(sent) if sent == 0 || sent > length => host.lied("a count of records out of range"),
            sent => sent.map_or(0, |sent| sent.div_ceil(size as u64)),
        };
        shared.set_and_unlock(
            host,
            if count == 0 { start } else { (start & !AFTER_A_GAP) + 2 * count },
        )?;
        sent.map(|_| text.len().min(count as usize * (size - OVERHEAD)))
    }

    /// Never waits.
    pub fn receive(
        &self,
        host: &Host,
        fd: i32,
        kind: Kind,
        wanted: usize,
        only_peeks: bool,
    ) -> Result<Received, Errno> {
        let _receiving = self.receiving.lock(host);
        self.receive_alone(host, fd, kind, wanted, only_peeks)
    }

    /// [`ratel_vfs::File::pass_on`].
    pub fn pass_on(
        &self,
        host: &Host,
        fd: i32,
        kind: Kind,
        wanted: usize,
        write: Writer,
    ) -> SysResult {
        let _receiving = self.receiving.lock(host);
        let mut shared = self.position.lock(host);
        // This keeps other processes out until the bytes have been taken.
        let start = shared.lock_and_get(host)?;
        let peeked =
            self.peek(host, fd, kind, wanted, shared.is_shared(), (&mut { start }, &mut 0));
        drop(shared);
        let written = match peeked {
            Ok(Received::Bytes(bytes, _)) => write(bytes),
            Ok(Received::NothingYet { .. }) => Err(Errno::EAGAIN.into()),
            Err(errno) => Err(errno.into()),
        };
        match written {
            Ok(count) => _ = self.receive_alone(host, fd, kind, count as usize, false)?,
            Err(_) => self.position.lock(host).set_and_unlock(host, start)?,
        }
        written
    }

    fn receive_alone(
        &self,
        host: &Host,
        fd: i32,
        kind: Kind,
        wanted: usize,
        only_peeks: bool,
    ) -> Result<Received, Errno> {
        let mut shared = self.position.lock(host);
        loop {
            let (start, mut taken) = (shared.lock_and_get(host)?, 0);
            let mut position = start;
            let outcome =
                self.peek(host, fd, kind, wanted, shared.is_shared(), (&mut position, &mut taken));
            let is_stale = matches!(outcome, Ok(Received::NothingYet { .. })) && taken > 0;
            if only_peeks && !is_stale && outcome.is_ok() || taken == 0 {
                shared.set_and_unlock(
                    host,
                    if only_peeks && outcome.is_ok() { start } else { position },
                )?;
                return outcome;
            }
            // In this order, a process that is killed here only leaves a record that has been read.
            let take = kind.request(fd, stream::TAKE, [taken as u64, 0, 0]);
            let taken = shared.set(host, position).and_then(|()| host.call(take));
            shared.set_and_unlock(host, position).and(taken)?;
            if !is_stale {
                return outcome;
            }
        }
    }

    /// Moves `position` past what it gives, and says in `taken` how much of the stream that uses
    /// up.
    fn peek(
        &self,
        host: &Host,
        fd: i32,
        kind: Kind,
        wanted: usize,
        is_shared: bool,
        (position, taken): (&mut u64, &mut usize),
    ) -> Result<Received, Errno> {
        let most = BUFFER.min(wanted + wanted / 64 + kind.record_size());
        let length = match host.call(kind.request(fd, stream::PEEK, [most as u64, 0, 0])) {
            _ if *position & BROKEN == BROKEN => return Err(kind.broken()),
            Err(Errno::EAGAIN) => return Ok(Received::NothingYet { has_part: false }),
            Ok(0) => return Ok(Received::Bytes(Vec::new(), 0)),
            length => most.min(length? as usize),
        };
        let (mut text, mut whole) = (Vec::with_capacity(wanted.min(length)), None);
        while (text.len() < wanted || whole.is_none()) && *taken + OVERHEAD <= length {
            let at = area::SERVICE + *taken as u64;
            let head: Head = host.area().value(at);
            let (size, number) = (OVERHEAD + head.length as usize, head.sequence / 2);
            if size <= kind.record_size() && *taken + size > length && kind != Kind::Messages {
                break;
            }
            let mut record = vec![0; size.min(length - *taken) - size_of::<Head>()];
            host.area().get(at + size_of::<Head>() as u64, &mut record);
            let (expected, offset) = (*position >> OFFSET_BITS, (*position & BROKEN) as usize);
            let may_differ = is_shared && number < expected && whole.is_none()
                || head.sequence & AFTER_A_GAP != 0 && number > expected && offset == 0;
            let is_forged = self.cipher(host, &head).is_some_and(|mut cipher| {
                cipher.open(&mut record).is_err() || number != expected && !may_differ
            });
            if is_forged || record.len() - TAG_SIZE != head.length as usize {
                if whole.is_some() {
                    break;
                }
                host.log_once(format_args!(
                    "a pipe or channel is broken: the host has changed its bytes"
                ));
                *position |= BROKEN;
                return Err(kind.broken());
            } else if number < expected && may_differ {
                *taken += size;
                continue;
            }
            let rest = record.get(offset..head.length as usize).unwrap_or_default();
            let part = &rest[..rest.len().min(wanted - text.len())];
            text.extend_from_slice(part);
            whole = Some(rest.len());
            if part.len() < rest.len() && kind != Kind::Messages {
                *position = number << OFFSET_BITS | (offset + part.len()) as u64;
                break;
            }
            (*position, *taken) = ((number + 1) << OFFSET_BITS, *taken + size);
        }
        Ok(whole
            .map_or(Received::NothingYet { has_part: true }, |whole| Received::Bytes(text, whole)))
    }
}
