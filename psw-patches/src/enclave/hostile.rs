//! How a test build's host misbehaves as it builds and enters an enclave.

use super::image::Image;
use crate::os::descriptors::HiddenFds;
use crate::os::test_hooks::{does, setting};
use ratel_abi::config::Config;
use ratel_abi::ocall::entry;
use ratel_driver::Enclave;

pub fn hint(enclave: &Enclave, config: &Config, honest: u64) -> u64 {
    if does("hide-code") {
        // From an interruption until the fault of the runtime that looks at the instruction.
        let prot = if honest == entry::HINT_FAULT {
            libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC
        } else {
            0
        };
        enclave.protect(config.code_cache.range(), prot).expect("the range is mapped");
    }
    if let Some(page) = setting("evict-page") {
        // As a host that single-steps makes the next access slow.
        let page: u64 = page.parse().expect("the test gives an address");
        let prot = if honest == entry::HINT_FAULT { libc::PROT_READ | libc::PROT_WRITE } else { 0 };
        enclave.protect(page..page + 4096, prot).expect("the page is mapped");
    }
    if does("false-faults") { entry::HINT_FAULT } else { honest }
}

pub fn image_for_child(honest: &Image) -> &Image {
    honest.impostor.as_deref().filter(|_| does("other-enclave")).unwrap_or(honest)
}

/// The registers of an EEXIT that carry no result.
pub fn look_at_registers(hidden: &HiddenFds, [_, _, unused @ ..]: [u64; 5]) {
    if does("read-registers") && unused != [0; 3] {
        hidden.say(&format!("host: found {unused:x?} in registers"));
    }
}
