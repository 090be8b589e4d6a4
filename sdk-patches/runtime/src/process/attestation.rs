//! Local attestation: an enclave proves to another on the same machine what it is.

use crate::arch::enclu::{self, REPORT_SIZE};
use crate::enclave;
use aes::Aes128;
use cmac::{Cmac, KeyInit, Mac};
use core::ops::Range;
use ratel_abi::config::defence;

pub type Report = [u8; REPORT_SIZE];

// Parts of a REPORT.
/// The attributes, the measurement, the signer and the versions.
const IDENTITY: Range<usize> = 16..320;
const DATA: Range<usize> = 320..384;
const KEY_ID: Range<usize> = 384..416;
const MAC: Range<usize> = 416..432;

/// MRENCLAVE, ATTRIBUTES, CONFIGSVN, MISCSELECT and CONFIGID, and their places in a TARGETINFO.
const TARGET_FIELDS: [(Range<usize>, usize); 5] =
    [(64..96, 0), (48..64, 32), (260..262, 50), (16..20, 52), (192..256, 64)];

const REPORT_KEY: u8 = 3;
const KEY_ID_IN_REQUEST: usize = 40;

/// Says what this enclave is, with no proof, so that another can address a report to it.
pub fn introduction() -> Report {
    enclu::report(&[], &[])
}

/// Proves to the enclave that wrote `peer` that this one said `data`.
pub fn vouch(peer: &Report, data: &[u8; 64]) -> Report {
    let mut target = [0; 128];
    for (field, at) in TARGET_FIELDS {
        target[at..][..field.len()].copy_from_slice(&peer[field]);
    }
    enclu::report(&target, data)
}

/// Whether an enclave just like this one said `data`.
pub fn is_from_twin(report: &Report, data: &[u8; 64]) -> bool {
    let mut request = [0; KEY_ID_IN_REQUEST + 32];
    request[0] = REPORT_KEY;
    request[KEY_ID_IN_REQUEST..].copy_from_slice(&report[KEY_ID]);
    let is_genuine = enclu::key(&request).is_some_and(|key| {
        let mac = Cmac::<Aes128>::new(&key.into()).chain_update(&report[..KEY_ID.start]);
        mac.verify_slice(&report[MAC]).is_ok()
    });
    !enclave::defends(defence::PEER_CHECK)
        || is_genuine && report[DATA] == *data && report[IDENTITY] == introduction()[IDENTITY]
}
