//! The first entry, and the first thread, which puts the layers together.

use crate::arch::{
    entry, image,
    thread::{self, Unstarted},
    tiles,
};
use crate::machine::MACHINE;
use crate::pager::EnclavePager;
use crate::{LINUX, current, host, observers, reuse, translator};
use alloc::{boxed::Box, vec};
use ratel_abi::config::CONFIG_VERSION;
use ratel_abi::manifest::Manifest;
use ratel_abi::messages::{self, FirstProcess, Start};
use ratel_abi::ocall::{INTERFACE_VERSION, area};
use ratel_linux::{Linux, Parts, first_process, fork::transfer, leak};
use ratel_mm::AddressSpace;
use ratel_platform::{Host, Run};
use ratel_sgx_arch::xfrm;
use ratel_task::signals::{self, UNBLOCKABLE};
use ratel_task::{ThreadState, checked_id};
use ratel_x86::context::{Context, XSAVE_MASK};

/// Linux allows 6 MiB of arguments and environment.
const MAX_START_MESSAGE: u64 = 8 << 20;

/// Runs once, on the boot stack. It can make no OCALL, so it only makes the first thread.
/// Says how many pages are left from an earlier process.
pub extern "C" fn boot(area_start: u64, area_size: u64, host_version: u64, reuses: u64) -> u64 {
    reuse::note_hosts_wish(reuses == 1);
    let area = host().checked_area([area_start, area_size]);
    let fits = host_version >= INTERFACE_VERSION && host().config.version == CONFIG_VERSION;
    let Some(area) = area.filter(|_| fits) else { entry::stop() };
    let Some(first) = Unstarted::new(ThreadState::new(Context::starting_at(0, 0))) else {
        entry::stop()
    };
    first.thread().host.set_area(area);
    first.start(main);
    reuse::count_kept_pages()
}

extern "C" fn main(local: &mut ThreadState) {
    let (host, thread) = (host(), thread::current().expect("this is the first thread"));
    let start = read_start_message(host);
    if host.xfrm() & !(XSAVE_MASK | if tiles::exist() { xfrm::AMX } else { 0 }) != 0 {
        host.lied("it built the enclave with state components that the runtime does not save");
    }
    let pid = checked_id(host, start.pid as u64);
    let blocked = start.first.as_ref().map_or(u64::MAX, |first| first.blocked_signals);
    thread.bind(pid, host.area(), blocked & !UNBLOCKABLE);
    let manifest = Some(image::manifest()).filter(|bytes| !bytes.is_empty());
    let manifest = manifest.map(|bytes| messages::decode(bytes).expect("it is measured"));
    match start.first {
        Some(first) => local.context = launch_first(host, manifest, pid, first),
        None => {
            let before_serving = || reuse::check_run(host, None);
            transfer::receive(host, manifest, pid, local, before_serving, build)
        }
    }
    signals::handle_pending(current(), local);
}

fn launch_first(
    host: &'static Host,
    manifest: Option<Manifest>,
    pid: i32,
    mut first: FirstProcess,
) -> Context {
    reuse::check_run(host, None);
    if first.descriptor_limit > translator::FIRST_DESCRIPTOR {
        host.lied("the descriptors that the program inherits");
    }
    if let Some(signed) = manifest.as_ref().filter(|manifest| !manifest.is_only_a_root) {
        first_process::narrow(host, signed, &mut first);
    }
    let settings = core::mem::take(&mut first.settings);
    let linux = build(Run::begin(host, manifest, settings, first.descriptor_limit, pid));
    first_process::launch(linux, pid, first)
}

fn build(run: Run) -> &'static Linux {
    reuse::check_run(host(), Some(&run));
    let (run, pager) = (leak(run), Box::new(EnclavePager::new(host())));
    let space = leak(AddressSpace::new(run.link, &MACHINE, pager, run.settings.commit_limit));
    space.lock().inherit_pages(reuse::kept_pages());
    let parts = Parts {
        space,
        cpu: &MACHINE,
        translator: &translator::DYNAMORIO,
        observers: observers::wanted_by(host(), &run.settings),
        types: translator::file_types(),
        measured_policy: image::policy(),
    };
    LINUX.call_once(|| Linux::new(run, parts))
}

fn read_start_message(host: &Host) -> Start {
    let area = host.area();
    let length = area.word(area::RESULT);
    if length > MAX_START_MESSAGE.min(area.call_buffer_size()) {
        host.lied("the length of the start message");
    }
    let mut bytes = vec![0; length as usize];
    area.get(area::CALL, &mut bytes);
    let start: Option<Start> = messages::decode(&bytes);
    let is_well_formed = |start: &Start| {
        let Some(first) = &start.first else { return true };
        let mut strings = first.arguments.iter().chain(&first.environment).chain([&first.program]);
        strings.all(|string| !string.contains(&0))
    };
    start.filter(is_well_formed).unwrap_or_else(|| host.lied("a malformed start message"))
}
