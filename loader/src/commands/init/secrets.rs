//! The secrets at which `ratel init` stops: the host can read an image and its trusted files.

use super::history::History;
use super::names::{is_code, pattern};
use super::plan::Plan;
use super::reads::Reads;
use crate::util::failure::Failure;
use crate::util::file_kinds::is_ciphertext;
use regex::bytes::Regex;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// Keys take a few KiB, with their certificates.
const LARGEST_KEY_FILE: u64 = 256 << 10;
const KEY_STORES: [&str; 2] = ["p12", "pfx"];

/// In PEM, also inside a string of JSON; and in DER, as PKCS #8, RSA's or SEC 1's structure begins.
static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| {
    let pem = r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\[nr])*(?:Proc-Type|(?:[A-Za-z0-9+/](?:\s|\\[nr])*){40})";
    let der = r"^\x30(?:[\x00-\x7f]|\x81.|\x82..)\x02\x01(?:\x00\x30.\x06|\x00\x02[\x81\x82]|\x01\x04[\x20\x30\x42])";
    pattern(&format!("(?s){pem}|{der}"))
});
static SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?i)(?:(?:^|[_.-])(?:KEY|PASS|APIKEY|CREDENTIALS?)|_PWD|TOKEN|SECRET|PASSW(?:OR)?D|PASSPHRASE)\d*$|(?:^|_)SECRET_",
    )
});
static NOT_SECRET_NAME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i)PUBLIC|_(?:FILE|PATH|DIR|NAME|ID)$"));
static URL_WITH_PASSWORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"://[^/\s:@]*:[^/\s@]+@"));

pub fn is_private_key(path: &Path) -> bool {
    let is_small = path.metadata().is_ok_and(|found| found.len() <= LARGEST_KEY_FILE);
    KEY_STORES
        .iter()
        .any(|ending| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(ending)))
        || is_small
            && !is_code(path)
            && fs::read(path).is_ok_and(|bytes| PRIVATE_KEY.is_match(&bytes))
}

pub fn looks_secret(name: &str, value: &str) -> bool {
    let is_path = ["/", "./"].iter().any(|it| value.starts_with(it)) && Path::new(value).exists();
    let is_named_so =
        SECRET_NAME.is_match(name.as_bytes()) && !NOT_SECRET_NAME.is_match(name.as_bytes());
    is_named_so && !value.is_empty() && !is_path
        || [&URL_WITH_PASSWORD, &PRIVATE_KEY].iter().any(|it| it.is_match(value.as_bytes()))
}

/// One that the manifest has already is there by its owner's choice.
pub fn check_variables(
    given: &[(String, String)],
    known: &BTreeMap<String, String>,
) -> Result<(), Failure> {
    let is_new_secret =
        |(name, value): &&(String, String)| !known.contains_key(name) && looks_secret(name, value);
    given.iter().find(is_new_secret).map_or(Ok(()), |(name, _)| {
        Err(Failure::new(
            format_args!("the variable {name} looks like a secret, and the host could read its value in the manifest and in the image"),
            format_args!(
                "have the program read it from an encrypted directory or from a key server (docs/how-to/key-server.md). \
                 If the host may know it, use --pass-env {name}, or write it in the manifest by hand"
            ),
        ))
    })
}

pub fn check_reads(reads: &Reads, plan: &Plan) -> Result<(), Failure> {
    for path in reads.opened.iter().filter(|path| !plan.trusted.paths.contains(*path)) {
        let on_host = plan.root.on_host(path);
        if is_ciphertext(&on_host) {
            return Err(met_ciphertext(path));
        } else if is_private_key(&on_host) {
            let path = path.strip_prefix(&plan.directory).unwrap_or(path);
            return Err(Failure::new(
                format_args!(
                    "the program read the private key {path:?}. As a trusted file it would lie on the host in the clear, so no manifest was written"
                ),
                format_args!(
                    "keep the key in a directory of --encrypt, or have the enclave make one with --ra-tls. \
                     If it is no secret, add: --trust {path:?}"
                ),
            ));
        }
    }
    Ok(())
}

pub fn check_no_ciphertext(history: &History) -> Result<(), Failure> {
    history.ciphertext.as_deref().map_or(Ok(()), |path| Err(met_ciphertext(path)))
}

fn met_ciphertext(path: &Path) -> Failure {
    Failure::new(
        format_args!(
            "the program used the encrypted file {path:?}, which a watched run cannot read. The file is unchanged, and no manifest was written"
        ),
        "name its directory with --encrypt, and move that directory away for the length of this run",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_told_by_its_name_or_its_value() {
        for name in [
            "TOKEN",
            "DB_PASSWORD",
            "PGPASSWORD",
            "api_key",
            "AWS_SECRET_ACCESS_KEY",
            "SECRET_KEY_BASE",
        ] {
            assert!(looks_secret(name, "x1") && !looks_secret(name, ""), "{name}");
        }
        for name in [
            "TOKENIZERS_PARALLELISM",
            "MAX_TOKENS",
            "PASSWORD_FILE",
            "PUBLIC_KEY",
            "PWD",
            "MONKEY",
            "PASSED",
        ] {
            assert!(!looks_secret(name, "x1"), "{name}");
        }
        assert!(
            looks_secret("URL", "postgres://app:x1@db/a")
                && !looks_secret("URL", "http://db:80/a@b")
        );
    }
}
