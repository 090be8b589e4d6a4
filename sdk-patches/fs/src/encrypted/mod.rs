//! Encrypted and private directories. The host keeps the directories, and for each file or link one
//! of its own, in the format of [`ratel_vault`].

mod contents;
mod directory;
mod file;
mod keys;
mod locks;
mod naming;
mod stored;

pub(crate) use directory::entries;

use crate::host_path::{self, HostPath};
use crate::{hostfs, memory, pipe};
use alloc::{sync::Arc, vec::Vec};
use directory::HostEntry;
use file::{EncryptedFile, EncryptedMapping};
use linux_raw_sys::general::*;
use ratel_catalog::Mount;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_coordinator::inodes::Remove;
use ratel_platform::{Host, HostFd, Mutex, Run, Stat, SysResult};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use ratel_vault::{KeyRequest, may_be_link, names};
use ratel_vfs::{Caller, Executable, FileSystem, FileTypes, HostCall, KernelFile, OpenFile, Path};
use ratel_vfs::{Request, Target, path, read_only};
use zeroize::Zeroizing;

/// Ratel must read a file to write it, and write it to rename it. The header has the real mode.
const OWNERS_RIGHTS: u32 = 0o600;

pub struct EncryptedFs {
    host: &'static Host,
    run: &'static Run,
    locked: Mutex<locks::LockedFiles>,
    /// The sealing key that was derived last.
    sealing_key: Mutex<Option<(KeyRequest, Zeroizing<[u8; 32]>)>>,
}

fn check_name(path: &ResolvedPath) -> Result<(), Errno> {
    if names::is_unfinished(path::split(path.beneath()).1) { Err(Errno::EPERM) } else { Ok(()) }
}

/// For a name that has gone, and that may have been a socket's or a FIFO's.
fn forget_node(cx: &Caller, path: &ResolvedPath) {
    cx.link().tell(Remove { path: path.path.clone(), is_directory: false });
}

impl EncryptedFs {
    pub fn new(host: &'static Host, run: &'static Run) -> Self {
        Self { host, run, locked: Mutex::default(), sealing_key: Mutex::default() }
    }

    fn open_at(
        &'static self,
        call: &mut HostCall,
        path: &ResolvedPath,
        flags: u32,
        mode: u32,
    ) -> SysResult {
        let (cx, op) = (&call.cx.clone(), FileOp::Open { flags, mode });
        let must_be_new = op.creates() && flags & O_EXCL != 0;
        let (stored, is_new) = match (!must_be_new).then(|| self.stored(cx, path, false)) {
            None | Some(Err(Errno::ENOENT)) if op.creates() => {
                let is_new = match self.create(cx, path, S_IFREG | mode, &[]) {
                    Err(Errno::EEXIST) if !must_be_new => false,
                    created => created.map(|()| true)?,
                };
                (self.stored(cx, path, false)?, is_new)
            }
            stored => (stored.expect("only O_CREAT skips it")?, false),
        };
        read_only::check_open(stored.kind(), flags & !O_EXCL)?;
        if stored.kind() == S_IFIFO && flags & O_PATH == 0 {
            let paths = [path.path.clone(), stored.pin.link()];
            return pipe::open_fifo(call, memory::hold(cx, path)?.1, paths, flags);
        }
        // The file may have been made, so the call cannot start over.
        call.go_to_the_end();
        let (on_host, kept) = (stored.pin.link(), flags & (O_CLOEXEC | O_SYNC));
        let Some(found) = stored.file else {
            let open = OpenFile::new(Arc::new(HostEntry), Some(&path.path), flags);
            return call.open(open, on_host, kept | flags & O_PATH, 0);
        };
        drop(found.fd);
        let reads = flags & O_PATH == 0 && flags & O_ACCMODE != O_WRONLY;
        let wanted = if reads { R_OK } else { 0 } | if op.writes() { W_OK } else { 0 };
        if !is_new && !file::permits(self.host, &found.metadata, wanted) {
            return Err(Errno::EACCES.into());
        }
        let contents = Arc::new(found.contents);
        let file = Arc::new(EncryptedFile { contents: contents.clone() });
        let access = if op.writes() { O_RDWR } else { O_RDONLY };
        let fd =
            call.open(OpenFile::new(file, Some(&path.path), flags), on_host, kept | access, 0)?;
        if flags & O_TRUNC != 0 && !is_new {
            contents.truncate(cx, fd as i32, 0).inspect_err(|_| call.close(fd))?;
        }
        Ok(fd)
    }

    /// The coordinator hears of it first, so that a FIFO which it does not know is never opened.
    fn make_fifo(request: &mut Request, path: &Path) -> SysResult {
        let cx = request.cx();
        if path.mount() != Some(&Mount::Private) {
            return Err(Failure::unsupported(Errno::EPERM, "a FIFO in an encrypted directory"));
        }
        memory::create(&cx, path, S_IFIFO, &[])?;
        request.host_call.go_to_the_end();
        hostfs::forward(request, path).inspect_err(|_| forget_node(&cx, path))
    }
}

impl FileSystem for EncryptedFs {
    fn serves(&self, node: &Node) -> bool {
        matches!(node, Node::Mounted(mount) if mount.is_encrypted())
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<EncryptedFile>();
        types.file::<HostEntry>();
        types.mapping::<EncryptedMapping>();
    }

    fn stat(&'static self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        let stored = self.stored(cx, path, false)?;
        Ok(stored.file.map_or(stored.stat, |file| contents::stat_of(&file.metadata, stored.stat)))
    }

    fn open(&'static self, request: &mut Request, path: &Path, flags: u32, mode: u32) -> SysResult {
        check_name(path)?;
        self.open_at(request.host_call, path, flags, mode)
    }

    fn apply(&'static self, request: &mut Request, path: &Path) -> SysResult {
        let cx = &request.cx();
        check_name(path)?;
        let writes = match request.op {
            FileOp::MakeSymlink(address) => {
                let target = cx.memory.read_c_string(address, PATH_MAX as usize - 1)?;
                target.first().ok_or(Errno::ENOENT)?;
                return Ok(self.create(cx, path, S_IFLNK | 0o777, &target).map(|()| 0)?);
            }
            FileOp::MakeNode(mode) if matches!(mode & S_IFMT, 0 | S_IFREG) => {
                return Ok(self.create(cx, path, S_IFREG | mode, &[]).map(|()| 0)?);
            }
            FileOp::MakeNode(mode) if mode & S_IFMT == S_IFIFO => {
                return Self::make_fifo(request, path);
            }
            FileOp::MakeNode(_) => {
                return Err(Failure::unsupported(
                    Errno::EPERM,
                    "mknod of a socket among encrypted files",
                ));
            }
            FileOp::RemoveDirectory if path.inode == 0 => {
                directory::remove_unfinished(cx, path);
                return hostfs::forward(request, path);
            }
            FileOp::Unlink => {
                let _names = self.lock_names()?;
                request.host_call.go_to_the_end();
                let outcome = hostfs::forward(request, path);
                if matches!(outcome, Ok(_) | Err(Failure::Errno(Errno::ENOENT))) {
                    forget_node(cx, path);
                }
                return outcome;
            }
            FileOp::MakeDirectory
            | FileOp::RemoveDirectory
            | FileOp::StatFs(_)
            | FileOp::SetOwnerOrTimes => return hostfs::forward(request, path),
            FileOp::Stat(_) | FileOp::Statx(_) => {
                return read_only::answer(request, &self.stat(cx, path)?);
            }
            op => matches!(op, FileOp::Truncate { .. } | FileOp::SetMode(_)),
        };
        let stored = self.stored(cx, path, writes)?;
        match (request.op, &stored.file) {
            (FileOp::Truncate { .. }, Some(file))
                if !file::permits(self.host, &file.metadata, W_OK) =>
            {
                Err(Errno::EACCES.into())
            }
            (_, Some(file)) => file::apply(request, file.fd.number(), &file.contents),
            (_, None) => directory::apply(request, stored.pin.number()),
        }
    }

    fn add_name(&'static self, request: &mut Request, from: &Target, to: &Path) -> SysResult {
        match from {
            Target::Path(from) if from.shares_mount_with(to) => self.give_name(request, from, to),
            _ => Err(Errno::EXDEV.into()),
        }
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn follow_link(
        &'static self,
        cx: &Caller,
        path: &ResolvedPath,
        _: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        let stat = HostPath::of(cx, path)?.examine(__NR_lstat)?;
        if stat.kind() != S_IFREG || !may_be_link(stat.size) {
            return Ok(None);
        }
        let file = self.stored(cx, path, false)?.file;
        file.map_or(Ok(None), |file| file.contents.link_target(file.fd.number()))
    }

    fn check_directory(&self, cx: &Caller, path: &ResolvedPath, _: bool) -> Result<(), Errno> {
        HostPath::of(cx, path)?.examine(__NR_stat)?.check_directory()
    }

    fn open_executable(&'static self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        let stored = self.stored(cx, path, false)?;
        let contents = match stored.file {
            Some(file) if file.metadata.is_link() => return Err(Errno::ELOOP),
            Some(file) if file.metadata.mode & 0o111 != 0 => Arc::new(file.contents),
            _ => return Err(Errno::EACCES),
        };
        let _locked = self.lock_files();
        let fd = HostFd::open(self.host, &stored.pin.link(), O_RDONLY, 0)?;
        Ok(Executable::Inside(KernelFile::new(Arc::new(EncryptedFile { contents }), Some(fd))))
    }

    fn socket_path(
        &self,
        call: &mut HostCall,
        path: &ResolvedPath,
        binds: bool,
    ) -> Result<Vec<u8>, Errno> {
        HostPath::of(&call.cx, path)?.hold(call, !binds)
    }

    fn host_path(&self, _: &Caller, path: &ResolvedPath) -> Option<Vec<u8>> {
        Some(host_path::whole(self.run, path))
    }
}
