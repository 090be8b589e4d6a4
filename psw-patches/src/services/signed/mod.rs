//! What the host does only for a signed image.

mod cgroups;
mod denials;
mod private;
mod run;

pub use private::PrivateFiles;
pub use run::Run;

use super::{Ocall, RunConfig};
use crate::os::{errno, mapped, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Op, area, denial};

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};

use std::path::PathBuf;
use std::time::Duration;
use zerocopy::IntoBytes;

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
    /// `HOST:PORT`
    pub key_server: Option<String>,
}

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, ref mut buffer, op, args: [first, second, third, ..], .. } = *ocall;
    match op {
        Op::ReadCatalog => leave_catalog(host, buffer, first, second).map(|()| 0),
        Op::Denied => explain_denial(host, buffer, [first, second, third]),
        Op::FetchKeys => leave_keys(host, buffer, first),
        Op::CgroupLimits => {
            buffer.leave(host.hidden.with_limit_raised(|| Ok(cgroups::limits()))?.as_bytes());
            Ok(0)
        }
        _ => errno(libc::EINVAL),
    }
}

fn leave_catalog(
    host: &RunConfig,
    buffer: &mut OcallBuffer,
    offset: u64,
    size: u64,
) -> io::Result<()> {
    let part = host.image.catalog.get(offset as usize..offset.saturating_add(size) as usize);
    let Some(part) = part else { return errno(libc::EINVAL) };
    mapped::copy(part, buffer.service(size)?)
}

fn explain_denial(host: &RunConfig, buffer: &mut OcallBuffer, args: [u64; 3]) -> io::Result<u64> {
    let [length, directory_length, kind] = args;
    if kind == denial::UNNAMED {
        host.run.as_ref().inspect(|run| run.note_denial());
        return Ok(0);
    }
    let path = buffer.service(length)?.to_vec();
    let relative =
        path.get(directory_length.saturating_add(1) as usize..).filter(|_| directory_length != 0);
    Ok(denials::explain(host, &path, relative, kind).into())
}

fn leave_keys(host: &RunConfig, buffer: &mut OcallBuffer, length: u64) -> io::Result<u64> {
    let Some(address) = &host.image_settings.key_server else { return errno(libc::EINVAL) };
    let request = buffer.service(length)?.to_vec();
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
