//! The start of a run: what the host asks for, as far as a manifest lets it.

use crate::Linux;
use crate::calls::process_state;
use crate::exec::{self, PreparedProgram, Target};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use ratel_abi::manifest::Manifest;
use ratel_abi::messages::FirstProcess;
use ratel_platform::Host;
use ratel_task::{ProcessSnapshot, limits};
use ratel_vfs::FilesSnapshot;
use ratel_x86::context::Context;

fn name_of(variable: &[u8]) -> &[u8] {
    variable.split(|byte| *byte == b'=').next().unwrap_or_default()
}

/// Keeps of the host's start message only what a signed manifest lets it say.
pub fn narrow(host: &Host, manifest: &Manifest, first: &mut FirstProcess) {
    let added = first.arguments.get(1..).unwrap_or_default();
    if !added.is_empty() && !manifest.takes_host_arguments {
        host.abort(format_args!(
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

/// Gives the context in which the translator starts.
pub fn launch(linux: &Linux, pid: i32, first: FirstProcess) -> Context {
    let (kernel, task) = (linux.kernel, linux.kernel.current());
    let files = FilesSnapshot::first(kernel.vfs, &first.descriptors);
    let files =
        files.unwrap_or_else(|| task.host.lied("the descriptors that the program inherits"));
    kernel.process.begin(task, pid, ProcessSnapshot::first(files, first.ignored_signals));
    kernel.process.fresh.is_first.store(true, Relaxed);
    if kernel.run.manifest.is_some() {
        limits::note_descriptor_limit(task);
    }
    if kernel.run.is_signed() {
        ratel_fs::volume::mount_all(&task.caller(), first.ignored_signals);
        if kernel.run.settings.only_checks_keys {
            task.host.fail(0, format_args!(""));
        }
    }
    if kernel.run.is_coordinated() {
        process_state::begin(task);
    }
    linux.policy.begin_evidence(task);

    let target = Target::named(first.program);
    let found = PreparedProgram::find(task, linux.policy, &target);
    let mut program = found.unwrap_or_else(|refusal| refusal.explain(task, &target.name));
    program.add_arguments(first.arguments);
    program.environment = first.environment;
    exec::launch(task, program)
}
