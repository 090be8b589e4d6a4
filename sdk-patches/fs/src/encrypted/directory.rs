//! The directories and sockets among encrypted files, which are the host's own.

use crate::host_path::{self, HostPath};
use crate::signed;
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::Mount;
use ratel_catalog::walk::ResolvedPath;
use ratel_platform::{Host, Stat, SysResult, link_to, syscall};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno};
use ratel_vault::names;
use ratel_vfs::directory::{Entry, Format};
use ratel_vfs::{Caller, Descriptor, File, HostCall, Request, path, read_only};
use serde::{Deserialize, Serialize};

/// A hostile host could list for ever.
const MOST_ENTRIES: usize = 1 << 21;

/// An open directory, or a socket or FIFO that was opened with O_PATH.
#[derive(Serialize, Deserialize)]
pub struct HostEntry;

/// It must not pass for a file, whose size would then be the host's word.
fn stat(host: &Host, fd: i32) -> Result<Stat, Errno> {
    Some(host.fstat(fd)?)
        .filter(|it| matches!(it.kind(), S_IFDIR | S_IFSOCK | S_IFIFO))
        .ok_or(Errno::EIO)
}

pub fn apply(request: &mut Request, fd: i32) -> SysResult {
    let host = request.cx().host;
    match request.op {
        FileOp::SetOwnerOrTimes | FileOp::StatFs(_) => request.forward_on_descriptor(),
        FileOp::Access(wanted) => Ok(syscall!(host, __NR_access, &link_to(fd)[..], wanted)?),
        FileOp::SetMode(mode) => Ok(syscall!(host, __NR_chmod, &link_to(fd)[..], mode)?),
        FileOp::Truncate { .. } => Err(Errno::EISDIR.into()),
        _ => read_only::answer(request, &stat(host, fd)?),
    }
}

impl File for HostEntry {
    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        stat(cx.host, fd.number)
    }

    fn entries(&self, cx: &Caller, fd: &Descriptor) -> Result<Vec<Entry>, Errno> {
        let path = fd.resolve_again(cx)?;
        let mut all = signed::entries(cx, &path)?;
        all.extend(entries(cx, fd.number, &path)?);
        all.sort_by(|left, right| left.name.cmp(&right.name));
        all.dedup_by(|left, right| left.name == right.name);
        Ok(all)
    }

    fn sync(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        host_call.forward_on_placeholders(call)
    }

    fn apply(&self, request: &mut Request, fd: &Descriptor) -> SysResult {
        apply(request, fd.number)
    }
}

/// Without the dots.
fn host_entries(host: &Host, fd: i32) -> Result<Vec<Entry>, Errno> {
    const SIZE: usize = 32 << 10;
    syscall!(host, __NR_lseek, fd, 0, SEEK_SET)?;
    let (mut entries, mut buffer) = (Vec::new(), vec![0; SIZE]);
    while entries.len() < MOST_ENTRIES {
        let length = syscall!(host, __NR_getdents64, fd, &mut buffer[..], SIZE)?;
        if length == 0 {
            return Ok(entries);
        }
        let records = Format::Wide.records(&buffer[..length as usize]);
        entries.extend(records.filter(|(_, name)| !path::is_dots(name)).map(|(record, name)| {
            Entry {
                name: name.into(),
                inode: u64::from_ne_bytes(*record.first_chunk().expect("a record starts with it")),
                // Only its header tells a link from a file.
                kind: if u32::from(record[18]) == DT_DIR { DT_DIR } else { DT_UNKNOWN },
            }
        }));
    }
    Err(Errno::EOVERFLOW)
}

/// `fd` is the host's directory.
pub fn entries(cx: &Caller, fd: i32, path: &ResolvedPath) -> Result<Vec<Entry>, Errno> {
    let key = (path.mount() == Some(&Mount::Private)).then(|| host_path::names_key(cx.run()));
    let entries = host_entries(cx.host, fd)?.into_iter();
    let finished = entries.filter(|entry| !names::is_unfinished(&entry.name));
    let revealed = finished.filter_map(|entry| match &key {
        Some(key) => Some(Entry { name: names::reveal(key, &entry.name)?, ..entry }),
        None => Some(entry),
    });
    Ok(revealed.collect())
}

/// What a killed run has left would keep a directory from being removed.
pub fn remove_unfinished(cx: &Caller, path: &ResolvedPath) {
    let Ok(directory) = HostPath::of(cx, path).and_then(|it| it.open(O_DIRECTORY)) else { return };
    let entries = host_entries(cx.host, directory.number()).unwrap_or_default();
    if entries.iter().all(|entry| names::is_unfinished(&entry.name)) {
        for entry in entries {
            let _ = syscall!(cx.host, __NR_unlinkat, directory.number(), &entry.name[..], 0);
        }
    }
}
