//! Gives `snow` the primitives that the runtime has already. Its own would run CPUID.

use crate::{SecretKey, new_key, public_point};
use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use alloc::{boxed::Box, vec::Vec};
use p256::ecdh::diffie_hellman;
use sha2::{Digest, Sha256};
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error};
use x25519_dalek::{PublicKey, StaticSecret};
use zeroize::Zeroizing;

pub use snow::HandshakeState;

pub const TAG_SIZE: usize = 16;

/// Fills a buffer with random bytes.
pub trait Source: Fn(&mut [u8]) + Copy + Send + Sync + 'static {}

impl<T: Fn(&mut [u8]) + Copy + Send + Sync + 'static> Source for T {}

/// The protocol's name ends in `AESGCM_SHA256`.
pub fn builder<'a>(protocol: &str, random: impl Source) -> Builder<'a> {
    Builder::with_resolver(protocol.parse().expect("snow knows it"), Box::new(Primitives(random)))
}

struct Primitives<R>(R);

impl<R: Source> CryptoResolver for Primitives<R> {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0)))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(if *choice == DHChoice::P256 {
            Box::<P256>::default()
        } else {
            Box::<X25519>::default()
        })
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        Some(Box::<Sha>::default())
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        Some(Box::<AesGcm>::default())
    }
}

impl<R: Source> Random for Primitives<R> {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Error> {
        (self.0)(into);
        Ok(())
    }
}

/// A key server's certificate has such a key.
#[derive(Default)]
struct P256 {
    secret: Zeroizing<[u8; 32]>,
    public: Vec<u8>,
}

impl P256 {
    fn key(&self) -> SecretKey {
        SecretKey::from_slice(&*self.secret).expect("it is a key's encoding")
    }
}

impl Dh for P256 {
    fn name(&self) -> &'static str {
        "P256"
    }

    fn pub_len(&self) -> usize {
        65
    }

    fn priv_len(&self) -> usize {
        32
    }

    fn dh_len(&self) -> usize {
        32
    }

    fn set(&mut self, secret: &[u8]) {
        self.secret.copy_from_slice(secret);
        self.public = public_point(&self.key());
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        let key = new_key(|| {
            let mut bytes = [0; 32];
            random.try_fill_bytes(&mut bytes).map(|()| bytes).expect("no source fails")
        });
        self.set(&Zeroizing::new(key.to_bytes()));
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &*self.secret
    }

    fn dh(&self, other: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let other = p256::PublicKey::from_sec1_bytes(other).or(Err(Error::Dh))?;
        let shared = diffie_hellman(self.key().to_nonzero_scalar(), other.as_affine());
        out[..32].copy_from_slice(shared.raw_secret_bytes());
        Ok(())
    }
}

#[derive(Default)]
struct X25519 {
    secret: Zeroizing<[u8; 32]>,
    public: [u8; 32],
}

impl Dh for X25519 {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        self.public.len()
    }

    fn priv_len(&self) -> usize {
        self.secret.len()
    }

    fn set(&mut self, secret: &[u8]) {
        self.secret.copy_from_slice(secret);
        self.public = PublicKey::from(&StaticSecret::from(*self.secret)).to_bytes();
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        let mut secret = Zeroizing::new([0; 32]);
        random.try_fill_bytes(&mut *secret).map(|()| self.set(&*secret))
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &*self.secret
    }

    fn dh(&self, other: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let other: [u8; 32] = *other.first_chunk().ok_or(Error::Dh)?;
        let shared = StaticSecret::from(*self.secret).diffie_hellman(&other.into());
        out[..32].copy_from_slice(shared.as_bytes());
        if shared.was_contributory() { Ok(()) } else { Err(Error::Dh) }
    }
}

#[derive(Default)]
struct Sha(Sha256);

impl Hash for Sha {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        64
    }

    fn hash_len(&self) -> usize {
        32
    }

    fn reset(&mut self) {
        self.0 = Sha256::new();
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self, out: &mut [u8]) {
        out[..32].copy_from_slice(&self.0.finalize_reset());
    }
}

#[derive(Default)]
struct AesGcm(Zeroizing<[u8; 32]>);

impl AesGcm {
    fn with_nonce(&self, count: u64) -> (Aes256Gcm, [u8; 12]) {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&count.to_be_bytes());
        (Aes256Gcm::new(&(*self.0).into()), nonce)
    }
}

impl Cipher for AesGcm {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        *self.0 = *key;
    }

    fn encrypt(&self, count: u64, associated: &[u8], text: &[u8], out: &mut [u8]) -> usize {
        let ((cipher, nonce), (body, rest)) =
            (self.with_nonce(count), out.split_at_mut(text.len()));
        body.copy_from_slice(text);
        let tag = cipher.encrypt_inout_detached(&nonce.into(), associated, body.into());
        rest[..TAG_SIZE].copy_from_slice(&tag.expect("the text is short"));
        text.len() + TAG_SIZE
    }

    fn decrypt(
        &self,
        count: u64,
        associated: &[u8],
        record: &[u8],
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let (text, tag) = record.split_last_chunk::<TAG_SIZE>().ok_or(Error::Decrypt)?;
        let ((cipher, nonce), body) = (self.with_nonce(count), &mut out[..text.len()]);
        body.copy_from_slice(text);
        let opened =
            cipher.decrypt_inout_detached(&nonce.into(), associated, body.into(), tag.into());
        opened.map(|()| text.len()).or(Err(Error::Decrypt))
    }
}
