//! The `ratel` command: it parses options, then lays out, measures and signs an enclave and hands
//! it to the untrusted runtime.
#![forbid(unsafe_code)]

mod attestation;
mod auditor;
mod certificate;
mod choices;
mod cli;
mod clients;
mod code;
mod commands;
mod comparison;
mod confinement;
mod elf;
mod enclave;
mod evidence;
mod failure;
mod file_kinds;
mod first_process;
mod image_file;
mod key_file;
mod layout;
mod linking;
mod lookup;
mod manifest;
mod monitors;
mod own_keys;
mod parts;
mod passing_on;
mod policy_file;
mod profiler_flags;
mod root;
mod scan;
mod settings_file;
mod signature_cache;
mod signing;
mod size;
mod stock;
mod trail;
mod translator_options;
mod upgrade;
mod watching;
mod whole_files;

use cli::Command;
use failure::Failure;
use std::ffi::OsString;

/// Returns the exit status, unless a program was started.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    cli::parse(arguments).and_then(execute).unwrap_or_else(Failure::report)
}

fn execute(command: Command) -> Result<u8, Failure> {
    match command {
        Command::Run(options) => match first_process::serve_as_init()? {
            Some(status) => Ok(status),
            None => match commands::run::prepare(*options)?.start()? {},
        },
        Command::Profile { profile, run } => commands::profile::run(&profile, *run),
        Command::Report(options) => commands::report::run(&options),
        Command::Init(options) => commands::init::run(&options),
        Command::Sign(options) => commands::sign::run(&options),
        Command::Measure(options) => commands::measure::run(&options),
        Command::Check(options) => commands::check::run(&options),
        Command::Crypt(action) => commands::crypt::run(&action),
        Command::Keyserver(options) => commands::keyserver::run(&options),
        Command::Policy(action) => commands::policy::run(&action),
        Command::Scan { files, json } => commands::scan::run(&files, json),
        Command::Verify(options) => commands::verify::run(&options),
        Command::ClientKit { directory } => {
            commands::print(&commands::client_kit::write(&directory)?)
        }
        Command::Info { json } => commands::print(&commands::info::report(json)),
        Command::Syscalls { json: true, .. } => commands::print(&commands::syscalls::json()),
        Command::Syscalls { markdown: true, .. } => commands::print(&commands::syscalls::page()),
        Command::Syscalls { .. } => commands::print(&commands::syscalls::table()),
        Command::Completions { shell } => commands::print(&commands::manuals::completions(shell)),
        Command::ManPages { directory } => commands::manuals::write_pages(&directory).map(|()| 0),
        Command::Show(text) => commands::print(&text),
    }
}
