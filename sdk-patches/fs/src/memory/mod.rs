//! `/dev/shm`: a file system whose names and contents the coordinator keeps. The host has no part in
//! it, but for the shadows of its sockets and FIFOs.

pub(crate) mod attributes;
mod file;
pub mod segments;

pub use file::{MemoryFile, memfd_create};

use crate::attribute_calls::{masked, new_node};
use crate::{pipe, shadow};
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::Mount;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_coordinator::inodes::*;
use ratel_mm::memory_file::MemoryInode;
use ratel_platform::{Handle, Stat, SysResult};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::files::check_open;
use ratel_vfs::{
    Caller, Descriptor, Executable, FileSystem, FileTypes, HostCall, Path, Request, Target,
};

pub struct MemoryFs;

fn look_up(cx: &Caller, path: &ResolvedPath, holds: bool) -> Result<Attributes, Errno> {
    cx.link().ask(Find { key: Key::Path(path.path.clone()), holds })
}

pub(crate) fn find(cx: &Caller, path: &ResolvedPath) -> Result<Attributes, Errno> {
    look_up(cx, path, false)
}

fn hold(cx: &Caller, path: &ResolvedPath) -> Result<(Attributes, Arc<MemoryInode>), Errno> {
    let found = look_up(cx, path, true)?;
    let handle = Handle { link: cx.link(), id: found.id };
    Ok((found, Arc::new(MemoryInode(handle))))
}

/// The same, but the top directory comes to be when it is first needed.
fn hold_any(cx: &Caller, path: &ResolvedPath) -> Result<(Attributes, Arc<MemoryInode>), Errno> {
    hold(cx, path).or_else(|errno| {
        if !path.is_root() {
            return Err(errno);
        }
        let top = Attributes { mode: S_IFDIR | 0o1777, ..Attributes::default() };
        // Another process may have come first.
        let _ = MemoryInode::create(cx.link(), Some(path.path.clone()), top);
        hold(cx, path)
    })
}

pub(crate) fn create(
    cx: &Caller,
    path: &ResolvedPath,
    mode: u32,
    target: &[u8],
) -> Result<Arc<MemoryInode>, Errno> {
    if path.inode != 0 {
        return Err(Errno::EEXIST);
    }
    let mode = masked(cx, mode);
    let (extra, size) = (target.to_vec().into(), target.len() as u64);
    let attributes = Attributes { extra, size, seals: F_SEAL_SEAL, ..attributes::new(cx, mode) };
    MemoryInode::create(cx.link(), Some(path.path.clone()), attributes)
}

pub(crate) fn remove(cx: &Caller, path: &Path, is_directory: bool) -> Result<(), Errno> {
    let found = if path.inode != 0 { Err(Errno::EBUSY) } else { find(cx, path) }?;
    cx.link().ask(Remove { path: path.path.clone(), is_directory })?;
    shadow::forget(cx, found.id, found.mode, found.links);
    Ok(())
}

impl FileSystem for MemoryFs {
    fn serves(&self, node: &Node) -> bool {
        *node == Node::Mounted(Mount::Memory)
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<MemoryFile>();
    }

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        hold_any(cx, path).map(|(found, _)| attributes::stat_of(&found))
    }

    fn open(&'static self, request: &mut Request, path: &Path, flags: u32, mode: u32) -> SysResult {
        let (cx, op, mode) = (&request.cx(), request.op, S_IFREG | mode & 0o7777);
        let created = match () {
            _ if flags & __O_TMPFILE != 0 => {
                self.stat(cx, path)?.check_directory()?;
                let mode = masked(cx, mode);
                MemoryInode::create(
                    cx.link(),
                    None,
                    Attributes { seals: F_SEAL_SEAL, ..attributes::new(cx, mode) },
                )
            }
            _ if op.creates() => create(cx, path, mode, &[]),
            _ => Err(Errno::EEXIST),
        };
        let inode = match created {
            Err(Errno::EEXIST) if !op.creates() || flags & O_EXCL == 0 => {
                let (found, inode) = hold_any(cx, path)?;
                check_open(found.kind(), flags)?;
                attributes::check_open(cx, &found, flags)?;
                if found.kind() == S_IFIFO && flags & O_PATH == 0 {
                    let paths = [path.path.clone(), shadow::of_fifo(cx, found.id)?];
                    return pipe::open_fifo(request.host_call, inode, paths, flags);
                } else if flags & O_TRUNC != 0 && found.kind() == S_IFREG {
                    file::resize(cx, &inode, 0, false)?;
                }
                inode
            }
            created => created?,
        };
        request.host_call.open_inside(
            Arc::new(MemoryFile::new(inode, &path.path)),
            &path.path,
            flags,
        )
    }

    fn apply(&self, request: &mut Request, path: &Path) -> SysResult {
        let cx = &request.cx();
        match request.op {
            op if op.creates() => {
                let (mode, target) = new_node(request)?;
                // Only a signed run has a place for the shadow.
                (mode & S_IFMT == S_IFIFO).then(|| shadow::path(cx, 0)).transpose()?;
                create(cx, path, mode, &target)?;
            }
            op @ (FileOp::Unlink | FileOp::RemoveDirectory) => {
                remove(cx, path, op != FileOp::Unlink)?
            }
            op => {
                let (found, inode) = hold_any(cx, path)?;
                if matches!(op, FileOp::Truncate { .. }) {
                    attributes::check_open(cx, &found, O_WRONLY)?;
                }
                return attributes::apply(request, &inode, &found);
            }
        }
        Ok(0)
    }

    fn add_name(&self, request: &mut Request, from: &Target, to: &Path) -> SysResult {
        let (cx, path) = (&request.cx(), to.path.clone());
        let of_file = |fd: &Descriptor| fd.downcast::<MemoryFile>().map(MemoryFile::id);
        let done = match (request.op, from) {
            (FileOp::Rename(flags), Target::Path(from)) if from.shares_mount_with(to) => {
                match flags {
                    0 | RENAME_NOREPLACE => cx.link().ask(Rename {
                        from: from.path.clone(),
                        to: path,
                        replaces: flags == 0,
                    }),
                    _ => Err(Errno::EINVAL),
                }
            }
            (_, Target::Path(from)) if from.shares_mount_with(to) => {
                cx.link().ask(Link { id: find(cx, from)?.id, path })
            }
            (_, Target::Descriptor(fd)) if let Some(id) = of_file(fd) => {
                cx.link().ask(Link { id, path })
            }
            _ => Err(Errno::EXDEV),
        };
        Ok(done.map(|()| 0)?)
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn follow_link(
        &self,
        cx: &Caller,
        path: &ResolvedPath,
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        match find(cx, path) {
            Ok(found) if found.kind() == S_IFLNK => Ok(Some(found.extra.into_vec())),
            _ if is_last || path.is_root() => Ok(None),
            found => attributes::stat_of(&found?).check_directory().map(|()| None),
        }
    }

    fn open_executable(&self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        MemoryFile::new(hold_any(cx, path)?.1, &path.path).executable(cx)
    }

    fn socket_path(
        &self,
        call: &mut HostCall,
        path: &ResolvedPath,
        _: bool,
    ) -> Result<Vec<u8>, Errno> {
        shadow::path(&call.cx, find(&call.cx, path)?.id)
    }
}
