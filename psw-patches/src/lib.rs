//! The untrusted runtime: it builds the enclave, runs its threads, serves its OCALLs and relays
//! signals to it. All `unsafe` code is in [`os`].
#![deny(unsafe_code)]

mod construct;
mod descriptors;
mod ending;
#[cfg(feature = "test-hooks")]
mod hostile;
pub mod image;
mod inherit;
mod ocalls;
#[allow(unsafe_code)]
mod os;
mod tcs_pool;
mod threads;
mod views;

use descriptors::Hidden;
use ending::Counters;
use image::Image;
use os::{area::Area, relay, window::Window};
use ratel_abi::config::Config;
use ratel_abi::messages;
use ratel_driver::{Enclave, Platform};
use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use tcs_pool::TcsPool;

/// What to run, and what to say about it. None of this is measured.
pub struct Launch {
    /// As `execve` would be given it.
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub strace: bool,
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

/// What all host threads share. It lasts as long as the process.
struct Host {
    platform: Platform,
    enclave: Enclave,
    config: Config,
    mrenclave: [u8; 32],
    window: Window,
    tcs_pool: TcsPool,
    threads: threads::Table,
    views: views::Table,
    hidden: Hidden,
    stats: Option<File>,
    counters: Counters,
}

/// Runs the program in place of this process: it inherits the environment, descriptors and signal
/// state, and its end is the process's. Returns only if the enclave cannot be started.
pub fn run(platform: &Platform, image: Image, launch: Launch) -> Result<Infallible, Error> {
    let inherited =
        descriptors::open_now().map_err(failed("list the open descriptors", "mount /proc"))?;
    let hidden =
        Hidden::reserve().map_err(failed("reserve descriptors for Ratel", "raise `ulimit -n`"))?;
    let stats = launch.stats.as_ref().map(|path| {
        let what = format!("write statistics to {}", path.display());
        File::create(path)
            .and_then(|file| hidden.hide(file))
            .map_err(failed(what, "choose another file for --stats"))
    });
    let stats = stats.transpose()?;
    let start = inherit::start_message(launch, inherited, hidden.limit());

    const SPACE: &str = "lift `ulimit -v`, and set vm.overcommit_memory to 0 or 1";
    let enclave = construct::enclave(platform, &image, &hidden).map_err(failed(
        "build the enclave",
        "try a smaller --size, lift `ulimit -v`, and see `ratel info`",
    ))?;
    let window = Window::reserve(image.config.enclave_size)
        .map_err(failed("reserve address space for shared memory", SPACE))?;
    let area = Area::new().map_err(failed("reserve a parameter buffer", SPACE))?;
    let host = Box::leak(Box::new(Host {
        platform: platform.clone(),
        enclave,
        config: image.config,
        mrenclave: image.sigstruct.enclavehash,
        window,
        tcs_pool: TcsPool::new(&image.config),
        threads: threads::Table::default(),
        views: views::Table::default(),
        hidden,
        stats,
        counters: Counters::default(),
    }));
    drop(image);

    relay::attach(&area, start.blocked_signals);
    relay::catch_fatal_signals(platform, start.ignored_signals)
        .map_err(failed("install signal handlers", "see `ratel info`"))?;
    threads::run_first(host, area, &messages::encode(&start))
}
