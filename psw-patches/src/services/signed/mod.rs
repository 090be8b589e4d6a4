//! What the host does only for a signed image.

mod cgroups;
mod denials;
mod private;
mod run;

pub use private::PrivateFiles;
pub use run::Run;

use super::Context;
use crate::os::{errno, mapped};
use ratel_abi::ocall::{CgroupLimits, Denied, FetchKeys, ReadCatalog, area, denial};

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};

use std::path::PathBuf;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);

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
    /// `HOST:PORT`
    pub key_server: Option<String>,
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

pub fn fetch_keys(cx: &mut Context, FetchKeys { length }: FetchKeys) -> io::Result<u64> {
    let Context { host, buffer, .. } = cx;
    let Some(address) = &host.image_settings.key_server else { return errno(libc::EINVAL) };
    let request = buffer.read_service(length)?;
    let reply = host.hidden.with_limit_raised(|| exchange(address, &request)).or_else(|error| {
        host.hidden.say(&format!(
            "cannot ask the key server at {}: {error}\n\
             help: start `ratel keyserver` there, or give another address with --key-server",
            address.escape_debug()
        ));
        errno(libc::EIO)
    })?;
    buffer.leave(&reply);
    Ok(reply.len() as u64)
}

fn exchange(address: &str, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = errno(libc::EADDRNOTAVAIL);
    for candidate in address.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&candidate, TIMEOUT));
    }
    let (mut stream, mut reply) = (stream?, Vec::new());
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(request)?;
    stream.shutdown(Shutdown::Write)?;
    match stream.take(area::SERVICE_SIZE).read_to_end(&mut reply)? {
        0 => Err(io::Error::other("it gave no answer")),
        _ => Ok(reply),
    }
}
