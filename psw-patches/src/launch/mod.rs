//! Starts and ends the run's processes and threads. Each thread takes its OCALLs from here down
//! through the sandbox to the services.

mod batches;
mod coordinator;
mod dispatch;
mod exit;
mod exitless;
mod first_process;
mod fork;
mod inherit;
mod process;
mod threads;
mod vfork;

pub use first_process::run;

use crate::enclave::counters::Totals;
use crate::enclave::profile::Rings;
use crate::sandbox::policy::PolicyOptions;
use crate::services::{cores, signed::ImageSettings};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

/// What to run, and what to say about it. None of this is measured.
pub struct Launch {
    /// As `execve` would be given it.
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub strace: bool,
    pub confine: bool,
    pub jail: bool,
    /// Whether there are batches, and helpers unless `confine` or `jail` is set.
    pub exitless: bool,
    pub stats: Option<PathBuf>,
    pub totals: Totals,
    /// Absolute.
    pub log_directory: Option<PathBuf>,
    /// Absolute: a socket to ask for quotes, in place of the platform's usual source.
    pub aesmd: Option<PathBuf>,
    /// For a signed image.
    pub image_settings: ImageSettings,
    /// The socket of `ratel init`.
    pub watch: Option<PathBuf>,
    /// The directories that it is going to make encrypted or private.
    pub watched_volumes: Vec<PathBuf>,
    /// A FIFO that `ratel init` holds open, if the run must not outlive it.
    pub watcher_pipe: Option<PathBuf>,
    /// In place of this process's own.
    pub environment: Option<Vec<OsString>>,
    pub policy_options: PolicyOptions,
    pub backtrace: bool,
    /// The socket of its helper process.
    pub debugger: Option<OwnedFd>,
    pub cores: cores::Destination,
    pub profile: Option<Rings>,
    /// Whether the profile is to hear of the paths that are used.
    pub profiles_paths: bool,
}
