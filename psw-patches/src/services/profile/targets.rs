//! Names and numbers the files and sockets that the program's calls work on.

use crate::enclave::profile::{Event, Target};
use crate::os::{call, lock};
use crate::services::Context;
use ratel_abi::ocall::DescribeTarget;
use ratel_abi::profile::{self, target};
use rustix::fs::{FileType, fcntl_getfl, fstat};
use rustix::net::{SocketAddrAny, SocketAddrUnix, getpeername, getsockname};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

const MOST_KNOWN: usize = 50_000;
const LONGEST_NAME: usize = 2 * libc::PATH_MAX as usize;
const STANDARD: [&str; 3] = ["standard input", "standard output", "standard error"];

/// Those that the process has named, with their numbers.
#[derive(Default)]
pub struct Targets(Mutex<HashMap<Target, u32>>);

pub fn describe(cx: &mut Context, request: DescribeTarget) -> io::Result<()> {
    let (host, bytes) = (cx.host, cx.buffer.read_service(request.length.min(LONGEST_NAME))?);
    let is_programs = (libc::AT_FDCWD..host.hidden.limit()).contains(&request.fd);
    let rings = host.recording.rings.filter(|_| is_programs);
    let Some((rings, target)) = rings.and_then(|it| Some((it, target_of(request, bytes)?))) else {
        return cx.leave(request, profile::Target::default());
    };
    let (perf_map_of, mut known) = (perf_map_of(&target.name).unwrap_or(0), lock(&host.targets.0));
    if known.len() >= MOST_KNOWN {
        known.clear();
    }
    let number = *known.entry(target).or_insert_with_key(|target| {
        let number = rings.next_target();
        cx.thread.track.add(host.recording, |_| Event::Target(number, target.clone()));
        number
    });
    cx.leave(request, profile::Target { number, perf_map_of })
}

fn target_of(request: DescribeTarget, bytes: Vec<u8>) -> Option<Target> {
    let (DescribeTarget { fd, kind, mut flags, .. }, path) =
        (request, Path::new(OsStr::from_bytes(&bytes)));
    let (kind, name) = match kind {
        target::ADDRESS => ("socket", name_of_address(&bytes)?),
        target::PATH if fd == -1 => ("path", plain(path)),
        target::PATH => ("path", plain(&link_of(fd)?.join(path))),
        target::ENCRYPTED_FILE => ("encrypted file", bytes),
        _ if fd < 0 => ("file", bytes),
        _ => {
            flags = call::examine(fd, |fd| fcntl_getfl(fd)).ok()?.bits();
            let (kind, name) = call::examine(fd, look_at)?;
            let standard = STANDARD.get(fd as usize).map(|it| Vec::from(*it)).unwrap_or_default();
            (
                kind,
                [bytes, name, standard].into_iter().find(|it| !it.is_empty()).unwrap_or_default(),
            )
        }
    };
    let has = |flag: i32| flags & flag as u32 != 0;
    Some(Target {
        kind: kind.into(),
        name,
        appends: has(libc::O_APPEND),
        syncs: has(libc::O_DSYNC),
    })
}

/// Without `.` and doubled slashes.
fn plain(path: &Path) -> Vec<u8> {
    let path = PathBuf::from_iter(path.strip_prefix(".").unwrap_or(path).components());
    if path.as_os_str().is_empty() { b".".into() } else { path.into_os_string().into_vec() }
}

fn link_of(fd: i32) -> Option<PathBuf> {
    let name = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
    std::fs::read_link(format!("/proc/thread-self/{name}")).ok()
}

fn look_at(fd: BorrowedFd) -> Option<(&'static str, Vec<u8>)> {
    let kind = match FileType::from_raw_mode(fstat(fd).ok()?.st_mode) {
        FileType::RegularFile | FileType::Directory | FileType::BlockDevice => "file",
        FileType::Fifo => "pipe",
        FileType::Socket => return Some(("socket", name_of_socket(fd))),
        _ => "device",
    };
    let link = link_of(fd.as_raw_fd()).map_or(Vec::new(), |it| it.into_os_string().into_vec());
    // Each pipe has a number of its own, which says nothing to the user.
    Some((kind, if link.starts_with(b"pipe:") { Vec::new() } else { link }))
}

/// For one whose `connect` or `accept` the process has not seen. The lower port is taken to be the
/// server's.
fn name_of_socket(fd: BorrowedFd) -> Vec<u8> {
    let ends = [getsockname(fd).ok(), getpeername(fd).ok().flatten()];
    let name = |end: SocketAddrAny| match SocketAddr::try_from(end.clone()) {
        Ok(address) => (address.port() != 0).then(|| (address.port(), address.to_string().into())),
        Err(_) => Some((0, SocketAddrUnix::try_from(end).ok()?.path_bytes()?.into())),
    };
    ends.into_iter().flatten().filter_map(name).min().map(|(_, name)| name).unwrap_or_default()
}

/// `None` unless it names one end.
fn name_of_address(bytes: &[u8]) -> Option<Vec<u8>> {
    let (family, rest) = bytes.split_first_chunk()?;
    let ip: std::net::IpAddr = match (u16::from_ne_bytes(*family).into(), rest) {
        (libc::AF_UNIX, [0, name @ ..]) => return Some([b"@", name].concat()),
        (libc::AF_UNIX, [_, ..]) => return rest.split(|byte| *byte == 0).next().map(Vec::from),
        (libc::AF_INET, _) => (*rest.get(2..)?.first_chunk::<4>()?).into(),
        (libc::AF_INET6, _) => (*rest.get(6..)?.first_chunk::<16>()?).into(),
        _ => return None,
    };
    let port = u16::from_be_bytes(*rest.first_chunk()?);
    (port != 0).then(|| SocketAddr::new(ip, port).to_string().into())
}

/// The id in a name such as `/tmp/perf-42.map`.
fn perf_map_of(path: &[u8]) -> Option<u32> {
    let name = path.rsplit(|byte| *byte == b'/').next()?;
    str::from_utf8(name.strip_prefix(b"perf-")?.strip_suffix(b".map")?).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_address_is_named_only_if_it_is_whole(ip: [u8; 16], port in 1..=u16::MAX, length in 0..28usize) {
            let family = (libc::AF_INET6 as u16).to_ne_bytes();
            let bytes = [&family[..], &port.to_be_bytes(), &[0; 4], &ip, &[0; 4]].concat();
            let name = SocketAddr::from((ip, port)).to_string().into_bytes();
            prop_assert_eq!(name_of_address(&bytes[..length]), (length >= 24).then_some(name));
        }
    }
}
