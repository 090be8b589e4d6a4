//! Keeps the process's own calls on a file coherent with its copies of it. With private shared
//! memory, changed pages go out before a call, and changed bytes come in after it.

use super::hidden::{self, HiddenFile};
use crate::calls::link::{Link, own_call};
use crate::{enclave, memory};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_abi::config::flags;
use ratel_syscalls::{Call, Failure, Guest, Row};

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

pub fn forward(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
    let result = forward_past_shared_copies(link, row, call)?;
    let truncated = match call.number as u32 {
        __NR_ftruncate => Some(hidden::status(call.args[0] as i32)),
        __NR_truncate => {
            let file = link.path(call.args[0]).and_then(|path| HiddenFile::open(&path, O_PATH, 0));
            Some(file.and_then(|file| hidden::status(file.descriptor())))
        }
        __NR_open | __NR_openat | __NR_creat if effect(call).is_some() => {
            Some(hidden::status(result as i32))
        }
        _ => None,
    };
    if let Some(Ok(file)) = truncated
        && file.kind() == S_IFREG
    {
        memory::lock().truncate_file(file.key(), file.size);
    }
    Ok(result)
}

fn forward_past_shared_copies(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
    let may_matter =
        || !enclave::has(flags::PUBLIC_SHARED_MEMORY) && memory::lock().may_have_shared_copies();
    let Some(effect) = effect(call).filter(|_| may_matter()) else {
        return ratel_syscalls::forward(link, call);
    };
    let files: Vec<_> = match effect {
        Effect::ChangesAny => Vec::from([None]),
        _ => (row.descriptors(call).filter_map(|fd| hidden::status(fd).ok()))
            .filter(|status| status.kind() == S_IFREG)
            .map(|status| Some(status.key()))
            .collect(),
    };
    files.iter().for_each(|file| memory::lock().write_back_file(*file));
    let result = ratel_syscalls::forward(link, call)?;
    for file in files {
        let changed = match effect {
            Effect::Reads => break,
            Effect::Writes(offset) => written_range(call.args[0], offset, result),
            Effect::Changes | Effect::ChangesAny => None,
        };
        memory::lock().reload_file(file, changed.unwrap_or(0..u64::MAX));
    }
    Ok(result)
}

fn written_range(fd: u64, offset: Option<u64>, count: u64) -> Option<core::ops::Range<u64>> {
    let Some(start) = offset else {
        let end = own_call(__NR_lseek, &[fd, 0, SEEK_CUR.into()], &mut []).ok()?;
        return Some(end.checked_sub(count)?..end);
    };
    // With O_APPEND, Linux ignores the offset.
    let flags = own_call(__NR_fcntl, &[fd, F_GETFL.into()], &mut []).ok()?;
    (flags & u64::from(O_APPEND) == 0).then_some(start..start.checked_add(count)?)
}

/// For a file that was opened with O_TRUNC, other than through [`forward`].
pub fn note_truncated(fd: i32) {
    if let Some(file) = hidden::status(fd).ok().filter(|file| file.kind() == S_IFREG) {
        let mut memory = memory::lock();
        memory.reload_file(Some(file.key()), 0..u64::MAX);
        memory.truncate_file(file.key(), 0);
    }
}
