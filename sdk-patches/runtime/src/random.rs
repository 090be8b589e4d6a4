//! Random bytes for the program.

use crate::arch::cpu;
use ratel_core::records::key_stream;
use zerocopy::{IntoBytes, transmute};

/// For more than this, a cipher is faster than RDRAND.
const MOST_PLAIN_WORDS: usize = 8;

pub fn fill(words: &mut [u64]) {
    if words.len() <= MOST_PLAIN_WORDS {
        return words.fill_with(cpu::random);
    }
    let [key, nonce]: [[u8; 16]; 2] = transmute!([(); 4].map(|()| cpu::random()));
    key_stream(&key, &nonce, words.as_mut_bytes());
}
