//! Audit logs and usage receipts. Both are files of frames, to which each process of a run appends:
//!
//! ```text
//! magic: 8 bytes | version: u32 | length: u32 | an encoded Frame
//! ```
//!
//! The first frame has a quote, which vouches for a key that only the run's enclaves know.

use crate::records::{Records, TAG_SIZE};
use crate::{SecretKey, labelled};
use alloc::{string::String, vec::Vec};
use p256::ecdsa::signature::{Signer, Verifier};
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use p256::{PublicKey, ecdh::diffie_hellman};
use ratel_abi::messages::{decode, encode};
use ratel_policy::{Action, Digest, Incident};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

pub type Magic = [u8; 8];
pub const LOG: Magic = *b"RATELAUD";
pub const RECEIPTS: Magic = *b"RATELRCP";
const VERSION: u32 = 1;
const LABEL: &[u8; 32] = b"Ratel: the evidence of a run, 1.";

/// The first process is `[]`, its children are `[1]`, `[2]`, and so on.
pub type ProcessPath = Vec<u32>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: [u8; 16],
    pub nonce: Vec<u8>,
    /// The manifest's comes first.
    pub policies: Vec<Digest>,
    /// Those that the log and the receipts rest on: points of P-256.
    pub key: Vec<u8>,
    pub audit_key: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub enum Frame {
    Start {
        run: Run,
        quote: Vec<u8>,
    },
    /// An encoded [`Receipt`].
    Receipt {
        bytes: Vec<u8>,
        signature: Vec<u8>,
    },
    /// An encrypted [`Record`].
    Record {
        process: ProcessPath,
        bytes: Vec<u8>,
    },
}

/// All that one process has used so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub run: [u8; 16],
    pub process: ProcessPath,
    pub number: u64,
    pub is_last: bool,
    pub children: u64,
    /// In the order of [`BYTES`].
    pub bytes: [u64; BYTES.len()],
    pub peak_memory: u64,
    /// The host's word.
    pub cpu_nanoseconds: u64,
    pub instructions: Option<u64>,
    pub calls: Vec<(String, u64)>,
}

pub const BYTES: [&str; 5] =
    ["file_read", "file_written", "file_mapped", "network_received", "network_sent"];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Since 1970. The host's word.
    pub nanoseconds: u64,
    pub event: Event,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Began {
        pid: i32,
    },
    /// With what became of it.
    Judged(Incident, Action),
    Forked(u32),
    Ended {
        wait_status: u64,
    },
}

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Cut,
    Newer,
    Damaged,
}

impl Run {
    pub fn report_data(&self) -> [u8; 64] {
        labelled(LABEL, self)
    }

    /// What the auditor and the run agree on, from one's secret key and the other's public one.
    pub fn log_secret(&self, own: &SecretKey, other: &[u8]) -> Option<[u8; 32]> {
        let (other, mut secret) = (PublicKey::from_sec1_bytes(other).ok()?, [0; 32]);
        let shared = diffie_hellman(own.to_nonzero_scalar(), other.as_affine());
        shared.extract::<Sha256>(None).expand(&self.report_data(), &mut secret).ok()?;
        Some(secret)
    }

    /// `None` unless this run has signed it.
    pub fn receipt(&self, bytes: &[u8], signature: &[u8]) -> Option<Receipt> {
        let key = VerifyingKey::from_sec1_bytes(&self.key).ok()?;
        key.verify(bytes, &Signature::from_slice(signature).ok()?).ok()?;
        decode(bytes).filter(|receipt: &Receipt| receipt.run == self.id)
    }
}

impl Receipt {
    pub fn signed(&self, key: &SecretKey) -> Frame {
        let bytes = encode(self);
        let signature: Signature = SigningKey::from(key).sign(&bytes);
        Frame::Receipt { bytes, signature: signature.to_vec() }
    }
}

/// The records of one process. Each opens only in its own place.
pub struct Chain(Records);

impl Chain {
    pub fn new(secret: &[u8; 32], process: &ProcessPath) -> Self {
        let key = labelled(LABEL, &(secret, process));
        Self(Records::new(*key.last_chunk().expect("it ends in a hash")))
    }

    pub fn seal(&mut self, record: &Record) -> Vec<u8> {
        let mut bytes = [encode(record), [0; TAG_SIZE].into()].concat();
        self.0.seal(&mut bytes);
        bytes
    }

    pub fn open(&mut self, mut bytes: Vec<u8>) -> Option<Record> {
        self.0.open(&mut bytes).ok().and_then(|()| decode(&bytes))
    }
}

impl Frame {
    pub fn to_bytes(&self, magic: Magic) -> Vec<u8> {
        let body = encode(self);
        [&magic[..], &VERSION.to_le_bytes(), &(body.len() as u32).to_le_bytes(), &body].concat()
    }

    /// Takes one off the front.
    pub fn take(bytes: &mut &[u8], magic: Magic) -> Result<Self, Unreadable> {
        let head = bytes.split_off(..16).ok_or(Unreadable::Cut)?;
        let word = |at: usize| u32::from_le_bytes(core::array::from_fn(|byte| head[at + byte]));
        if !head.starts_with(&magic) {
            return Err(Unreadable::Damaged);
        } else if word(8) != VERSION {
            return Err(Unreadable::Newer);
        }
        let body = bytes.split_off(..word(12) as usize).ok_or(Unreadable::Cut)?;
        decode(body).filter(|frame| encode(frame) == body).ok_or(Unreadable::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{new_key, public_point};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..Default::default() })]

        #[test]
        fn a_receipt_counts_only_as_it_was_signed(bytes: [u64; 5], bit: usize) {
            let key = new_key(|| [1; 32]);
            let run = Run { id: [2; 16], nonce: vec![], policies: vec![], key: public_point(&key), audit_key: None };
            let read = |mut file: &[u8]| match Frame::take(&mut file, RECEIPTS) {
                Ok(Frame::Receipt { bytes, signature }) => run.receipt(&bytes, &signature),
                _ => None,
            };
            let receipt = Receipt { run: run.id, bytes, ..Receipt::default() };
            let mut file = receipt.signed(&key).to_bytes(RECEIPTS);
            prop_assert_eq!(read(&file), Some(receipt));
            let at = bit / 8 % file.len();
            prop_assert_eq!(read(&file[..at]), None);
            file[at] ^= 1 << (bit % 8);
            prop_assert_eq!(read(&file), None);
        }
    }
}
