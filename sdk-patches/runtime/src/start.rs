//! The first entry, and the first thread.

use crate::arch::{entry, task::Unstarted};
use crate::host::{self, Area};
use crate::launch::{self, Program, Target};
use crate::threads::{self, Local};
use crate::{enclave, files, manifest, policy, process, profile, signals};
use alloc::vec;
use ratel_abi::config::{CONFIG_VERSION, flags};
use ratel_abi::messages::{self, FirstProcess, Settings, Start};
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
    let start = read_start_message();
    if enclave::xfrm() & !XSAVE_MASK != 0 {
        host::lied("it built the enclave with state components that the runtime does not save");
    }
    let pid = process::checked_id(start.pid as u64);
    process::own().set_pid(pid);
    let blocked = start.first.as_ref().map_or(u64::MAX, |first| first.blocked_signals);
    threads::current().bind(pid, Area::current(), blocked & !UNBLOCKABLE);
    match start.first {
        Some(first) => local.context = launch_first(first),
        None => process::handover::take(local),
    }
    signals::attend(local);
}

fn launch_first(mut first: FirstProcess) -> Context {
    let settings = core::mem::take(&mut first.settings);
    process::begin_first(Settings {
        trace_calls: settings.trace_calls && enclave::allows_diagnostics(),
        log_directory: settings.log_directory.filter(|_| enclave::has(flags::TRANSLATOR_LOGS)),
        learns: settings.learns && enclave::allows_diagnostics(),
        is_profiled: settings.is_profiled && enclave::allows_diagnostics(),
        shows_backtrace: settings.shows_backtrace && enclave::allows_diagnostics(),
        ..settings
    });
    profile::begin();
    policy::begin();
    signals::add_thread(threads::current());
    signals::inherit(first.ignored_signals);
    files::inherit(&first.descriptors, first.descriptor_limit);
    if manifest::is_present() {
        manifest::begin(&mut first);
    }

    policy::evidence::begin();

    let target = Target::named(first.program);
    let mut program =
        Program::find(&target).unwrap_or_else(|refusal| refusal.explain(&target.name));
    program.add_arguments(first.arguments);
    program.environment = first.environment;
    launch::launch(program)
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
        let Some(first) = &start.first else { return true };
        let mut strings = first.arguments.iter().chain(&first.environment).chain([&first.program]);
        strings.all(|string| !string.contains(&0))
    };
    start.filter(is_well_formed).unwrap_or_else(|| host::lied("a malformed start message"))
}
