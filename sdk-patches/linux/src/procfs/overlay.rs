//! The calls on a path that the host follows. If it leads to what would describe Ratel, or to the
//! host's random numbers, the runtime puts its own file on top.

use super::files::{self, OwnText};
use super::path::{self as proc_path, OwnFile};
use super::redirect::{self, AtLink};
use crate::task_of;
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_fs::memory::MemoryFile;
use ratel_platform::SysResult;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure};
use ratel_task::Task;
use ratel_vfs::{Caller, Descriptor, Executable, File, HostFile, OpenFile, Path, Request, path};

/// The host would follow such a link to the placeholder.
fn file_in_memory(cx: &Caller, path: &Path) -> Option<Descriptor> {
    let (task, path) = (task_of(cx), Some(&path.path).filter(|_| cx.run().has_private_memory())?);
    let number = match (path.strip_prefix(b"/dev/fd/"), redirect::parse(task, path)) {
        (Some(name), _) => proc_path::number(name)?,
        (_, Some(entry))
            if let OwnFile::Descriptor(fd) = entry.file
                && redirect::is_own(task, &entry) =>
        {
            fd
        }
        _ => return None,
    };
    cx.descriptor(number).ok().filter(|fd| fd.file().is_in_memory())
}

pub fn executable_in_memory(cx: &Caller, path: &Path) -> Option<Result<Executable, Errno>> {
    Some(file_in_memory(cx, path)?.downcast::<MemoryFile>()?.executable(cx))
}

/// For any call but `open`.
pub fn apply(request: &mut Request, path: &Path) -> SysResult {
    match (file_in_memory(&request.cx(), path), request.op) {
        (Some(fd), FileOp::ReadLink { .. }) => {
            return request.give_target(fd.open.path.as_deref().unwrap_or_default());
        }
        (Some(fd), _) if path.follows => return fd.file().apply(request, &fd),
        _ => {}
    }
    if let FileOp::ReadLink { .. } = request.op
        && let Some(target) =
            redirect::mapped_file_at(task_of(&request.cx()), path.directory, &path.path)
    {
        return request.give_target(&target?);
    }
    let path = path_for_host(request, path)?;
    request.forward(path)
}

pub fn path_for_host(request: &Request, path: &Path) -> Result<Vec<u8>, Errno> {
    let at_link = match request.op {
        FileOp::ReadLink { .. } => AtLink::Read,
        _ if path.follows => AtLink::Follow,
        _ => AtLink::Stop,
    };
    let other = redirect::once(task_of(&request.cx()), path.directory, &path.path, at_link)?;
    Ok(other.unwrap_or_else(|| path.path.clone()))
}

/// Under a manifest, `resolved` is what the new descriptor is to stand for, and the mode. Otherwise
/// the host is given the program's own call.
pub fn open(
    request: &mut Request,
    path: &Path,
    flags: u32,
    resolved: Option<(Arc<OpenFile>, u32)>,
) -> SysResult {
    let (cx, task) = (request.cx(), task_of(&request.cx()));
    if let Some(fd) = file_in_memory(&cx, path).filter(|_| path.follows)
        && let Some(file) = fd.file().reopen(&cx, flags)
    {
        return request
            .host_call
            .open_placeholder(OpenFile::new(file?, fd.open.path.as_deref(), flags), flags);
    }
    if path.follows {
        redirect::refuse_placeholder(task, &path.path)?;
    }
    let at_link = match resolved {
        _ if path.follows => AtLink::Follow,
        Some(_) => AtLink::Stop,
        None => AtLink::Read,
    };
    let has_contents = flags & (O_DIRECTORY | O_PATH) == 0;
    let (fd, may_be_elsewhere) =
        match (redirect::once(task, path.directory, &path.path, at_link)?, resolved) {
            (other, Some((file, mode))) => {
                let on_host = other.unwrap_or_else(|| path.path.clone());
                (request.host_call.open(file, on_host, flags, mode)?, false)
            }
            (None, None) if path.follows && has_contents => {
                open_noticing_links(task, request, path, flags)?
            }
            (other, None) => (request.forward(other.unwrap_or_else(|| path.path.clone()))?, false),
        };
    let on_top = has_contents.then(|| file_on_top(task, &path.path, fd as i32, may_be_elsewhere));
    let on_top = on_top.transpose().inspect_err(|_| request.host_call.close(fd))?.flatten();
    let is_name = path::split(&path.path).1 == b"comm";
    let file = match on_top.filter(|_| flags & O_ACCMODE != O_WRONLY || is_name) {
        // Only this record tells the program's O_NOFOLLOW from the runtime's.
        None if flags & O_NOFOLLOW != 0 && cx.vfs.has_host_root() => Arc::new(HostFile),
        None => return Ok(fd),
        Some(file) => file,
    };
    files::put_on_top(&cx, fd as i32, file, flags);
    Ok(fd)
}

/// Also says whether the file's real name may be another. With O_NOFOLLOW, a path that does not end
/// in a link still costs just one call.
fn open_noticing_links(
    task: Task,
    request: &mut Request,
    path: &Path,
    flags: u32,
) -> Result<(u64, bool), Failure> {
    match request.forward_with_flags(path.path.clone(), O_NOFOLLOW) {
        None | Some(Err(Failure::Errno(Errno::ELOOP))) => {}
        // Another user's link in a sticky directory.
        Some(Err(Failure::Errno(Errno::EACCES))) if flags & O_CREAT != 0 => {}
        Some(outcome) => return outcome.map(|fd| (fd, false)),
    }
    let other = redirect::through_links(task, path.directory, &path.path)?;
    Ok((request.forward(other.unwrap_or_else(|| path.path.clone()))?, true))
}

fn is_random_name(name: &[u8]) -> bool {
    matches!(name, b"urandom" | b"random")
}

fn is_random_device(path: &[u8]) -> bool {
    path.strip_prefix(b"/dev/").is_some_and(is_random_name)
}

/// The host has just opened `path` as `fd`.
fn file_on_top(
    task: Task,
    path: &[u8],
    fd: i32,
    may_be_elsewhere: bool,
) -> Result<Option<Arc<dyn File>>, Failure> {
    let name = path::split(path).1;
    let may_matter = may_be_elsewhere
        || is_random_name(name)
        || proc_path::by_name(name).is_some()
        || proc_path::number(name).is_some_and(|number| task.caller().is_open(number));
    if !may_matter {
        return Ok(None);
    }
    // The host has no say about a path that is spelt out.
    let is_spelt_out = is_random_device(path)
        || redirect::parse(task, path).is_some_and(|entry| !entry.file.is_link());
    let path = if is_spelt_out { Some(path.into()) } else { redirect::of_descriptor(task, fd) };
    let Some(path) = path else { return Ok(None) };
    match redirect::parse(task, &path) {
        None => Ok(is_random_device(&path).then(files::random)),
        Some(entry) if entry.file == OwnFile::Memory && redirect::is_ratels(task, &entry) => {
            Err(Failure::unsupported(Errno::EACCES, "/proc/PID/mem and pagemap"))
        }
        Some(entry) if redirect::is_own(task, &entry) => Ok(OwnText::open(task, entry, fd)),
        Some(_) => Ok(None),
    }
}
