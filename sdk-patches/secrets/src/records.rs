//! Authenticated encryption for one direction of a channel between two enclaves.
//!
//! A record's nonce is its position, so one that is dropped, repeated or moved fails like one that
//! is altered. The cipher is AEGIS-128L, which needs only AES-NI and keeps up with a memory copy.

use aegis::aegis128l::Aegis128L;
use zeroize::Zeroizing;

pub const TAG_SIZE: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub struct Forged;

pub struct Records {
    key: Zeroizing<[u8; 16]>,
    position: u128,
}

impl Records {
    /// `key` must serve no other channel or direction.
    pub fn new(key: [u8; 16]) -> Self {
        Self { key: key.into(), position: 0 }
    }

    /// For one record of a direction that several processes share. They may be led to use a
    /// position twice, so each record has a fresh `salt`.
    pub fn salted(key: [u8; 16], position: u64, salt: u64) -> Self {
        Self { key: key.into(), position: u128::from(salt) << 64 | u128::from(position) }
    }

    fn next(&mut self) -> Aegis128L<TAG_SIZE> {
        self.position = self.position.wrapping_add(1);
        Aegis128L::new(&self.key, &self.position.to_le_bytes())
    }

    /// Encrypts all but the last [`TAG_SIZE`] bytes, and puts the tag there.
    pub fn seal(&mut self, record: &mut [u8]) {
        let (text, tag) = record.split_last_chunk_mut().expect("there is room for the tag");
        *tag = self.next().encrypt_in_place(text, &[]);
    }

    pub fn open(&mut self, record: &mut [u8]) -> Result<(), Forged> {
        let (text, tag) = record.split_last_chunk_mut().ok_or(Forged)?;
        self.next().decrypt_in_place(text, tag, &[]).map_err(|_| Forged)
    }
}

/// The same cipher as a source of random bytes. `key` must serve nothing else.
pub fn key_stream(key: &[u8; 16], nonce: &[u8; 16], into: &mut [u8]) {
    into.fill(0);
    Aegis128L::<TAG_SIZE>::new(key, nonce).encrypt_in_place(into, &[]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_next_record_opens_and_only_unchanged(key: [u8; 16], text: Vec<u8>, bit: usize) {
            let mut sender = Records::new(key);
            let [first, second] = [(); 2].map(|()| {
                let mut record = [&text[..], &[0; TAG_SIZE]].concat();
                sender.seal(&mut record);
                record
            });
            let mut altered = first.clone();
            altered[bit / 8 % first.len()] ^= 1 << (bit % 8);
            let opened = |records: &[&[u8]]| {
                let mut receiver = Records::new(key);
                records.iter().try_fold(Vec::new(), |_, record| {
                    let mut record = record.to_vec();
                    receiver.open(&mut record).map(|()| record[..text.len()].to_vec())
                })
            };
            prop_assert_eq!(opened(&[&first, &second]), Ok(text.clone()));
            for wrong in [&[&altered[..]][..], &[&second], &[&first, &first], &[&first[1..]]] {
                prop_assert_eq!(opened(wrong), Err(Forged));
            }
        }
    }
}
