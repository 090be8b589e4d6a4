//! Local attestation between the runtimes of two enclaves that are alike.

use super::{BODY, DATA, Key, Report, introduction, target_of};
use crate::arch::enclu;
use crate::enclave;
use aes::Aes128;
use cmac::{Cmac, KeyInit, Mac};
use core::ops::Range;
use ratel_abi::config::defence;

// Parts of a REPORT.
/// The attributes, the measurement, the signer and the versions.
const IDENTITY: Range<usize> = 16..320;
const KEY_ID: Range<usize> = 384..416;
const MAC: Range<usize> = 416..432;

const REPORT_KEY: u8 = 3;
const KEY_ID_IN_REQUEST: usize = 40;

/// Proves to the enclave that wrote `peer` that this one's runtime said `data`.
pub fn vouch(peer: &Report, data: &[u8; 64]) -> Report {
    enclu::report(&target_of(peer), &in_runtimes_voice(data))
}

/// Whether the runtime of an enclave just like this one said `data`.
pub fn is_from_twin(report: &Report, data: &[u8; 64]) -> bool {
    !enclave::defends(defence::PEER_CHECK)
        || is_genuine(report)
            && report[DATA] == in_runtimes_voice(data)
            && report[IDENTITY] == introduction()[IDENTITY]
}

/// Whether an enclave on this machine has addressed it to this one.
pub(super) fn is_genuine(report: &Report) -> bool {
    mac(&report[KEY_ID], &report[BODY]).verify_slice(&report[MAC]).is_ok()
}

/// The program can have reports made on any data, and the host names the target of each quote's.
/// So a report alone does not show that the runtime spoke.
fn in_runtimes_voice(data: &[u8; 64]) -> [u8; 64] {
    if !enclave::defends(defence::RUNTIME_VOICE) {
        return *data;
    }
    let tag = mac(b"Ratel: what the runtime has said", data).finalize().into_bytes();
    core::array::from_fn(|at| tag.get(at).copied().unwrap_or(0))
}

/// Under one of this enclave's report keys.
fn mac(key_id: &[u8], message: &[u8]) -> Cmac<Aes128> {
    let mut request = [0; KEY_ID_IN_REQUEST + 32];
    request[0] = REPORT_KEY;
    request[KEY_ID_IN_REQUEST..].copy_from_slice(key_id);
    let key: Key = enclu::key(&request).expect("no report key is refused");
    Cmac::new(&key.into()).chain_update(message)
}
