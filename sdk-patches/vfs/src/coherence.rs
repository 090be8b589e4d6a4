//! Keeps the process's own calls on a file coherent with its copies of it. Changed pages
//! go out before a call, and changed bytes come in after it.

use crate::{Caller, HostCall};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_platform::{Host, HostFd, SysResult, syscall};
use ratel_syscalls::{Call, Guest, row};

/// What a call does to the contents of the files that it names.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// Writes as many bytes as it returns, at this offset or else at the file's position.
    Writes(Option<u64>),
    /// May change any part.
    Changes,
    /// May change any file: it names one by its path.
    ChangesAny,
}

fn effect(call: &Call) -> Option<Effect> {
    let truncates = |flags: u64| (flags & u64::from(O_TRUNC) != 0).then_some(Effect::ChangesAny);
    match call.number as u32 {
        __NR_read | __NR_pread64 | __NR_readv | __NR_preadv | __NR_preadv2 => Some(Effect::Reads),
        __NR_fsync | __NR_fdatasync | __NR_sync_file_range => Some(Effect::Reads),
        __NR_write | __NR_writev => Some(Effect::Writes(None)),
        __NR_pwrite64 | __NR_pwritev => Some(Effect::Writes(Some(call.args[3]))),
        __NR_pwritev2 | __NR_ftruncate | __NR_fallocate => Some(Effect::Changes),
        __NR_sendfile | __NR_splice | __NR_copy_file_range => Some(Effect::Changes),
        __NR_truncate | __NR_creat | __NR_sync | __NR_syncfs => Some(Effect::ChangesAny),
        __NR_open => truncates(call.args[1]),
        __NR_openat => truncates(call.args[2]),
        _ => None,
    }
}

/// Has the host make a call on its own files.
pub fn forward(host_call: &mut HostCall, call: &Call) -> SysResult {
    let (cx, host) = (host_call.cx, host_call.cx.host);
    let result = around(&cx, call, || host_call.forward(call))?;
    let truncated = match call.number as u32 {
        __NR_ftruncate => host.fstat(call.args[0] as i32),
        __NR_truncate => {
            let path = host_call.path(call.args[0]);
            path.and_then(|path| HostFd::open(host, &path, O_PATH, 0)?.stat())
        }
        __NR_open | __NR_openat | __NR_creat if effect(call).is_some() => host.fstat(result as i32),
        _ => return Ok(result),
    };
    if let Some(file) = truncated.ok().filter(|file| file.kind() == S_IFREG) {
        cx.memory.space.lock().truncate_file(file.key(), file.size);
    }
    Ok(result)
}

#[inline]
pub(crate) fn around(cx: &Caller, call: &Call, make: impl FnOnce() -> SysResult) -> SysResult {
    let (host, space) = (cx.host, cx.memory.space);
    let Some(effect) = effect(call).filter(|_| space.may_have_shared_copies()) else {
        return make();
    };
    let descriptors = row(call.number).into_iter().flat_map(|row| row.descriptors(call));
    let files: Vec<_> = match effect {
        Effect::ChangesAny => Vec::from([None]),
        _ => (descriptors.filter_map(|fd| host.fstat(fd).ok()))
            .filter(|stat| stat.kind() == S_IFREG)
            .map(|stat| Some(stat.key()))
            .collect(),
    };
    files.iter().for_each(|file| space.lock().write_back_file(*file));
    let result = make()?;
    for file in files {
        let changed = match effect {
            Effect::Reads => break,
            Effect::Writes(offset) => written_range(host, call.args[0], offset, result),
            Effect::Changes | Effect::ChangesAny => None,
        };
        space.lock().reload_file(file, changed.unwrap_or(0..u64::MAX));
    }
    Ok(result)
}

fn written_range(host: &Host, fd: u64, offset: Option<u64>, count: u64) -> Option<Range<u64>> {
    let Some(start) = offset else {
        let end = syscall!(host, __NR_lseek, fd, 0, SEEK_CUR).ok()?;
        return Some(end.checked_sub(count)?..end);
    };
    // With O_APPEND, Linux ignores the offset.
    let flags = syscall!(host, __NR_fcntl, fd, F_GETFL).ok()?;
    (flags & u64::from(O_APPEND) == 0).then_some(start..start.checked_add(count)?)
}
