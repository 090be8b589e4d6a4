//! Verifies a quote: first whether it is genuine, and then whether it is from the expected enclave.
//! Also reads the evidence that a run gives with one.

pub mod advisories;
pub mod collateral;
pub mod evidence;
pub mod expectation;
pub mod genuine;
pub mod pccs;
pub mod peer;
pub mod quote;
#[cfg(test)]
mod tests;

/// The exit status.
pub const REJECTED: u8 = 1;

/// Why a quote is rejected.
#[derive(Debug)]
pub struct Reason {
    /// For programs.
    pub code: &'static str,
    pub message: String,
    pub help: String,
}

impl Reason {
    pub fn new(code: &'static str, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { code, message: message.into(), help: help.into() }
    }
}
