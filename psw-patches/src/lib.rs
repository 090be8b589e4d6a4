//! The untrusted runtime: it builds the enclave, runs its threads, serves its OCALLs and relays
//! signals to it. All `unsafe` code is in [`os`].
#![deny(unsafe_code)]

mod children;
mod construct;
mod descriptors;
mod ending;
#[cfg(feature = "test-hooks")]
mod hostile;
pub mod image;
mod inherit;
mod lending;
mod ocalls;
#[allow(unsafe_code)]
mod os;
mod symbols;
mod tcs_pool;
mod threads;
mod views;

use descriptors::Hidden;
use ending::Counters;
use image::Image;
use os::{area::Area, relay, window::Window};
use ratel_driver::{Enclave, Platform};
use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use tcs_pool::TcsPool;

/// What to run, and what to say about it. None of this is measured.
pub struct Launch {
    /// As `execve` would be given it.
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub strace: bool,
    pub confine: bool,
    pub jail: bool,
    pub stats: Option<PathBuf>,
    /// Absolute.
    pub log_directory: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {what}: {cause}\n  help: {help}")]
pub struct Error {
    what: String,
    cause: io::Error,
    help: &'static str,
}

fn failed(what: impl Into<String>, help: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { what: what.into(), cause, help }
}

const SPACE: &str = "lift `ulimit -v`, and set vm.overcommit_memory to 0 or 1";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

/// The part of the host that a forked child keeps.
struct Lineage {
    platform: Platform,
    image: Image,
    window: Window,
    views: views::Table,
    hidden: Hidden,
    is_traced: bool,
}

/// What all host threads share. It lasts as long as the process.
struct Host {
    lineage: &'static Lineage,
    enclave: Enclave,
    tcs_pool: TcsPool,
    threads: threads::Table,
    counters: Counters,
}

impl Deref for Host {
    type Target = Lineage;

    fn deref(&self) -> &Lineage {
        self.lineage
    }
}

fn build(platform: &Platform, image: &Image, hidden: &Hidden) -> Result<(Enclave, Area), Error> {
    let enclave = construct::enclave(platform, image, hidden).map_err(failed(
        "build the enclave",
        "try a smaller --size, lift `ulimit -v`, and see `ratel info`",
    ))?;
    Ok((enclave, Area::new().map_err(failed("reserve a parameter buffer", SPACE))?))
}

impl Host {
    fn new(lineage: &'static Lineage, enclave: Enclave) -> &'static Self {
        let tcs_pool = TcsPool::new(&lineage.image.config);
        let (threads, counters) = Default::default();
        Box::leak(Box::new(Self { lineage, enclave, tcs_pool, threads, counters }))
    }
}

/// Runs the program in place of this process: it inherits the environment, descriptors and signal
/// state, and its end is the process's. Returns only if the enclave cannot be started.
pub fn run(platform: &Platform, image: Image, launch: Launch) -> Result<Infallible, Error> {
    if launch.confine || launch.jail {
        let help = "leave out --confine and --jail";
        return Err(failed("confine the enclave", help)(io::ErrorKind::Unsupported.into()));
    }
    let inherited =
        descriptors::open_now().map_err(failed("list the open descriptors", "mount /proc"))?;
    let hidden =
        Hidden::reserve().map_err(failed("reserve descriptors for Ratel", "raise `ulimit -n`"))?;
    if let Some(path) = &launch.stats {
        let what = format!("write statistics to {}", path.display());
        let [file] = (hidden.open(|| Ok([File::create(path)?])))
            .map_err(failed(what, "choose another file for --stats"))?;
        *lock(&ending::ENDING) = Some(file.into());
    }
    let first = inherit::first_process(launch, inherited, hidden.limit());

    let (enclave, area) = build(platform, &image, &hidden)?;
    let window = Window::reserve(image.config.enclave_size)
        .map_err(failed("reserve address space for shared memory", SPACE))?;
    let lineage = Box::leak(Box::new(Lineage {
        platform: platform.clone(),
        image,
        window,
        views: views::Table::default(),
        hidden,
        is_traced: first.settings.trace_calls,
    }));

    relay::attach(&area, first.blocked_signals);
    relay::catch_fatal_signals(platform, first.ignored_signals)
        .map_err(failed("install signal handlers", "see `ratel info`"))?;
    threads::run_first(Host::new(lineage, enclave), area, first)
}
