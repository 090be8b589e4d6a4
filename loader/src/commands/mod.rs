//! One module for each command.

pub mod info;
pub mod run;
pub mod syscalls;

use crate::failure::Failure;
use std::io::{self, Write};

pub fn print(report: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{}", report.trim_end())
        .map_err(|error| Failure::plain(format_args!("cannot write to stdout: {error}")))
}
