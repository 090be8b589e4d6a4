//! Runs a program under unpatched DynamoRIO with its default options, outside any enclave.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

const LIBRARY: &str = env!("DYNAMORIO_BASELINE");

fn main() -> ExitCode {
    let mut args = env::args_os().skip(1);
    let Some(program) = args.next() else {
        eprintln!("usage: dynamorio-baseline PROGRAM [ARGS...]");
        return ExitCode::from(125);
    };
    let Some(path) = find(&program) else {
        eprintln!("dynamorio-baseline: {}: not found", program.display());
        return ExitCode::from(127);
    };
    // The library is also an executable, which loads the program that this variable names.
    let error =
        Command::new(LIBRARY).arg0(program).args(args).env("DYNAMORIO_EXE_PATH", path).exec();
    eprintln!("dynamorio-baseline: cannot execute {LIBRARY}: {error}");
    ExitCode::from(126)
}

fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(PathBuf::from(program)).filter(|path| path.is_file());
    }
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())
}
