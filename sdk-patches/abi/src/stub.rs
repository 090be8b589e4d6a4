//! How the enclave vouches for its own code.
//!
//! EEXTEND takes five times as long as adding a page, and hashing one inside far less. So the large
//! parts are added unmeasured, and the measured configuration has their hashes. At the first entry,
//! the *stub* checks them. Only measured code runs until then: the stub, and the entry's page.

use crate::config::Span;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const CHECKS: usize = 8;

/// Pages whose contents the host could choose, and what they must be. One of all zeros ends the
/// list.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Check {
    pub pages: Span,
    pub blake3: [u8; 32],
}

/// From the configuration, to a page of measured, writable zeros that starts with a [`state`].
pub const STATE_OFFSET: u64 = 4096;

pub mod state {
    pub const UNCHECKED: u8 = 0;
    /// The pages are being checked or wiped, or have failed the check.
    pub const BUSY: u8 = 1;
    pub const READY: u8 = 2;
}
