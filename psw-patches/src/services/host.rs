//! The state from which OCALLs are served.

use super::profile::unwinding::Modules;
use super::shared_usage::SharedUsage;
use super::signed::{ImageSettings, PrivateFiles, Run};
use super::watch::Watcher;
use super::{abort, views};
use crate::enclave::Recipe;
use crate::enclave::counters::Counters;
use crate::enclave::image::Image;
use crate::enclave::profile::track::Recording;
use crate::enclave::runner::{Caller, Runner, Stopped};
use crate::enclave::threads::{self, HostThread};
use crate::os::descriptors::HiddenFds;
use crate::os::error::Error;
use crate::os::watcher_pipe::WatcherPipe;
use crate::os::{errno, ocall_buffer::OcallBuffer, public_window::PublicWindow};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_driver::{Confinement, Platform};
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

/// The part of the host that a forked child keeps.
pub struct RunConfig {
    pub platform: Platform,
    pub confinement: Option<Confinement>,
    pub image: Image,
    pub window: PublicWindow,
    pub views: views::Table,
    pub hidden: &'static HiddenFds,
    pub is_jailed: bool,
    pub is_traced: bool,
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
}

impl RunConfig {
    pub fn build_enclave(&self, is_child: bool) -> Result<Runner, Error> {
        let Self { platform, confinement, image, .. } = self;
        Runner::build(Recipe { platform, confinement: *confinement, image }, self.hidden, is_child)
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
        let (threads, counters, modules) = Default::default();
        Box::leak(Box::new(Self { run_config, runner, threads, counters, modules, start_time }))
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
        before_resume: fn(&HostThread, &OcallBuffer),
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
