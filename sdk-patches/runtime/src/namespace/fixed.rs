//! What the manifest has fixed: trusted files, links and directories, devices, and the few files
//! whose contents are the runtime's own. None can be changed.

use super::handle::{Contents, Handle};
use super::trusted::Trusted;
use super::{MEMORY, Protected, Request, listing, lookup, machine, plain, proc, unsupported};
use crate::calls::limits;
use crate::calls::link::{self, Link, own_call};
use crate::host::{self, shown};
use crate::manifest::{self, secrets};
use alloc::{sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_catalog::{Device, File, Mount};
use ratel_core::{host_files, status::Status};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

/// The highest major number, which no driver has.
pub const DEVICE: u64 = 0xfff00;
/// The rest of the host's `hosts` or `resolv.conf` is ignored.
const LARGEST_HOST_FILE: usize = 1 << 20;

pub fn kind(place: &ResolvedPath) -> Result<u32, Errno> {
    match place.node {
        Node::Absent | Node::Unlisted => Err(Errno::ENOENT),
        Node::Directory { .. } => Ok(S_IFDIR),
        Node::Link(_) => Ok(S_IFLNK),
        Node::Mounted(Mount::Device(_)) => Ok(S_IFCHR),
        _ => Ok(S_IFREG),
    }
}

fn own_contents(place: &ResolvedPath) -> Result<Vec<u8>, Errno> {
    let from_host = || machine::read_from_host(&plain::host_path(place), LARGEST_HOST_FILE);
    Ok(match place.mount() {
        Some(Mount::Resolvers) => host_files::resolvers(&from_host()?),
        Some(Mount::Hosts) => host_files::hosts(&from_host()?),
        Some(Mount::HostName) => {
            let name = manifest::system_names()?[1].into_iter().take_while(|byte| *byte != 0);
            name.chain([b'\n']).collect()
        }
        Some(Mount::TlsKey) => secrets::get().tls_key.clone(),
        Some(Mount::TlsCertificate) => secrets::get().tls_certificate.clone(),
        Some(Mount::Key(name)) => secrets::provisioned(name).into(),
        _ => Vec::new(),
    })
}

/// The host's own file has no part in it.
fn status(place: &ResolvedPath, own_size: usize) -> Result<Status, Errno> {
    // Git and its like refuse another user's files.
    let user = if matches!(place.node, Node::Mounted(_)) { 0 } else { link::real_uid() };
    let times = [[manifest::get().time_of_files, 0]; 3];
    let mut status =
        Status { device: DEVICE, times, user, ..Status::inner(place.inode, kind(place)?, 0) };
    let (rights, size) = match &place.node {
        Node::File(file) => (if file.is_executable { 0o755 } else { 0o644 }, file.size),
        Node::Mounted(Mount::Machine(_)) => (0o444, 0),
        Node::Link(target) => (0o777, target.len() as u64),
        Node::Mounted(Mount::Device(device)) => {
            status.represented_device = 0x100 + [3, 5, 7, 9][*device as usize];
            (0o666, 0)
        }
        // Servers refuse a key that others could read.
        Node::Mounted(Mount::TlsKey | Mount::Key(_)) => {
            status.user = own_call(__NR_geteuid, &[], &mut [])? as u32;
            (0o600, own_size as u64)
        }
        Node::Mounted(_) => (0o644, own_size as u64),
        _ => (0o755, 0),
    };
    Ok(Status { mode: status.mode | rights, size, blocks: size.div_ceil(512), ..status })
}

pub(super) fn serve(mut request: Request, place: &ResolvedPath) -> Result<u64, Failure> {
    let (act, is_absent) = (request.file.act, place.node == Node::Absent);
    let is_device = matches!(place.mount(), Some(Mount::Device(_)));
    match (act, &place.node) {
        _ if is_absent && act.creates() => Err(lookup::deny(place, act).into()),
        _ if is_absent => Err(Errno::ENOENT.into()),
        (FileOp::Open { flags, .. }, _) if flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL => {
            open(request, place, flags)
        }
        _ if act.creates() => Err(Errno::EEXIST.into()),
        _ if act.writes() && !is_device => Err(lookup::deny(place, act).into()),
        (FileOp::ReadLink { buffer, size }, Node::Link(to)) => {
            Ok(proc::give_target(to, buffer, size)?)
        }
        (FileOp::StatFs(_), _) => {
            request.replace_path(request.file.subject.path, "/".into());
            request.go_on()
        }
        (FileOp::Access(..8), Node::Directory { .. }) if listing::has_patterns(place) => Ok(0),
        (FileOp::Access(wanted), Node::File(_)) if opens_for_writing(place) => {
            answer(&status(place, 0)?, FileOp::Access(wanted & !W_OK))
        }
        _ => answer(&status(place, own_contents(place)?.len())?, act),
    }
}

/// For a file that cannot be changed.
pub fn answer(status: &Status, act: FileOp) -> Result<u64, Failure> {
    let outcome = match act {
        FileOp::Stat(address) => MEMORY.write_value(address, status),
        FileOp::Statx(address) => MEMORY.write(address, &status.as_statx()),
        FileOp::Access(8..) | FileOp::ReadLink { .. } | FileOp::Truncate { .. } => {
            Err(Errno::EINVAL)
        }
        FileOp::Access(wanted) if wanted & X_OK != 0 && status.mode & 0o111 == 0 => {
            Err(Errno::EACCES)
        }
        FileOp::Access(wanted) if wanted & W_OK == 0 || status.kind() == S_IFCHR => Ok(()),
        FileOp::ListAttributes => Ok(()),
        FileOp::GetAttribute | FileOp::SetAttribute => Err(Errno::EOPNOTSUPP),
        FileOp::Watch => return Err(unsupported(Errno::ENOSPC, "inotify on a protected file")),
        _ => Err(Errno::EROFS),
    };
    Ok(outcome.map(|()| 0)?)
}

fn opens_for_writing(place: &ResolvedPath) -> bool {
    manifest::get().opened_for_writing.contains(&place.path)
}

fn open(request: Request, place: &ResolvedPath, flags: u32) -> Result<u64, Failure> {
    let (act, kind) = (request.file.act, kind(place)?);
    let refusal = match kind {
        _ if flags & O_DIRECTORY != 0 && kind != S_IFDIR => Some(Errno::ENOTDIR),
        S_IFLNK if flags & O_PATH == 0 => Some(Errno::ELOOP),
        S_IFDIR if act.writes() || act.creates() => Some(Errno::EISDIR),
        S_IFREG if flags & O_TRUNC == 0 && opens_for_writing(place) => None,
        S_IFREG if act.writes() => Some(lookup::deny(place, act)),
        _ => None,
    };
    refusal.map_or(Ok(()), Err)?;
    let kept = flags & (O_CLOEXEC | O_NONBLOCK);
    let bytes = own_contents(place)?;
    let status = status(place, bytes.len())?;
    let contents = match &place.node {
        Node::File(file) => {
            let (fd, trusted) = open_trusted(request.link, place, *file, kept, act.writes())?;
            let contents = Contents::File(Arc::new(Protected::Trusted(trusted)));
            return Ok(Handle::install(fd, place, flags, contents, Some(status)));
        }
        Node::Directory { .. } => Contents::Directory(Default::default()),
        Node::Mounted(Mount::Device(device)) => Contents::Device(*device),
        Node::Mounted(Mount::Machine(file)) => Contents::Machine(*file, Default::default()),
        _ => Contents::Bytes(bytes),
    };
    let fd = open_placeholder(request.link, place, kept)?;
    Ok(Handle::install(fd, place, flags, contents, Some(status)))
}

/// It succeeds even if the host lacks the file. `writes` is only so that the program can lock it.
fn open_trusted(
    link: &mut Link,
    place: &ResolvedPath,
    file: File,
    flags: u32,
    writes: bool,
) -> Result<(u64, Trusted), Failure> {
    if place.is_carried {
        return Ok((open_placeholder(link, place, flags)?, Trusted::new(place, file, None)));
    }
    // A FIFO in the file's place must not make this wait.
    let mut open =
        |access| open_to_the_end(link, plain::host_path(place), flags | O_NONBLOCK | access);
    let opened = if writes { open(O_RDWR).or_else(|_| open(O_RDONLY)) } else { open(O_RDONLY) };
    let fd = opened.or_else(|_| open_placeholder(link, place, flags))?;
    Ok((fd, Trusted::new(place, file, Some(opened.map(|fd| fd as i32)))))
}

/// A descriptor that only holds its number's place.
fn open_placeholder(link: &mut Link, place: &ResolvedPath, flags: u32) -> Result<u64, Errno> {
    match open_to_the_end(link, "/dev/null".into(), flags | O_RDWR) {
        Err(errno)
            if manifest::is_signed()
                && !(errno == Errno::EMFILE && limits::may_lack_descriptors()) =>
        {
            host::end_run(format_args!(
                "the host gives no descriptor for {}: {errno}; it needs /dev/null, and room under `ulimit -n`",
                shown(place.name())
            ))
        }
        outcome => outcome,
    }
}

fn open_to_the_end(link: &mut Link, path: Vec<u8>, flags: u32) -> Result<u64, Errno> {
    link.go_to_the_end();
    plain::open_on_host(link, path, flags, 0).map_err(|failure| match failure {
        Failure::Errno(errno) => errno,
        Failure::HostLied(lie) => host::lied(lie),
        _ => Errno::EIO,
    })
}

pub fn read_device(device: Device, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; if device == Device::Null { 0 } else { length }];
    if device == Device::Random {
        crate::random::fill_bytes(&mut bytes);
    }
    bytes
}
