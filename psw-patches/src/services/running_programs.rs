//! ETXTBSY for a program that runs under Ratel. The kernel does not know that the file is in use,
//! but each process keeps it open under the first hidden number.

use crate::os::{call, descriptors::HiddenFds};
use ratel_syscalls::files::{FileCall, FileOp, PathArg};
use ratel_syscalls::{Call, host::Resolved};
use rustix::fs::{Access, AtFlags, CWD, FileType, Stat, accessat, stat, statat};
use std::fs;
use std::os::fd::BorrowedFd;

/// For a call that would write a file which is there already. `buffer` holds its structures.
pub fn path_to_be_written(call: &Call, buffer: &[u8]) -> Option<PathArg> {
    let FileCall { op, subject, .. } = FileCall::of(call)?;
    let flags = match op {
        FileOp::Open { flags, .. } => flags,
        FileOp::OpenHow(at) => u32::from_ne_bytes(*buffer.get(at as usize..)?.first_chunk()?),
        FileOp::Truncate { .. } => libc::O_WRONLY as u32,
        _ => return None,
    };
    let is_refused_anyway = flags as i32 & (libc::O_EXCL | libc::O_DIRECTORY) != 0;
    (FileOp::Open { flags, mode: 0 }.writes() && !is_refused_anyway).then_some(subject)
}

pub fn is_busy(hidden: &HiddenFds, resolved: &Resolved, subject: PathArg) -> bool {
    let Some(path) = subject.path.and_then(|at| resolved.path(at)) else { return false };
    let is_busy = |directory: BorrowedFd| {
        let flags = if subject.follows { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
        statat(directory, path, flags).is_ok_and(|file| {
            FileType::from_raw_mode(file.st_mode).is_file()
                && file.st_mode & 0o111 != 0
                && accessat(directory, path, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
                && is_running(hidden, &file)
        })
    };
    match subject.descriptor {
        fd @ 0.. => call::examine(fd, is_busy),
        _ => is_busy(CWD),
    }
}

fn is_running(hidden: &HiddenFds, file: &Stat) -> bool {
    let runs_it = |process: fs::DirEntry| {
        stat(process.path().join(format!("fd/{}", hidden.limit())))
            .is_ok_and(|it| (it.st_dev, it.st_ino) == (file.st_dev, file.st_ino))
    };
    hidden.with_limit_raised(|| Ok(fs::read_dir("/proc")?.flatten().any(runs_it))).unwrap_or(false)
}
