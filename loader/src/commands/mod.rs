//! The command line, with one module for each command, and what several commands share.

mod check;
pub mod cli;
mod client_kit;
mod connect;
mod container_init;
mod crypt;
mod forward_signals;
mod info;
mod init;
mod keyserver;
mod manuals;
mod measure;
mod policy;
mod profile;
mod report;
mod run;
mod scan;
mod self_test;
mod sign;
mod syscalls;
mod verify;
mod watching;

use crate::util::failure::Failure;
use cli::Command;
use std::io::{self, Write};

pub fn execute(command: Command) -> Result<u8, Failure> {
    match command {
        Command::Run(options) => match container_init::serve_as_init()? {
            Some(status) => Ok(status),
            None => {
                run::in_container(*options, |options| match run::prepare(options)?.start()? {})
            }
        },
        Command::Profile { profile, run } => {
            run::in_container(*run, |run| profile::run(&profile, run))
        }
        Command::Report(options) => report::run(&options),
        Command::Init(options) => init::run(&options),
        Command::Sign(options) => sign::run(&options),
        Command::Measure(options) => measure::run(&options),
        Command::Check(options) => check::run(&options),
        Command::Crypt(action) => crypt::run(&action),
        Command::Keyserver(options) => keyserver::run(&options),
        Command::Policy(action) => policy::run(&action),
        Command::Scan { files, json } => scan::run(&files, json),
        Command::Verify(options) => verify::run(&options),
        Command::Connect(options) => connect::run(options),
        Command::ClientKit { directory } => print(&client_kit::write(&directory)?),
        Command::Info { json, self_test: false, .. } => print(&info::report(json, None)),
        Command::Info { json, backend, aesmd, .. } => {
            let results = self_test::run(backend.unwrap_or_else(run::default_backend), aesmd)?;
            print(&info::report(json, Some(&results))).map(|_| u8::from(!results.have_passed()))
        }
        Command::SelfTestProgram => self_test::program::run(),
        Command::Syscalls { json: true, .. } => print(&syscalls::json()),
        Command::Syscalls { markdown: true, .. } => print(&syscalls::page()),
        Command::Syscalls { .. } => print(&syscalls::table()),
        Command::Completions { shell } => print(&manuals::completions(shell)),
        Command::ManPages { directory } => manuals::write_pages(&directory).map(|()| 0),
        Command::Show(text) => print(&text),
    }
}

/// Returns the exit status.
pub fn print(report: &str) -> Result<u8, Failure> {
    writeln!(io::stdout(), "{}", report.trim_end()).map(|()| 0).map_err(cannot_print)
}

fn cannot_print(error: io::Error) -> Failure {
    Failure::plain(format_args!("cannot write to stdout: {error}"))
}
