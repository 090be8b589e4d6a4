//! The trusted runtime: the kernel that DynamoRIO and the program see inside the enclave.
//!
//! Control arrives in three ways, all through [`arch`]: the first entry ([`start`]), a call at the
//! [`gate`], and an AEX ([`faults`]). All `unsafe` code is in [`arch`].
#![no_std]
#![no_main]
#![deny(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

#[allow(unsafe_code)]
mod arch;
mod attestation;
mod calls;
mod clocks;
mod enclave;
mod faults;
mod files;
mod gate;
mod host;
mod instructions;
mod launch;
mod manifest;
mod memory;
mod monitors;
mod namespace;
mod policy;
mod process;
mod profile;
mod random;
mod report;
mod signals;
mod stack;
mod start;
mod streams;
mod threads;
mod translator;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    // The message may quote the program's data, which the host must not see.
    let message: &dyn core::fmt::Display =
        if enclave::allows_diagnostics() { &info.message() } else { &"" };
    let (file, line) = info.location().map_or(("", 0), |at| (at.file(), at.line()));
    host::abort(format_args!("internal error at {file}:{line}: {message}"))
}
