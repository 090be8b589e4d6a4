//! The channel between a parent's enclave and its new child's, through the hostile host.
//!
//! ```text
//! parent: its introduction, its X25519 key
//! child:  a report over both keys, its X25519 key
//! parent: a report over both keys
//! ```
//!
//! The keys are fresh, so nothing from another channel fits. Encrypted records follow.

use crate::arch::cpu;
use crate::attestation::{self, Report, twin};
use crate::enclave;
use crate::host::{self, Area};
use alloc::vec::Vec;
use core::fmt;
use hkdf::Hkdf;
use ratel_abi::config::defence;
use ratel_abi::messages;
use ratel_abi::ocall::{Op, area};
use ratel_core::records::{Records, TAG_SIZE};
use serde::{Serialize, de::DeserializeOwned};
use sha2::Sha256;
use x25519_dalek::{PublicKey, StaticSecret};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// Small enough to stay in the caches, and for the two enclaves to work at the same time.
const RECORD_SIZE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Broken {
    HungUp,
    Stranger,
    Forged,
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::HungUp => "the other end hung up",
            Self::Stranger => "the other end failed attestation",
            Self::Forged => "a record was altered, or is out of place",
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    report: Report,
    key: [u8; 32],
}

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

fn receive_value<T: FromBytes>() -> Result<T, Broken> {
    let mut record = Vec::new();
    receive(&mut record)?;
    T::read_from_bytes(&record).map_err(|_| Broken::Forged)
}

fn fresh_key() -> (StaticSecret, [u8; 32]) {
    let random: [u8; 32] = transmute!([(); 4].map(|()| cpu::random()));
    let secret = StaticSecret::from(random);
    let public = PublicKey::from(&secret).to_bytes();
    (secret, public)
}

/// What a report vouches for: its author's key, then the other's.
fn keys(author: [u8; 32], other: [u8; 32]) -> [u8; 64] {
    transmute!([author, other])
}

pub struct Channel {
    sending: Records,
    receiving: Records,
    /// The record being filled, or the one last received.
    record: Vec<u8>,
}

impl Channel {
    pub fn to_child() -> Result<Self, Broken> {
        let (secret, key) = fresh_key();
        send(Greeting { report: attestation::introduction(), key }.as_bytes())?;
        let child: Greeting = receive_value()?;
        // Its own introduction, or a report of its own, must not pass for the child's.
        if child.key == key || !twin::is_from_twin(&child.report, &keys(child.key, key)) {
            return Err(Broken::Stranger);
        }
        send(&twin::vouch(&child.report, &keys(key, child.key)))?;
        Ok(Self::new(&secret, key, child.key))
    }

    pub fn to_parent() -> Result<Self, Broken> {
        let (secret, key) = fresh_key();
        let parent: Greeting = receive_value()?;
        let report = twin::vouch(&parent.report, &keys(key, parent.key));
        send(Greeting { report, key }.as_bytes())?;
        let channel = Self::new(&secret, key, parent.key);
        if parent.key == key || !twin::is_from_twin(&receive_value()?, &keys(parent.key, key)) {
            return Err(Broken::Stranger);
        }
        Ok(channel)
    }

    fn new(secret: &StaticSecret, own: [u8; 32], other: [u8; 32]) -> Self {
        let shared = secret.diffie_hellman(&other.into());
        let derivation = Hkdf::<Sha256>::new(Some(b"Ratel handover 1"), shared.as_bytes());
        let direction = |from, to| {
            let mut key = [0; 16];
            derivation.expand(&keys(from, to), &mut key).expect("the key is short");
            Records::new(key)
        };
        let record = Vec::with_capacity(RECORD_SIZE + TAG_SIZE);
        Self { sending: direction(own, other), receiving: direction(other, own), record }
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
