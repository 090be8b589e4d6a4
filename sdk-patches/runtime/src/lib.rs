//! The trusted runtime's top layer: it joins the others to the CPU and to DynamoRIO.
//!
//! Control arrives in three ways, all through [`arch`]: the first entry ([`start`]), a call at the
//! [`gate`], and an AEX ([`faults`]). All of the runtime's `unsafe` code is in [`arch`].
#![no_std]
#![no_main]
#![deny(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

#[allow(unsafe_code)]
mod arch;
mod faults;
mod gate;
mod instructions;
mod machine;
mod observers;
mod page_changes;
mod pager;
mod reuse;
mod start;
mod tcs;
mod translator;

use machine::MACHINE;
use ratel_linux::Linux;
use ratel_platform::Host;
use ratel_task::Task;
use spin::Once;

static HOST: Once<Host> = Once::new();
static LINUX: Once<Linux> = Once::new();

#[inline]
fn host() -> &'static Host {
    HOST.call_once(|| Host::new(&MACHINE, arch::image::config()))
}

#[inline]
fn linux() -> &'static Linux {
    LINUX.get().expect("it is there before the translator first runs")
}

/// The calling thread.
#[inline]
fn current() -> Task {
    let kernel = linux().kernel;
    Task {
        kernel,
        host: kernel.host,
        thread: arch::thread::current().expect("a thread is running"),
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    // The message may quote the program's data, which the host must not see.
    let message: &dyn core::fmt::Display =
        if host().allows_diagnostics() { &info.message() } else { &"" };
    let (file, line) = info.location().map_or(("", 0), |at| (at.file(), at.line()));
    host().abort(format_args!("internal error at {file}:{line}: {message}"))
}
