//! Random bytes from RDRAND.

use crate::arch::cpu;
use ratel_secrets::records::key_stream;
use zerocopy::{IntoBytes, transmute};

/// For more than this, a cipher is faster than RDRAND.
const MOST_PLAIN_WORDS: usize = 8;

pub fn fill(words: &mut [u64]) {
    if words.len() <= MOST_PLAIN_WORDS {
        return words.fill_with(cpu::random);
    }
    fill_bytes(words.as_mut_bytes());
}

pub fn fill_bytes(bytes: &mut [u8]) {
    let [key, nonce]: [[u8; 16]; 2] = transmute!(key());
    key_stream(&key, &nonce, bytes);
}

pub fn key() -> [u8; 32] {
    transmute!([(); 4].map(|()| cpu::random()))
}
