//! Gives `snow` the primitives that the runtime has already. Its own would run CPUID.

use crate::Host;
use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use alloc::boxed::Box;
use sha2::{Digest, Sha256};
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error};
use x25519_dalek::{PublicKey, StaticSecret};
use zeroize::Zeroizing;

const PROTOCOL: &str = "Noise_NN_25519_AESGCM_SHA256";
pub const TAG_SIZE: usize = 16;

pub fn builder(host: &'static Host) -> Builder<'static> {
    Builder::with_resolver(PROTOCOL.parse().expect("snow knows it"), Box::new(Primitives(host)))
}

struct Primitives(&'static Host);

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0)))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::<X25519>::default())
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        Some(Box::<Sha>::default())
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        Some(Box::<AesGcm>::default())
    }
}

impl Random for Primitives {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Error> {
        self.0.fill_with_random(into);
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
