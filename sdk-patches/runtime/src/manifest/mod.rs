//! What a signed image adds to a run: its program, its secrets, and what the host may still say.
//! Its files are in [`crate::namespace`].

pub mod secrets;
pub mod signals;

use crate::arch::image;
use crate::calls::limits;
use crate::calls::link::{OWN, own_call};
use crate::{enclave, host, namespace, process};
use alloc::vec::Vec;
use linux_raw_sys::general::__NR_uname;
use ratel_abi::manifest::Manifest;
use ratel_abi::messages::{self, FirstProcess};
use ratel_core::host_files;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use spin::Once;
use zerocopy::IntoBytes;

/// A process's own part.
#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    /// The working directory. The host's own never changes.
    pub directory: Vec<u8>,
    /// The signals that the process has given the kernel cause to send.
    expected_signals: u64,
}

impl State {
    pub const NOTHING: Self = Self { directory: Vec::new(), expected_signals: 0 };
}

pub fn is_present() -> bool {
    enclave::config().manifest.size() != 0
}

/// As opposed to the one that stands for `--root`.
pub fn is_signed() -> bool {
    is_present() && !get().is_only_a_root
}

pub fn get() -> &'static Manifest {
    static MANIFEST: Once<Manifest> = Once::new();
    MANIFEST.call_once(|| messages::decode(image::manifest()).expect("it is measured"))
}

fn name_of(variable: &[u8]) -> &[u8] {
    variable.split(|byte| *byte == b'=').next().unwrap_or_default()
}

pub fn begin(first: &mut FirstProcess) {
    if is_signed() {
        narrow(first);
    }
    process::own().under_manifest.lock().directory = get().directory.clone();
    secrets::obtain();
    limits::note_descriptor_limit();
    namespace::check_keys();
    if process::settings().only_checks_keys {
        host::fail(0, format_args!(""));
    }
}

/// Keeps of the host's start message only what the manifest lets it say.
fn narrow(first: &mut FirstProcess) {
    let manifest = get();
    let added = first.arguments.get(1..).unwrap_or_default();
    if !added.is_empty() && !manifest.takes_host_arguments {
        host::abort(format_args!(
            "the manifest denies arguments from the host\n\
             help: leave them out, or add this line and sign again: host_arguments = true"
        ));
    }
    first.arguments = [&manifest.arguments, added].concat();
    first.program = manifest.program.clone();

    let passed = manifest.host_variables.iter().filter_map(|name| {
        first.environment.iter().find(|variable| name_of(variable) == name && *variable != name)
    });
    let passed = Vec::from_iter(passed);
    let is_kept = |own: &&Vec<u8>| passed.iter().all(|other| name_of(other) != name_of(own));
    let own = manifest.environment.iter().filter(is_kept);
    first.environment = own.chain(passed.iter().copied()).cloned().collect();
}

/// `struct utsname`, with a host name that is either checked or fixed.
pub fn system_names() -> Result<[[u8; 65]; 6], Errno> {
    let mut names = [[0; 65]; 6];
    own_call(__NR_uname, &[OWN], names.as_mut_bytes())?;
    let name = names[1].split(|byte| *byte == 0).next().unwrap_or_default();
    let is_taken = get().takes_host_name && str::from_utf8(name).is_ok_and(host_files::is_name);
    let name = Vec::from(if is_taken { name } else { b"localhost" });
    for (field, text) in [(1, &name[..]), (5, b"(none)")] {
        names[field] = core::array::from_fn(|at| text.get(at).copied().unwrap_or(0));
    }
    Ok(names)
}
