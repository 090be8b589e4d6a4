//! Encrypts a core to the owner of an image. HPKE (RFC 9180) agrees on a key, and exports it for
//! [`Records`], which are far faster than the AES-GCM that can run without CPUID.

use crate::SecretKey;
use crate::noise::Source;
use crate::records::Records;
use alloc::vec::Vec;
use core::convert::Infallible;
use hpke::kem::{DhP256HkdfSha256 as P256, Kem};
use hpke::rand_core::{TryCryptoRng, TryRng, utils::next_word_via_fill};
use hpke::{Deserializable, OpModeR, OpModeS, Serializable, aead::ExportOnlyAead, kdf::HkdfSha256};
use ratel_abi::core_dump::MAGIC;
use zeroize::Zeroizing;

pub const VERSION: u8 = 1;
/// The magic, a byte for the version of the format, and HPKE's encapsulated key.
pub const HEADER_SIZE: usize = MAGIC.len() + 1 + 65;

struct Random<R>(R);

impl<R: Source> TryRng for Random<R> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        next_word_via_fill(self)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        next_word_via_fill(self)
    }

    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Infallible> {
        (self.0)(into);
        Ok(())
    }
}

impl<R: Source> TryCryptoRng for Random<R> {}

/// Gives the header, and the cipher for the chunks that follow it. `None` if `owner` is no point.
pub fn begin(owner: &[u8], random: impl Source) -> Option<(Vec<u8>, Records)> {
    let (start, mut key) = ([&MAGIC[..], &[VERSION]].concat(), Zeroizing::new([0; 16]));
    let owner = <P256 as Kem>::PublicKey::from_bytes(owner).ok()?;
    let (encapsulated, context) = hpke::setup_sender_with_rng::<ExportOnlyAead, HkdfSha256, P256>(
        &OpModeS::Base,
        &owner,
        &start,
        &mut Random(random),
    )
    .ok()?;
    context.export(&[], &mut *key).ok()?;
    Some(([&start[..], &encapsulated.to_bytes()].concat(), Records::new(*key)))
}

/// A wrong key shows only at the first chunk.
pub fn open(header: &[u8; HEADER_SIZE], owner: &SecretKey) -> Option<Records> {
    let ((start, encapsulated), mut key) =
        (header.split_at(MAGIC.len() + 1), Zeroizing::new([0; 16]));
    let owner = <P256 as Kem>::PrivateKey::from_bytes(&Zeroizing::new(owner.to_bytes())).ok()?;
    let encapsulated = <P256 as Kem>::EncappedKey::from_bytes(encapsulated).ok()?;
    let context = hpke::setup_receiver::<ExportOnlyAead, HkdfSha256, P256>(
        &OpModeR::Base,
        &owner,
        &encapsulated,
        start,
    );
    context.ok()?.export(&[], &mut *key).ok().map(|()| Records::new(*key))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::TAG_SIZE;
    use p256::elliptic_curve::sec1::ToSec1Point;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_owner_opens_a_core_and_only_under_its_header(seed: u8, text: Vec<u8>, bit: usize) {
            let [owner, other] = [1, 2].map(|it| SecretKey::from_slice(&[it; 32]).unwrap());
            let public = owner.public_key().to_sec1_point(false);
            let (header, mut cipher) = begin(public.as_bytes(), move |it| it.fill(seed)).unwrap();
            let mut chunk = [&text[..], &[0; TAG_SIZE]].concat();
            cipher.seal(&mut chunk);
            let opened = |header: &[u8], key| {
                let mut chunk = chunk.clone();
                open(header.try_into().unwrap(), key)?.open(&mut chunk).ok()?;
                Some(chunk[..text.len()].to_vec())
            };
            let mut altered = header.clone();
            altered[bit / 8 % HEADER_SIZE] ^= 1 << (bit % 8);
            prop_assert_eq!(opened(&header, &owner), Some(text.clone()));
            prop_assert_eq!(opened(&header, &other), None);
            prop_assert_eq!(opened(&altered, &owner), None);
        }
    }
}
