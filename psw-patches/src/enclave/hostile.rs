//! How a test build's host misbehaves as it builds and enters an enclave.

use super::image::Image;
use crate::os::descriptors::HiddenFds;
use crate::os::test_hooks::{does, setting};
use ratel_abi::config::Config;
use ratel_abi::ocall::entry;
use ratel_driver::Enclave;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use std::borrow::Cow;
use std::os::fd::OwnedFd;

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

/// Changes a byte of one of the parts that are not measured.
pub fn contents(
    config: &Config,
    offset: u64,
    honest: &Option<Cow<'static, [u8]>>,
) -> Option<Cow<'static, [u8]>> {
    let Some(number) = setting("alter-part") else { return honest.clone() };
    let check = config.checks[number.parse::<usize>().expect("the test gives a number")];
    let mut bytes = honest.clone()?;
    if check.pages.start == offset {
        // Padding, so that the part would still work.
        let padding = bytes.iter().rposition(|byte| *byte == 0).expect("each part has some");
        bytes.to_mut()[padding] = 1;
    }
    Some(bytes)
}

/// The two ends of a socket that the test has given to several runs, for their idle enclaves.
pub fn socket_for_all_runs(hidden: &HiddenFds) -> Option<[OwnedFd; 2]> {
    let (sender, receiver) = setting("share-enclaves")?.split_once(':')?;
    let own = pidfd_open(getpid(), PidfdFlags::empty()).ok()?;
    let copy = |number: &str| {
        pidfd_getfd(&own, number.parse().expect("the test gives numbers"), PidfdGetfdFlags::empty())
    };
    hidden.open(|| Ok([copy(sender)?, copy(receiver)?])).ok()
}
