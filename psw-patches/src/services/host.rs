//! The state from which OCALLs are served.

use super::ledger::Ledger;
use super::profile::unwinding::Modules;
use super::signed::{PrivateFiles, Run, Surroundings};
use super::watch::Watcher;
use super::{abort, views};
use crate::enclave::Recipe;
use crate::enclave::counters::Counters;
use crate::enclave::image::Image;
use crate::enclave::profile::track::Recording;
use crate::enclave::runner::{Caller, Runner, Stopped};
use crate::enclave::threads::{self, HostThread};
use crate::os::descriptors::Hidden;
use crate::os::error::Error;
use crate::os::{area::Area, errno, window::Window};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_driver::{Confinement, Platform};
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

/// The part of the host that a forked child keeps.
pub struct Lineage {
    pub platform: Platform,
    pub confinement: Option<Confinement>,
    pub image: Image,
    pub window: Window,
    pub views: views::Table,
    pub hidden: &'static Hidden,
    pub is_jailed: bool,
    pub is_traced: bool,
    pub aesmd: Option<PathBuf>,
    pub surroundings: Surroundings,
    pub private_files: Option<PrivateFiles>,
    /// For a signed image.
    pub run: Option<Run>,
    pub watcher: Option<Watcher>,
    /// For a run whose policy sets limits, or keeps it from other processes.
    pub ledger: Option<&'static Ledger>,
    pub recording: Recording,
    pub profiles_paths: bool,
}

impl Lineage {
    pub fn build_enclave(&self, is_child: bool) -> Result<Runner, Error> {
        let Self { platform, confinement, image, .. } = self;
        Runner::build(Recipe { platform, confinement: *confinement, image }, self.hidden, is_child)
    }

    /// Counts bytes against the limit on writing, if they leave by other means than a forwarded call.
    pub fn charge(&self, bytes: u64) -> io::Result<()> {
        self.ledger.map_or(Ok(()), |ledger| ledger.charge(bytes, bytes).map(drop))
    }

    /// As this process ends.
    pub fn tidy_up(&self) {
        self.private_files.as_ref().inspect(|files| files.let_go(self.hidden));
        if let Some(run) = self.run.as_ref().filter(|run| run.is_first_process()) {
            let _ = self.hidden.lifted(|| {
                run.stderr.let_go();
                Ok(())
            });
        }
    }
}

/// What all host threads share. It lasts as long as the process.
pub struct Host {
    pub lineage: &'static Lineage,
    /// `None` in a broker, whose jail has the enclave.
    pub runner: Option<Runner>,
    pub threads: threads::Table,
    pub counters: Counters,
    pub modules: Modules,
    /// On the profiler's clock.
    pub born: u64,
}

impl Deref for Host {
    type Target = Lineage;

    fn deref(&self) -> &Lineage {
        self.lineage
    }
}

impl Host {
    pub fn new(lineage: &'static Lineage, runner: Option<Runner>, born: u64) -> &'static Self {
        let (threads, counters, modules) = Default::default();
        Box::leak(Box::new(Self { lineage, runner, threads, counters, modules, born }))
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
        area: &Area,
        before_resume: fn(&HostThread, &Area),
    ) {
        let runner = self.runner.as_ref().expect("this process has the enclave");
        match runner.run_to_ocall(Caller { thread, area, counters: &self.counters, before_resume })
        {
            Ok(()) => {}
            Err(Stopped::Failure(message)) => abort::end_process(self, RATEL_FAILED, &message),
            Err(Stopped::Violation(message)) => abort::stop_for_violation(self, &message),
        }
    }
}
