//! Checks a quote's signatures, and finds out how up to date its platform is.

use super::Reason;
use super::collateral::Collateral;
use super::quote::Quote;
use dcap_qvl::verify::QuoteVerifier;

pub struct PlatformState {
    /// As Intel spells it.
    pub status: String,
    pub advisories: Vec<String>,
}

const TCB_INFO_VERSION: u64 = 3;
const FETCH: &str = "fetch fresh collateral for this quote with --pccs";
const DISTRUST: &str = "do not trust it, and ask the enclave for another quote";

/// The library's errors are only text. Each row has parts of that text, and what they mean.
const MEANINGS: &[(&[&str], &str, &str, &str)] = &[
    (
        &["expired", "Expired"],
        "expired",
        "the collateral, or a certificate, has expired",
        "fetch fresh collateral with --pccs, or judge the quote as of an earlier time with --at",
    ),
    (
        &["in the future", "NotValidYet"],
        "too-early",
        "the collateral, or a certificate, is newer than the time of the check",
        "check --at, and this machine's clock",
    ),
    (&["Revoked"], "revoked", "Intel has revoked this platform", "run the enclave on another"),
    (
        &["Fmspc mismatch", "UnknownRevocationStatus", "non-SGX TCB info", "QE Identity id"],
        "wrong-collateral",
        "the collateral is for another kind of platform",
        FETCH,
    ),
    (
        &["in quote_collateral", "CRL", "Failed to decode TcbInfo", "Failed to decode QeIdentity"],
        "bad-collateral",
        "the collateral was altered, or is not Intel's",
        FETCH,
    ),
    (
        &["No matching TCB level", "below minimum required"],
        "too-old",
        "the platform is older than any that Intel lists",
        "update its firmware and its PSW",
    ),
    (
        &["report signature is invalid", "qe_report in quote", "QE report hash"],
        "bad-signature",
        "the quote was altered or forged: its signatures do not fit",
        DISTRUST,
    ),
    (&["QE "], "bad-quoting-enclave", "Intel's quoting enclave did not make the quote", DISTRUST),
    (
        &["ertificate"],
        "bad-certificate",
        "a certificate in the quote or the collateral does not lead to Intel's root",
        DISTRUST,
    ),
];

/// A quote that says it is simulated is checked against the simulator's root, and any other against
/// Intel's. Whether such a quote, or a debug enclave's, is good enough is for the expectation.
pub fn check(quote: &Quote, collateral: &Collateral, now: u64) -> Result<PlatformState, Reason> {
    let version = serde_json::from_str(&collateral.tcb_info)
        .ok()
        .and_then(|it: serde_json::Value| it["version"].as_u64());
    if let Some(version) = version.filter(|it| *it != TCB_INFO_VERSION) {
        let why = if version < TCB_INFO_VERSION {
            ", since it does not name a platform's advisories"
        } else {
            ""
        };
        let message = format!(
            "the collateral has TCB info of version {version}, by which Ratel cannot judge a quote{why}"
        );
        return Err(Reason::new(
            "bad-collateral",
            message,
            "fetch version 3 for the same quote with --pccs",
        ));
    } else if !quote.has_certificate() && collateral.pck_certificate_chain.is_none() {
        let message = "the quote has an encrypted PPID in place of its platform's certificate, and the collateral lacks that too";
        return Err(Reason::new("wrong-collateral", message, FETCH));
    }
    let verifier = match quote.is_simulated() {
        true => QuoteVerifier::new(ratel_driver::simulated_root()),
        false => QuoteVerifier::new_prod(),
    };
    match verifier.allow_debug(true).verify(&quote.bytes, collateral, now) {
        Ok(report) => Ok(PlatformState { status: report.status, advisories: report.advisory_ids }),
        Err(error) => Err(explain(&format!("{error:#}"))),
    }
}

fn explain(error: &str) -> Reason {
    let known = MEANINGS.iter().find(|(parts, ..)| parts.iter().any(|part| error.contains(part)));
    let (_, code, meaning, help) =
        known.unwrap_or(&(&[], "unverifiable", "the quote cannot be verified", DISTRUST));
    Reason::new(code, format!("{meaning} ({})", error.escape_debug()), *help)
}
