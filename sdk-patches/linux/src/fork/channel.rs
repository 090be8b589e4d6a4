//! The channel between a parent's enclave and its new child's: a handshake, then encrypted records.

use alloc::vec::Vec;
use ratel_abi::config::defence;
use ratel_abi::ocall;
use ratel_platform::Host;
use ratel_platform::attestation::handshake::{self, Broken, Keys, Peer};
use ratel_platform::attestation::{Report, same_identity};
use ratel_secrets::records::{Records, TAG_SIZE};
use zerocopy::FromBytes;
use zeroize::Zeroizing;

/// Small enough to stay in the caches, and for the two enclaves to work at the same time.
const RECORD_SIZE: usize = 64 << 10;

fn send(host: &Host, record: &[u8]) -> Result<(), Broken> {
    host.call(ocall::Send { length: host.put(record) }).map(drop).map_err(|_| Broken::HungUp)
}

fn receive(host: &Host, record: &mut Vec<u8>) -> Result<(), Broken> {
    let length = host.call(ocall::Receive {}).map_err(|_| Broken::HungUp)?;
    if length > (RECORD_SIZE + TAG_SIZE) as u64 {
        return Err(Broken::Forged);
    }
    record.resize(length as usize, 0);
    host.get(record);
    Ok(())
}

/// The parent's or the child's enclave, which must have this one's identity.
struct SameIdentity(&'static Host);

impl Peer for SameIdentity {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken> {
        send(self.0, bytes)
    }

    fn receive<T: FromBytes>(&self) -> Result<T, Broken> {
        let mut record = Vec::new();
        receive(self.0, &mut record)?;
        T::read_from_bytes(&record).map_err(|_| Broken::Forged)
    }

    fn report_for(&self, other: &Report, keys: &[u8; 64]) -> Report {
        same_identity::report_for(self.0, other, keys)
    }

    fn verify(&self, report: &Report, keys: &[u8; 64]) -> bool {
        same_identity::verify(self.0, report, keys)
    }
}

pub struct Channel {
    host: &'static Host,
    sending: Records,
    receiving: Records,
    /// The record being filled, or the one last received.
    record: Zeroizing<Vec<u8>>,
}

impl Channel {
    pub fn to_child(host: &'static Host) -> Result<Self, Broken> {
        handshake::begin(host, &SameIdentity(host)).map(|keys| Self::new(host, keys))
    }

    pub fn to_parent(host: &'static Host) -> Result<Self, Broken> {
        handshake::answer(host, &SameIdentity(host)).map(|keys| Self::new(host, keys))
    }

    fn new(host: &'static Host, keys: Keys) -> Self {
        let [sending, receiving] = keys.map(|key| Records::new(*key));
        Self { host, sending, receiving, record: Vec::with_capacity(RECORD_SIZE + TAG_SIZE).into() }
    }

    /// Adds parts that arrive in one record.
    pub fn push(&mut self, parts: &[&[u8]]) -> Result<(), Broken> {
        if self.record.len() + parts.iter().map(|part| part.len()).sum::<usize>() > RECORD_SIZE {
            self.flush()?;
        }
        parts.iter().for_each(|part| self.record.extend_from_slice(part));
        Ok(())
    }

    /// Sends what was pushed, and then the empty record that ends it.
    pub fn finish(&mut self) -> Result<(), Broken> {
        if !self.record.is_empty() {
            self.flush()?;
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Broken> {
        self.record.extend_from_slice(&[0; TAG_SIZE]);
        if self.host.defends(defence::CHANNEL_CIPHER) {
            self.sending.seal(&mut self.record);
        }
        let sent = send(self.host, &self.record);
        self.record.clear();
        sent
    }

    /// Shows `take` each record up to the other end's [`Self::finish`].
    pub fn receive_all(&mut self, mut take: impl FnMut(&[u8])) -> Result<(), Broken> {
        loop {
            receive(self.host, &mut self.record)?;
            if self.host.defends(defence::CHANNEL_CIPHER) {
                self.receiving.open(&mut self.record).map_err(|_| Broken::Forged)?;
            }
            let text = &self.record[..self.record.len() - TAG_SIZE];
            if text.is_empty() {
                self.record.clear();
                return Ok(());
            }
            take(text);
        }
    }

    pub fn send_message(&mut self, message: &[u8]) -> Result<(), Broken> {
        message.chunks(RECORD_SIZE).try_for_each(|part| self.push(&[part]))?;
        self.finish()
    }

    pub fn receive_message(&mut self) -> Result<Vec<u8>, Broken> {
        let mut bytes = Vec::new();
        self.receive_all(|part| bytes.extend_from_slice(part)).map(|()| bytes)
    }
}
