//! Where the host has the shadow of a socket or a FIFO whose name only the run knows.

use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_coordinator::Id;
use ratel_platform::{link::shadow_path, syscall};
use ratel_syscalls::Errno;
use ratel_vfs::Caller;

/// `id` is that of the inode.
pub fn path(cx: &Caller, id: Id) -> Result<Vec<u8>, Errno> {
    let directory = &cx.run().settings.private_directory;
    cx.run().is_signed().then(|| shadow_path(directory, id)).ok_or(Errno::EPERM)
}

/// A FIFO may be older than the run, so its shadow is made when it is first opened.
pub fn of_fifo(cx: &Caller, id: Id) -> Result<Vec<u8>, Errno> {
    let path = path(cx, id)?;
    if syscall!(cx.host, __NR_mknod, &path[..], S_IFIFO | 0o666, 0).is_ok() {
        // The inode's own mode decides which of the run's users may open it.
        syscall!(cx.host, __NR_chmod, &path[..], 0o666)?;
    }
    Ok(path)
}

/// For an inode that is to lose a name, or has lost it. Nothing is lost if this fails.
pub fn forget(cx: &Caller, id: Id, mode: u32, links_before: u64) {
    if matches!(mode & S_IFMT, S_IFSOCK | S_IFIFO) && links_before == 1 {
        let _ = path(cx, id).and_then(|it| syscall!(cx.host, __NR_unlink, &it[..]));
    }
}

/// The host decides who may connect to a socket.
pub fn set_mode(cx: &Caller, id: Id, kind: u32, mode: u32) {
    if kind == S_IFSOCK {
        let _ = path(cx, id).and_then(|it| syscall!(cx.host, __NR_chmod, &it[..], mode & 0o777));
    }
}
