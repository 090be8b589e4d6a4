//! Finds out whether a path leads into the process's own part of `/proc`. The host is asked only if
//! the last name could be one that matters there.

use super::path::{self as proc_path, Entry, OwnFile};
use alloc::{format, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::MAX_THREADS;
use ratel_platform::HostFd;
use ratel_syscalls::Errno;
use ratel_task::{Task, signals};
use ratel_vfs::path;

/// Ratel has a few descriptors and one for each thread, on the lowest numbers from the limit.
const HIDDEN_NUMBERS: i32 = 2 * MAX_THREADS as i32;

/// As on Linux.
const MAX_LINKS: usize = 40;

/// What a call does with a link at the end of its path.
#[derive(Clone, Copy, PartialEq)]
pub enum AtLink {
    Follow,
    Read,
    /// It acts on the link itself.
    Stop,
}

pub fn parse(task: Task, path: &[u8]) -> Option<Entry> {
    proc_path::parse(path, task.pid(), task.tid())
}

pub fn is_own(task: Task, entry: &Entry) -> bool {
    signals::is_own_id(task, entry.process)
}

/// Whether this is a process that Ratel runs, and so has descriptors of Ratel's.
pub fn is_ratels(task: Task, entry: &Entry) -> bool {
    let target = |id| task.host.read_link(AT_FDCWD, format!("/proc/{id}/exe").as_bytes());
    is_own(task, entry) || target(entry.process).is_ok_and(|other| target(task.pid()) == Ok(other))
}

/// Another process's descriptor for a file of the enclave's is only a placeholder on the host, which
/// would read as empty and lose what is written.
pub fn refuse_placeholder(task: Task, path: &[u8]) -> Result<(), Errno> {
    let is_placeholder = |target: Vec<u8>| match task.caller().vfs.has_host_root() {
        true => target == b"/memfd:ratel (deleted)",
        false => target == b"/dev/null",
    };
    if let Some(entry) = parse(task, path)
        && matches!(entry.file, OwnFile::Descriptor(_))
        && !is_own(task, &entry)
        && task.host.read_link(AT_FDCWD, path).is_ok_and(is_placeholder)
        && is_ratels(task, &entry)
    {
        task.host.log_once(format_args!(
            "a protected file cannot be reached through another process's /proc/PID/fd\n\
             help: open it by its name, or let the process inherit or receive the descriptor"
        ));
        return Err(Errno::EACCES);
    }
    Ok(())
}

/// The host's name for what is open as `fd`, or for the working directory.
pub fn of_descriptor(task: Task, fd: i32) -> Option<Vec<u8>> {
    task.host.read_link(AT_FDCWD, &link_to(fd)).ok()
}

fn link_to(fd: i32) -> Vec<u8> {
    if fd == AT_FDCWD { b"/proc/thread-self/cwd".into() } else { ratel_platform::link_to(fd) }
}

/// The path to give the host in place of one that would lead to a file of Ratel's.
pub fn once(
    task: Task,
    directory: i32,
    path: &[u8],
    at_link: AtLink,
) -> Result<Option<Vec<u8>>, Errno> {
    let Some(entry) = locate(task, directory, path) else { return Ok(None) };
    match entry.file {
        OwnFile::Descriptor(_) | OwnFile::DescriptorInfo(_) if is_ratels(task, &entry) => {
            Err(Errno::ENOENT)
        }
        OwnFile::Executable if at_link != AtLink::Stop && is_own(task, &entry) => {
            Ok(executable(task))
        }
        OwnFile::Executable if at_link != AtLink::Stop && is_ratels(task, &entry) => {
            Ok(Some(format!("/proc/{}/fd/{}", entry.process, task.host.descriptor_limit()).into()))
        }
        OwnFile::MappedFile(start, end) if is_own(task, &entry) => {
            let target = mapped_file(task, start, end)?;
            // The host has no such link, so another stands in.
            Ok(if at_link == AtLink::Follow { Some(target) } else { executable(task) })
        }
        _ => Ok(None),
    }
}

/// The same, when the path may end in a chain of links.
pub fn through_links(task: Task, directory: i32, path: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
    let mut path = Vec::from(path);
    for _ in 0..MAX_LINKS {
        if let Some(redirected) = once(task, directory, &path, AtLink::Follow)? {
            return Ok(Some(redirected));
        }
        let Ok(target) = task.host.read_link(directory, &path) else { break };
        let parent = if target.starts_with(b"/") { &[] } else { path::split(&path).0 };
        path = [parent, &target].concat();
    }
    Ok(None)
}

/// Where an entry of the program's `map_files` leads, if the path names one.
pub fn mapped_file_at(task: Task, directory: i32, path: &[u8]) -> Option<Result<Vec<u8>, Errno>> {
    proc_path::address_range(path::split(path).1)?;
    match locate(task, directory, path).filter(|entry| is_own(task, entry))?.file {
        OwnFile::MappedFile(start, end) => Some(mapped_file(task, start, end)),
        _ => None,
    }
}

fn mapped_file(task: Task, start: u64, end: u64) -> Result<Vec<u8>, Errno> {
    let memory = task.kernel.space.lock();
    let found = memory.mapped_files().find(|(range, _)| *range == (start..end));
    found.map(|(_, path)| path.into()).ok_or(Errno::ENOENT)
}

/// Finds only `exe`, the entries of `map_files`, and the numbers of Ratel's descriptors.
fn locate(task: Task, directory: i32, path: &[u8]) -> Option<Entry> {
    let (parent, name) = path::split(path);
    let is_hidden = |fd: i32| (0..HIDDEN_NUMBERS).contains(&(fd - task.host.descriptor_limit()));
    let matters = name == b"exe"
        || proc_path::number(name).is_some_and(is_hidden)
        || proc_path::address_range(name).is_some();
    if !matters {
        return None;
    }
    // Only the host knows whether a thread is still there.
    if let Some(entry) = parse(task, path).filter(|entry| entry.thread == entry.process) {
        return Some(entry);
    }
    let real_parent = match parent {
        [b'/', ..] => real_directory(task, parent)?,
        _ if directory != AT_FDCWD && !task.caller().table().is_open(directory) => return None,
        [] => of_descriptor(task, directory)?,
        _ => real_directory(task, &[&link_to(directory), &b"/"[..], parent].concat())?,
    };
    parse(task, &[&real_parent, &b"/"[..], name].concat())
}

fn real_directory(task: Task, path: &[u8]) -> Option<Vec<u8>> {
    // Most directories with such names in them are elsewhere, and this takes no descriptor.
    let words: [u64; size_of::<statfs>() / 8] = task.host.examine(__NR_statfs, path).ok()?;
    if words[0] != PROC_SUPER_MAGIC.into() {
        return None;
    }
    of_descriptor(task, HostFd::open(task.host, path, O_PATH | O_DIRECTORY, 0).ok()?.number())
}

/// It leads to the program's file even if that has been deleted, as `/proc/self/exe` does.
fn executable(task: Task) -> Option<Vec<u8>> {
    task.loaded_program().map(|program| link_to(program.file.number()))
}
