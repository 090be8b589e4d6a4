//! What the host does only for a signed image.

mod cgroups;
mod denials;
pub mod key_server;
mod private;
mod run;

pub use private::PrivateFiles;
pub use run::Run;

use super::Context;
use crate::os::{errno, mapped};
use ratel_abi::ocall::{CgroupLimits, Denied, ReadCatalog, denial};
use std::io;
use std::path::PathBuf;

/// What an image leaves to the host.
#[derive(Clone, Default)]
pub struct ImageSettings {
    /// As opposed to a run with `--root`, which has a manifest too.
    pub is_signed: bool,
    /// Whether the enclave is to end before the program starts.
    pub only_checks_keys: bool,
    /// Absolute: where the manifest's relative paths start.
    pub base_directory: PathBuf,
    pub private_folders: u32,
    /// The run keeps a shared lock on each, so that no other migrates it meanwhile.
    pub format_1_directories: Vec<PathBuf>,
    /// Each is `HOST:PORT`.
    pub key_servers: Vec<String>,
    pub replica: Option<String>,
}

pub fn read_catalog(cx: &mut Context, ReadCatalog { offset, size }: ReadCatalog) -> io::Result<()> {
    let part = cx.host.image.catalog.get(offset as usize..).and_then(|rest| rest.get(..size));
    let Some(part) = part else { return errno(libc::EINVAL) };
    mapped::copy(part, cx.buffer.service(size as u64)?)
}

pub fn cgroup_limits(cx: &mut Context, request: CgroupLimits) -> io::Result<()> {
    cx.leave(request, cx.host.hidden.with_limit_raised(|| Ok(cgroups::limits()))?)
}

pub fn explain_denial(cx: &mut Context, request: Denied) -> io::Result<u64> {
    let Denied { path_length, home_length, denial } = request;
    if denial == denial::UNNAMED {
        cx.host.run.as_ref().inspect(|run| run.note_denial());
        return Ok(0);
    }
    let path = cx.buffer.read_service(path_length)?;
    let relative = path.get(home_length.saturating_add(1)..).filter(|_| home_length != 0);
    Ok(denials::explain(cx.host, &path, relative, denial).into())
}
