//! A file in memory that the program has open.

use super::attributes;
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_coordinator::inodes::{Attributes, Change, Find, Key, List, Punch, Resize};
use ratel_mm::MapSource;
use ratel_mm::map::Prot;
use ratel_mm::memory_file::{MemoryInode, MemoryMapping};
use ratel_platform::{Stat, SysResult, saved_fields, syscall};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Descriptor, Executable, File, HostCall, KernelFile, LockKey, Request};
use ratel_vfs::{Transfer, descriptor_calls, io};
use zerocopy::IntoBytes;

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
        Attributes { seals, ..attributes::new(cx, S_IFREG | rights)? },
    )?;
    let path = [b"/memfd:", &name[..], b" (deleted)"].concat();
    let flags = O_RDWR | if flags & MFD_CLOEXEC != 0 { O_CLOEXEC } else { 0 };
    host_call.open_inside(Arc::new(MemoryFile::new(inode, &path)), &path, flags)
}

// On SGX1 the process's own mappings are copies, which these two keep in step with the file.

fn write_back_copies(cx: &Caller, inode: &MemoryInode) {
    if !cx.host.is_sgx2() {
        cx.memory.space.lock().write_back_file(Some(inode.key()));
    }
}

fn reload_copies(cx: &Caller, inode: &MemoryInode, offsets: Range<u64>) {
    if !cx.host.is_sgx2() {
        cx.memory.space.lock().reload_file(Some(inode.key()), offsets);
    }
}

/// RLIMIT_FSIZE
fn size_limit(cx: &Caller) -> Option<u64> {
    let mut limits = [u64::MAX; 2];
    syscall!(cx.host, __NR_prlimit64, 0, RLIMIT_FSIZE, 0, limits.as_mut_bytes()).ok()?;
    Some(limits[0]).filter(|soft| *soft != u64::MAX)
}

fn too_large(cx: &Caller) -> Errno {
    cx.task.raise(SIGXFSZ);
    Errno::EFBIG
}

pub fn resize(cx: &Caller, inode: &MemoryInode, size: u64, only_grows: bool) -> Result<(), Errno> {
    let grows = || size > cx.link().get(Find { key: Key::Id(inode.0.id), holds: false }).size;
    if size_limit(cx).is_some_and(|limit| size > limit && grows()) {
        return Err(too_large(cx));
    }
    write_back_copies(cx, inode);
    cx.link().ask(Resize { id: inode.0.id, size, only_grows, now: attributes::now(cx)? })?;
    reload_copies(cx, inode, 0..u64::MAX);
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

    fn allocate(&self, cx: &Caller, mode: u32, offset: i64, length: i64) -> Result<(), Errno> {
        if offset < 0 || length <= 0 {
            return Err(Errno::EINVAL);
        }
        let bytes = offset as u64..offset.checked_add(length).ok_or(Errno::EFBIG)? as u64;
        match mode {
            0 => resize(cx, &self.inode, bytes.end, true),
            FALLOC_FL_KEEP_SIZE => Ok(()),
            _ if mode == FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE => {
                write_back_copies(cx, &self.inode);
                let punched = cx.link().ask(Punch { id: self.id(), bytes: bytes.clone() });
                punched.map(|()| reload_copies(cx, &self.inode, bytes))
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
        write_back_copies(cx, &self.inode);
        Ok(io::read_by_offset(cx, fd, to)?)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        write_back_copies(cx, &self.inode);
        let now = attributes::now(cx)?;
        let limit = size_limit(cx);
        let write = |bytes: &[u8], offset: Option<u64>| {
            let start = || offset.unwrap_or_else(|| self.attributes(cx).size);
            match limit.map_or(u64::MAX, |limit| limit.saturating_sub(start())) {
                0 => Err(too_large(cx)),
                room => self.inode.write(offset, &bytes[..bytes.len().min(room as usize)], now),
            }
        };
        Ok(io::write_by_offset(cx, fd, from, write, |range| reload_copies(cx, &self.inode, range))?)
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
        write_back_copies(cx, &self.inode);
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
        let (cx, [_, second, third, fourth, ..]) = (&host_call.cx, call.args);
        let done = match (call.number as u32, second as u32) {
            (__NR_fcntl, F_GET_SEALS) => return Ok(self.attributes(cx).seals.into()),
            (__NR_fcntl, F_ADD_SEALS) if !fd.allows(true) => Err(Errno::EPERM),
            (__NR_fcntl, F_ADD_SEALS) if third as u32 & !ALL_SEALS == 0 => cx.link().ask(Change {
                id: self.id(),
                more_seals: Some(third as u32),
                ..Change::default()
            }),
            (__NR_fallocate, _) if !fd.allows(true) => Err(Errno::EBADF),
            (__NR_fallocate, mode) => self.allocate(cx, mode, third as i64, fourth as i64),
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
