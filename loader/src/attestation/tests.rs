//! On the quote from real hardware that comes with the `dcap-qvl` crate, read where Cargo keeps it.

use super::collateral::{self, Collateral};
use super::genuine;
use super::quote::Quote;
use crate::util::testing::seeded;
use base64::prelude::{BASE64_STANDARD, Engine};
use proptest::prelude::*;
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// 1 July 2025, when the sample's collateral was fresh.
const THEN: u64 = 1_751_328_000;
const LENGTH_OF_PROOF: std::ops::Range<usize> = 432..436;
/// Where the certification data's type and length start, which no signature covers.
const SIGNED_END: usize = 1046;

static SAMPLE: LazyLock<(Vec<u8>, Collateral)> = LazyLock::new(|| {
    let arguments =
        "metadata --locked --format-version 1 --filter-platform x86_64-unknown-linux-gnu";
    let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let library =
        metadata["packages"].as_array().unwrap().iter().find(|it| it["name"] == "dcap-qvl");
    let folder =
        PathBuf::from(library.unwrap()["manifest_path"].as_str().unwrap()).with_file_name("sample");
    let collateral = collateral::read(&folder.join("sgx_quote_collateral.json")).unwrap();
    (std::fs::read(folder.join("sgx_quote")).unwrap(), collateral)
});

fn is_genuine(bytes: &[u8], collateral: &Collateral) -> bool {
    Quote::parse(bytes).is_ok_and(|quote| genuine::check(&quote, collateral, THEN).is_ok())
}

#[test]
fn no_signed_byte_can_be_altered() {
    let (quote, collateral) = &*SAMPLE;
    assert!(is_genuine(quote, collateral));
    for at in (0..SIGNED_END).filter(|at| !LENGTH_OF_PROOF.contains(at)) {
        let mut altered = quote.clone();
        altered[at] ^= 1 << (at % 8);
        assert!(!is_genuine(&altered, collateral), "byte {at}");
    }
}

#[test]
fn no_byte_of_the_platforms_certificate_or_its_issuers_can_be_altered() {
    let (quote, collateral) = &*SAMPLE;
    let chain = dcap_qvl::intel::extract_cert_chain(&Quote::parse(quote).unwrap().parts).unwrap();
    let with_chain = |chain: &[Vec<u8>]| {
        let pem = |der| {
            let text = BASE64_STANDARD.encode(der);
            format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")
        };
        let text: String = chain.iter().map(pem).collect();
        let length = (text.len() as u32).to_le_bytes();
        let mut quote = [&quote[..SIGNED_END + 2], &length, text.as_bytes()].concat();
        let proof = (quote.len() - LENGTH_OF_PROOF.end) as u32;
        quote[LENGTH_OF_PROOF].copy_from_slice(&proof.to_le_bytes());
        quote
    };
    assert!(is_genuine(&with_chain(&chain), collateral));
    // The third is a copy of Intel's root, which is not used.
    for (index, certificate) in chain[..2].iter().enumerate() {
        for at in 0..certificate.len() {
            let mut altered = chain.clone();
            altered[index][at] ^= 1 << (at % 8);
            assert!(!is_genuine(&with_chain(&altered), collateral), "byte {at} of {index}");
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn text_forms_give_the_same_quote(
        form in 0..4,
        width in 1..200usize,
        ending in "\r?\n| |\n\n",
    ) {
        let bytes = &SAMPLE.0;
        let text = match form {
            0 => hex::encode(bytes),
            1 => hex::encode_upper(bytes),
            2 => format!("0x{}", hex::encode(bytes)),
            _ => BASE64_STANDARD.encode(bytes),
        };
        let lines = text.as_bytes().chunks(width).flat_map(|line| [line, ending.as_bytes()]);
        prop_assert_eq!(&Quote::parse(&Vec::from_iter(lines).concat()).unwrap().bytes, bytes);
    }

    #[test]
    fn a_quote_that_is_cut_short_is_refused(length in 0..SAMPLE.0.len()) {
        prop_assert!(Quote::parse(&SAMPLE.0[..length]).is_err());
    }
}
