//! What the host does only for a signed image.

pub mod cgroups;
mod denials;
mod private;
mod run;

pub use private::PrivateFiles;
pub use run::Run;

use crate::os::{area::Area, mapped, steps};
use crate::{Host, Lineage, errno, policy};
use ratel_abi::ocall::{area, denial, step};
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;
use zerocopy::FromBytes;

const PATIENCE: Duration = Duration::from_secs(60);

/// What an image leaves to the host.
#[derive(Clone, Default)]
pub struct Surroundings {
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

/// Links may lead to the root, which is the first `root_length` bytes, but not on from there.
pub fn open(path: &[u8], root_length: usize, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let flags = if flags.contains(OFlags::PATH) { flags } else { flags | OFlags::NOCTTY };
    Ok(match path.split_at_checked(root_length) {
        None => return errno(libc::EINVAL),
        Some(([], [])) => rustix::fs::memfd_create("ratel", MemfdFlags::CLOEXEC)?,
        Some(([], _)) => rustix::fs::open(path, flags, mode)?,
        Some((root, rest)) => {
            let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let limits = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            rustix::fs::openat2(root, [b".", rest].concat(), flags, mode, limits)?
        }
    })
}

pub fn leave_catalog(host: &Lineage, area: &mut Area, offset: u64, size: u64) -> io::Result<()> {
    let part = host.image.catalog.get(offset as usize..offset.saturating_add(size) as usize);
    let Some(part) = part else { return errno(libc::EINVAL) };
    mapped::copy(part, area.service(size)?)
}

pub fn do_steps(host: &Host, area: &mut Area, fd: RawFd, count: u64) -> io::Result<()> {
    let moved = |list: &[[u64; 3]]| {
        list.iter()
            .filter(|it| matches!(it[0], step::READ | step::WRITE))
            .map(|it| it[2])
            .fold(0, u64::saturating_add)
    };
    let (list, mut bytes) = area.service(area::SERVICE_SIZE)?.split_at_mut(step::BYTES);
    let Ok((list, _)) = <[[u64; 3]]>::ref_from_prefix_with_elems(list, count as usize) else {
        return errno(libc::EINVAL);
    };
    // The enclave could change the list meanwhile.
    let list = Vec::from(list);
    for &[kind, offset, length] in &list {
        let mut take = || bytes.split_off_mut(..length as usize).map_or(errno(libc::EINVAL), Ok);
        match kind {
            step::READ => steps::read(fd, offset, take()?),
            step::WRITE => policy::services::charge(host, length)
                .and_then(|()| steps::write(fd, offset, take()?)),
            step::TRUNCATE => steps::truncate(fd, offset),
            step::LOCK_SHARED => steps::lock(fd, libc::F_RDLCK, offset, length),
            step::LOCK_EXCLUSIVE => steps::lock(fd, libc::F_WRLCK, offset, length),
            step::UNLOCK => steps::lock(fd, libc::F_UNLCK, offset, length),
            _ => errno(libc::EINVAL),
        }?;
    }
    area.set(area::COPIED, moved(&list));
    Ok(())
}

pub fn explain_denial(host: &Lineage, area: &mut Area, args: [u64; 3]) -> io::Result<u64> {
    let [length, directory_length, kind] = args;
    if kind == denial::UNNAMED {
        host.run.as_ref().inspect(|run| run.note_denial());
        return Ok(0);
    }
    let path = area.service(length)?.to_vec();
    let relative =
        path.get(directory_length.saturating_add(1) as usize..).filter(|_| directory_length != 0);
    Ok(denials::explain(host, &path, relative, kind).into())
}

pub fn leave_keys(host: &Lineage, area: &mut Area, length: u64) -> io::Result<u64> {
    let Some(address) = &host.surroundings.key_server else { return errno(libc::EINVAL) };
    let request = area.service(length)?.to_vec();
    let reply = host.hidden.lifted(|| exchange(address, &request)).or_else(|error| {
        host.hidden.say(&format!(
            "cannot ask the key server at {}: {error}\n\
             help: start `ratel keyserver` there, or give another address with --key-server",
            address.escape_debug()
        ));
        errno(libc::EIO)
    })?;
    area.leave(&reply);
    Ok(reply.len() as u64)
}

fn exchange(address: &str, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = errno(libc::EADDRNOTAVAIL);
    for candidate in address.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&candidate, PATIENCE));
    }
    let (mut stream, mut reply) = (stream?, Vec::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(request)?;
    stream.shutdown(Shutdown::Write)?;
    match stream.take(area::SERVICE_SIZE).read_to_end(&mut reply)? {
        0 => Err(io::Error::other("it gave no answer")),
        _ => Ok(reply),
    }
}
