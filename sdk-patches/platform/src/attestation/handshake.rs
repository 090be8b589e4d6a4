//! Two enclaves prove themselves to each other through the hostile host, and agree on keys.
//!
//! The keys come from Noise's pattern NN. Each side then vouches for the hash of that handshake in
//! a local report, so nothing from another handshake fits.
//!
//! ```text
//! first:  e, and what it is, so that a report can be addressed to it
//! second: e, ee, and a report over the hash
//! first:  a report over the hash
//! ```

use super::{Key, Report};
use crate::Host;
use core::fmt;
use ratel_abi::ocall::REPORT_SIZE;
use ratel_secrets::noise::{self, HandshakeState};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};
use zeroize::Zeroizing;

/// It starts each side's first message, and is Noise's prologue. With it, a [`Greeting`] is as long
/// as that of version 1, which therefore answers and can be recognised.
const LABEL: [u8; 48] = *b"Ratel handshake 2: Noise_NN_25519_AESGCM_SHA256\n";

const BODY_SIZE: usize = sgx_isa::Report::TRUNCATED_SIZE;
pub const GREETING_SIZE: usize = size_of::<Greeting>();

#[derive(Clone, Copy, PartialEq)]
pub enum Broken {
    HungUp,
    Unattested,
    Forged,
    OtherVersion,
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::HungUp => "the other end hung up",
            Self::Unattested => "the other end failed attestation",
            Self::Forged => "a record was altered, or is out of place",
            Self::OtherVersion => "the other end does not use this version of the handshake",
        })
    }
}

/// What a side vouches for: the handshake's hash, and whether it was the first.
pub type Statement = [u8; 64];

/// The way to the other end, and who that must be.
pub trait Peer {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken>;
    fn receive<T: FromBytes>(&self) -> Result<T, Broken>;
    fn report_for(&self, other: &Report, statement: &Statement) -> Report;
    fn verify(&self, report: &Report, statement: &Statement) -> bool;
}

/// For sending, and for receiving.
pub type Keys = [Key; 2];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    label: [u8; 48],
    noise: [u8; 32 + BODY_SIZE],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Answer {
    report: Report,
    noise: [u8; 32 + noise::TAG_SIZE],
}

fn statement(noise: &HandshakeState, is_firsts: bool) -> Statement {
    let mut statement = [u8::from(is_firsts); 64];
    statement[..32].copy_from_slice(noise.get_handshake_hash());
    statement
}

fn start(host: &'static Host, is_first: bool) -> HandshakeState {
    let random = move |into: &mut [u8]| host.fill_with_random(into);
    let builder = noise::builder("Noise_NN_25519_AESGCM_SHA256", random)
        .prologue(&LABEL)
        .expect("it has no other");
    let built = if is_first { builder.build_initiator() } else { builder.build_responder() };
    built.expect("it has all of its primitives")
}

fn write<const N: usize>(noise: &mut HandshakeState, payload: &[u8]) -> Result<[u8; N], Broken> {
    // `snow` wants room for a tag even where there is none.
    let mut message = [0; GREETING_SIZE];
    noise.write_message(payload, &mut message).or(Err(Broken::Unattested))?;
    Ok(*message.first_chunk().expect("no message is longer"))
}

fn split(mut noise: HandshakeState) -> Keys {
    let halves = Zeroizing::new(<[_; 2]>::from(noise.dangerously_get_raw_split()));
    let [[first, _], [second, _]]: [[[u8; 16]; 2]; 2] = transmute!(*halves);
    if noise.is_initiator() { [first, second] } else { [second, first] }.map(Key::new)
}

pub fn begin(host: &'static Host, peer: &impl Peer) -> Result<Keys, Broken> {
    let mut noise = start(host, true);
    let message = write(&mut noise, &host.self_report()[..BODY_SIZE])?;
    peer.send(Greeting { label: LABEL, noise: message }.as_bytes())?;
    if peer.receive::<[u8; 48]>()? != LABEL {
        return Err(Broken::OtherVersion);
    }
    let second: Answer = peer.receive()?;
    noise.read_message(&second.noise, &mut []).or(Err(Broken::Unattested))?;
    if !peer.verify(&second.report, &statement(&noise, false)) {
        return Err(Broken::Unattested);
    }
    peer.send(&peer.report_for(&second.report, &statement(&noise, true)))?;
    Ok(split(noise))
}

pub fn answer(host: &'static Host, peer: &impl Peer) -> Result<Keys, Broken> {
    let (mut noise, mut other) = (start(host, false), [0; REPORT_SIZE]);
    let first: Greeting = peer.receive()?;
    if first.label != LABEL {
        return Err(Broken::OtherVersion);
    }
    noise.read_message(&first.noise, &mut other).or(Err(Broken::Unattested))?;
    let message = write(&mut noise, &[])?;
    let report = peer.report_for(&other, &statement(&noise, false));
    peer.send(&LABEL)?;
    peer.send(Answer { report, noise: message }.as_bytes())?;
    if !peer.verify(&peer.receive()?, &statement(&noise, true)) {
        return Err(Broken::Unattested);
    }
    Ok(split(noise))
}
