//! Local attestation between the runtimes at the two ends of a channel.

use super::{DATA, OWN_VERSION, Report, introduction, target_of, twin};
use crate::arch::enclu;
use crate::enclave;
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_abi::manifest::Channel;
use ratel_core::proc_path;

const LABEL: &[u8; 32] = b"Ratel: one end of a channel, 1. ";

// Parts of a REPORT.
const FLAGS: usize = 48;
const MRENCLAVE: Range<usize> = 64..96;
const MRSIGNER: Range<usize> = 128..160;
const PRODUCT: usize = 256;
const DEBUG: u8 = 2;

/// With the socket's name, so that the host cannot join one channel to another.
fn statement(channel: &Channel, is_client: bool, keys: &[u8; 64]) -> [u8; 64] {
    ratel_secrets::labelled(LABEL, &(proc_path::split(&channel.path).1, is_client, &keys[..]))
}

pub fn vouch(channel: &Channel, is_client: bool, peer: &Report, keys: &[u8; 64]) -> Report {
    enclu::report(&target_of(peer), &statement(channel, is_client, keys))
}

/// `is_client` is the peer's part.
pub fn is_named(channel: &Channel, is_client: bool, report: &Report, keys: &[u8; 64]) -> bool {
    let number = |at: usize| u16::from_le_bytes([report[at], report[at + 1]]);
    let is_signers = |(signer, product): ([u8; 32], u16)| {
        report[MRSIGNER] == signer && number(PRODUCT) == product
    };
    !enclave::defends(defence::PEER_CHECK)
        || twin::is_genuine(report)
            && report[DATA] == statement(channel, is_client, keys)
            && report[FLAGS] & DEBUG <= introduction()[FLAGS] & DEBUG
            && channel.mrenclave.is_none_or(|expected| report[MRENCLAVE] == expected)
            && channel.mrsigner.is_none_or(is_signers)
            && number(OWN_VERSION) >= channel.min_version
}
