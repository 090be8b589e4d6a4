//! The state from which OCALLs are served.

use super::coordinator::CurrentRole;
use super::profile::{targets::Targets, unwinding::Modules};
use super::shared_usage::SharedUsage;
use super::signed::{ImageSettings, PrivateFiles, Run};
use super::streams::SilentConnections;
use super::watch::Watcher;
use super::{abort, cores, debugger, views};
use crate::enclave::counters::{Counters, Totals};
use crate::enclave::idle::IdleEnclaves;
use crate::enclave::image::Image;
use crate::enclave::profile::track::Recording;
use crate::enclave::runner::{Caller, Runner, Stopped};
use crate::enclave::threads::{self, HostThread};
use crate::enclave::{Device, Recipe};
use crate::os::descriptors::HiddenFds;
use crate::os::device_opener::DeviceOpener;
use crate::os::error::{Error, failed};
use crate::os::watcher_pipe::WatcherPipe;
use crate::os::{errno, ocall_buffer::OcallBuffer, public_window::PublicWindow};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_driver::{Confinement, Platform};
use std::io;
use std::ops::Deref;
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// The part of the host that a forked child keeps.
pub struct RunConfig {
    pub platform: Platform,
    pub confinement: Option<Confinement>,
    pub image: Image,
    pub window: PublicWindow,
    pub views: views::Table,
    pub executed: super::executed::Executed,
    pub mailbox: super::remote_memory::Mailbox,
    pub hidden: &'static HiddenFds,
    pub device_opener: DeviceOpener,
    /// `None` under a sandbox or a policy, which must account for each enclave.
    pub idle_enclaves: Option<IdleEnclaves>,
    pub totals: Totals,
    pub is_jailed: bool,
    pub is_traced: bool,
    pub has_batches: bool,
    /// Whether the program has mapped public memory that it can write. It holds until `execve`.
    pub shares_writable_pages: AtomicBool,
    pub aesmd: Option<PathBuf>,
    pub image_settings: ImageSettings,
    pub private_files: Option<PrivateFiles>,
    /// For a signed image.
    pub run: Option<Run>,
    pub watcher: Option<Watcher>,
    pub watcher_pipe: Option<WatcherPipe>,
    /// For a run whose policy sets limits, or keeps it from other processes.
    pub shared_usage: Option<&'static SharedUsage>,
    pub recording: Recording,
    pub profiles_paths: bool,
    pub debugger: Option<debugger::Connection>,
    pub cores: cores::Destination,
    pub role: CurrentRole,
    pub coordinators_started: AtomicU32,
    pub silent_connections: SilentConnections,
    pub key_servers: super::signed::key_server::KeyServers,
    /// The hidden descriptors below this are the run's, and were opened before its first enclave.
    pub first_free_descriptor: RawFd,
}

impl RunConfig {
    /// For [`Self::build_enclave`].
    pub fn open_device(&self) -> Result<OwnedFd, Error> {
        let open =
            || self.device_opener.open().map_or_else(|| self.platform.open_device_file(), Ok);
        let what = format!("open {} for an enclave", self.platform.device_path().display());
        let help = "see `ratel info`; with too many open files, raise `ulimit -Hn`";
        let [device] = self.hidden.open(|| Ok([open()?])).map_err(failed(what, help))?;
        Ok(device)
    }

    pub fn build_enclave(&self, device: Device, is_child: bool) -> Result<Runner, Error> {
        let &Self { ref platform, confinement, ref image, totals, .. } = self;
        let recipe = Recipe { platform, confinement, image, totals };
        Runner::build(recipe, device, self.hidden, is_child, self.idle_enclaves().is_some())
    }

    /// For a child that runs a program.
    pub fn idle_enclaves(&self) -> Option<&IdleEnclaves> {
        self.idle_enclaves.as_ref().filter(|it| it.is_open() && !self.role.is_coordinator())
    }

    /// Before a call after which this process, or a child, might not be let open the device.
    pub fn keep_access_to_device(&self) {
        let (size, device) = (self.image.config.enclave_size, self.platform.device_path());
        // If that cannot start, a child tries by itself, and says why it fails.
        let _ = self.device_opener.start(self.hidden, device, size..2 * size);
    }

    /// Counts bytes against the limit on writing, if they leave by other means than a forwarded call.
    pub fn charge(&self, bytes: u64) -> io::Result<()> {
        self.shared_usage.map_or(Ok(()), |shared_usage| shared_usage.charge(bytes, bytes).map(drop))
    }

    /// As this process ends.
    pub fn clean_up(&self) {
        self.private_files.as_ref().inspect(|files| files.release(self.hidden));
        if let Some(run) = self.run.as_ref().filter(|run| run.is_first_process()) {
            let _ = self.hidden.with_limit_raised(|| {
                run.stderr.release();
                Ok(())
            });
        }
    }
}

/// What all host threads share. It lasts as long as the process.
pub struct Host {
    pub run_config: &'static RunConfig,
    /// `None` in a broker, whose jail has the enclave.
    pub runner: Option<Runner>,
    pub threads: threads::Table,
    pub counters: Counters,
    pub modules: Modules,
    pub targets: Targets,
    pub clone_children: super::clone_children::CloneChildren,
    pub stops: debugger::Stops,
    pub core: cores::Current,
    /// On the profiler's clock.
    pub start_time: u64,
}

impl Deref for Host {
    type Target = RunConfig;

    fn deref(&self) -> &RunConfig {
        self.run_config
    }
}

impl Host {
    pub fn new(
        run_config: &'static RunConfig,
        runner: Option<Runner>,
        start_time: u64,
    ) -> &'static Self {
        let (threads, counters, modules, clone_children, stops, core) = Default::default();
        Box::leak(Box::new(Self {
            run_config,
            runner,
            threads,
            counters,
            modules,
            targets: Targets::default(),
            clone_children,
            stops,
            core,
            start_time,
        }))
    }

    pub fn runner(&self) -> io::Result<&Runner> {
        self.runner.as_ref().map_or_else(|| errno(libc::EINVAL), Ok)
    }

    /// Whether this process is a jail, as opposed to its broker.
    pub fn is_jail(&self) -> bool {
        self.is_jailed && self.runner.is_some()
    }

    /// [`Runner::run_to_ocall`], which ends the process if the enclave stops. Not for a broker.
    pub fn run_to_ocall(
        &self,
        thread: &Arc<HostThread>,
        buffer: &OcallBuffer,
        before_resume: &dyn Fn(&OcallBuffer),
    ) {
        let runner = self.runner.as_ref().expect("this process has the enclave");
        match runner.run_to_ocall(Caller {
            thread,
            buffer,
            counters: &self.counters,
            before_resume,
        }) {
            Ok(()) => {}
            Err(Stopped::Failure(message)) => abort::end_process(self, RATEL_FAILED, &message),
            Err(Stopped::Violation(message)) => abort::stop_for_violation(self, &message),
        }
    }
}
