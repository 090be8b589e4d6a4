//! A file of a volume's that the program has open.

use crate::attribute_calls::allocated_bytes;
use crate::signed;
use crate::stream::back_off;
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::walk::ResolvedPath;
use ratel_coordinator::Id;
use ratel_coordinator::files::contents::*;
use ratel_coordinator::files::descriptions::*;
use ratel_coordinator::files::{self, Location};
use ratel_coordinator::objects;
use ratel_mm::MapSource;
use ratel_mm::map::Prot;
use ratel_mm::memory_file::{MemoryInode, MemoryMapping};
use ratel_platform::{Handle, Stat, SysResult, saved_fields, syscall};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Descriptor, File, HostCall, LockKey, Request, Transfer, Whereabouts};
use ratel_vfs::{descriptor_calls, io};
use ratel_volume::LARGEST_SIZE;

/// In seconds: Linux's default for `fs.lease-break-time`.
const LEASE_BREAK_TIME: u64 = 45;

pub struct VolumeFile {
    pub(super) inode: Id,
    /// `S_IFREG` or the like.
    pub(super) kind: u32,
    /// The path of its volume's top.
    top: Vec<u8>,
    /// For a directory in which the manifest lists further names: its own path.
    listed_at: Option<Vec<u8>>,
    description: Arc<Handle>,
}

saved_fields!(VolumeFile { inode, kind, top, listed_at } shared { description });

impl VolumeFile {
    /// Also says whether the file is new.
    pub(super) fn open(
        cx: &Caller,
        path: &ResolvedPath,
        flags: u32,
        mode: u32,
    ) -> Result<(Self, bool), Failure> {
        Self::open_for(cx, path, [flags, mode], false)
    }

    pub(super) fn open_program(cx: &Caller, path: &ResolvedPath) -> Result<Self, Failure> {
        Self::open_for(cx, path, [O_RDONLY, 0], true).map(|(file, _)| file)
    }

    fn open_for(
        cx: &Caller,
        path: &ResolvedPath,
        [flags, mode]: [u32; 2],
        executes: bool,
    ) -> Result<(Self, bool), Failure> {
        let (id, mut began, mut attempts) = (cx.host.random_id(), None, 0);
        loop {
            let creates = flags & (O_CREAT | __O_TMPFILE) != 0;
            let (at, actor) =
                (super::location(cx, path), if creates { cx.creator() } else { cx.actor() });
            let ends_leases =
                began.get_or_insert(actor.now[0]).abs_diff(actor.now[0]) > LEASE_BREAK_TIME;
            let holders = match cx.link().ask(OpenFile {
                id,
                at,
                actor,
                flags,
                mode,
                executes,
                ends_leases,
            })? {
                Opening::Leased(holders) => holders,
                Opening::Done(found, is_new) => {
                    let (description, top) =
                        (Arc::new(Handle { link: cx.link(), id }), path.root().into());
                    let listed_at = (path.children.count != 0).then(|| path.path.clone());
                    return Ok((
                        Self {
                            inode: found.id,
                            kind: found.inode.kind(),
                            top,
                            listed_at,
                            description,
                        },
                        is_new,
                    ));
                }
            };
            holders.iter().for_each(|it| cx.task.tell_of_lease(it.pid, it.signal, it.fd));
            if flags & O_NONBLOCK != 0 {
                return Err(Errno::EAGAIN.into());
            }
            back_off(cx, &mut attempts)?;
        }
    }

    pub(super) fn opened(self, path: &ResolvedPath, flags: u32) -> Arc<ratel_vfs::OpenFile> {
        let handle = self.description.clone();
        ratel_vfs::OpenFile::with_position(Arc::new(self), &path.path, flags, handle)
    }

    pub(super) fn location(&self) -> Location {
        super::at(self.description.id)
    }

    pub(super) fn hold_inode(&self, cx: &Caller) -> Arc<MemoryInode> {
        cx.link().tell(objects::Open(self.inode));
        Arc::new(MemoryInode(Handle { link: cx.link(), id: self.inode }))
    }

    /// The device and the inode, as `stat` shows them.
    fn key(&self) -> (u64, u64) {
        files::key_of(self.inode).expect("it is an inode's")
    }

    pub(super) fn reshape(&self, cx: &Caller, shape: Shape) -> Result<(), Errno> {
        let (space, limit) = (cx.memory.space, cx.size_limit());
        space.write_back_copies(self.key());
        match cx.link().ask(Reshape {
            description: self.description.id,
            actor: cx.actor(),
            shape: shape.clone(),
            limit,
        }) {
            Err(Errno::EFBIG) if limit < LARGEST_SIZE => return Err(cx.too_large()),
            outcome => outcome?,
        }
        space.reload_copies(self.key(), 0..u64::MAX);
        if let Shape::Truncate(size) = shape {
            space.lock().truncate_file(self.key(), size);
        }
        Ok(())
    }

    fn allocate(&self, cx: &Caller, fd: &Descriptor, call: &Call) -> Result<(), Errno> {
        let (bytes, mode) = (allocated_bytes(call)?, call.args[1] as u32);
        let (hole, room) =
            (Shape::Punch(bytes.clone()), Shape::Allocate(bytes, mode & FALLOC_FL_KEEP_SIZE == 0));
        let shapes = match mode & !FALLOC_FL_KEEP_SIZE {
            0 => [None, Some(room)],
            FALLOC_FL_PUNCH_HOLE if mode & FALLOC_FL_KEEP_SIZE != 0 => [Some(hole), None],
            FALLOC_FL_ZERO_RANGE => [Some(hole), Some(room)],
            _ => return Err(Errno::EOPNOTSUPP),
        };
        if !fd.allows(true) {
            return Err(Errno::EBADF);
        }
        shapes.into_iter().flatten().try_for_each(|shape| self.reshape(cx, shape))
    }

    /// The placeholder keeps the signal that F_SETSIG has set.
    fn lease(&self, cx: &Caller, fd: &Descriptor, kind: Option<u32>) -> Result<u32, Errno> {
        let signal = syscall!(cx.host, __NR_fcntl, fd.number, F_GETSIG)? as u32;
        let holder = LeaseHolder { pid: cx.task.pid(), signal, fd: fd.number };
        cx.link().ask(SetLease { description: self.description.id, user: cx.user(), kind, holder })
    }

    fn write_back(&self, cx: &Caller, inode: Option<Id>) -> Result<(), Errno> {
        cx.memory.space.write_back_copies(self.key());
        cx.link().ask(WriteBack { inode, syncs: true })
    }

    /// Gives how many bytes it has written, and why no more.
    fn write_chunks(
        &self,
        cx: &Caller,
        from: &mut Transfer,
        appends: bool,
    ) -> (u64, Result<(), Errno>) {
        let (description, limit, mut total) = (self.description.id, cx.size_limit(), 0);
        loop {
            // After a failure, no bytes tell other writers that they may go on.
            let (taken, offset) = (from.take(io::CHUNK), from.offset.map(|start| start + total));
            let (has_more, failure) =
                (taken.is_ok() && from.remaining() != 0, taken.as_ref().err().copied());
            let (bytes, actor) = (taken.unwrap_or_default(), cx.actor());
            let length = bytes.len() as u64;
            let written = match cx.link().ask(WriteFile {
                description,
                actor,
                offset,
                appends,
                bytes: bytes.into(),
                limit,
                has_more,
            }) {
                Ok(written) => written,
                Err(errno) => return (total, Err(errno)),
            };
            total += written.end - written.start;
            cx.memory.space.reload_copies(self.key(), written.clone());
            if !has_more || written.end - written.start < length {
                return (total, failure.map_or(Ok(()), Err));
            }
        }
    }
}

impl File for VolumeFile {
    fn stat(&self, cx: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        super::stat(cx, self.location())
    }

    fn read_at(
        &self,
        cx: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        let request =
            ReadFile { description: self.description.id, offset: Some(at), length, now: None };
        cx.link().ask(request).map(|bytes| bytes.into_vec())
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        cx.memory.space.write_back_copies(self.key());
        let (description, now) =
            (self.description.id, (fd.open.flags() & O_NOATIME == 0).then(|| cx.task.now()));
        if to.remaining() == 0 && self.kind == S_IFDIR {
            return Err(Errno::EISDIR.into());
        }
        Ok(io::in_chunks(to, |to, offset| {
            let length = to.room(io::CHUNK).or_else(|errno| {
                // At the end of the file, Linux does not look at the buffer.
                let start = offset.unwrap_or_else(|| fd.open.position(cx.host));
                if start >= self.size(cx, fd)? { Ok(0) } else { Err(errno) }
            })?;
            let bytes = cx.link().ask(ReadFile { description, offset, length, now })?;
            to.fill(&bytes).map(|()| (bytes.len(), bytes.len() < length.max(1)))
        })?)
    }

    fn reserve(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        at: Option<u64>,
        length: usize,
    ) -> Result<(), Errno> {
        let start = at.unwrap_or_else(|| fd.open.position(cx.host));
        if start >= cx.size_limit() {
            return Err(cx.too_large());
        }
        self.reshape(cx, Shape::Allocate(start..start + length as u64, false))
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        cx.memory.space.write_back_copies(self.key());
        let flags = fd.open.flags();
        match self.write_chunks(cx, from, flags & O_APPEND != 0 || from.flags & RWF_APPEND != 0) {
            (0, Err(Errno::EFBIG)) if cx.size_limit() < LARGEST_SIZE => Err(cx.too_large().into()),
            (0, Err(Errno::EBUSY)) => Err(Failure::unsupported(
                Errno::EBUSY,
                "a write to what another process has mapped, on SGX1",
            )),
            (0, Err(errno)) => Err(errno.into()),
            (total, _) if flags & O_DSYNC != 0 => {
                Ok(self.write_back(cx, Some(self.inode)).map(|()| total)?)
            }
            (total, _) => Ok(total),
        }
    }

    /// Those that the manifest lists here.
    fn entries(&self, cx: &Caller, _: &Descriptor) -> Result<Vec<Entry>, Errno> {
        let Some(path) = &self.listed_at else { return Ok(Vec::new()) };
        signed::entries(cx, &*cx.resolve_directory(path)?)
    }

    fn more_entries(
        &self,
        cx: &Caller,
        mut position: u64,
        most: usize,
    ) -> Result<Vec<(Entry, u64)>, Errno> {
        let directory =
            self.listed_at.as_ref().map(|path| cx.resolve_directory(path)).transpose()?;
        loop {
            let mut listed = super::list(cx, self.location(), position, most)?;
            let (Some(directory), Some((_, next))) = (&directory, listed.last()) else {
                return Ok(listed);
            };
            position = *next;
            listed.retain(|(entry, _)| {
                let path = cx.vfs.catalog.step(directory, &entry.name);
                path.inode == 0 && path.shares_mount_with(directory)
            });
            if !listed.is_empty() {
                return Ok(listed);
            }
        }
    }

    fn seek(&self, cx: &Caller, offset: i64, whence: u32) -> Option<Result<u64, Errno>> {
        Some(cx.link().ask(Seek { description: self.description.id, offset, whence }))
    }

    fn whereabouts(&self, cx: &Caller) -> Option<Whereabouts> {
        let (beneath, is_removed) = cx.link().get(PathOf(self.description.id));
        // A path from a directory stays good even if another thread leaves or closes that.
        let anchor = Some(if self.kind == S_IFDIR { self.inode } else { self.description.id });
        Some(Whereabouts { path: [&self.top, &beneath[..]].concat(), anchor, is_removed })
    }

    fn map(&self, cx: &Caller, fd: &Descriptor, _: Prot) -> MapSource<'static> {
        if self.kind != S_IFREG {
            return MapSource::refused(Errno::ENODEV);
        }
        cx.memory.space.write_back_copies(self.key());
        let is_frozen =
            || super::examine(cx, self.location(), 0).is_ok_and(|it| it.inode.is_frozen());
        let (inode, is_writable) = (self.hold_inode(cx), fd.allows(true) && !is_frozen());
        let path = self.whereabouts(cx).unwrap_or_default().shown();
        let rules = files::split(self.inode)
            .and_then(|(volume, _)| cx.run().manifest().volumes.get(usize::from(volume)));
        let never_changes = rules.is_some_and(|it| it.is_read_only);
        MapSource::Memory(Box::new(move |request| {
            match never_changes && !request.prot.contains(Prot::WRITE) {
                true => Ok(MemoryMapping::copying(inode, path)),
                false => MemoryMapping::open(inode, path, is_writable, request),
            }
        }))
    }

    fn sync(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        let inode = Some(self.inode).filter(|_| call.number != __NR_syncfs.into());
        Ok(self.write_back(&host_call.cx, inode).map(|()| 0)?)
    }

    fn lock_key(&self, _: &Caller, _: &Descriptor) -> Option<LockKey> {
        Some(LockKey { id: self.inode.into(), is_on_host: false })
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        match request.op {
            FileOp::Truncate { length } => {
                Ok(self.reshape(&request.cx(), Shape::Truncate(length)).map(|()| 0)?)
            }
            FileOp::ReadLink { .. } if self.kind != S_IFLNK => Err(Errno::ENOENT.into()),
            _ => super::apply(request, self.location()),
        }
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, [_, command, argument, ..]) = (&host_call.cx.clone(), call.args);
        match (call.number as u32, command as u32) {
            (__NR_fallocate, _) => Ok(self.allocate(cx, fd, call).map(|()| 0)?),
            (__NR_fcntl, F_SETLEASE) => Ok(self.lease(cx, fd, Some(argument as u32))?.into()),
            (__NR_fcntl, F_GETLEASE) => Ok(self.lease(cx, fd, None)?.into()),
            (__NR_fcntl, F_SETSIG) => {
                host_call.forward_on_placeholders(call).inspect(|_| _ = self.lease(cx, fd, None))
            }
            (__NR_fcntl, F_GETSIG | F_SETOWN | F_GETOWN | F_SETOWN_EX | F_GETOWN_EX) => {
                host_call.forward_on_placeholders(call)
            }
            (__NR_ioctl, command) => {
                Ok(super::ioctls::serve(cx, self, command, argument).map(|()| 0)?)
            }
            (__NR_cachestat, _) => {
                let [offset, length]: [u64; 2] = cx.memory.read_value(command)?;
                (call.args[3] as u32 == 0).then_some(()).ok_or(Errno::EINVAL)?;
                let last = if length == 0 { u64::MAX } else { offset.saturating_add(length - 1) };
                let count =
                    cx.link().ask(CountCached(self.inode, offset >> 12..(last >> 12) + 1))?;
                Ok(cx.memory.write_value(argument, &[count, 0, 0, 0, 0]).map(|()| 0)?)
            }
            _ => Err(descriptor_calls::refusal(call)),
        }
    }
}
