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
