//! A file in memory that the program has open.

use super::attributes;
use crate::attribute_calls::allocated_bytes;
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_coordinator::inodes::{Attributes, Change, Find, Key, List, Punch, Resize};
use ratel_mm::MapSource;
use ratel_mm::map::Prot;
use ratel_mm::memory_file::{MemoryInode, MemoryMapping};
use ratel_platform::{Stat, SysResult, saved_fields};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Descriptor, Executable, File, HostCall, KernelFile, LockKey, Request};
use ratel_vfs::{Transfer, descriptor_calls, io};

/// The longest name of a memfd file.
const LONGEST_NAME: usize = 249;

#[derive(Clone)]
pub struct MemoryFile {
    /// As `/proc` shows it.
    pub path: Vec<u8>,
    inode: Arc<MemoryInode>,
}

saved_fields!(MemoryFile { path } shared { inode });

pub fn memfd_create(host_call: &mut HostCall, call: &Call) -> SysResult {
    let (cx, flags) = (&host_call.cx.clone(), call.args[1] as u32);
    let (known, of_running) = (MFD_CLOEXEC | MFD_ALLOW_SEALING, MFD_EXEC | MFD_NOEXEC_SEAL);
    if flags & !(known | of_running) != 0 || flags & of_running == of_running {
        return Err(Errno::EINVAL.into());
    }
    let name = cx.memory.read_c_string(call.args[0], LONGEST_NAME);
    let name =
        name.map_err(|errno| if errno == Errno::ENAMETOOLONG { Errno::EINVAL } else { errno })?;
    let (rights, seals) = match () {
        _ if flags & MFD_NOEXEC_SEAL != 0 => (0o666, F_SEAL_EXEC),
        _ if flags & MFD_ALLOW_SEALING != 0 => (0o777, 0),
        _ => (0o777, F_SEAL_SEAL),
    };
    let inode = MemoryInode::create(
        cx.link(),
        None,
        Attributes { seals, ..attributes::new(cx, S_IFREG | rights) },
    )?;
    let path = [b"/memfd:", &name[..], b" (deleted)"].concat();
    let flags = O_RDWR | if flags & MFD_CLOEXEC != 0 { O_CLOEXEC } else { 0 };
    host_call.open_inside(Arc::new(MemoryFile::new(inode, &path)), &path, flags)
}

pub fn resize(cx: &Caller, inode: &MemoryInode, size: u64, only_grows: bool) -> Result<(), Errno> {
    let grows = || size > cx.link().get(Find { key: Key::Id(inode.0.id), holds: false }).size;
    if size > cx.size_limit() && grows() {
        return Err(cx.too_large());
    }
    cx.memory.space.write_back_copies(inode.key());
    cx.link().ask(Resize { id: inode.0.id, size, only_grows, now: cx.task.now() })?;
    cx.memory.space.reload_copies(inode.key(), 0..u64::MAX);
    if !only_grows {
        cx.memory.space.lock().truncate_file(inode.key(), size);
    }
    Ok(())
}

impl MemoryFile {
    pub(super) fn new(inode: Arc<MemoryInode>, path: &[u8]) -> Self {
        Self { path: path.into(), inode }
    }

    pub(super) fn id(&self) -> u64 {
        self.inode.0.id
    }

    fn attributes(&self, cx: &Caller) -> Attributes {
        cx.link().get(Find { key: Key::Id(self.id()), holds: false })
    }

    pub fn executable(&self, cx: &Caller) -> Result<Executable, Errno> {
        match self.attributes(cx) {
            it if it.kind() == S_IFLNK => Err(Errno::ELOOP),
            it if it.kind() != S_IFREG => Err(Errno::EACCES),
            it => attributes::check(cx, &it, X_OK),
        }?;
        Ok(Executable::Inside(KernelFile::new(Arc::new(self.clone()), None)))
    }

    fn allocate(&self, cx: &Caller, mode: u32, bytes: Range<u64>) -> Result<(), Errno> {
        match mode {
            0 => resize(cx, &self.inode, bytes.end, true),
            FALLOC_FL_KEEP_SIZE => Ok(()),
            _ if mode == FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE => {
                cx.memory.space.write_back_copies(self.inode.key());
                let punched = cx.link().ask(Punch { id: self.id(), bytes: bytes.clone() });
                punched.map(|()| cx.memory.space.reload_copies(self.inode.key(), bytes))
            }
            _ => Err(Errno::EOPNOTSUPP),
        }
    }
}

impl File for MemoryFile {
    fn stat(&self, cx: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(attributes::stat_of(&self.attributes(cx)))
    }

    fn read_at(
        &self,
        cx: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        match self.inode.read(at, length)? {
            bytes if bytes.is_empty() && self.attributes(cx).kind() == S_IFDIR => {
                Err(Errno::EISDIR)
            }
            bytes => Ok(bytes),
        }
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        cx.memory.space.write_back_copies(self.inode.key());
        Ok(io::read_by_offset(cx, fd, to)?)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        cx.memory.space.write_back_copies(self.inode.key());
        let by = (cx.task.now(), cx.user().is_root());
        let limit = Some(cx.size_limit()).filter(|limit| *limit != u64::MAX);
        let write = |bytes: &[u8], offset: Option<u64>| {
            let start = || offset.unwrap_or_else(|| self.attributes(cx).size);
            match limit.map_or(u64::MAX, |limit| limit.saturating_sub(start())) {
                0 => Err(cx.too_large()),
                room => self.inode.write(offset, &bytes[..bytes.len().min(room as usize)], by),
            }
        };
        Ok(io::write_by_offset(cx, fd, from, write, |range| {
            cx.memory.space.reload_copies(self.inode.key(), range)
        })?)
    }

    fn entries(&self, cx: &Caller, fd: &Descriptor) -> Result<Vec<Entry>, Errno> {
        self.stat(cx, fd)?.check_directory()?;
        let entry = |(name, inode, mode): (_, _, u32)| Entry { name, inode, kind: mode >> 12 };
        Ok(cx.link().get(List(self.path.clone())).into_iter().map(entry).collect())
    }

    fn map(&self, cx: &Caller, fd: &Descriptor, _: Prot) -> MapSource<'static> {
        if self.attributes(cx).kind() != S_IFREG {
            return MapSource::refused(Errno::ENODEV);
        }
        cx.memory.space.write_back_copies(self.inode.key());
        let (Self { path, inode }, is_writable) = (self.clone(), fd.allows(true));
        MapSource::Memory(Box::new(move |request| {
            MemoryMapping::open(inode, path, is_writable, request)
        }))
    }

    fn lock_key(&self, _: &Caller, _: &Descriptor) -> Option<LockKey> {
        Some(LockKey { id: self.id().into(), is_on_host: false })
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        attributes::apply(request, &self.inode, &self.attributes(&request.cx()))
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        const ALL_SEALS: u32 = 2 * F_SEAL_EXEC - 1;
        let (cx, [_, second, third, ..]) = (&host_call.cx, call.args);
        let done = match (call.number as u32, second as u32) {
            (__NR_fcntl, F_GET_SEALS) => return Ok(self.attributes(cx).seals.into()),
            (__NR_fcntl, F_ADD_SEALS) if !fd.allows(true) => Err(Errno::EPERM),
            (__NR_fcntl, F_ADD_SEALS) if third as u32 & !ALL_SEALS == 0 => cx.link().ask(Change {
                id: self.id(),
                more_seals: Some(third as u32),
                ..Change::default()
            }),
            (__NR_fallocate, _) if !fd.allows(true) => Err(Errno::EBADF),
            (__NR_fallocate, mode) => self.allocate(cx, mode, allocated_bytes(call)?),
            _ => return Err(descriptor_calls::refusal(call)),
        };
        Ok(done.map(|()| 0)?)
    }

    fn reopen(&self, cx: &Caller, flags: u32) -> Option<Result<Arc<dyn File>, Errno>> {
        let checked = attributes::check_open(cx, &self.attributes(cx), flags);
        let emptied =
            || if flags & O_TRUNC != 0 { resize(cx, &self.inode, 0, false) } else { Ok(()) };
        Some(checked.and_then(|()| emptied()).map(|()| Arc::new(self.clone()) as _))
    }

    fn is_in_memory(&self) -> bool {
        true
    }
}
