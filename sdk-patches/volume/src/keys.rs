//! The keys that a manifest names, and the envelope that one of them opens. A root and the header
//! of a file in format 1 are each in one.

use crate::{Disk, Error, Result};
use aegis::aegis128l::Aegis128L;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

pub const MAGIC: [u8; 8] = *b"RATELENC";

pub type MasterKey = zeroize::Zeroizing<[u8; 32]>;

/// The key for what a key server or the CPU has given.
pub fn master_key(secret: &[u8]) -> MasterKey {
    blake3::derive_key("Ratel encrypted files 1: master key", secret).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    // The first two are values of KEYPOLICY.
    Enclave = 1,
    Signer = 2,
    Provisioned = 3,
}

/// The parts of a KEYREQUEST that vary. The versions are 0 unless the key is a sealing key.
#[derive(
    Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize,
)]
#[repr(C)]
pub struct KeyRequest {
    pub source: u16,
    pub enclave_version: u16,
    pub cpu_version: [u8; 16],
}

/// One key, in each of its versions.
pub trait Keys {
    fn newest(&self) -> KeyRequest;

    /// The request has the source of [`Self::newest`].
    fn key(&self, request: &KeyRequest) -> Result<MasterKey>;
}

/// A provisioned key.
impl Keys for MasterKey {
    fn newest(&self) -> KeyRequest {
        KeyRequest { source: KeySource::Provisioned as u16, ..KeyRequest::new_zeroed() }
    }

    fn key(&self, _: &KeyRequest) -> Result<MasterKey> {
        Ok(self.clone())
    }
}

/// What comes before the ciphertext.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub magic: [u8; 8],
    pub version: u32,
    pub request: KeyRequest,
    /// Tells a wrong key from a changed file.
    key_check: [u8; 16],
    salt: [u8; 32],
}

fn key_check(key: &MasterKey) -> [u8; 16] {
    *blake3::keyed_hash(key, b"check").as_bytes().first_chunk().expect("a hash is longer")
}

impl Envelope {
    pub fn new(disk: &mut dyn Disk, version: u32, request: KeyRequest, key: &MasterKey) -> Self {
        let mut salt = [0; 32];
        disk.random(&mut salt);
        Self { magic: MAGIC, version, request, key_check: key_check(key), salt }
    }

    pub fn cipher(&self, key: &MasterKey) -> Aegis128L<32> {
        let [key, nonce]: [[u8; 16]; 2] =
            transmute!(*blake3::keyed_hash(key, &self.salt).as_bytes());
        Aegis128L::new(&key, &nonce)
    }

    /// Gives the first of the keys that fits, with its place among them.
    pub fn find_key(&self, all: &[&dyn Keys]) -> Result<(usize, MasterKey)> {
        let mut closest = Error::OtherSource;
        for (index, keys) in all.iter().enumerate() {
            if keys.newest().source == self.request.source {
                match keys.key(&self.request) {
                    Ok(key) if key_check(&key) == self.key_check => return Ok((index, key)),
                    outcome => closest = outcome.err().unwrap_or(Error::WrongKey),
                }
            }
        }
        Err(closest)
    }
}
