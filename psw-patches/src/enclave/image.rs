//! An enclave as the loader hands it over: laid out, measured and signed.

use ratel_abi::config::Config;
use sgx_isa::Sigstruct;
use std::borrow::Cow;

pub struct Image {
    /// A copy of the configuration that one of the segments holds.
    pub config: Config,
    /// In the order in which they were measured.
    pub segments: Vec<Segment>,
    pub sigstruct: Sigstruct,
    /// The files of a manifest. The enclave asks for it in pieces, and checks them.
    pub catalog: &'static [u8],
    /// Another enclave, which a hostile host offers in the place of a child's.
    #[cfg(feature = "test-hooks")]
    pub impostor: Option<Box<Image>>,
}

/// A run of pages with the same SECINFO.
pub struct Segment {
    pub offset: u64,
    /// A whole number of pages.
    pub size: u64,
    pub secinfo_flags: u64,
    /// Without EEXTEND, only their place and rights are in MRENCLAVE. The stub checks any contents.
    pub is_measured: bool,
    /// Padded with zeros up to `size`. `None` if any will do.
    pub contents: Option<Cow<'static, [u8]>>,
}
