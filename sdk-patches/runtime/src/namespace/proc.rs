//! `/proc` and `/dev/attestation` under a manifest. The links in `/proc` lead to the enclave's paths,
//! and other processes are there only if the manifest lists all of it.

use super::{Description, MEMORY, Request, fixed, lookup, path_of, plain, stream_of, with_handle};
use crate::{files, launch, manifest, process, signals};
use alloc::{format, vec::Vec};
use linux_raw_sys::general::AT_FDCWD;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_catalog::{MachineFile, Mount};
use ratel_core::proc_path::number;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

fn names(place: &ResolvedPath) -> Vec<&[u8]> {
    place.beneath().split(|byte| *byte == b'/').skip(1).collect()
}

/// What follows the directory of this process, or of one of its threads.
fn own_part<'a, 'b>(names: &'a [&'b [u8]]) -> Option<&'a [&'b [u8]]> {
    match names {
        [id, ..] if !number(id).is_some_and(signals::is_own_id) => None,
        [_, b"task", _, rest @ ..] | [_, rest @ ..] => Some(rest),
        [] => None,
    }
}

pub fn is_another_process(place: &ResolvedPath) -> bool {
    let names = names(place);
    matches!(place.mount(), Some(Mount::Processes { .. }))
        && own_part(&names).is_none()
        && !matches!(names[..], [b"self" | b"thread-self"])
}

pub fn descriptor_at(place: &ResolvedPath) -> Option<i32> {
    match own_part(&names(place)) {
        Some([b"fd", name]) if matches!(place.mount(), Some(Mount::Processes { .. })) => {
            number(name)
                .filter(|fd| files::table().is_open(*fd) && with_handle(*fd, |_| ()).is_none())
        }
        _ => None,
    }
}

/// The host's own would tell of its mounts and cgroups, which the program does not have.
fn machine_file(place: &ResolvedPath) -> Option<MachineFile> {
    let is_in_proc =
        manifest::is_signed() && matches!(place.mount(), Some(Mount::Processes { .. }));
    match own_part(&names(place)).filter(|_| is_in_proc)? {
        [b"mounts"] => Some(MachineFile::Mounts),
        [b"mountinfo"] => Some(MachineFile::MountInfo),
        [b"cgroup"] => Some(MachineFile::OwnCgroup),
        _ => None,
    }
}

/// Of the descriptors, only those of the host's own files are, such as standard output.
pub fn is_public(place: &ResolvedPath) -> bool {
    let Some(fd) = descriptor_at(place) else { return machine_file(place).is_some() };
    let is_plain = |path: Vec<u8>| {
        lookup::place(AT_FDCWD, &path, false).is_ok_and(|it| it.mount() == Some(&Mount::Plain))
    };
    let is_described = files::table().inner_file(fd).is_some();
    !is_described || path_of(fd).is_some_and(is_plain)
}

/// The host follows the link to a file of its own, if that ends the path.
pub fn link_target(place: &ResolvedPath, is_last: bool) -> Result<Option<Vec<u8>>, Errno> {
    let (names, pid) = (names(place), process::pid());
    let absolute = |path: Vec<u8>| if path.is_empty() { "/".into() } else { path };
    Ok(Some(match (&names[..], own_part(&names)) {
        ([b"self"], _) => format!("{pid}").into(),
        ([b"thread-self"], _) => format!("{pid}/task/{}", process::tid()).into(),
        (_, Some([b"exe"])) => launch::running().real_path.clone(),
        (_, Some([b"root"])) => "/".into(),
        (_, Some([b"cwd"])) => absolute(process::current().under_manifest.lock().directory.clone()),
        (_, Some([b"fd", _])) if is_last && descriptor_at(place).is_some() => return Ok(None),
        (_, Some([b"fd", name])) => absolute(number(name).and_then(path_of).ok_or(Errno::ENOENT)?),
        (_, Some([b"map_files" | b"ns", _])) => return Err(Errno::EACCES),
        (_, None) if place.mount() == Some(&Mount::Processes { is_whole: true }) => {
            return plain::link_target(&place.path);
        }
        _ => return Ok(None),
    }))
}

pub fn check(place: &ResolvedPath, act: FileOp) -> Result<(), Errno> {
    let is_open = match place.mount() {
        Some(Mount::Processes { is_whole: false }) => place.is_root() || !is_another_process(place),
        _ => true,
    };
    if !is_open {
        let mut unlisted = place.clone();
        unlisted.node = Node::Unlisted;
        return Err(lookup::deny(&unlisted, act));
    }
    if act.changes_names() { Err(Errno::EACCES) } else { Ok(()) }
}

pub(super) fn serve(mut request: Request, place: &ResolvedPath) -> Result<u64, Failure> {
    let act = request.file.act;
    check(place, act)?;
    if let Some(file) = machine_file(place) {
        let mut place = place.clone();
        place.node = Node::Mounted(Mount::Machine(file));
        return fixed::serve(request, &place);
    }
    let descriptor = descriptor_at(place);
    if let (FileOp::ReadLink { buffer, size }, Some(Mount::Processes { .. })) = (act, place.mount())
    {
        let known = descriptor.map_or_else(|| link_target(place, true), |fd| Ok(path_of(fd)))?;
        if let Some(target) = known {
            lookup::check_link(place, &target)?;
            return Ok(give_target(&target, buffer, size)?);
        }
    }
    request.replace_path(request.file.subject.path, place.path.clone());
    let result = request.go_on()?;
    let path = descriptor.map_or(Some(place.path.clone()), path_of);
    Ok(match (act, path) {
        (FileOp::Open { .. }, _)
            if let Some(fd) = descriptor.filter(|fd| stream_of(*fd).is_some()) =>
        {
            let mut table = files::table();
            let opened = table.inner_file(fd);
            table.set(result as i32, opened);
            result
        }
        (FileOp::Open { .. }, Some(path)) => files::describe(result, Description::Plain(path)),
        _ => result,
    })
}

/// The result of `readlink`.
pub fn give_target(target: &[u8], buffer: u64, size: i32) -> Result<u64, Errno> {
    let target = &target[..target.len().min(size as usize)];
    MEMORY.write(buffer, target).map(|()| target.len() as u64)
}
