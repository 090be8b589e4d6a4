//! The measured, read-only parts of the enclave.

use core::ops::Range;
use ratel_abi::config::{Config, Span};
use ratel_sgx_arch::PAGE_SIZE;

// Defined by the linker.
unsafe extern "C" {
    static __ehdr_start: u8;
    static _end: u8;
}

/// The runtime's own code and data.
pub fn bounds() -> Range<u64> {
    &raw const __ehdr_start as u64..(&raw const _end as u64).next_multiple_of(PAGE_SIZE)
}

pub fn config() -> &'static Config {
    // SAFETY: the loader puts a `Config` on the page after the image, read-only and measured.
    unsafe { &*(bounds().end as *const Config) }
}

fn measured(span: Span) -> &'static [u8] {
    // SAFETY: the callers pass spans that the measured configuration names as read-only pages.
    unsafe { core::slice::from_raw_parts(span.start as *const u8, span.size() as usize) }
}

/// In two parts.
pub fn translator_file() -> [&'static [u8]; 2] {
    [config().translator_code, config().translator_file].map(measured)
}

pub fn clients() -> &'static [u8] {
    measured(config().clients)
}

pub fn monitors_file() -> &'static [u8] {
    measured(config().monitors_file)
}

pub fn manifest() -> &'static [u8] {
    measured(config().manifest)
}

pub fn policy() -> &'static [u8] {
    measured(config().policy)
}

/// For the primary handler, which may have interrupted the making of the `Host`.
pub fn defends(defence: u32) -> bool {
    ratel_platform::defends(config(), defence)
}
