//! Facts about this enclave that never change.

use crate::arch::{enclu, image};
use ratel_abi::config::flags;
use spin::Once;

pub use image::config;

pub fn is_sgx2() -> bool {
    config().sgx_version >= 2
}

pub fn has(flag: u32) -> bool {
    config().flags & flag != 0
}

pub fn allows_diagnostics() -> bool {
    has(flags::DIAGNOSTICS)
}

/// Always true, outside a test build.
pub fn defends(defence: u32) -> bool {
    !cfg!(feature = "test-hooks") || config().disabled_defences & defence == 0
}

pub fn xfrm() -> u64 {
    static XFRM: Once<u64> = Once::new();
    *XFRM.call_once(enclu::own_xfrm)
}
