//! Sets up all that a run's processes share, and starts the first.

use super::process::Process;
use super::{Launch, exitless, inherit, threads};
use crate::enclave::image::Image;
use crate::enclave::profile::track::Recording;
use crate::os::descriptors::HiddenFds;
use crate::os::device_opener::DeviceOpener;
use crate::os::error::{Error, SPACE, failed};
use crate::os::{lock, public_window::PublicWindow, watcher_pipe::WatcherPipe};
use crate::sandbox::{Checks, guard::Guard, policy::Enforcer};
use crate::services::signed::{PrivateFiles, Run};
use crate::services::{RunConfig, abort, views, watch::Watcher};
use crate::services::{cores::Destination, debugger};
use crate::services::{executed::Executed, remote_memory::Mailbox};
use ratel_driver::{Confinement, Platform};
use std::convert::Infallible;
use std::fs::File;
use std::os::fd::OwnedFd;

/// Runs the program in place of this process: it inherits the environment, descriptors and signal
/// state, and its end is the process's. Returns only if the enclave cannot be started.
pub fn run(platform: &Platform, image: Image, mut launch: Launch) -> Result<Infallible, Error> {
    let confine = || {
        #[cfg(feature = "test-hooks")]
        if crate::os::test_hooks::does("without-keys") {
            return Ok(Confinement::without_keys());
        }
        Confinement::new(platform)
    };
    let confinement = launch.confine.then(confine).transpose()?;
    let inherited = inherit::clean(&mut launch);
    let inherited = inherited.map_err(failed("list the open descriptors", "mount /proc"))?;
    let hidden = HiddenFds::reserve(!image.catalog.is_empty())
        .map_err(failed("reserve descriptors for Ratel", "raise `ulimit -n`"))?;
    let hidden: &HiddenFds = Box::leak(Box::new(hidden));
    if let Some(path) = &launch.stats {
        let what = format!("write statistics to {}", path.display());
        let [file] = (hidden.open(|| Ok([File::create(path)?])))
            .map_err(failed(what, "choose another file for --stats"))?;
        *lock(&abort::ENDING) = Some(file.into());
    }
    let (is_jailed, is_guarded) = (launch.jail, launch.jail || launch.confine);
    let has_helpers = launch.exitless && !is_guarded && launch.watch.is_none();
    // A jail records the calls, and does not see those that its broker takes from the queue.
    let is_recorded_by_jail = launch.jail && launch.profile.is_some();
    let has_batches = launch.exitless && launch.watch.is_none() && !is_recorded_by_jail;
    if has_batches {
        super::batches::read_kernel_settings();
    }
    let most_helpers = if has_helpers { exitless::most_helpers() } else { 0 };
    let (aesmd, image_settings) = (launch.aesmd.clone(), launch.image_settings.clone());
    let run = (image_settings.is_signed.then(|| Run::begin(hidden)).transpose())
        .map_err(failed("connect the run's processes", "raise `ulimit -n`, and mount /proc"))?;
    let is_for_init = launch.environment.is_some();
    let watcher = launch
        .watch
        .as_ref()
        .map(|it| Watcher::connect(hidden, it, is_for_init, &launch.watched_volumes))
        .transpose();
    let watcher = watcher.map_err(failed("reach `ratel init`", "set TMPDIR to a shorter path"))?;
    let watcher_pipe = launch.watcher_pipe.as_ref().map(|it| WatcherPipe::open(hidden, it));
    let watcher_pipe =
        watcher_pipe.transpose().map_err(failed("reach `ratel init`", "run it again"))?;
    for directory in &image_settings.format_1_directories {
        // Some network file systems lock no directory, and the run works without that.
        let _ = hidden.open(|| Ok([File::open(directory)?])).map(|[fd]| {
            let _ = rustix::fs::flock(&fd, rustix::fs::FlockOperation::LockShared);
            std::mem::forget(fd);
        });
    }
    let folders = Some(image_settings.private_folders).filter(|count| *count > 0);
    let private_files = (folders.map(|count| PrivateFiles::create(hidden, count)).transpose())
        .map_err(failed("make a directory for private files", "set TMPDIR to a writable one"))?;
    let (logs, private) =
        (launch.log_directory.as_deref(), private_files.as_ref().map(|it| &*it.path));
    let enforcer = Enforcer::begin(&launch.policy_options, &image_settings, logs, hidden, private);
    let enforcer =
        enforcer.inspect_err(|_| private_files.iter().for_each(|it| it.release(hidden)))?;
    let (rings, profiles_paths, totals) = (launch.profile, launch.profiles_paths, launch.totals);
    let hide = |helper: OwnedFd| hidden.open(|| Ok([helper])).map(|[hidden]| hidden);
    let debugger = launch.debugger.take().map(|it| debugger::Connection::new(hidden, hide(it)?));
    let debugger =
        debugger.transpose().map_err(failed("reach the debugger", "raise `ulimit -n`"))?;
    let cores = match std::mem::take(&mut launch.cores) {
        // A core's name is the program's to choose, by its working directory.
        Destination::AsOnLinux if enforcer.is_some() => Destination::None,
        Destination::Helper(helper) => Destination::Helper(
            hide(helper).map_err(failed("prepare for a core", "raise `ulimit -n`"))?,
        ),
        other => other,
    };
    let mut first =
        inherit::first_process(launch, inherited, hidden.limit(), private_files.as_ref());
    first.settings.is_debugged = debugger.is_some();
    first.settings.dumps_cores = !matches!(cores, Destination::None);

    let window = PublicWindow::reserve(image.config.enclave_size, confinement)
        .map_err(failed("reserve address space for the enclave's shared memory", SPACE))?;
    let run_config = Box::leak(Box::new(RunConfig {
        platform: platform.clone(),
        confinement,
        image,
        window,
        views: views::Table::default(),
        executed: Executed::new().map_err(failed("map memory for the run's processes", SPACE))?,
        mailbox: Mailbox::new().map_err(failed("map memory for the run's processes", SPACE))?,
        hidden,
        device_opener: DeviceOpener::new(),
        idle_enclaves: (!is_guarded && enforcer.is_none()).then(Default::default),
        totals,
        is_jailed,
        has_batches,
        shares_writable_pages: false.into(),
        is_traced: first.settings.trace_calls,
        aesmd,
        image_settings,
        private_files,
        run,
        watcher,
        watcher_pipe,
        shared_usage: enforcer.as_ref().and_then(|enforcer| enforcer.shared_usage),
        recording: Recording { rings, version: platform.version },
        profiles_paths,
        debugger,
        cores,
        role: Default::default(),
        coordinators_started: 0.into(),
        silent_connections: Default::default(),
        key_servers: Default::default(),
        first_free_descriptor: hidden.end(),
    }));
    let guard = is_guarded.then(|| Guard::new(hidden));
    let checks = Box::leak(Box::new(Checks { guard, enforcer }));
    let (process, buffer) = Process::begin(run_config, checks, most_helpers, Some(first))
        .inspect_err(|_| run_config.clean_up())?;
    threads::run_first(process, buffer)
}
