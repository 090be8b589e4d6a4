//! The root of a plain run: the host's files, under the host's own paths.

use crate::procfs::{overlay, redirect};
use crate::task_of;
use alloc::vec::Vec;
use linux_raw_sys::general::{__NR_lstat, __NR_stat};
use ratel_catalog::Mount;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_platform::{Stat, SysResult};
use ratel_syscalls::Errno;
use ratel_vfs::{Caller, Executable, FileSystem, FileTypes, Path, Request, Target};

pub struct HostRoot;

impl FileSystem for HostRoot {
    fn serves(&self, node: &Node) -> bool {
        *node == Node::Mounted(Mount::Plain)
    }

    /// Its files are the host's, or those of [`crate::procfs`].
    fn register(&self, _: &mut FileTypes) {}

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        cx.host.examine(__NR_lstat, &path.path)
    }

    fn open(&self, request: &mut Request, path: &Path, flags: u32, _: u32) -> SysResult {
        overlay::open(request, path, flags, None)
    }

    fn apply(&self, request: &mut Request, path: &Path) -> SysResult {
        overlay::apply(request, path)
    }

    fn add_name(&self, request: &mut Request, from: &Target, to: &Path) -> SysResult {
        let from = match from {
            Target::Descriptor(_) => Vec::new(),
            Target::Path(from) if self.serves(&from.node) => overlay::path_for_host(request, from)?,
            Target::Path(_) => return Err(Errno::EXDEV.into()),
        };
        request.forward_pair(from, to.path.clone())
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn check_directory(&self, cx: &Caller, path: &ResolvedPath, _: bool) -> Result<(), Errno> {
        cx.host.examine::<Stat>(__NR_stat, &path.path)?.check_directory()
    }

    fn open_executable(&self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        if let Some(outcome) = overlay::executable_in_memory(cx, path) {
            return outcome;
        }
        let redirected = redirect::through_links(task_of(cx), path.directory, &path.path)?;
        Ok(Executable::OnHost(redirected.unwrap_or_else(|| path.path.clone()), None))
    }

    fn resolves_whole_paths(&self) -> bool {
        true
    }
}
