//! What Ratel reads in an X.509 certificate, and the names that it writes there.

use crate::config::tls_name::TlsName;
use crate::util::failure::Failure;
use crate::util::whole_files;
use p256::pkcs8::DecodePublicKey;
use ratel_secrets::certificate::{QUOTE_EXTENSION, report_data_for};
use std::net::IpAddr;
use std::path::Path;
use x509_cert::der::asn1::{Ia5String, OctetString};
use x509_cert::der::{Decode, DecodePem, Encode};
use x509_cert::ext::pkix::name::GeneralName;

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

/// Of the first one in PEM.
pub fn der_of(text: &[u8]) -> Option<Vec<u8>> {
    x509_cert::Certificate::from_pem(whole_files::pem_block(text, "CERTIFICATE"))
        .ok()?
        .to_der()
        .ok()
}

/// The value of the extension. With no names, it has those of loopback.
pub fn alternative_names<'a>(names: impl IntoIterator<Item = &'a TlsName>) -> Vec<u8> {
    let mut names = Vec::from_iter(names.into_iter().map(|it| &it.0[..]));
    if names.is_empty() {
        names = vec!["localhost", "127.0.0.1", "::1"];
    }
    let encode = |name: &&str| match name.parse() {
        Ok(IpAddr::V4(address)) => OctetString::new(address.octets()).map(GeneralName::IpAddress),
        Ok(IpAddr::V6(address)) => OctetString::new(address.octets()).map(GeneralName::IpAddress),
        Err(_) => Ia5String::new(name).map(GeneralName::DnsName),
    };
    names
        .iter()
        .map(encode)
        .collect::<Result<Vec<_>, _>>()
        .and_then(|it| it.to_der())
        .expect("each has been checked")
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
