//! The untrusted runtime: it builds the enclave, runs its threads, serves its OCALLs and relays
//! signals to it. All `unsafe` code is in [`os`].
#![deny(unsafe_code)]

mod children;
mod clocks;
mod construct;
mod descriptors;
mod ending;
mod exitless;
mod guard;
#[cfg(feature = "test-hooks")]
mod hostile;
pub mod image;
mod inherit;
mod inside;
mod jail;
mod lending;
mod messages;
mod ocalls;
#[allow(unsafe_code)]
mod os;
pub mod policy;
pub mod profile;
mod quoting;
mod services;
mod signed;
mod streams;
pub mod symbols;
mod tcs_pool;
mod threads;
mod unwinding;
mod views;
pub mod watch;

pub use os::mapped::map_file;
pub use os::process::{fork, kill};
pub use os::relay::die_of;
pub use quoting::finding as quoting_finding;
pub use signed::Surroundings;

use descriptors::Hidden;
use ending::Counters;
use guard::Guard;
use image::Image;
use inside::Inside;
use jail::Broker;
use os::{area::Area, relay, window::Window};
use policy::{Denials, Enforcer, Orders, ledger::Ledger};
use profile::Rings;
use ratel_abi::messages::{FirstProcess, Start, encode};
use ratel_abi::ocall::area;
use ratel_driver::{Confinement, Platform};
use signed::{PrivateFiles, Run};
use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use watch::Watcher;

/// What to run, and what to say about it. None of this is measured.
pub struct Launch {
    /// As `execve` would be given it.
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub strace: bool,
    pub confine: bool,
    pub jail: bool,
    /// It has no effect with `confine` or `jail`.
    pub exitless: bool,
    pub stats: Option<PathBuf>,
    /// Absolute.
    pub log_directory: Option<PathBuf>,
    /// Absolute: a socket to ask for quotes, in place of the platform's usual source.
    pub aesmd: Option<PathBuf>,
    /// For a signed image.
    pub surroundings: Surroundings,
    /// The socket of `ratel init`.
    pub watch: Option<PathBuf>,
    /// In place of this process's own.
    pub environment: Option<Vec<OsString>>,
    pub orders: Orders,
    pub backtrace: bool,
    pub profile: Option<Rings>,
    /// Whether the profile is to hear of the paths that are used.
    pub profiles_paths: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {what}: {cause}\n  help: {help}")]
    Failed { what: String, cause: io::Error, help: &'static str },
    #[error(transparent)]
    Unavailable(#[from] ratel_driver::Unavailable),
}

fn failed(what: impl Into<String>, help: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Failed { what: what.into(), cause, help }
}

const SPACE: &str =
    "try a smaller --size, lift `ulimit -v`, and set vm.overcommit_memory to 0 or 1";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

fn errno<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

/// The part of the host that a forked child keeps.
struct Lineage {
    platform: Platform,
    confinement: Option<Confinement>,
    image: Image,
    window: Window,
    views: views::Table,
    hidden: &'static Hidden,
    /// Where nothing keeps the enclave from the host's memory, it would guard nothing.
    guard: Option<Guard>,
    is_jailed: bool,
    is_traced: bool,
    /// How many threads of a process may have a helper for exitless calls at once.
    most_helpers: usize,
    aesmd: Option<PathBuf>,
    surroundings: Surroundings,
    private_files: Option<PrivateFiles>,
    /// For a signed image.
    run: Option<Run>,
    watcher: Option<Watcher>,
    enforcer: Option<Enforcer>,
    rings: Option<Rings>,
    profiles_paths: bool,
}

impl Lineage {
    fn ledger(&self) -> Option<&Ledger> {
        self.enforcer.as_ref()?.ledger.as_ref()
    }

    /// As this process ends.
    fn tidy_up(&self) {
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
struct Host {
    lineage: &'static Lineage,
    role: Role,
    threads: threads::Table,
    helpers: exitless::Helpers,
    counters: Counters,
    denials: Denials,
    modules: unwinding::Modules,
    /// On the profiler's clock.
    born: u64,
}

enum Role {
    /// The process both runs the enclave and serves it.
    Whole(Inside),
    Jail(Inside),
    Broker(Broker),
}

impl Deref for Host {
    type Target = Lineage;

    fn deref(&self) -> &Lineage {
        self.lineage
    }
}

impl Host {
    fn new(lineage: &'static Lineage, role: Role, born: u64) -> &'static Self {
        let (threads, helpers, counters, denials, modules) = Default::default();
        Box::leak(Box::new(Self {
            lineage,
            role,
            threads,
            helpers,
            counters,
            denials,
            modules,
            born,
        }))
    }

    /// Gives this process an enclave, and the calling thread the first area. `first` is `None` in
    /// a child.
    fn begin(
        lineage: &'static Lineage,
        first: Option<FirstProcess>,
    ) -> Result<(&'static Self, Area), Error> {
        let start = Start { pid: std::process::id() as i32, first };
        let born = profile::recorder::now(lineage);
        let (role, area) = if lineage.is_jailed {
            jail::begin(lineage, &start)?
        } else {
            let inside = Inside::build(lineage, start.first.is_none())?;
            let mut area = Area::new()
                .and_then(|area| area.open_to(inside.enclave.thread_key()))
                .map_err(failed("reserve a parameter buffer", SPACE))?;
            leave_start_message(&mut area, &start);
            (Role::Whole(inside), area)
        };
        relay::attach(&area);
        if let Some(first) = &start.first {
            relay::catch_fatal_signals(&lineage.platform, first.ignored_signals)
                .map_err(failed("install signal handlers", "see `ratel info`"))?;
        }
        if let Role::Broker(broker) = &role {
            broker.watch_jail(lineage.hidden).map_err(failed("watch the jail", jail::HELP))?;
        }
        let host = Self::new(lineage, role, born);
        policy::services::note_start(host);
        Ok((host, area))
    }

    /// A broker has none.
    fn inside(&self) -> io::Result<&Inside> {
        match &self.role {
            Role::Whole(inside) | Role::Jail(inside) => Ok(inside),
            Role::Broker(_) => errno(libc::EINVAL),
        }
    }
}

fn leave_start_message(area: &mut Area, start: &Start) {
    let message = encode(start);
    area.call_buffer()[..message.len()].copy_from_slice(&message);
    area.set(area::RESULT, message.len() as u64);
    area.set(area::BLOCKED, start.first.as_ref().map_or(u64::MAX, |first| first.blocked_signals));
}

/// Runs the program in place of this process: it inherits the environment, descriptors and signal
/// state, and its end is the process's. Returns only if the enclave cannot be started.
pub fn run(platform: &Platform, image: Image, mut launch: Launch) -> Result<Infallible, Error> {
    let confine = || {
        #[cfg(feature = "test-hooks")]
        if hostile::does("without-keys") {
            return Ok(Confinement::without_keys());
        }
        Confinement::new(platform)
    };
    let confinement = launch.confine.then(confine).transpose()?;
    let inherited = policy::clean(&mut launch).and_then(|()| descriptors::open_now());
    let inherited = inherited.map_err(failed("list the open descriptors", "mount /proc"))?;
    let hidden = Hidden::reserve(!image.catalog.is_empty())
        .map_err(failed("reserve descriptors for Ratel", "raise `ulimit -n`"))?;
    let hidden: &Hidden = Box::leak(Box::new(hidden));
    if let Some(path) = &launch.stats {
        let what = format!("write statistics to {}", path.display());
        let [file] = (hidden.open(|| Ok([File::create(path)?])))
            .map_err(failed(what, "choose another file for --stats"))?;
        *lock(&ending::ENDING) = Some(file.into());
    }
    let (is_jailed, is_guarded) = (launch.jail, launch.jail || launch.confine);
    let has_helpers = launch.exitless && !is_guarded && launch.watch.is_none();
    let most_helpers = if has_helpers { exitless::most_helpers() } else { 0 };
    let (aesmd, surroundings) = (launch.aesmd.clone(), launch.surroundings.clone());
    let run = (surroundings.is_signed.then(|| Run::begin(hidden)).transpose())
        .map_err(failed("connect the run's processes", "raise `ulimit -n`, and mount /proc"))?;
    let is_for_init = launch.environment.is_some();
    let watcher =
        launch.watch.as_ref().map(|it| Watcher::connect(hidden, it, is_for_init)).transpose();
    let watcher = watcher.map_err(failed("reach `ratel init`", "set TMPDIR to a shorter path"))?;
    let folders = Some(surroundings.private_folders).filter(|count| *count > 0);
    let private_files = (folders.map(|count| PrivateFiles::create(hidden, count)).transpose())
        .map_err(failed("make a directory for private files", "set TMPDIR to a writable one"))?;
    let enforcer = Enforcer::begin(&launch, hidden, private_files.as_ref().map(|it| &*it.path));
    let enforcer =
        enforcer.inspect_err(|_| private_files.iter().for_each(|it| it.let_go(hidden)))?;
    let (rings, profiles_paths) = (launch.profile, launch.profiles_paths);
    let first = inherit::first_process(launch, inherited, hidden.limit(), private_files.as_ref());

    let window = Window::reserve(image.config.enclave_size, confinement)
        .map_err(failed("reserve address space for the enclave's shared memory", SPACE))?;
    let lineage = Box::leak(Box::new(Lineage {
        platform: platform.clone(),
        confinement,
        image,
        window,
        views: views::Table::default(),
        hidden,
        guard: is_guarded.then(|| Guard::new(hidden)),
        is_jailed,
        is_traced: first.settings.trace_calls,
        most_helpers,
        aesmd,
        surroundings,
        private_files,
        run,
        watcher,
        enforcer,
        rings,
        profiles_paths,
    }));
    let (host, area) = Host::begin(lineage, Some(first)).inspect_err(|_| lineage.tidy_up())?;
    threads::run_first(host, area)
}
