//! Why a run, or a child process, could not start.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {what}: {cause}\n  help: {help}")]
    Failed { what: String, cause: io::Error, help: &'static str },
    #[error(transparent)]
    Unavailable(#[from] ratel_driver::Unavailable),
}

pub fn failed(what: impl Into<String>, help: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Failed { what: what.into(), cause, help }
}

/// The help for a failure to reserve address space.
pub const SPACE: &str =
    "try a smaller --size, lift `ulimit -v`, and set vm.overcommit_memory to 0 or 1";
