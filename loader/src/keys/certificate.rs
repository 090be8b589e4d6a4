//! What Ratel reads in an X.509 certificate.

use crate::util::failure::Failure;
use crate::util::whole_files;
use p256::pkcs8::DecodePublicKey;
use ratel_secrets::certificate::{QUOTE_EXTENSION, report_data_for};
use std::path::Path;
use x509_cert::der::{Decode, DecodePem, Encode};

pub struct Certificate {
    key_info: Vec<u8>,
    pub quote: Option<Vec<u8>>,
    /// What a quote of its key holds.
    pub report_data: [u8; 64],
}

/// From DER or PEM.
pub fn parse(file: &[u8]) -> Option<Certificate> {
    let from_pem =
        |_| x509_cert::Certificate::from_pem(whole_files::pem_block(file, "CERTIFICATE"));
    let whole = x509_cert::Certificate::from_der(file).or_else(from_pem).ok()?;
    let signed = whole.tbs_certificate();
    let key_info = signed.subject_public_key_info().to_der().ok()?;
    let mut extensions = signed.extensions().into_iter().flatten();
    let quote = extensions.find(|extension| extension.extn_id.as_bytes() == QUOTE_EXTENSION);
    let mut report_data = [0; 64];
    report_data[..32].copy_from_slice(&report_data_for(&key_info));
    Some(Certificate {
        key_info,
        quote: quote.map(|it| it.extn_value.as_bytes().into()),
        report_data,
    })
}

/// The key in a key server's certificate, as an uncompressed point.
pub fn server_key(path: &Path) -> Result<Vec<u8>, Failure> {
    const WHAT: &str = "the certificate that `ratel keyserver --new` wrote";
    let certificate = parse(&whole_files::read(path, WHAT)?);
    let key = certificate.and_then(|it| p256::PublicKey::from_public_key_der(&it.key_info).ok());
    key.map(|key| key.to_sec1_bytes().into()).ok_or_else(|| {
        Failure::new(
            format_args!("{} is no certificate of a P-256 key", path.display()),
            format_args!("name {WHAT}"),
        )
    })
}
