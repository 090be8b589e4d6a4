//! What an enclave makes or fetches before its program starts.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod certificate;
pub mod exchange;

pub use p256::SecretKey;

use alloc::vec::Vec;
use p256::elliptic_curve::sec1::ToSec1Point;

pub fn new_key(mut random: impl FnMut() -> [u8; 32]) -> SecretKey {
    let mut candidates = core::iter::repeat_with(|| SecretKey::from_slice(&random()));
    candidates.find_map(Result::ok).expect("the candidates never end")
}

/// Uncompressed, with its tag.
pub fn public_point(key: &SecretKey) -> Vec<u8> {
    key.public_key().to_sec1_point(false).as_bytes().into()
}
