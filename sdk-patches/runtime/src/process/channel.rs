//! The channel between a parent's enclave and its new child's: a handshake, then encrypted records.

pub use crate::attestation::handshake::Broken;

use crate::attestation::handshake::{self, Keys, Other};
use crate::attestation::{Report, twin};
use crate::enclave;
use crate::host::{self, Area};
use alloc::vec::Vec;
use ratel_abi::config::defence;
use ratel_abi::messages;
use ratel_abi::ocall::{Op, area};
use ratel_secrets::records::{Records, TAG_SIZE};
use serde::{Serialize, de::DeserializeOwned};
use zerocopy::FromBytes;

/// Small enough to stay in the caches, and for the two enclaves to work at the same time.
const RECORD_SIZE: usize = 64 << 10;

fn send(record: &[u8]) -> Result<(), Broken> {
    Area::current().put(area::SERVICE, record);
    host::try_request(Op::Send, &[record.len() as u64]).map(drop).map_err(|_| Broken::HungUp)
}

fn receive(record: &mut Vec<u8>) -> Result<(), Broken> {
    let length = host::try_request(Op::Receive, &[]).map_err(|_| Broken::HungUp)?;
    if length > (RECORD_SIZE + TAG_SIZE) as u64 {
        return Err(Broken::Forged);
    }
    record.resize(length as usize, 0);
    Area::current().get(area::SERVICE, record);
    Ok(())
}

struct Twin;

impl Other for Twin {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken> {
        send(bytes)
    }

    fn receive<T: FromBytes>(&self) -> Result<T, Broken> {
        let mut record = Vec::new();
        receive(&mut record)?;
        T::read_from_bytes(&record).map_err(|_| Broken::Forged)
    }

    fn vouch(&self, other: &Report, keys: &[u8; 64]) -> Report {
        twin::vouch(other, keys)
    }

    fn has_vouched(&self, report: &Report, keys: &[u8; 64]) -> bool {
        twin::is_from_twin(report, keys)
    }
}

pub struct Channel {
    sending: Records,
    receiving: Records,
    /// The record being filled, or the one last received.
    record: Vec<u8>,
}

impl Channel {
    pub fn to_child() -> Result<Self, Broken> {
        handshake::begin(&Twin).map(Self::new)
    }

    pub fn to_parent() -> Result<Self, Broken> {
        handshake::answer(&Twin).map(Self::new)
    }

    fn new(keys: Keys) -> Self {
        let [sending, receiving] = keys.map(Records::new);
        Self { sending, receiving, record: Vec::with_capacity(RECORD_SIZE + TAG_SIZE) }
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
        if enclave::defends(defence::CHANNEL_CIPHER) {
            self.sending.seal(&mut self.record);
        }
        let sent = send(&self.record);
        self.record.clear();
        sent
    }

    /// Shows `take` each record up to the other end's [`Self::finish`].
    pub fn receive_all(&mut self, mut take: impl FnMut(&[u8])) -> Result<(), Broken> {
        loop {
            receive(&mut self.record)?;
            if enclave::defends(defence::CHANNEL_CIPHER) {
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

    pub fn send_message(&mut self, message: &impl Serialize) -> Result<(), Broken> {
        messages::encode(message).chunks(RECORD_SIZE).try_for_each(|part| self.push(&[part]))?;
        self.finish()
    }

    pub fn receive_message<T: DeserializeOwned>(&mut self) -> Result<T, Broken> {
        let mut bytes = Vec::new();
        self.receive_all(|part| bytes.extend_from_slice(part))?;
        messages::decode(&bytes).ok_or(Broken::Forged)
    }
}
