//! Finds out whether a path leads into the process's own part of `/proc`. The host is asked only if
//! the last name could be one that matters there.

use super::hidden::{self, HiddenFile};
use super::table;
use crate::{launch, memory, process, signals};
use alloc::{format, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::MAX_THREADS;
use ratel_core::proc_path::{self, Entry, OwnFile};
use ratel_syscalls::Errno;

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

pub fn parse(path: &[u8]) -> Option<Entry> {
    proc_path::parse(path, process::pid(), process::tid())
}

pub fn is_own(entry: &Entry) -> bool {
    signals::is_own_id(entry.process)
}

/// Whether this is a process that Ratel runs, and so has descriptors of Ratel's.
pub fn is_ratels(entry: &Entry) -> bool {
    let executable = |id| hidden::link_target(AT_FDCWD, format!("/proc/{id}/exe").as_bytes());
    is_own(entry)
        || executable(entry.process).is_ok_and(|other| executable(process::pid()) == Ok(other))
}

/// The host's name for what is open as `fd`, or for the working directory.
pub fn of_descriptor(fd: i32) -> Option<Vec<u8>> {
    hidden::link_target(AT_FDCWD, &link_to(fd)).ok()
}

fn link_to(fd: i32) -> Vec<u8> {
    if fd == AT_FDCWD { b"/proc/thread-self/cwd".into() } else { hidden::link_to(fd) }
}

/// The path to give the host in place of one that would lead to a file of Ratel's.
pub fn redirect(directory: i32, path: &[u8], at_link: AtLink) -> Result<Option<Vec<u8>>, Errno> {
    let Some(entry) = locate(directory, path) else { return Ok(None) };
    match entry.file {
        OwnFile::Descriptor(_) | OwnFile::DescriptorInfo(_) if is_ratels(&entry) => {
            Err(Errno::ENOENT)
        }
        OwnFile::Executable if at_link != AtLink::Stop && is_own(&entry) => {
            Ok(launch::host_path_of_executable())
        }
        OwnFile::Executable if at_link != AtLink::Stop && is_ratels(&entry) => {
            Ok(Some(format!("/proc/{}/fd/{}", entry.process, table().limit()).into()))
        }
        OwnFile::MappedFile(start, end) if is_own(&entry) => {
            let target = mapped_file(start, end)?;
            // The host has no such link, so another stands in.
            Ok(if at_link == AtLink::Follow {
                Some(target)
            } else {
                launch::host_path_of_executable()
            })
        }
        _ => Ok(None),
    }
}

/// The same, when the path may end in a chain of links.
pub fn redirect_through_links(directory: i32, path: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
    let mut path = Vec::from(path);
    for _ in 0..MAX_LINKS {
        if let Some(redirected) = redirect(directory, &path, AtLink::Follow)? {
            return Ok(Some(redirected));
        }
        let Ok(target) = hidden::link_target(directory, &path) else { break };
        let parent = if target.starts_with(b"/") { &[] } else { proc_path::split(&path).0 };
        path = [parent, &target].concat();
    }
    Ok(None)
}

/// Where an entry of the program's `map_files` leads, if the path names one.
pub fn mapped_file_at(directory: i32, path: &[u8]) -> Option<Result<Vec<u8>, Errno>> {
    proc_path::address_range(proc_path::split(path).1)?;
    match locate(directory, path).filter(is_own)?.file {
        OwnFile::MappedFile(start, end) => Some(mapped_file(start, end)),
        _ => None,
    }
}

fn mapped_file(start: u64, end: u64) -> Result<Vec<u8>, Errno> {
    let memory = memory::lock();
    let found = memory.mapped_files().find(|(range, _)| *range == (start..end));
    found.map(|(_, path)| path.into()).ok_or(Errno::ENOENT)
}

/// Finds only `exe`, the entries of `map_files`, and the numbers of Ratel's descriptors.
fn locate(directory: i32, path: &[u8]) -> Option<Entry> {
    let (parent, name) = proc_path::split(path);
    let is_hidden = |fd: i32| (0..HIDDEN_NUMBERS).contains(&(fd - table().limit()));
    let matters = name == b"exe"
        || proc_path::number(name).is_some_and(is_hidden)
        || proc_path::address_range(name).is_some();
    if !matters {
        return None;
    }
    // Only the host knows whether a thread is still there.
    if let Some(entry) = parse(path).filter(|entry| entry.thread == entry.process) {
        return Some(entry);
    }
    let real_parent = match parent {
        [b'/', ..] => real_directory(parent)?,
        _ if directory != AT_FDCWD && !table().is_open(directory) => return None,
        [] => of_descriptor(directory)?,
        _ => real_directory(&[&link_to(directory), &b"/"[..], parent].concat())?,
    };
    parse(&[&real_parent, &b"/"[..], name].concat())
}

fn real_directory(path: &[u8]) -> Option<Vec<u8>> {
    // Most directories with such names in them are elsewhere, and this takes no descriptor.
    let words: [u64; size_of::<statfs>() / 8] = hidden::ask_about(__NR_statfs, path).ok()?;
    if words[0] != PROC_SUPER_MAGIC.into() {
        return None;
    }
    of_descriptor(HiddenFile::open(path, O_PATH | O_DIRECTORY, 0).ok()?.descriptor())
}
