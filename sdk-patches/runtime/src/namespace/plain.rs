//! Files that the manifest leaves to the host.
//!
//! The host gets no path of the program's. It opens the place or its directory without following any
//! link, and the call goes through that descriptor. So no race with a rename leads outside.

use super::lookup::{self, Found};
use super::{Description, Request, check_plain_code, is_protected, proc};
use crate::calls::link::Link;
use crate::files::{self, coherence, hidden, hidden::HiddenFile};
use crate::manifest::{self, secrets};
use crate::process;
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_catalog::{IN_PRIVATE_DIRECTORY, Mount, pattern, walk::ResolvedPath};
use ratel_core::proc_path;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure};
use ratel_vault::names;

pub fn names_key() -> [u8; 32] {
    secrets::run_key(b"names")
}

/// The host's path of the mount, and the rest from there.
pub fn host_parts(place: &ResolvedPath) -> (Vec<u8>, Vec<u8>) {
    let (settings, root) = (process::settings(), place.host_root());
    if place.mount() == Some(&Mount::Private) {
        let (key, names) = (names_key(), place.beneath().split(|byte| *byte == b'/').skip(1));
        let hidden = names.flat_map(|name| [b'/'].into_iter().chain(names::hide(&key, name)));
        return ([&settings.private_directory, &b"/"[..], root].concat(), hidden.collect());
    }
    match root {
        [] => (b"/".into(), place.beneath().into()),
        [IN_PRIVATE_DIRECTORY, name @ ..] => {
            ([&settings.private_directory, &b"/"[..], name].concat(), place.beneath().into())
        }
        [b'/', ..] => (root.into(), place.beneath().into()),
        _ => ([&settings.base_directory, &b"/"[..], root].concat(), place.beneath().into()),
    }
}

pub fn host_path(place: &ResolvedPath) -> Vec<u8> {
    let (root, rest) = host_parts(place);
    [root, rest].concat()
}

pub fn link_target(host_path: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
    match hidden::link_target(AT_FDCWD, host_path) {
        Err(Errno::EINVAL) => Ok(None),
        Ok(target) if target.contains(&0) => crate::host::lied("a link with a NUL in it"),
        outcome => outcome.map(Some),
    }
}

/// Opens the place as a path. The host may have the mount itself behind links.
pub fn pin(place: &ResolvedPath) -> Result<HiddenFile, Errno> {
    let (root, rest) = host_parts(place);
    HiddenFile::beneath(&root, &rest, if rest.is_empty() { O_PATH } else { O_PATH | O_NOFOLLOW }, 0)
}

/// A path for the host that is good for the length of the call. Unless it is for a call that
/// `follows` links, it ends in the place's own name.
pub fn hold(link: &mut Link, place: &ResolvedPath, follows: bool) -> Result<Vec<u8>, Errno> {
    let (root, rest) = host_parts(place);
    let (parent, name) = proc_path::split(&rest);
    let (file, rest) = match rest[..] {
        // A slash makes even `lstat` follow a link to a volume.
        [] if !follows && is_link_to_directory(&root) => return Ok([&root[..], b"/"].concat()),
        [] => return Ok(root),
        _ if follows => (pin(place)?, Vec::new()),
        _ => (HiddenFile::beneath(&root, parent, O_PATH | O_DIRECTORY, 0)?, [b"/", name].concat()),
    };
    let path = [hidden::link_to(file.descriptor()), rest].concat();
    link.hold(file);
    Ok(path)
}

fn is_link_to_directory(path: &[u8]) -> bool {
    link_target(path).is_ok_and(|target| target.is_some())
        && HiddenFile::open(path, O_PATH | O_DIRECTORY, 0).is_ok()
}

pub fn is_name_of_code(name: &[u8]) -> bool {
    manifest::get().code_names.iter().any(|pattern| pattern::matches(pattern, name))
}

pub(super) fn serve(mut request: Request, place: &ResolvedPath) -> Result<u64, Failure> {
    let FileOp::Open { flags, mode } = request.file.act else {
        return forward(&mut request, place);
    };
    // The host can change even a file that the program has just made.
    if flags & (O_PATH | O_DIRECTORY) == 0
        && flags & O_ACCMODE != O_WRONLY
        && is_name_of_code(proc_path::split(&place.path).1)
    {
        if flags & O_CREAT == 0 {
            pin(place)?;
        }
        check_plain_code(&place.path)?;
    }
    let path = hold(request.link, place, false)?;
    let flags = if place.is_root() { flags & !O_NOFOLLOW } else { flags | O_NOFOLLOW };
    let fd = open_on_host(request.link, path, flags, mode)?;
    Ok(files::describe(fd, Description::Plain(place.path.clone())))
}

/// For any call but those that open.
pub(super) fn forward(request: &mut Request, place: &ResolvedPath) -> Result<u64, Failure> {
    match request.file.act {
        // A server must be able to remove its old socket.
        FileOp::Unlink if super::sockets::channel_at(place).is_some() => {}
        FileOp::Unlink | FileOp::RemoveDirectory if place.inode != 0 => {
            return Err(Errno::EBUSY.into());
        }
        // It would move the mount.
        FileOp::MakeSymlink(_) if place.inode != 0 => return Err(Errno::EEXIST.into()),
        FileOp::ReadLink { .. } if place.is_root() => {
            return Err(pin(place).err().unwrap_or(Errno::EINVAL).into());
        }
        FileOp::ReadLink { buffer, size } => {
            let target = link_target(&hold(request.link, place, false)?)?.ok_or(Errno::EINVAL)?;
            lookup::check_link(place, &target)?;
            return Ok(proc::give_target(&target, buffer, size)?);
        }
        _ => {}
    }
    let path = hold(request.link, place, request.file.subject.follows)?;
    request.replace_path(request.file.subject.path, path);
    coherence::forward(request.link, request.row, &request.call)
}

pub(super) fn give_name(
    mut request: Request,
    from: Found,
    to: &ResolvedPath,
) -> Result<u64, Failure> {
    let path = match from {
        Found::Descriptor(fd) if !is_protected(fd) => Vec::new(),
        Found::ResolvedPath(from) if proc::descriptor_at(&from).is_some() => from.path,
        Found::ResolvedPath(from) if from.mount() == Some(&Mount::Plain) => {
            hold(request.link, &from, request.file.subject.follows)?
        }
        _ => return Err(Errno::EXDEV.into()),
    };
    forward_pair(&mut request, path, to)
}

pub(super) fn forward_pair(
    request: &mut Request,
    from: Vec<u8>,
    to: &ResolvedPath,
) -> Result<u64, Failure> {
    let to = hold(request.link, to, false)?;
    request.replace_path(request.file.subject.path, from);
    request.replace_path(request.file.destination.and_then(|it| it.path), to);
    ratel_syscalls::forward(request.link, &request.call)
}

/// Gives the program a descriptor.
pub fn open_on_host(link: &mut Link, path: Vec<u8>, flags: u32, mode: u32) -> Result<u64, Failure> {
    const ADDRESS: u64 = 1;
    link.pin(ADDRESS, path);
    let args = [AT_FDCWD as u64, ADDRESS, flags.into(), mode.into()];
    let fd = ratel_syscalls::forward(link, &crate::calls::call_of(__NR_openat, &args))?;
    if flags & O_TRUNC != 0 {
        files::note_truncated(fd as i32);
    }
    Ok(fd)
}
