//! Two enclaves prove themselves to each other through the hostile host, and agree on keys.
//!
//! ```text
//! first:  its introduction, its X25519 key
//! second: a report over both keys, its X25519 key
//! first:  a report over both keys
//! ```
//!
//! The keys are fresh, so nothing from another handshake fits.

use super::{Report, introduction};
use crate::random;
use core::fmt;
use hkdf::Hkdf;
use sha2::Sha256;
use x25519_dalek::{PublicKey, StaticSecret};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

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

/// The way to the other end, and who that must be.
pub trait Other {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken>;
    fn receive<T: FromBytes>(&self) -> Result<T, Broken>;
    fn vouch(&self, other: &Report, keys: &[u8; 64]) -> Report;
    fn has_vouched(&self, report: &Report, keys: &[u8; 64]) -> bool;
}

/// For sending, and for receiving.
pub type Keys = [[u8; 16]; 2];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    report: Report,
    key: [u8; 32],
}

fn fresh_key() -> (StaticSecret, [u8; 32]) {
    let secret = StaticSecret::from(random::key());
    let public = PublicKey::from(&secret).to_bytes();
    (secret, public)
}

/// What a report vouches for: its author's key, then the other's.
fn both(author: [u8; 32], other: [u8; 32]) -> [u8; 64] {
    transmute!([author, other])
}

pub fn begin(other: &impl Other) -> Result<Keys, Broken> {
    let (secret, key) = fresh_key();
    other.send(Greeting { report: introduction(), key }.as_bytes())?;
    let second: Greeting = other.receive()?;
    // Its own introduction, or a report of its own, must not pass for the other's.
    if second.key == key || !other.has_vouched(&second.report, &both(second.key, key)) {
        return Err(Broken::Stranger);
    }
    other.send(&other.vouch(&second.report, &both(key, second.key)))?;
    Ok(derive(&secret, key, second.key))
}

pub fn answer(other: &impl Other) -> Result<Keys, Broken> {
    let (secret, key) = fresh_key();
    let first: Greeting = other.receive()?;
    let report = other.vouch(&first.report, &both(key, first.key));
    other.send(Greeting { report, key }.as_bytes())?;
    let keys = derive(&secret, key, first.key);
    if first.key == key || !other.has_vouched(&other.receive()?, &both(first.key, key)) {
        return Err(Broken::Stranger);
    }
    Ok(keys)
}

fn derive(secret: &StaticSecret, own: [u8; 32], other: [u8; 32]) -> Keys {
    let shared = secret.diffie_hellman(&other.into());
    let derivation = Hkdf::<Sha256>::new(Some(b"Ratel handover 1"), shared.as_bytes());
    [both(own, other), both(other, own)].map(|direction| {
        let mut key = [0; 16];
        derivation.expand(&direction, &mut key).expect("the key is short");
        key
    })
}
