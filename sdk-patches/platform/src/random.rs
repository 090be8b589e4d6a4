//! Random bytes from RDRAND.

use crate::Host;
use ratel_secrets::records::key_stream;
use zerocopy::transmute;

/// For more bytes than this, a cipher is faster than RDRAND.
const MOST_PLAIN_BYTES: usize = 64;

impl Host {
    pub fn random_word(&self) -> u64 {
        self.hardware.random()
    }

    /// For a member or an object. It is never small, since small ones have other meanings.
    pub fn random_id(&self) -> u64 {
        self.random_word() | 1 << 63
    }

    pub fn random_key(&self) -> [u8; 32] {
        transmute!([(); 4].map(|()| self.random_word()))
    }

    pub fn fill_with_random(&self, bytes: &mut [u8]) {
        if bytes.len() <= MOST_PLAIN_BYTES {
            let (words, rest) = bytes.as_chunks_mut();
            words.fill_with(|| self.random_word().to_ne_bytes());
            if !rest.is_empty() {
                rest.copy_from_slice(&self.random_word().to_ne_bytes()[..rest.len()]);
            }
        } else {
            let [key, nonce]: [[u8; 16]; 2] = transmute!(self.random_key());
            key_stream(&key, &nonce, bytes);
        }
    }
}
