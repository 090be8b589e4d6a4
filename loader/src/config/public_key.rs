//! The public key to which audit logs or cores are encrypted.

use crate::util::failure::Failure;
use crate::util::whole_files::{self, pem_block};
use p256::PublicKey;
use p256::elliptic_curve::sec1::ToSec1Point;
use p256::pkcs8::DecodePublicKey;
use std::path::Path;

const PUBLIC: &str = "the public half of a P-256 key in PEM; `ratel policy keygen FILE` or `ratel crypt keygen --pair FILE` writes one as FILE.pub";

pub fn no_such_key(path: &Path, what: &str) -> Failure {
    Failure::new(format_args!("{} holds no such key", path.display()), format_args!("name {what}"))
}

pub fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    let key =
        PublicKey::from_public_key_pem(&pem_block(&whole_files::read(path, PUBLIC)?, "PUBLIC KEY"));
    Ok(key.map_err(|_| no_such_key(path, PUBLIC))?.to_sec1_point(false).as_bytes().into())
}
