//! Keeps the debug key's recent signatures beside it, since signing takes a tenth of a short run.

use crate::keys::user_keys;
use crate::util::failure::Failure;
use rsa::sha2::{Digest, Sha256};
use rustix::process::{Resource, getrlimit};
use sgx_isa::Sigstruct;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

/// A file holds a checksum and a SIGSTRUCT.
const FORMAT: &[u8] = b"ratel signature 1\0";

pub fn sign(key_path: Option<&Path>, unsigned: Sigstruct) -> Result<Sigstruct, Failure> {
    let entry = || Entry::new(key_path?, &unsigned);
    if let Some(signed) = entry().and_then(|entry| entry.load()) {
        return Ok(signed);
    }
    let signed = user_keys::debug_key(key_path)?.sign(unsigned.clone());
    // Without it, the next run is only slower.
    let _ = entry().map(|entry| entry.store(&signed));
    Ok(signed)
}

struct Entry {
    /// One of 256, so that the cache stays small.
    path: PathBuf,
    /// Of the key's file and of what is to be signed.
    request: Sha256,
}

impl Entry {
    fn new(key_path: &Path, unsigned: &Sigstruct) -> Option<Self> {
        let key = Zeroizing::new(fs::read(key_path).ok()?);
        let request =
            Sha256::new().chain_update(FORMAT).chain_update(bytes_of(unsigned)).chain_update(&key);
        let name = format!("debug-signatures/{:02x}", request.clone().finalize()[0]);
        Some(Self { path: key_path.with_file_name(name), request })
    }

    fn checksum(&self, signed: &[u8]) -> [u8; 32] {
        self.request.clone().chain_update(signed).finalize().into()
    }

    fn load(&self) -> Option<Sigstruct> {
        let file = fs::read(&self.path).ok()?;
        let (checksum, signed) = file.split_first_chunk()?;
        Sigstruct::try_copy_from(signed).filter(|_| *checksum == self.checksum(signed))
    }

    fn store(&self, signed: &Sigstruct) -> io::Result<()> {
        // Writing past the limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some() {
            return Ok(());
        }
        let directory = self.path.parent().expect("it is in a directory");
        fs::create_dir_all(directory)?;
        let mut file = NamedTempFile::new_in(directory)?;
        file.write_all(&[&self.checksum(bytes_of(signed)), bytes_of(signed)].concat())?;
        file.persist(&self.path)?;
        Ok(())
    }
}

fn bytes_of(sigstruct: &Sigstruct) -> &[u8] {
    sigstruct.as_ref()
}
