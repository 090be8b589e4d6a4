//! What an enclave says in secret, or under its signature: to a key server, to its peers, and to
//! those who read its logs, receipts and cores.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod certificate;
pub mod cores;
pub mod evidence;
pub mod exchange;
pub mod key_server;
pub mod noise;
pub mod records;

pub use p256::SecretKey;

use alloc::vec::Vec;
use p256::elliptic_curve::sec1::ToSec1Point;
use sha2::{Digest, Sha256};

/// Report data that the runtime itself vouches for starts with this. The program can get no report
/// of such data, or whoever could ask it for a quote could speak for its runtime.
pub const RESERVED: &[u8] = b"Ratel: ";

/// Report data for a label that starts with [`RESERVED`].
pub fn labelled(label: &[u8; 32], message: &impl serde::Serialize) -> [u8; 64] {
    let hash = Sha256::digest(ratel_abi::messages::encode(message));
    core::array::from_fn(|at| if at < 32 { label[at] } else { hash[at - 32] })
}

pub fn new_key(mut random: impl FnMut() -> [u8; 32]) -> SecretKey {
    let mut candidates = core::iter::repeat_with(|| SecretKey::from_slice(&random()));
    candidates.find_map(Result::ok).expect("the candidates never end")
}

/// Uncompressed, with its tag.
pub fn public_point(key: &SecretKey) -> Vec<u8> {
    key.public_key().to_sec1_point(false).as_bytes().into()
}
