//! A self-signed certificate that carries a quote of its key, as Gramine's RA-TLS does.
//!
//! All of it but the key, the names and the quote is fixed, so the trusted code needs no library for X.509.

use crate::{SecretKey, public_point};
use alloc::{format, string::String, vec::Vec};
use base64::prelude::{BASE64_STANDARD, Engine};
use p256::ecdsa::{Signature, SigningKey, signature::Signer};
use sha2::{Digest, Sha256};

/// 0.6.9.42.840.113741.1337.6, which is what Gramine's verifiers look for.
pub const QUOTE_EXTENSION: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf8\x4d\x8a\x39\x06";
/// 2.5.29.17
const NAMES_EXTENSION: &[u8] = b"\x55\x1d\x11";
/// 1.2.840.10045.2.1 and 1.2.840.10045.3.1.7, in a sequence.
const P256: &[u8] =
    b"\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
/// 1.2.840.10045.4.3.2, in a sequence.
const ECDSA_WITH_SHA256: &[u8] = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02";
const VERSION_3: &[u8] = b"\xa0\x03\x02\x01\x02";
const NAME: &[u8] = b"\x30\x10\x31\x0e\x30\x0c\x06\x03\x55\x04\x03\x0c\x05RATLS";
/// The enclave has no clock that it can trust, so the certificate never ends.
const VALIDITY: &[u8] = b"\x30\x20\x17\x0d010101000000Z\x18\x0f99991231235959Z";

const INTEGER: u8 = 2;
const BITS: u8 = 3;
const OCTETS: u8 = 4;
const IDENTIFIER: u8 = 6;
const SEQUENCE: u8 = 0x30;
const EXTENSIONS: u8 = 0xa3;

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let digits = Vec::from_iter(contents.len().to_be_bytes().into_iter().skip_while(|it| *it == 0));
    match contents.len() {
        short @ ..0x80 => [&[tag, short as u8][..], &contents].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8][..], &digits, &contents].concat(),
    }
}

pub fn pem(label: &str, bytes: &[u8]) -> Vec<u8> {
    let lines = String::from_iter(bytes.chunks(48).map(|it| BASE64_STANDARD.encode(it) + "\n"));
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n").into()
}

fn key_info(key: &SecretKey) -> Vec<u8> {
    der(SEQUENCE, &[P256, &der(BITS, &[&[0], &public_point(key)])])
}

/// What the quote must vouch for, from a SubjectPublicKeyInfo. Zeros follow it.
pub fn report_data_for(key_info: &[u8]) -> [u8; 32] {
    Sha256::digest(key_info).into()
}

pub fn report_data(key: &SecretKey) -> [u8; 32] {
    report_data_for(&key_info(key))
}

/// In PKCS #8.
pub fn key_file(key: &SecretKey) -> Vec<u8> {
    let inner = der(SEQUENCE, &[&der(INTEGER, &[&[1]]), &der(OCTETS, &[&key.to_bytes()])]);
    pem("PRIVATE KEY", &der(SEQUENCE, &[&der(INTEGER, &[&[0]]), P256, &der(OCTETS, &[&inner])]))
}

/// `names` is the value of the extension for subject alternative names. The key server's own
/// certificate has neither those nor a quote.
pub fn certificate_file(key: &SecretKey, names: &[u8], quote: &[u8]) -> Vec<u8> {
    let given = [(NAMES_EXTENSION, names), (QUOTE_EXTENSION, quote)]
        .into_iter()
        .filter(|it| !it.1.is_empty());
    let all =
        Vec::from_iter(given.flat_map(|(id, value)| {
            der(SEQUENCE, &[&der(IDENTIFIER, &[id]), &der(OCTETS, &[value])])
        }));
    let extensions = (!all.is_empty()).then(|| der(EXTENSIONS, &[&der(SEQUENCE, &[&all])]));
    let serial = der(INTEGER, &[&[1], &report_data(key)[..15]]);
    let head = [VERSION_3, &serial, ECDSA_WITH_SHA256, NAME, VALIDITY, NAME].concat();
    let signed = der(SEQUENCE, &[&head, &key_info(key), &extensions.unwrap_or_default()]);
    let signature: Signature = SigningKey::from(key).sign(&signed);
    let signature = der(BITS, &[&[0], signature.to_der().as_bytes()]);
    pem("CERTIFICATE", &der(SEQUENCE, &[&signed, ECDSA_WITH_SHA256, &signature]))
}
