//! What the manifest has fixed: trusted files, links and directories, devices, and the few files
//! whose contents are the runtime's own. None can be changed.

use super::catalog::Checked;
use super::handle::{Contents, Handle};
use super::trusted::Trusted;
use super::{MEMORY, Protected, Request, lookup, plain, proc, unsupported};
use crate::calls::link::{OWN, own_call};
use crate::files::hidden::{self, HiddenFile};
use crate::manifest::{self, secrets};
use alloc::{sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::walk::{Node, Place};
use ratel_catalog::{Catalog, Device, Kind, Mount};
use ratel_core::{directory::Entry, host_files, status::Status};
use ratel_syscalls::files::Act;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

/// The highest major number, which no driver has.
pub const DEVICE: u64 = 0xfff00;
/// The rest of the host's `hosts` or `resolv.conf` is ignored.
const LARGEST_HOST_FILE: usize = 1 << 20;

pub fn kind(place: &Place) -> Result<u32, Errno> {
    match place.node {
        Node::Absent | Node::Unlisted => Err(Errno::ENOENT),
        Node::Directory { .. } => Ok(S_IFDIR),
        Node::Link(_) => Ok(S_IFLNK),
        Node::Mounted(Mount::Device(_)) => Ok(S_IFCHR),
        _ => Ok(S_IFREG),
    }
}

fn own_contents(place: &Place) -> Result<Vec<u8>, Errno> {
    let from_host = || {
        let file = HiddenFile::open(&plain::host_path(place), O_RDONLY, 0)?;
        let size = hidden::status(file.descriptor())?.size.min(LARGEST_HOST_FILE as u64);
        let mut text = vec![0; size as usize];
        let length = own_call(__NR_read, &[file.descriptor() as u64, OWN, size], &mut text)?;
        text.truncate(length as usize);
        Ok::<_, Errno>(text)
    };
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

/// A trusted file's owner and times are the host's word. Signing them would make the measurement
/// depend on when the file was copied, and without them Python would compile all its modules anew.
fn status(place: &Place, on_host: Status, own_size: usize) -> Result<Status, Errno> {
    let mut status = Status { device: DEVICE, ..Status::inner(place.inode, kind(place)?, 0) };
    let (rights, size) = match &place.node {
        Node::File(file) => {
            (status.user, status.group, status.times) =
                (on_host.user, on_host.group, on_host.times);
            (if file.is_executable { 0o755 } else { 0o644 }, file.size)
        }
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

pub fn children(place: &Place) -> Vec<Entry> {
    let entry = |index| {
        let (inode, entry) = Checked.child(place.children, index);
        let kind = match entry.kind {
            Kind::File(_) => DT_REG,
            Kind::Link(_) => DT_LNK,
            Kind::Directory | Kind::Passage => DT_DIR,
            Kind::Mount(_) => DT_UNKNOWN,
        };
        Entry { name: entry.name, inode, kind }
    };
    (0..place.children.count).map(entry).collect()
}

pub(super) fn serve(mut request: Request, place: &Place) -> Result<u64, Failure> {
    let (act, is_absent) = (request.file.act, place.node == Node::Absent);
    let is_device = matches!(place.mount(), Some(Mount::Device(_)));
    match (act, &place.node) {
        _ if is_absent && act.creates() => Err(lookup::deny(place, act).into()),
        _ if is_absent => Err(Errno::ENOENT.into()),
        (Act::Open { flags, .. }, _) if flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL => {
            open(request, place, flags)
        }
        _ if act.creates() => Err(Errno::EEXIST.into()),
        _ if act.writes() && !is_device => Err(lookup::deny(place, act).into()),
        (Act::ReadLink { buffer, size }, Node::Link(to)) => {
            Ok(proc::give_target(to, buffer, size)?)
        }
        (Act::StatFs(_), _) => {
            request.replace_path(request.file.subject.path, "/".into());
            request.go_on()
        }
        (Act::Stat(_) | Act::Statx(_), Node::File(_)) => {
            let on_host = hidden::ask_about(__NR_stat, &plain::host_path(place));
            answer(&status(place, on_host.unwrap_or_default(), 0)?, act)
        }
        _ => answer(&status(place, Status::default(), own_contents(place)?.len())?, act),
    }
}

/// For a file that cannot be changed.
pub fn answer(status: &Status, act: Act) -> Result<u64, Failure> {
    let outcome = match act {
        Act::Stat(address) => MEMORY.write_value(address, status),
        Act::Statx(address) => MEMORY.write(address, &status.as_statx()),
        Act::Access(8..) | Act::ReadLink { .. } | Act::Truncate { .. } => Err(Errno::EINVAL),
        Act::Access(wanted) if wanted & X_OK != 0 && status.mode & 0o111 == 0 => Err(Errno::EACCES),
        Act::Access(wanted) if wanted & W_OK == 0 || status.kind() == S_IFCHR => Ok(()),
        Act::ListAttributes => Ok(()),
        Act::GetAttribute | Act::SetAttribute => Err(Errno::EOPNOTSUPP),
        Act::Watch => return Err(unsupported(Errno::ENOSPC, "inotify on a protected file")),
        _ => Err(Errno::EROFS),
    };
    Ok(outcome.map(|()| 0)?)
}

fn open(request: Request, place: &Place, flags: u32) -> Result<u64, Failure> {
    let (act, kind) = (request.file.act, kind(place)?);
    let refusal = match kind {
        _ if flags & O_DIRECTORY != 0 && kind != S_IFDIR => Some(Errno::ENOTDIR),
        S_IFLNK if flags & O_PATH == 0 => Some(Errno::ELOOP),
        S_IFDIR if act.writes() || act.creates() => Some(Errno::EISDIR),
        S_IFREG if act.writes() => Some(lookup::deny(place, act)),
        _ => None,
    };
    refusal.map_or(Ok(()), Err)?;
    let kept = flags & (O_CLOEXEC | O_NONBLOCK);
    let bytes = own_contents(place)?;
    let mut status = status(place, Status::default(), bytes.len())?;
    let (fd, contents) = match &place.node {
        Node::File(file) => {
            let trusted = Trusted::new(place, *file);
            let opened = plain::open_on_host(request.link, plain::host_path(place), kept, 0);
            let fd = opened.map_err(|failure| match failure {
                Failure::Errno(errno) => trusted.explain(errno).into(),
                other => other,
            })?;
            status = self::status(place, hidden::status(fd as i32).unwrap_or_default(), 0)?;
            (fd, Contents::File(Arc::new(Protected::Trusted(trusted))))
        }
        node => {
            let contents = match node {
                Node::Directory { .. } => Contents::Directory(Default::default()),
                Node::Mounted(Mount::Device(device)) => Contents::Device(*device),
                _ => Contents::Bytes(bytes),
            };
            // It only holds the descriptor's place.
            (plain::open_on_host(request.link, "/dev/null".into(), kept | O_RDWR, 0)?, contents)
        }
    };
    Ok(Handle::install(fd, place, flags, contents, Some(status)))
}

pub fn read_device(device: Device, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; if device == Device::Null { 0 } else { length }];
    if device == Device::Random {
        crate::random::fill_bytes(&mut bytes);
    }
    bytes
}
