//! The answers of a file that cannot be changed. They all follow from its `stat`.

use crate::{Descriptor, Path, Request};
use linux_raw_sys::general::*;
use ratel_platform::{Stat, SysResult};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

/// [`crate::FileSystem::apply`], for a file system that has no links.
pub fn apply_to_path(request: &mut Request, path: &Path) -> SysResult {
    let (cx, op) = (request.cx(), request.op);
    match path.file_system.stat(&cx, path) {
        Err(Errno::ENOENT) if op.creates() => Err(cx.vfs.deny(path, op).into()),
        Err(errno) => Err(errno.into()),
        Ok(_) if op.creates() => Err(Errno::EEXIST.into()),
        Ok(stat) if op.writes() && stat.kind() != S_IFCHR => Err(cx.vfs.deny(path, op).into()),
        Ok(_) if matches!(op, FileOp::StatFs(_)) => request.forward("/".into()),
        Ok(stat) => answer(request, &stat),
    }
}

/// [`crate::File::apply`]
pub fn apply_to_file(request: &mut Request, fd: &Descriptor) -> SysResult {
    match request.op {
        FileOp::StatFs(_) => request.forward_on_descriptor(),
        _ => answer(request, &fd.stat(&request.cx())?),
    }
}

pub fn answer(request: &Request, stat: &Stat) -> SysResult {
    let memory = request.cx().memory;
    let outcome = match request.op {
        FileOp::Stat(address) => memory.write_value(address, stat),
        FileOp::Statx(address) => memory.write(address, &stat.as_statx()),
        FileOp::ReadLink { .. } | FileOp::Truncate { .. } => Err(Errno::EINVAL),
        FileOp::Access(wanted) if wanted & X_OK != 0 && stat.mode & 0o111 == 0 => {
            Err(Errno::EACCES)
        }
        FileOp::Access(wanted) if wanted & W_OK == 0 || stat.mode & S_IWOTH != 0 => Ok(()),
        FileOp::ListAttributes => Ok(()),
        FileOp::GetAttribute | FileOp::SetAttribute | FileOp::GetHandle => Err(Errno::EOPNOTSUPP),
        FileOp::Watch => {
            return Err(Failure::unsupported(Errno::ENOSPC, "inotify on a protected file"));
        }
        _ => Err(Errno::EROFS),
    };
    Ok(outcome.map(|()| 0)?)
}
