//! Two enclaves prove themselves to each other through the hostile host, and agree on keys.
//!
//! ```text
//! first:  a report on itself, its X25519 key
//! second: a report over both keys, its X25519 key
//! first:  a report over both keys
//! ```
//!
//! The keys are fresh, so nothing from another handshake fits.

use super::{Key, Report};
use crate::Host;
use core::fmt;
use hkdf::Hkdf;
use sha2::Sha256;
use x25519_dalek::{PublicKey, StaticSecret};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

#[derive(Clone, Copy)]
pub enum Broken {
    HungUp,
    Unattested,
    Forged,
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::HungUp => "the other end hung up",
            Self::Unattested => "the other end failed attestation",
            Self::Forged => "a record was altered, or is out of place",
        })
    }
}

/// The way to the other end, and who that must be.
pub trait Peer {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken>;
    fn receive<T: FromBytes>(&self) -> Result<T, Broken>;
    fn report_for(&self, other: &Report, keys: &[u8; 64]) -> Report;
    fn verify(&self, report: &Report, keys: &[u8; 64]) -> bool;
}

/// For sending, and for receiving.
pub type Keys = [Key; 2];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    report: Report,
    key: [u8; 32],
}

fn fresh_key(host: &Host) -> (StaticSecret, [u8; 32]) {
    let secret = StaticSecret::from(host.random_key());
    let public = PublicKey::from(&secret).to_bytes();
    (secret, public)
}

/// What a report is made on: its author's key, then the other's.
fn both(author: [u8; 32], other: [u8; 32]) -> [u8; 64] {
    transmute!([author, other])
}

pub fn begin(host: &Host, peer: &impl Peer) -> Result<Keys, Broken> {
    let (secret, key) = fresh_key(host);
    peer.send(Greeting { report: host.self_report(), key }.as_bytes())?;
    let second: Greeting = peer.receive()?;
    // A report of its own must not pass for the other's.
    if second.key == key || !peer.verify(&second.report, &both(second.key, key)) {
        return Err(Broken::Unattested);
    }
    peer.send(&peer.report_for(&second.report, &both(key, second.key)))?;
    derive(&secret, key, second.key)
}

pub fn answer(host: &Host, peer: &impl Peer) -> Result<Keys, Broken> {
    let (secret, key) = fresh_key(host);
    let first: Greeting = peer.receive()?;
    let report = peer.report_for(&first.report, &both(key, first.key));
    peer.send(Greeting { report, key }.as_bytes())?;
    let keys = derive(&secret, key, first.key)?;
    if first.key == key || !peer.verify(&peer.receive()?, &both(first.key, key)) {
        return Err(Broken::Unattested);
    }
    Ok(keys)
}

fn derive(secret: &StaticSecret, own: [u8; 32], other: [u8; 32]) -> Result<Keys, Broken> {
    let shared = secret.diffie_hellman(&other.into());
    if !shared.was_contributory() {
        return Err(Broken::Unattested);
    }
    let derivation = Hkdf::<Sha256>::new(Some(b"Ratel handover 1"), shared.as_bytes());
    Ok([both(own, other), both(other, own)].map(|direction| {
        let mut key = Key::default();
        derivation.expand(&direction, &mut *key).expect("the key is short");
        key
    }))
}
