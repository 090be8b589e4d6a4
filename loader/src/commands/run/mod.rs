//! `ratel run`. The program inherits this process, so nothing here may change the environment or
//! a signal's state, or leave a descriptor open.

mod container;
mod debugging;
mod encrypted;
mod plain;
mod policies;
mod signed;

pub use container::{Inside, in_container};
pub use plain::default_size;
pub use policies::PolicyArgs;

use crate::commands::cli::RunOptions;
use crate::container::user;
use crate::image::image_file::Listed;
use crate::util::failure::{Failure, say};
use ratel_abi::config::Config;
use ratel_abi::manifest::Manifest;
use ratel_driver::{Backend, Platform};
use ratel_host::Totals;
use ratel_host::{Launch, User, image::Image};
use rustix::process::{Signal, set_parent_process_death_signal};
use std::convert::Infallible;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

const SIMULATOR_WARNING: &str = "warning: no SGX hardware, so using the simulator, which protects \
    nothing (RATEL_BACKEND=sim hides this line)";
const DEBUG_WARNING: &str = "warning: this is a debug enclave, which keeps no secret from the host \
    (RATEL_DEBUG_WARNING=off hides this line)";

/// A run that has passed every check.
pub struct Prepared {
    pub platform: Platform,
    pub image: Image,
    pub launch: Launch,
    pub entries: Vec<Listed>,
    pub manifest: Option<Manifest>,
    /// See [`user::take`].
    pub user: Option<(User, bool)>,
    /// Whether a parent of Ratel's keeps its files.
    pub dies_with_parent: bool,
    debugging: debugging::Debugging,
}

impl Prepared {
    pub fn start(mut self) -> Result<Infallible, Failure> {
        self.debugging.start(&mut self.launch)?;
        self.user.iter().try_for_each(|(it, is_real)| user::take(it, *is_real))?;
        // A change of user clears this.
        let _ = self.dies_with_parent.then(|| set_parent_process_death_signal(Some(Signal::KILL)));
        ratel_host::run(&self.platform, self.image, self.launch).map_err(Failure::plain)
    }
}

pub fn prepare(options: RunOptions) -> Result<Prepared, Failure> {
    if options.inside.is_none() && signed::names_an_image(&options)? {
        signed::prepare(options)
    } else {
        plain::prepare(options)
    }
}

/// A test build can ask for what an image refuses, to show that the enclave does so too.
fn insists() -> bool {
    cfg!(feature = "test-hooks")
        && env::var("RATEL_TEST_HOST").is_ok_and(|it| it.contains("insists"))
}

pub fn default_backend() -> Backend {
    if ratel_driver::hardware_present() { Backend::Sgx } else { Backend::Sim }
}

fn warn_of_debugging() {
    if env::var_os("RATEL_DEBUG_WARNING").is_none_or(|setting| setting != "off") {
        say(DEBUG_WARNING);
    }
}

/// What the options say of any run.
fn launch(options: &RunOptions) -> Result<Launch, Failure> {
    Ok(Launch {
        program: PathBuf::new(),
        arguments: options.arguments.clone(),
        strace: options.strace,
        confine: options.confine,
        jail: options.jail,
        exitless: !options.no_exitless,
        stats: absolute("--stats", options.stats.as_deref())?,
        totals: if options.stats.is_some() { totals()? } else { Totals::default() },
        log_directory: None,
        aesmd: absolute("--aesmd", options.aesmd.as_deref())?,
        image_settings: Default::default(),
        watch: None,
        watched_volumes: Vec::new(),
        watcher_pipe: None,
        environment: None,
        policy_options: Default::default(),
        backtrace: options.backtrace,
        debugger: None,
        cores: Default::default(),
        profile: None,
        profiles_paths: false,
    })
}

fn check_aex_notify(platform: &Platform, config: &Config) -> Result<(), Failure> {
    match config.has_aex_notify() && !platform.has_aex_notify {
        true => Err(Failure::new(
            "the enclave needs AEX-Notify, which this machine lacks",
            "update the CPU's microcode, or do without `aex_notify`; see `ratel info`",
        )),
        false => Ok(()),
    }
}

pub fn totals() -> Result<Totals, Failure> {
    Totals::counting().map_err(|error| {
        Failure::new(format_args!("cannot keep the run's counts: {error}"), "lift `ulimit -v`")
    })
}

/// The program may change the working directory.
fn absolute(option: &str, file: Option<&Path>) -> Result<Option<PathBuf>, Failure> {
    file.map(path::absolute).transpose().map_err(|error| {
        Failure::new(
            format_args!("cannot find the file of {option}: {error}"),
            format_args!("give {option} an absolute path"),
        )
    })
}

fn create_directory(directory: &Path) -> Result<PathBuf, Failure> {
    fs::create_dir_all(directory).and_then(|()| fs::canonicalize(directory)).map_err(|error| {
        Failure::new(
            format_args!("cannot create the directory {}: {error}", directory.display()),
            "choose another with -logdir or --output",
        )
    })
}
