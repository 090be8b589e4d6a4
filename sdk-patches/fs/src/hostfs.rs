//! Files that a manifest leaves to the host.

pub use crate::host_path::link_target;

use crate::host_path::{self, HostPath};
use crate::socket;
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::Mount;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_platform::{Stat, SysResult, syscall};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;
use ratel_vfs::{Caller, Class, Executable, FileSystem, FileTypes, HostCall, HostFile, OpenFile};
use ratel_vfs::{Path, Request, Target, path, read_only};

pub struct HostFs;

/// Has the host make a call other than `open` on what it has at this path.
pub(crate) fn forward(request: &mut Request, path: &Path) -> SysResult {
    let cx = request.cx();
    match request.op {
        // A server must be able to remove its old socket.
        FileOp::Unlink if socket::channel_at(cx.run(), path).is_some() => {}
        FileOp::Unlink | FileOp::RemoveDirectory if path.inode != 0 => {
            return Err(Errno::EBUSY.into());
        }
        // It would move the mount.
        FileOp::MakeSymlink(_) if path.inode != 0 => return Err(Errno::EEXIST.into()),
        _ => {}
    }
    let held = HostPath::of(&cx, path)?.hold(request.host_call, path.follows)?;
    request.forward(held)
}

/// The same for `link` and `rename`.
pub(crate) fn forward_pair(request: &mut Request, from: Vec<u8>, to: &Path) -> SysResult {
    let to = HostPath::of(&request.cx(), to)?.hold(request.host_call, false)?;
    request.forward_pair(from, to)
}

/// The host's path, for one that [`Path::is_unchecked`]. With ELOOP, the call takes the usual way.
fn unchecked(cx: &Caller, path: &Path) -> Result<Vec<u8>, Errno> {
    let whole = host_path::whole(cx.run(), path);
    let is_usual =
        whole.len() < PATH_MAX as usize && !cx.vfs.is_name_of_code(path::split(&whole).1);
    if is_usual { Ok(whole) } else { Err(Errno::ELOOP) }
}

impl FileSystem for HostFs {
    fn serves(&self, node: &Node) -> bool {
        *node == Node::Mounted(Mount::Plain)
    }

    /// Its files are [`HostFile`]s.
    fn register(&self, _: &mut FileTypes) {}

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        HostPath::of(cx, path)?.examine(if path.is_root() { __NR_stat } else { __NR_lstat })
    }

    fn open(&self, request: &mut Request, path: &Path, flags: u32, mode: u32) -> SysResult {
        let cx = request.cx();
        let file = OpenFile::new(Arc::new(HostFile), Some(&path.path), flags);
        if path.is_unchecked {
            return request.host_call.open_without_links(file, unchecked(&cx, path)?, flags);
        }
        let on_host = HostPath::of(&cx, path)?;
        // The host can change even a file that the program has just made.
        if flags & (O_PATH | O_DIRECTORY) == 0
            && flags & O_ACCMODE != O_WRONLY
            && cx.vfs.is_name_of_code(path::split(&path.path).1)
        {
            if flags & O_CREAT == 0 {
                on_host.pin()?;
            }
            cx.vfs.check_plain_code(&path.path)?;
        }
        let held = on_host.hold(request.host_call, false)?;
        let flags = if path.is_root() { flags & !O_NOFOLLOW } else { flags | O_NOFOLLOW };
        request.host_call.open(file, held, flags, mode)
    }

    fn apply(&self, request: &mut Request, path: &Path) -> SysResult {
        if path.is_unchecked {
            let cx = request.cx();
            return match cx.host.stat_without_links(&unchecked(&cx, path)?)? {
                stat if stat.kind() == S_IFLNK && path.follows => Err(Errno::ELOOP.into()),
                stat => read_only::answer(request, &stat),
            };
        }
        let (cx, FileOp::ReadLink { .. }) = (request.cx(), request.op) else {
            return forward(request, path);
        };
        let on_host = HostPath::of(&cx, path)?;
        if path.is_root() {
            return Err(on_host.pin().err().unwrap_or(Errno::EINVAL).into());
        }
        let held = on_host.hold(request.host_call, false)?;
        let target = link_target(cx.host, &held)?.ok_or(Errno::EINVAL)?;
        cx.check_link(path, &target)?;
        request.give_target(&target)
    }

    fn add_name(&self, request: &mut Request, from: &Target, to: &Path) -> SysResult {
        let cx = request.cx();
        let from = match from {
            Target::Descriptor(fd) if fd.class() == Class::Host => Vec::new(),
            Target::Path(from) if from.file_system.is_magic_link(from) => from.path.clone(),
            Target::Path(from) if self.serves(&from.node) => {
                HostPath::of(&cx, from)?.hold(request.host_call, from.follows)?
            }
            _ => return Err(Errno::EXDEV.into()),
        };
        forward_pair(request, from, to)
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn follow_link(
        &self,
        cx: &Caller,
        path: &ResolvedPath,
        _: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        link_target(cx.host, &HostPath::of(cx, path)?.joined())
    }

    fn is_hosts_link(&self, _: &Caller, _: &ResolvedPath) -> bool {
        true
    }

    fn check_directory(&self, cx: &Caller, path: &ResolvedPath, enters: bool) -> Result<(), Errno> {
        let on_host = HostPath::of(cx, path)?;
        on_host.examine(__NR_stat)?.check_directory()?;
        if enters {
            syscall!(cx.host, __NR_faccessat2, AT_FDCWD, &on_host.joined()[..], X_OK, AT_EACCESS)?;
        }
        Ok(())
    }

    fn open_executable(&self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        let file = HostPath::of(cx, path)?.pin()?;
        match file.stat()? {
            stat if stat.kind() == S_IFLNK => return Err(Errno::ELOOP),
            stat if stat.mode & 0o111 != 0 => cx.vfs.check_plain_code(&path.path)?,
            _ => {}
        }
        Ok(Executable::OnHost(file.link(), Some(file)))
    }

    fn socket_path(
        &self,
        call: &mut HostCall,
        path: &ResolvedPath,
        binds: bool,
    ) -> Result<Vec<u8>, Errno> {
        HostPath::of(&call.cx, path)?.hold(call, !binds)
    }

    fn host_path(&self, cx: &Caller, path: &ResolvedPath) -> Option<Vec<u8>> {
        Some(host_path::whole(cx.run(), path))
    }
}
