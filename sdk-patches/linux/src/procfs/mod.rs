//! `/proc`. Most of it is the host's, but wherever that would describe Ratel, the runtime describes
//! the program instead ([`overlay`]).
//!
//! Under a manifest it is the file system here. Its links then lead to the enclave's paths, and
//! other processes are there only if the manifest lists all of it.

mod files;
pub(crate) mod listing;
pub(crate) mod overlay;
pub mod path;
pub(crate) mod redirect;
mod text;

pub(crate) use files::control_on_host;

use crate::task_of;
use alloc::{format, sync::Arc, vec::Vec};
use linux_raw_sys::general::{__NR_lstat, __NR_stat, AT_FDCWD};
use path::number;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_catalog::{MachineFile, Mount};
use ratel_fs::hostfs;
use ratel_platform::{Stat, SysResult};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;
use ratel_task::signals;
use ratel_vfs::{
    Caller, Class, Descriptor, Executable, FileSystem, FileTypes, HostFile, OpenFile, Path,
    Request, Whereabouts,
};

pub(crate) struct ProcFs;

fn names(path: &ResolvedPath) -> Vec<&[u8]> {
    path.beneath().split(|byte| *byte == b'/').skip(1).collect()
}

/// What follows the directory of a process, or of one of its threads.
fn in_process<'a, 'b>(names: &'a [&'b [u8]]) -> &'a [&'b [u8]] {
    match names {
        [_, b"task", _, rest @ ..] | [_, rest @ ..] => rest,
        [] => names,
    }
}

/// The same, if that is the caller's process.
fn own_part<'a, 'b>(cx: &Caller, names: &'a [&'b [u8]]) -> Option<&'a [&'b [u8]]> {
    let id = number(names.first()?)?;
    signals::is_own_id(task_of(cx), id).then(|| in_process(names))
}

fn is_another_process(cx: &Caller, path: &ResolvedPath) -> bool {
    let names = names(path);
    own_part(cx, &names).is_none() && !matches!(names[..], [b"self" | b"thread-self"])
}

/// For an entry of `fd` that leads to the open file itself. The others lead to their files' paths.
fn descriptor_at(cx: &Caller, path: &ResolvedPath) -> Option<Descriptor> {
    let [b"fd", name] = own_part(cx, &names(path))?[..] else { return None };
    let fd = cx.descriptor(number(name)?).ok()?;
    (fd.class() == Class::Stream || fd.file().is_passable() || fd.file().is_in_memory())
        .then_some(fd)
}

/// The host's own would tell of its mounts and cgroups, which the program does not have.
fn machine_file(cx: &Caller, path: &ResolvedPath) -> Option<MachineFile> {
    match own_part(cx, &names(path)).filter(|_| cx.run().is_signed())? {
        [b"mounts"] => Some(MachineFile::Mounts),
        [b"mountinfo"] => Some(MachineFile::MountInfo),
        [b"cgroup"] => Some(MachineFile::OwnCgroup),
        _ => None,
    }
}

/// Such a file, as its own file system knows it.
fn as_machine_file(cx: &Caller, path: &Path) -> Option<Path> {
    let mut resolved = path.resolved.clone();
    resolved.node = Node::Mounted(Mount::Machine(machine_file(cx, path)?));
    Some(Path { file_system: cx.vfs.file_system(&resolved.node), resolved, ..*path })
}

/// For a link to an open file, the program's own or the working directory: where that is now.
fn whereabouts(cx: &Caller, path: &ResolvedPath) -> Option<Whereabouts> {
    match own_part(cx, &names(path))? {
        [b"cwd"] => Some(cx.working_directory()),
        [b"fd", name] => cx.descriptor(number(name)?).ok()?.open.whereabouts(cx),
        [b"exe"] => {
            let program = task_of(cx).loaded_program()?;
            let fixed =
                || Whereabouts { path: program.real_path.clone(), ..Whereabouts::default() };
            Some(program.file.descriptor().open.whereabouts(cx).unwrap_or_else(fixed))
        }
        _ => None,
    }
}

fn check(cx: &Caller, path: &ResolvedPath, op: FileOp) -> Result<(), Errno> {
    let is_whole = path.mount() == Some(&Mount::Processes { is_whole: true });
    // `realpath` asks this of each directory on the way to a listed file.
    let is_on_the_way = path.children.count > 0 && matches!(op, FileOp::ReadLink { .. });
    if !is_whole && !is_on_the_way && !path.is_root() && is_another_process(cx, path) {
        let mut unlisted = path.clone();
        unlisted.node = Node::Unlisted;
        return Err(cx.vfs.deny(&unlisted, op));
    }
    if op.changes_names() { Err(Errno::EACCES) } else { Ok(()) }
}

impl FileSystem for ProcFs {
    fn serves(&self, node: &Node) -> bool {
        matches!(node, Node::Mounted(Mount::Processes { .. }))
    }

    fn register(&self, types: &mut FileTypes) {
        files::register(types);
    }

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        cx.host.examine(__NR_lstat, &path.path)
    }

    fn open(&self, request: &mut Request, path: &Path, flags: u32, mode: u32) -> SysResult {
        let cx = &request.cx();
        check(cx, path, request.op)?;
        if let Some(path) = as_machine_file(cx, path) {
            return path.file_system.open(request, &path, flags, mode);
        }
        let file = match descriptor_at(cx, path) {
            Some(fd) if fd.class() == Class::Stream => match fd.file().reopen(cx, flags) {
                Some(file) => OpenFile::new(file?, fd.open.path.as_deref(), flags),
                None => fd.open,
            },
            Some(fd) => OpenFile::new(Arc::new(HostFile), fd.open.path.as_deref(), flags),
            None => OpenFile::new(Arc::new(HostFile), Some(&path.path), flags),
        };
        overlay::open(request, path, flags, Some((file, mode)))
    }

    fn apply(&self, request: &mut Request, path: &Path) -> SysResult {
        let cx = &request.cx();
        check(cx, path, request.op)?;
        if let Some(path) = as_machine_file(cx, path) {
            return path.file_system.apply(request, &path);
        }
        let target = match request.op {
            FileOp::ReadLink { .. } if let Some(file) = whereabouts(cx, path) => Some(file.shown()),
            FileOp::ReadLink { .. }
                if let Some(target) =
                    redirect::mapped_file_at(task_of(cx), AT_FDCWD, &path.path) =>
            {
                Some(target?)
            }
            FileOp::ReadLink { .. } => ProcFs.follow_link(cx, path, true)?,
            _ => None,
        };
        let Some(target) = target else { return overlay::apply(request, path) };
        cx.check_link(path, &target)?;
        request.give_target(&target)
    }

    /// The host follows the link to a file of its own, if that ends the path.
    fn follow_link(
        &self,
        cx: &Caller,
        path: &ResolvedPath,
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        let (names, task) = (names(path), task_of(cx));
        Ok(Some(match (&names[..], own_part(cx, &names)) {
            ([b"self"], _) => format!("{}", task.pid()).into(),
            ([b"thread-self"], _) => format!("{}/task/{}", task.pid(), task.tid()).into(),

            (_, Some([b"root"])) => "/".into(),

            (_, Some([b"fd", _])) if is_last && descriptor_at(cx, path).is_some() => {
                return Ok(None);
            }
            (_, Some([b"exe" | b"cwd"] | [b"fd", _])) => {
                match whereabouts(cx, path).ok_or(Errno::ENOENT)? {
                    Whereabouts { anchor: Some(_), .. } if is_last => return Ok(None),
                    file => file.shown(),
                }
            }
            (_, Some([b"map_files" | b"ns", _])) => return Err(Errno::EACCES),
            (_, None) if path.mount() == Some(&Mount::Processes { is_whole: true }) => {
                redirect::refuse_placeholder(task, &path.path)?;
                return hostfs::link_target(cx.host, &path.path);
            }
            _ => return Ok(None),
        }))
    }

    fn follow_to_file(&self, cx: &Caller, path: &ResolvedPath) -> Option<Whereabouts> {
        whereabouts(cx, path).filter(|it| it.anchor.is_some())
    }

    fn is_hosts_link(&self, cx: &Caller, path: &ResolvedPath) -> bool {
        is_another_process(cx, path)
    }

    fn is_magic_link(&self, path: &ResolvedPath) -> bool {
        matches!(
            in_process(&names(path)),
            [b"exe" | b"root" | b"cwd"] | [b"fd" | b"map_files" | b"ns", _]
        )
    }

    /// Of the descriptors, only those of the host's own files are, such as standard output.
    fn is_public(&self, cx: &Caller, path: &ResolvedPath) -> bool {
        let Some(fd) = descriptor_at(cx, path) else { return machine_file(cx, path).is_some() };
        let is_plain = |path: Vec<u8>| {
            cx.resolve(AT_FDCWD, path, false).is_ok_and(|it| it.mount() == Some(&Mount::Plain))
        };
        fd.downcast::<HostFile>().is_some() && fd.open.path.clone().is_none_or(is_plain)
    }

    fn check_directory(&self, cx: &Caller, path: &ResolvedPath, _: bool) -> Result<(), Errno> {
        check(cx, path, FileOp::Enter)?;
        cx.host.examine::<Stat>(__NR_stat, &path.path)?.check_directory()
    }

    fn open_executable(&self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        overlay::executable_in_memory(cx, path).unwrap_or(Err(Errno::EACCES))
    }

    fn host_path(&self, _: &Caller, path: &ResolvedPath) -> Option<Vec<u8>> {
        Some(path.path.clone())
    }
}
