//! One module for each command.

pub mod check;
pub mod client_kit;
pub mod crypt;
pub mod info;
pub mod init;
pub mod keyserver;
pub mod manuals;
pub mod measure;
pub mod policy;
pub mod profile;
pub mod report;
pub mod run;
pub mod scan;
pub mod sign;
pub mod syscalls;
pub mod verify;

use crate::failure::Failure;
use std::io::{self, Write};

/// Returns the exit status.
pub fn print(report: &str) -> Result<u8, Failure> {
    writeln!(io::stdout(), "{}", report.trim_end()).map(|()| 0).map_err(cannot_print)
}

fn cannot_print(error: io::Error) -> Failure {
    Failure::plain(format_args!("cannot write to stdout: {error}"))
}
