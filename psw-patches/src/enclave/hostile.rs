//! How a test build's host misbehaves as it builds and enters an enclave.

use super::image::Image;
use crate::os::descriptors::HiddenFds;
use crate::os::test_hooks::does;
use ratel_abi::ocall::entry;

pub fn hint(honest: u64) -> u64 {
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
