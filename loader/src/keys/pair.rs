//! The keys of audit logs and of cores: P-256, in PEM.

use crate::config::public_key::no_such_key;
use crate::keys::key_file;
use crate::util::failure::Failure;
use crate::util::whole_files::{self, cannot_write, pem_block};
use p256::SecretKey;
use p256::pkcs8::{DecodePrivateKey, EncodePrivateKey, EncodePublicKey, LineEnding};
use std::path::{Path, PathBuf};

const SECRET: &str =
    "the secret half of a P-256 key in PEM, as from `ratel crypt keygen --pair FILE`";

/// Gives the public half's path.
pub fn create(path: &Path) -> Result<PathBuf, Failure> {
    let (key, public_path) =
        (ratel_secrets::new_key(key_file::random), path.with_added_extension("pub"));
    let secret = key.to_pkcs8_pem(LineEnding::LF).expect("it is a key");
    let public = key.public_key().to_public_key_pem(LineEnding::LF).expect("it is a key");
    if public_path.symlink_metadata().is_ok() {
        return Err(cannot_write(&public_path)(std::io::ErrorKind::AlreadyExists.into()));
    }
    whole_files::create(path, whole_files::SECRET, secret.as_bytes())
        .map_err(cannot_write(path))?;
    whole_files::create(&public_path, whole_files::ORDINARY, public.as_bytes())
        .map_err(cannot_write(&public_path))?;
    Ok(public_path)
}

pub fn read_secret(path: &Path) -> Result<SecretKey, Failure> {
    let block = pem_block(
        &whole_files::read_secret(path, SECRET, whole_files::LARGEST_MIB)?,
        "PRIVATE KEY",
    );
    SecretKey::from_pkcs8_pem(&block)
        .or_else(|_| SecretKey::from_sec1_pem(&block))
        .map_err(|_| no_such_key(path, SECRET))
}
