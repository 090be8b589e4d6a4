//! What a manifest has signed: trusted files, links and directories. None can be changed, and the
//! host's own files have no part in what `stat` says of them.

mod cache;
mod directory;
mod trusted;

pub(crate) use directory::entries;

use crate::host_path;
use alloc::{sync::Arc, vec::Vec};
use cache::ChunkCache;
use core::any::Any;
use directory::SignedEntry;
use linux_raw_sys::general::*;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_platform::{Guard, HostFd, Mutex, Stat, SysResult};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::files::check_open;
use ratel_vfs::{Caller, Executable, FileSystem, FileTypes, HostCall, KernelFile, OpenFile, Path};
use ratel_vfs::{Request, read_only};
use trusted::{TrustedFile, TrustedMapping};

/// The highest major number, which no driver has.
const DEVICE: u64 = 0xfff00;

#[derive(Default)]
pub struct SignedFs {
    cache: Mutex<ChunkCache>,
}

fn cache(cx: &Caller) -> Guard<'static, ChunkCache> {
    let file_system: &'static dyn Any = cx.vfs.file_system(&Node::Absent);
    file_system.downcast_ref::<SignedFs>().expect("it serves the catalog").cache.lock(cx.host)
}

/// For any entry of the catalog. It is root's.
pub(crate) fn stat_of(cx: &Caller, path: &ResolvedPath, mode: u32, size: u64) -> Stat {
    let times = [[cx.run().manifest().time_of_files, 0]; 3];
    Stat { device: DEVICE, times, ..Stat::inside(path.inode, mode, size) }
}

/// A program may open these for writing, to lock them, though no write succeeds.
fn opens_for_writing(cx: &Caller, path: &ResolvedPath) -> bool {
    cx.run().manifest().opened_for_writing.contains(&path.path)
}

impl FileSystem for SignedFs {
    fn serves(&self, node: &Node) -> bool {
        !matches!(node, Node::Mounted(_))
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<SignedEntry>();
        types.file::<TrustedFile>();
        types.mapping::<TrustedMapping>();
    }

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        let (mode, size) = match &path.node {
            Node::File(file) => {
                (S_IFREG | if file.is_executable { 0o755 } else { 0o644 }, file.size)
            }
            Node::Link(target) => (S_IFLNK | 0o777, target.len() as u64),
            Node::Directory { .. } => (S_IFDIR | 0o755, 0),
            _ => return Err(Errno::ENOENT),
        };
        // Git and its like refuse another user's files.
        Ok(Stat { user: cx.task.real_uid(), ..stat_of(cx, path, mode, size) })
    }

    fn open(&'static self, request: &mut Request, path: &Path, flags: u32, _: u32) -> SysResult {
        let (cx, op) = (request.cx(), request.op);
        let stat = match self.stat(&cx, path) {
            Err(_) if op.creates() => Err(cx.vfs.deny(path, op)),
            stat => stat,
        }?;
        check_open(stat.kind(), flags)?;
        let Node::File(file) = path.node else {
            return request.host_call.open_inside(Arc::new(SignedEntry(stat)), &path.path, flags);
        };
        if op.writes() && (flags & O_TRUNC != 0 || !opens_for_writing(&cx, path)) {
            return Err(cx.vfs.deny(path, op).into());
        }
        open_trusted(request.host_call, path, TrustedFile::new(&cx, path, file, stat), flags)
    }

    fn apply(&'static self, request: &mut Request, path: &Path) -> SysResult {
        let cx = request.cx();
        match (request.op, &path.node) {
            (FileOp::ReadLink { .. }, Node::Link(target)) => return request.give_target(target),
            (FileOp::Access(_), Node::Directory { .. }) if directory::has_patterns(&cx, path) => {
                return Ok(0);
            }
            (FileOp::Access(wanted), Node::File(_)) if opens_for_writing(&cx, path) => {
                request.op = FileOp::Access(wanted & !W_OK);
            }
            _ => {}
        }
        read_only::apply_to_path(request, path)
    }

    fn open_executable(&'static self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        let file = match path.node {
            Node::File(file) if file.is_executable => file,
            Node::Absent => return Err(Errno::ENOENT),
            Node::Link(_) => return Err(Errno::ELOOP),
            _ => return Err(Errno::EACCES),
        };
        if path.is_led_by_host {
            cx.vfs.check_plain_code(&path.path)?;
        }
        let file = TrustedFile::new(cx, path, file, self.stat(cx, path)?);
        let on_host = host_path::whole(cx.run(), path);
        let opened = HostFd::open(cx.host, &on_host, O_RDONLY | O_NONBLOCK, 0);
        file.contents.note_opened(opened.as_ref().map(HostFd::number).map_err(|errno| *errno));
        let opened = file.contents.require(opened);
        Ok(Executable::Inside(KernelFile::new(Arc::new(file), Some(opened))))
    }

    fn socket_path(
        &self,
        call: &mut HostCall,
        path: &ResolvedPath,
        binds: bool,
    ) -> Result<Vec<u8>, Errno> {
        Err(match path.node {
            Node::Absent if !binds => Errno::ENOENT,
            _ => call.cx.vfs.deny(path, if binds { FileOp::MakeDirectory } else { FileOp::Unlink }),
        })
    }

    fn host_path(&self, cx: &Caller, path: &ResolvedPath) -> Option<Vec<u8>> {
        matches!(path.node, Node::File(_)).then(|| host_path::whole(cx.run(), path))
    }
}

/// It succeeds even if the host lacks the file.
fn open_trusted(call: &mut HostCall, path: &Path, file: TrustedFile, flags: u32) -> SysResult {
    let (cx, contents) = (call.cx, file.contents.clone());
    let open = OpenFile::new(Arc::new(file), Some(&path.path), flags);
    let on_host = || match path.is_carried {
        true => "/dev/null".into(),
        false => host_path::whole(cx.run(), path),
    };
    let is_known = path.is_carried || cache(&cx).was_opened(path.inode);
    if is_known
        && flags & (O_ACCMODE | O_PATH) == O_RDONLY
        && let Some(fd) = cx.open_later(&open, on_host(), flags)
    {
        return Ok(fd);
    } else if path.is_carried {
        return call.open_placeholder(open, flags);
    }
    // A FIFO in the file's place must not make this wait.
    let mut open_for = |access| {
        let flags = flags & O_CLOEXEC | O_NONBLOCK | access;
        let opened = call.go_to_the_end().open(open.clone(), on_host(), flags, 0);
        opened.map_err(|failure| cx.host.errno_of(failure))
    };
    let opened = match flags & O_ACCMODE {
        O_RDONLY => open_for(O_RDONLY),
        _ => open_for(O_RDWR).or_else(|_| open_for(O_RDONLY)),
    };
    contents.note_opened(opened.map(|fd| fd as i32));
    if contents.is_sound() {
        cache(&cx).note_opened(cx.host, path.inode);
    }
    opened.or_else(|_| call.open_placeholder(open, flags))
}
