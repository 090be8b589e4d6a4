//! One direction of a channel.
//!
//! A record stays in the kernel until its last byte has been read. So `poll` stays true, and a
//! process that reads one byte leaves the rest for another. An empty record is the end.

use super::request;
use alloc::{vec, vec::Vec};
use ratel_abi::config::defence;
use ratel_abi::ocall::{area, stream};
use ratel_coordinator::objects::IsOnlyHolder;
use ratel_platform::attestation::Key;
use ratel_platform::{Host, Mutex, saved_fields};
use ratel_secrets::records::{Records, TAG_SIZE};
use ratel_syscalls::Errno;
use ratel_vfs::{Caller, Position};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C, packed)]
struct Head {
    /// A record that the host has refused is made again under the same number.
    salt: u64,
    length: u32,
}

const OVERHEAD: usize = size_of::<Head>() + TAG_SIZE;
/// Linux takes a record of this size whole or not at all.
const RECORD_SIZE: usize = 32 << 10;
pub const BUFFER: usize = area::SERVICE_SIZE as usize;
/// The most text that one OCALL takes.
pub const BATCH: usize = (BUFFER / 2 / RECORD_SIZE + 1) * (RECORD_SIZE - OVERHEAD);

/// A position is a record's number, and in this many low bits how much of that has been read.
const OFFSET_BITS: u32 = 20;
/// In place of those bits: nothing more can be read, or the end must not be vouched for.
const BROKEN: u64 = (1 << OFFSET_BITS) - 1;

pub struct HalfStream {
    key: Key,
    /// The program's memory is never touched while this is held.
    position: Mutex<Position>,
}

saved_fields!(HalfStream { key, position });

pub enum Received {
    /// No bytes stand for the end.
    Bytes(Vec<u8>),
    NothingYet,
    /// Of a record.
    Part,
    /// Without the record that is the end.
    HungUp,
}

impl HalfStream {
    pub fn new(key: Key) -> Self {
        Self { key, position: Mutex::default() }
    }

    pub fn share(&self, cx: &Caller) {
        self.position.lock(cx.host).share(cx.link());
    }

    pub fn is_last_holder(&self, cx: &Caller) -> bool {
        self.position.lock(cx.host).shared().is_none_or(|it| cx.link().get(IsOnlyHolder(it.id)))
    }

    fn cipher(&self, host: &Host, position: u64, head: &Head) -> Option<Records> {
        let number = position >> OFFSET_BITS;
        host.defends(defence::STREAM_CIPHER).then(|| Records::salted(*self.key, number, head.salt))
    }

    fn add_record(&self, host: &Host, position: u64, text: &[u8], records: &mut Vec<u8>) {
        let head = Head { salt: host.random_word(), length: text.len() as u32 };
        let body = records.len() + size_of::<Head>();
        for bytes in [head.as_bytes(), text, &[0; TAG_SIZE]] {
            records.extend_from_slice(bytes);
        }
        self.cipher(host, position, &head)
            .into_iter()
            .for_each(|mut it| it.seal(&mut records[body..]));
    }

    /// Never waits. Gives how much of the text has gone, which is at most a batch.
    pub fn send(&self, host: &Host, fd: i32, text: &[u8], flags: u32) -> Result<usize, Errno> {
        let (mut position, mut records) =
            (self.position.lock(host), Vec::with_capacity(BUFFER.min(2 * text.len())));
        let start = position.lock();
        for (index, part) in (0..).zip(text.chunks(RECORD_SIZE - OVERHEAD)) {
            self.add_record(host, start + (index << OFFSET_BITS), part, &mut records);
        }
        let length = host.put(&records) as u64;
        let sent = host.call(request(fd, stream::SEND, [length, RECORD_SIZE as u64, flags.into()]));
        let count = match sent {
            Ok(sent) if sent == 0 || sent > length => host.lied("a count of records out of range"),
            sent => sent.map_or(0, |sent| sent.div_ceil(RECORD_SIZE as u64)),
        };
        // After an error the program may stop short.
        let mark = if matches!(sent, Ok(_) | Err(Errno::EAGAIN)) { 0 } else { BROKEN };
        position.set((start + (count << OFFSET_BITS)) | mark);
        sent.map(|_| text.len().min(count as usize * (RECORD_SIZE - OVERHEAD)))
    }

    /// If this fails, the other end sees that the connection was reset.
    pub fn send_end(&self, host: &Host, fd: i32) {
        let (mut position, mut record) = (self.position.lock(host), Vec::new());
        let start = position.lock();
        if start & BROKEN == 0 {
            self.add_record(host, start, &[], &mut record);
            let _ = host.call(request(fd, stream::SEND_LAST, [host.put(&record) as u64, 0, 0]));
        }
        position.set(start | BROKEN);
    }

    /// Never waits.
    pub fn receive(
        &self,
        host: &Host,
        fd: i32,
        wanted: usize,
        only_peeks: bool,
    ) -> Result<Received, Errno> {
        let mut shared = self.position.lock(host);
        let (start, mut taken) = (shared.lock(), 0);
        let mut position = start;
        let mut outcome = self.peek(host, fd, wanted, &mut position, &mut taken);
        if only_peeks && outcome.is_ok() {
            position = start;
        } else if taken != 0 {
            outcome = host.call(request(fd, stream::TAKE, [taken as u64, 0, 0])).and(outcome);
        }
        shared.set(position);
        outcome
    }

    /// Moves `position` past what it gives, and says in `taken` how much of the stream that uses up.
    fn peek(
        &self,
        host: &Host,
        fd: i32,
        wanted: usize,
        position: &mut u64,
        taken: &mut usize,
    ) -> Result<Received, Errno> {
        let most = BUFFER.min(wanted + wanted / 64 + RECORD_SIZE);
        let length = match host.call(request(fd, stream::PEEK, [most as u64, 0, 0])) {
            _ if *position & BROKEN == BROKEN => return Err(Errno::ECONNRESET),
            Err(Errno::EAGAIN) => return Ok(Received::NothingYet),
            Ok(0) if host.defends(defence::STREAM_ENDS) => return Ok(Received::HungUp),
            Ok(0) => return Ok(Received::Bytes(Vec::new())),
            length => most.min(length? as usize),
        };
        let mut text = Vec::with_capacity(wanted.min(length));
        while text.len() < wanted && *taken + OVERHEAD <= length {
            let at = area::SERVICE + *taken as u64;
            let head: Head = host.area().value(at);
            let size = OVERHEAD + head.length as usize;
            if size <= RECORD_SIZE && *taken + size > length {
                break;
            }
            let mut record = vec![0; size.min(length - *taken) - size_of::<Head>()];
            host.area().get(at + size_of::<Head>() as u64, &mut record);
            let is_forged = self
                .cipher(host, *position, &head)
                .is_some_and(|mut it| it.open(&mut record).is_err());
            if is_forged || record.len() - TAG_SIZE != head.length as usize {
                if !text.is_empty() {
                    break;
                }
                host.log_once(format_args!("a channel is broken: the host has changed its bytes"));
                *position |= BROKEN;
                return Err(Errno::ECONNRESET);
            } else if head.length == 0 {
                return Ok(Received::Bytes(text));
            }
            let rest =
                record.get((*position & BROKEN) as usize..head.length as usize).unwrap_or_default();
            let part = &rest[..rest.len().min(wanted - text.len())];
            text.extend_from_slice(part);
            if part.len() < rest.len() {
                *position += part.len() as u64;
                break;
            }
            (*position, *taken) = ((*position | BROKEN) + 1, *taken + size);
        }
        Ok(if text.is_empty() { Received::Part } else { Received::Bytes(text) })
    }
}
