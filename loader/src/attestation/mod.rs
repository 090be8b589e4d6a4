//! Judges a quote: first whether it is genuine, and then whether it is from the expected enclave.

pub mod collateral;
pub mod expectation;
pub mod genuine;
pub mod pccs;
pub mod quote;
#[cfg(test)]
mod tests;

use crate::failure::Failure;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Quotes and collateral take a few KiB.
const LARGEST_FILE: u64 = 4 << 20;

/// Why a quote is rejected.
#[derive(Debug)]
pub struct Reason {
    /// For programs.
    pub code: &'static str,
    pub message: String,
    pub help: String,
}

impl Reason {
    fn new(code: &'static str, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { code, message: message.into(), help: help.into() }
    }
}

/// Without a byte order mark.
fn read_file(path: &Path, what: &str) -> Result<Vec<u8>, Failure> {
    let failure = |cause: String| {
        let path = path.display();
        Failure::new(format_args!("cannot read {path}: {cause}"), format_args!("name {what}"))
    };
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)))
        .map_err(|error| failure(error.to_string()))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(failure(format!("it is larger than {} MiB", LARGEST_FILE >> 20)));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}
