//! `ratel profile`: the run is a child, and this process collects its records.

mod entries;

use super::run::{self, Prepared};
use crate::commands::cli::RunOptions;
use crate::commands::forward_signals::{SignalForwarder, shell_status};
use crate::keys::signing;
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{self, Destination, cannot_write};
use clap::Args;
use ratel_driver::Backend;
use ratel_profiler::collect::{self, Interface, RunInfo};
use ratel_profiler::database;
use rustix::process::{Pid, WaitOptions, wait};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;

pub const USUAL_NAME: &str = "ratel-profile.db";

#[derive(Args)]
#[group(id = "recording")]
pub struct Options {
    /// Where the profile goes. An earlier one there is replaced
    #[arg(short = 'o', value_name = "FILE", default_value = USUAL_NAME)]
    file: PathBuf,
    /// Also measure the pages that are touched in each 100 ms
    #[arg(long)]
    working_set: bool,
}

pub fn run(options: &Options, run: RunOptions) -> Result<u8, Failure> {
    let path = &options.file;
    let file = file_for(path)?;
    let mut prepared = run::prepare(run)?;
    if options.working_set && prepared.platform.backend == Backend::Sgx {
        return Err(Failure::new(
            "the kernel does not show which pages of the EPC are touched",
            "add --backend sim: the program touches the same pages there",
        ));
    }
    prepared.launch.totals = run::totals()?;
    let facts = facts(options, &prepared);
    let cannot_start = |error| {
        Failure::new(
            format_args!("cannot start the profiler: {error}"),
            "raise `ulimit -u` and `ulimit -v`",
        )
    };
    let (rings, child) = ratel_host::profile::split().map_err(cannot_start)?;
    let Some(child) = child else {
        (prepared.launch.profile, prepared.launch.profiles_paths) =
            (Some(rings), facts.interface.has_paths());
        match prepared.start()? {}
    };
    let forwarder = SignalForwarder::catch().map_err(cannot_start)?;
    // With a handler, a write beyond `ulimit -f` fails, and does not end this process.
    signal_hook::flag::register(libc::SIGXFSZ, Arc::default()).map_err(cannot_start)?;
    let (status, lost) = collect::collect(&file, rings, facts, || supervise(child, forwarder));
    let lost = lost.map_err(|error| {
        Failure::new(
            format_args!("cannot write {}: {error}", path.display()),
            "choose a place that has room, and check `ulimit -f`; a call takes up to 130 bytes",
        )
    })?;
    if let Some(lost @ 1..) = lost {
        say(format_args!(
            "warning: {lost} events were lost, since the collector could not keep up"
        ));
    }
    if lost.is_some() {
        say(format_args!("wrote {0}. Now run: ratel report {0}", path.display()));
    }
    let status = ExitStatus::from_raw(status);
    status.signal().inspect(|_| ratel_host::die_as(status.into_raw()));
    Ok(shell_status(status))
}

/// At the end of any links. A database cannot go to a stream.
fn file_for(path: &Path) -> Result<PathBuf, Failure> {
    let is_other = path.metadata().is_ok_and(|found| found.len() > 0 || !found.is_file())
        && !database::is_profile(path);
    match Destination::of(path).map_err(cannot_write(path))? {
        Destination::File(file) if !is_other => match database::is_being_written(&file) {
            true => Err(Failure::new(
                format_args!("another run is writing {}", path.display()),
                "give -o another name",
            )),
            false => whole_files::check_output(path, true).map(|()| file),
        },
        _ => Err(Failure::new(
            format_args!("{} is there already, and is no profile", path.display()),
            "Ratel will not replace it: give -o another name",
        )),
    }
}

fn facts(options: &Options, prepared: &Prepared) -> RunInfo {
    let Prepared { platform, image, launch, .. } = prepared;
    let (base, is_debug) =
        (&launch.image_settings.base_directory, signing::is_debug(&image.sigstruct));
    let words = Vec::from_iter(launch.arguments.iter().map(|word| word.to_string_lossy()));
    let is_jailed =
        launch.jail || launch.policy_options.policies().any(|policy| policy.process.jail);
    RunInfo {
        command: shlex::try_join(words.iter().map(|word| &word[..]))
            .expect("an argument has no NUL"),
        is_on_hardware: platform.backend == Backend::Sgx,
        sgx: image.config.sgx_version,
        is_debug,
        allows_exitless: launch.exitless && !is_jailed && !launch.confine,
        enclave_size: image.config.enclave_size,
        measures_working_set: options.working_set,
        base_directory: base.clone(),
        interface: Interface::new(&launch.policy_options, entries::of(prepared), is_debug),
        totals: launch.totals,
        start: ratel_host::profile::now(),
    }
}

/// Until every process has ended, or a signal comes after the first has. Gives that one's wait status.
fn supervise(child: Pid, mut forwarder: SignalForwarder) -> i32 {
    let status = forwarder.reap_until(child);
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) if forwarder.wait(None).iter().all(|signal| *signal == libc::SIGWINCH) => {}
            _ => return status,
        }
    }
}
