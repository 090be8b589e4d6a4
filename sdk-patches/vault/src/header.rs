//! The first bytes of a file: which key it needs, and under that key, all that is known of it.

use crate::tree::{HEIGHTS, PageKey};
use crate::{Error, PAGE, Store};
use aegis::aegis128l::Aegis128L;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

pub const SIZE: usize = 512;
pub const MAGIC: [u8; 8] = *b"RATELENC";
const VERSION: u32 = 1;

const TYPE: u32 = 0o170_000;
const SYMBOLIC_LINK: u32 = 0o120_000;

pub type Stored = [u8; SIZE];

/// The hash of a path. Zeros stand for none.
pub type Tag = [u8; 16];

pub fn tag_of(path: &[u8]) -> Tag {
    *blake3::hash(path).as_bytes().first_chunk().expect("a hash is longer")
}

/// Whether a stored file could have this size, unless a write to it was cut short.
pub fn is_usual_size(stored_size: u64) -> bool {
    stored_size % PAGE as u64 == SIZE as u64 || may_be_link(stored_size)
}

/// A symbolic link is stored with one byte more, so that following a path need not open each file.
pub fn may_be_link(stored_size: u64) -> bool {
    stored_size % PAGE as u64 == SIZE as u64 + 1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    // The first two are values of KEYPOLICY.
    Enclave = 1,
    Signer = 2,
    Provisioned = 3,
    /// It ends with the run.
    Run = 4,
}

/// The parts of a KEYREQUEST that vary. The versions are 0 unless the key is a sealing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct KeyRequest {
    pub source: u16,
    pub enclave_version: u16,
    pub cpu_version: [u8; 16],
}

impl KeyRequest {
    pub fn unsealed(source: KeySource) -> Self {
        Self { source: source as u16, ..Self::new_zeroed() }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Clear {
    magic: [u8; 8],
    version: u32,
    request: KeyRequest,
    /// Tells a wrong key from a changed file.
    key_check: [u8; 16],
    salt: [u8; 32],
}

/// What the user of a file sees of its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Metadata {
    pub size: u64,
    /// As in `struct stat`.
    pub mode: u32,
    pub(crate) journal_pages: u32,
    /// The directory that it was made in.
    pub home: Tag,
    /// The paths that it may have, from that directory.
    pub names: [Tag; 9],
}

impl Metadata {
    pub fn new(mode: u32, home: Tag, name: &[u8]) -> Self {
        let mut metadata = Self { mode, home, ..Self::new_zeroed() };
        metadata.names[0] = tag_of(name);
        metadata
    }

    pub fn is_link(&self) -> bool {
        self.mode & TYPE == SYMBOLIC_LINK
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Body {
    pub id: [u8; 16],
    /// It rises with each change.
    pub generation: u64,
    /// The page at which the journal starts, if it has any.
    pub journal: u64,
    pub metadata: Metadata,
    pub roots: [PageKey; HEIGHTS],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    clear: Clear,
    body: Body,
    tag: [u8; 32],
}

fn key_check(key: &[u8; 32]) -> [u8; 16] {
    *blake3::keyed_hash(key, b"check").as_bytes().first_chunk().expect("a hash is longer")
}

fn cipher(key: &[u8; 32], salt: &[u8; 32]) -> Aegis128L<32> {
    let [key, nonce]: [[u8; 16]; 2] = transmute!(*blake3::keyed_hash(key, salt).as_bytes());
    Aegis128L::new(&key, &nonce)
}

/// Always under the newest key, so that an older version cannot read what a newer one has written.
pub fn seal(store: &impl Store, mut body: Body) -> Result<Stored, Error> {
    let request = store.key_request();
    let (key, mut salt) = (store.key(&request)?, [0; 32]);
    store.random(&mut salt);
    let clear = Clear { magic: MAGIC, version: VERSION, request, key_check: key_check(&key), salt };
    let tag = cipher(&key, &salt).encrypt_in_place(body.as_mut_bytes(), clear.as_bytes());
    Ok(transmute!(Header { clear, body, tag }))
}

pub fn open(store: &impl Store, stored: Stored) -> Result<Body, Error> {
    let Header { clear, mut body, tag } = transmute!(stored);
    if clear.magic != MAGIC {
        return Err(Error::NotEncrypted);
    } else if clear.version != VERSION {
        return Err(Error::NewerFormat);
    } else if clear.request.source != store.key_request().source {
        return Err(Error::OtherSource);
    }
    let key = store.key(&clear.request)?;
    if clear.key_check != key_check(&key) {
        return Err(Error::WrongKey);
    }
    let cipher = cipher(&key, &clear.salt);
    let opened = cipher.decrypt_in_place(body.as_mut_bytes(), &tag, clear.as_bytes());
    opened.map(|()| body).map_err(|_| Error::Altered)
}
