//! The first entry, and the first thread.

use crate::arch::{entry, task::Unstarted};
use crate::host::{self, Area};
use crate::threads::{self, Local, lifecycle};
use crate::{enclave, files, launch, memory, report, signals, translator};
use alloc::vec;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::FUTEX_TID_MASK;
use ratel_abi::config::{CONFIG_VERSION, flags};
use ratel_abi::messages::{self, Start};
use ratel_abi::ocall::{INTERFACE_VERSION, area};
use ratel_core::context::{Context, XSAVE_MASK};
use ratel_core::signal::UNBLOCKABLE;

/// Linux allows 6 MiB of arguments and environment.
const MAX_START_MESSAGE: u64 = 8 << 20;

/// Runs once, on the boot stack. It can make no OCALL, so it only makes the first thread.
pub extern "C" fn boot(area_start: u64, area_size: u64, host_version: u64) {
    let area = Area::new(area_start, area_size).filter(|_| host_version >= INTERFACE_VERSION);
    let Some(area) = area.filter(|_| enclave::config().version == CONFIG_VERSION) else {
        entry::stop()
    };
    let Some(first) = Unstarted::new(Local::new(Context::starting_at(0, 0))) else { entry::stop() };
    area.assign_to(first.thread());
    first.start(main);
}

extern "C" fn main(local: &mut Local) {
    let mut start = read_start_message();
    if enclave::xfrm() & !XSAVE_MASK != 0 {
        host::lied("it built the enclave with state components that the runtime does not save");
    }
    if !(1..=FUTEX_TID_MASK as i32).contains(&start.pid) {
        host::lied("a process id out of range");
    }
    let thread = threads::current();
    lifecycle::set_pid(start.pid);
    thread.bind(start.pid, Area::current(), start.blocked_signals & !UNBLOCKABLE);
    signals::add_thread(thread);
    signals::inherit(start.ignored_signals);
    files::inherit(&start.descriptors, start.descriptor_limit);
    memory::calls::COMMIT_LIMIT.store(start.commit_limit, Relaxed);

    if start.trace_calls && enclave::allows_diagnostics() {
        report::start_tracing();
    }
    if let Some(directory) =
        start.log_directory.take().filter(|_| enclave::has(flags::TRANSLATOR_LOGS))
    {
        translator::allow_logs(directory);
    }
    signals::translator::map_detour();
    local.context = launch::launch(start);
    signals::attend(local);
}

fn read_start_message() -> Start {
    let area = Area::current();
    let length = area.word(area::RESULT);
    if length > MAX_START_MESSAGE.min(area.call_buffer_size()) {
        host::lied("the length of the start message");
    }
    let mut bytes = vec![0; length as usize];
    area.get(area::CALL, &mut bytes);
    let start: Option<Start> = messages::decode(&bytes);
    let is_well_formed = |start: &Start| {
        let mut strings = start.arguments.iter().chain(&start.environment).chain([&start.program]);
        strings.all(|string| !string.contains(&0))
    };
    start.filter(is_well_formed).unwrap_or_else(|| host::lied("a malformed start message"))
}
