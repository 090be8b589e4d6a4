//! Encrypted and private directories. Each is a volume, which the owner of the run's state keeps, so
//! nearly every call here is one request. The host hears of no name.

mod file;
mod ioctls;
mod mounting;
mod xattrs;

pub use file::VolumeFile;
pub use mounting::mount_all;

use crate::attribute_calls::{new_attribute, new_node};
use crate::{host_path, pipe, shadow};
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::Mount;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_coordinator::Id;
use ratel_coordinator::files::contents::Shape;
use ratel_coordinator::files::names::*;
use ratel_coordinator::files::{self, FIRST_PRIVATE, Location};
use ratel_platform::{Stat, SysResult, syscall};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Executable, FileSystem, FileTypes, HostCall, KernelFile, OpenFile, Path};
use ratel_vfs::{Request, Target, read_only};
use ratel_volume::{Attribute, BLOCK, Part, TOP, User};

/// What one request lists.
const MOST_ENTRIES: usize = 1024;

pub struct VolumeFs;

/// An inode or an open file description.
pub(crate) fn at(start: Id) -> Location {
    Location { start, path: Default::default() }
}

pub(crate) fn location(cx: &Caller, path: &ResolvedPath) -> Location {
    let top = || {
        let volume = match path.mount() {
            Some(Mount::Private) => str::from_utf8(path.host_root())
                .ok()
                .and_then(|it| it.parse::<u16>().ok())
                .map(|it| FIRST_PRIVATE + it),
            _ => cx
                .run()
                .manifest()
                .encrypted_directories
                .iter()
                .position(|it| it == path.root())
                .map(|it| it as u16),
        };
        (files::id_of(volume.expect("the signer has numbered it"), TOP), path.root().len())
    };
    let (start, length) = path.anchor.unwrap_or_else(top);
    Location { start, path: path.path[length..].to_vec().into() }
}

/// `wanted` is as for `access`.
pub(crate) fn examine(cx: &Caller, at: Location, wanted: u32) -> Result<Found, Errno> {
    cx.link().ask(Examine { at, user: cx.user(), wanted })
}

pub(crate) fn stat(cx: &Caller, at: Location) -> Result<Stat, Errno> {
    let Found { id, inode, .. } = examine(cx, at, 0)?;
    let ([user, group], (volume, _)) = (inode.owner, files::split(id).expect("it is an inode's"));
    let (device, blocks) = (
        files::device_of(volume),
        (inode.blocks + u64::from(inode.is_directory())) * (BLOCK as u64 / 512),
    );
    Ok(Stat {
        device,
        links: inode.links,
        user,
        group,
        blocks,
        times: inode.times,
        ..Stat::inside(inode.number, inode.mode, inode.size)
    })
}

/// `mode` is that before the umask.
pub(crate) fn create(cx: &Caller, path: &Path, mode: u32, target: Vec<u8>) -> Result<Id, Errno> {
    cx.link().ask(MakeNode {
        at: location(cx, path),
        actor: cx.creator(),
        mode,
        target: target.into(),
    })
}

pub(crate) fn remove(cx: &Caller, path: &Path, is_directory: bool) -> Result<(), Errno> {
    if path.inode != 0 {
        return Err(if is_directory { Errno::EBUSY } else { Errno::EISDIR });
    }
    let (id, old) =
        cx.link().ask(RemoveName { at: location(cx, path), actor: cx.actor(), is_directory })?;
    shadow::forget(cx, id, old.mode, old.links);
    Ok(())
}

/// Each entry with the position after it.
fn list(cx: &Caller, at: Location, position: u64, most: usize) -> Result<Vec<(Entry, u64)>, Errno> {
    let listed = cx.link().ask(ListDirectory {
        at,
        actor: cx.actor(),
        position,
        most: most.min(MOST_ENTRIES),
    })?;
    let entry =
        |ratel_volume::Entry { name, inode, kind }| Entry { name: name.into_vec(), inode, kind };
    Ok(listed.into_iter().map(|(it, next)| (entry(it), next)).collect())
}

/// All of a directory's.
pub(crate) fn entries(cx: &Caller, path: &ResolvedPath) -> Result<Vec<Entry>, Errno> {
    let (mut all, mut position) = (Vec::new(), 0);
    loop {
        let more = list(cx, location(cx, path), position, MOST_ENTRIES)?;
        let Some((_, next)) = more.last() else { return Ok(all) };
        position = *next;
        all.extend(more.into_iter().map(|(entry, _)| entry));
    }
}

/// `struct statfs`, which is that of the host's disk.
fn file_system(cx: &Caller, at: Location) -> Result<[u64; size_of::<statfs>() / 8], Errno> {
    let (volume, _) = files::split(examine(cx, at, 0)?.id).expect("it is an inode's");
    let on_host = match cx.run().manifest().encrypted_directories.get(usize::from(volume)) {
        Some(top) => host_path::of_mount(cx.run(), &*cx.resolve_directory(top)?),
        None => cx.run().settings.private_directory.clone(),
    };
    cx.host.examine(__NR_statfs, &on_host)
}

/// For a call on a file that is there, which could name it by a path or by a descriptor.
pub(crate) fn apply(request: &mut Request, at: Location) -> SysResult {
    let cx = &request.cx();
    match request.op {
        FileOp::Stat(_) | FileOp::Statx(_) => return read_only::answer(request, &stat(cx, at)?),
        FileOp::StatFs(address) => cx.memory.write_value(address, &file_system(cx, at)?)?,
        FileOp::Access(wanted) => {
            let is_effective = request.call.number == __NR_faccessat2.into()
                && request.call.args[3] as u32 & AT_EACCESS != 0;
            let mut user = cx.user();
            if !is_effective && user.id != cx.task.real_uid() {
                let group = syscall!(cx.host, __NR_getgid)? as u32;
                user =
                    Arc::new(User { id: cx.task.real_uid(), group, groups: user.groups.clone() });
            }
            cx.link().ask(Examine { at, user, wanted })?;
        }
        FileOp::ReadLink { .. } => {
            let found = Some(examine(cx, at, 0)?).filter(|it| it.inode.kind() == S_IFLNK);
            return request.give_target(&found.ok_or(Errno::EINVAL)?.target);
        }
        FileOp::SetMode(_) | FileOp::SetOwnerOrTimes => {
            let actor = cx.actor();
            match new_attribute(request, actor.now)? {
                Attribute::Times([None, None]) => {}
                new => {
                    let (id, old) = cx.link().ask(SetAttribute { at, actor, new })?;
                    if let Attribute::Mode(mode) = new {
                        shadow::set_mode(cx, id, old.kind(), mode);
                    }
                }
            }
        }
        FileOp::GetAttribute | FileOp::SetAttribute
            if matches!(request.call.number as u32, __NR_file_getattr | __NR_file_setattr) =>
        {
            let [_, _, address, size, ..] = request.call.args;
            ioctls::file_attributes(cx, at, request.op.writes(), address, size)?
        }
        FileOp::GetHandle => {
            /// FILEID_INO32_GEN, and the size of such a handle. No inode's number is used twice.
            const HEADER: [u32; 2] = [8, 1];
            let (number, [_, _, handle, mount, flags, _]) =
                (stat(cx, at)?.inode, request.call.args);
            let has_room = cx.memory.read_value::<u32>(handle)? >= HEADER[0];
            cx.memory.write(mount, &[0; 8][..if flags & 1 == 0 { 4 } else { 8 }])?;
            cx.memory.write_value(handle, &HEADER)?;
            has_room
                .then(|| cx.memory.write_value(handle + 8, &number))
                .ok_or(Errno::EOVERFLOW)??
        }
        FileOp::GetAttribute | FileOp::ListAttributes | FileOp::SetAttribute => {
            return xattrs::serve(request, at);
        }
        FileOp::Watch => return crate::inotify::add_watch(request, at),
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(0)
}

impl FileSystem for VolumeFs {
    fn serves(&self, node: &Node) -> bool {
        matches!(node, Node::Mounted(mount) if mount.is_encrypted())
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<VolumeFile>();
    }

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        stat(cx, location(cx, path))
    }

    fn open(&self, request: &mut Request, path: &Path, flags: u32, mode: u32) -> SysResult {
        let cx = &request.cx();
        // Linux takes the descriptor first, and then makes no file if there is none.
        if request.op.creates() && cx.task.may_lack_descriptors() {
            let fd = request.host_call.uninterrupted(|it| {
                it.open_inside(Arc::new(ratel_vfs::HostFile), &path.path, O_CLOEXEC)
            })?;
            request.host_call.uninterrupted(|it| it.close(fd));
        }
        let (file, is_new) = VolumeFile::open(cx, path, flags, mode)?;
        if file.kind == S_IFIFO && flags & O_PATH == 0 {
            let paths = [path.path.clone(), shadow::of_fifo(cx, file.inode)?];
            return pipe::open_fifo(request.host_call, file.hold_inode(cx), paths, flags);
        } else if flags & O_TRUNC != 0 && !is_new {
            file.reshape(cx, Shape::Truncate(0))?;
        }
        request.host_call.open_placeholder(file.opened(path, flags), flags)
    }

    fn apply(&self, request: &mut Request, path: &Path) -> SysResult {
        let cx = &request.cx();
        match request.op {
            op if op.creates() => {
                let (mode, target) = new_node(request)?;
                create(cx, path, mode, target)?;
            }
            op @ (FileOp::Unlink | FileOp::RemoveDirectory) => {
                remove(cx, path, op != FileOp::Unlink)?
            }
            FileOp::Truncate { length } => match stat(cx, location(cx, path))?.kind() {
                S_IFREG | S_IFDIR => VolumeFile::open(cx, path, O_WRONLY, 0)?
                    .0
                    .reshape(cx, Shape::Truncate(length))?,
                _ => return Err(Errno::EINVAL.into()),
            },
            _ => return apply(request, location(cx, path)),
        }
        Ok(0)
    }

    fn add_name(&self, request: &mut Request, from: &Target, to: &Path) -> SysResult {
        let cx = &request.cx();
        let from = match from {
            Target::Path(from) if from.shares_mount_with(to) => location(cx, from),
            Target::Descriptor(fd) if let Some(file) = fd.downcast::<VolumeFile>() => {
                file.location()
            }
            _ => return Err(Errno::EXDEV.into()),
        };
        let flags = if let FileOp::Rename(flags) = request.op { Some(flags) } else { None };
        Ok(cx
            .link()
            .ask(AddName { from, to: location(cx, to), actor: cx.actor(), flags })
            .map(|()| 0)?)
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
        let Found { inode, target, .. } = examine(cx, location(cx, path), 0)?;
        Ok((inode.kind() == S_IFLNK).then(|| target.into_vec()))
    }

    fn check_directory(&self, cx: &Caller, path: &ResolvedPath, enters: bool) -> Result<(), Errno> {
        stat(cx, location(cx, path))?.check_directory()?;
        if enters { examine(cx, location(cx, path), X_OK).map(drop) } else { Ok(()) }
    }

    fn hold_directory(&self, cx: &Caller, path: &Path) -> Result<Option<Arc<OpenFile>>, Errno> {
        // One that the manifest names stays where it is.
        let opened = (path.inode == 0)
            .then(|| VolumeFile::open(cx, path, O_PATH | O_DIRECTORY, 0))
            .transpose();
        Ok(opened
            .map_err(|it: Failure| cx.host.errno_of(it))?
            .map(|(file, _)| file.opened(path, O_PATH)))
    }

    fn open_executable(&self, cx: &Caller, path: &Path) -> Result<Executable, Errno> {
        let file = VolumeFile::open_program(cx, path).map_err(|it| cx.host.errno_of(it))?;
        Ok(Executable::Inside(KernelFile::new(Arc::new(file), None)))
    }

    fn socket_path(
        &self,
        call: &mut HostCall,
        path: &ResolvedPath,
        _: bool,
    ) -> Result<Vec<u8>, Errno> {
        shadow::path(&call.cx, examine(&call.cx, location(&call.cx, path), 0)?.id)
    }

    /// A policy of the host's that could tell two names apart would learn them.
    fn host_path(&self, cx: &Caller, path: &ResolvedPath) -> Option<Vec<u8>> {
        let root = || [host_path::of_mount(cx.run(), path), Part::Root.path()].concat();
        (path.mount() != Some(&Mount::Private)).then(root)
    }
}
