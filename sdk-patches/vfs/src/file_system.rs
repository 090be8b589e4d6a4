//! What can be mounted.

use crate::{Caller, FileTypes, HostCall, KernelFile, OpenFile, Path, Request, Target};
use crate::{Whereabouts, read_only};
use alloc::{sync::Arc, vec::Vec};
use core::any::Any;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_platform::{HostFd, Loader, Saver, Stat, SysResult};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;

/// A file that `execve` has been given.
pub enum Executable {
    /// The enclave checks its bytes, and has found that it may be run.
    Inside(KernelFile),
    /// The host has it at this path, for as long as the descriptor is held.
    OnHost(Vec<u8>, Option<HostFd>),
}

/// The first four methods make a read-only file system. The call's flags have been checked, and its
/// path has been followed, beforehand.
pub trait FileSystem: Any + Sync {
    /// Whether it is what the mount table means by this entry.
    fn serves(&self, node: &Node) -> bool;

    /// Lists the types of its files and mappings, so that a child can load them.
    fn register(&self, types: &mut FileTypes);

    /// Never follows a link.
    fn stat(&'static self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno>;

    /// Gives the program's new descriptor, from one of the `open` methods of [`HostCall`].
    fn open(&'static self, request: &mut Request, path: &Path, flags: u32, mode: u32) -> SysResult;

    /// Any other call that names one file.
    fn apply(&'static self, request: &mut Request, path: &Path) -> SysResult {
        read_only::apply_to_path(request, path)
    }

    /// `link` or `rename`, to a new name in this file system.
    fn add_name(&'static self, request: &mut Request, _from: &Target, to: &Path) -> SysResult {
        Err(request.cx().vfs.deny(to, FileOp::MakeDirectory).into())
    }

    /// Whether names can be added and removed.
    fn is_writable(&self) -> bool {
        false
    }

    /// For the resolver: the target, if this is a link that it must follow.
    fn follow_link(
        &'static self,
        _: &Caller,
        _: &ResolvedPath,
        _is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        Ok(None)
    }

    /// Whether the host would have chosen that target.
    fn is_hosts_link(&self, _: &Caller, _: &ResolvedPath) -> bool {
        false
    }

    /// Whether this leads to an open file, as some links in `/proc` do.
    fn is_magic_link(&self, _: &ResolvedPath) -> bool {
        false
    }

    /// For `/proc`: whether this holds only what the host knows, so that its links may lead here.
    fn is_public(&self, _: &Caller, _: &ResolvedPath) -> bool {
        false
    }

    /// Fails unless it is a directory. With `enters`, the caller must also have the right to
    /// search.
    fn check_directory(
        &'static self,
        cx: &Caller,
        path: &ResolvedPath,
        _enters: bool,
    ) -> Result<(), Errno> {
        self.stat(cx, path)?.check_directory()
    }

    /// For a working directory that can be renamed: a file that follows it.
    fn hold_directory(&'static self, _: &Caller, _: &Path) -> Result<Option<Arc<OpenFile>>, Errno> {
        Ok(None)
    }

    /// For a link in `/proc`: where the open file is that it leads to, if that keeps track of it.
    fn follow_to_file(&self, _: &Caller, _: &ResolvedPath) -> Option<Whereabouts> {
        None
    }

    fn open_executable(&'static self, _: &Caller, _: &Path) -> Result<Executable, Errno> {
        Err(Errno::EACCES)
    }

    /// The host's path for a Unix socket, good for the length of the call.
    fn socket_path(
        &'static self,
        _: &mut HostCall,
        _: &ResolvedPath,
        _binds: bool,
    ) -> Result<Vec<u8>, Errno> {
        Err(Errno::EACCES)
    }

    /// Where the host has the file, if it has. Its policies go by that.
    fn host_path(&self, _: &Caller, _: &ResolvedPath) -> Option<Vec<u8>> {
        None
    }

    /// True if it takes paths as the program gives them, and keeps the working directory. That is
    /// the root of a plain run, where an `open` then stays one OCALL.
    fn resolves_whole_paths(&self) -> bool {
        false
    }

    fn prepare_fork(&self, _: &Caller) {}

    /// For any state of its own that a child inherits.
    fn save_state(&self, _: &mut Saver) {}

    fn load_state(&self, _: &mut Loader) {}
}
