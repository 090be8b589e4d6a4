//! An open file, whatever its kind.

use crate::directory::Entry;
use crate::{Caller, HostCall, LockKey, Path, Position, Request, Transfer, Vfs};
use crate::{descriptor_calls, io, read_only};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::any::Any;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_mm::MapSource;
use ratel_mm::map::Prot;
use ratel_platform::{Handle, Host, Loader, Mutex, Save, Saver, Stat, SysResult};
use ratel_syscalls::{Call, Errno};

/// The flags that an [`OpenFile`] keeps, since the host's descriptor may have others.
pub(crate) const KEPT_FLAGS: u32 = O_ACCMODE
    | O_PATH
    | O_APPEND
    | O_NOFOLLOW
    | O_DIRECT
    | O_NONBLOCK
    | O_DIRECTORY
    | O_SYNC
    | O_NOATIME
    | __O_TMPFILE;

/// How much of a file the host looks after. Each descriptor has a number of the host's in any case,
/// so that `poll` and `dup` work alike on all. For all but the first class that is a *placeholder*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The host's descriptor is the file, and calls on it go there as they are.
    Host,
    /// The host keeps its flags and says when it is ready, but the bytes go through the [`File`].
    Stream,
    /// The enclave keeps its flags and its position.
    Seekable,
    /// The enclave keeps its flags, and it has no position.
    Device,
}

/// What [`File::prepare_close`] gives. It is called once the host has closed the descriptor, or
/// dropped if that has not happened.
pub type Closing<'a> = Box<dyn FnOnce() + 'a>;

/// Where an open file or the working directory is now.
#[derive(Clone, Default)]
pub struct Whereabouts {
    /// Empty for the root.
    pub path: Vec<u8>,
    /// See [`ratel_catalog::walk::ResolvedPath::anchor`].
    pub anchor: Option<u64>,
    pub is_removed: bool,
}

impl Whereabouts {
    /// As its link in `/proc` reads.
    pub fn shown(&self) -> Vec<u8> {
        let path: &[u8] = if self.path.is_empty() { b"/" } else { &self.path };
        [path, if self.is_removed { b" (deleted)" } else { b"" }].concat()
    }
}

/// Only `stat` is required. The rest default to what Linux does for a read-only file that lacks the
/// operation. The access mode, O_PATH and the caller's buffers have been checked beforehand. When
/// the last descriptor is closed, the file is dropped.
pub trait File: Any + Save + Send + Sync {
    fn class(&self) -> Class {
        Class::Seekable
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno>;

    /// Where SEEK_END counts from.
    fn size(&self, cx: &Caller, fd: &Descriptor) -> Result<u64, Errno> {
        self.stat(cx, fd).map(|stat| stat.size)
    }

    /// Gives fewer bytes only at the end, or past [`io::CHUNK`]. The position may be locked, so
    /// this must touch neither the program's memory nor its map.
    fn read_at(&self, cx: &Caller, fd: &Descriptor, _: u64, _: usize) -> Result<Vec<u8>, Errno> {
        Err(if self.stat(cx, fd)?.kind() == S_IFDIR { Errno::EISDIR } else { Errno::EINVAL })
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        Ok(io::read_by_offset(cx, fd, to)?)
    }

    fn write(&self, _: &Caller, _: &Descriptor, _from: &mut Transfer) -> SysResult {
        Err(Errno::EROFS.into())
    }

    /// Whether it can be the source of `sendfile` and the like.
    fn can_splice(&self) -> bool {
        true
    }

    /// Fails now if a write of this length would fail, as far as that can be known.
    fn reserve(&self, _: &Caller, _: &Descriptor, _at: Option<u64>, _: usize) -> Result<(), Errno> {
        Ok(())
    }

    /// Of a directory, without the dots.
    fn entries(&self, _: &Caller, _: &Descriptor) -> Result<Vec<Entry>, Errno> {
        Err(Errno::ENOTDIR)
    }

    /// Those that follow [`Self::entries`] from this position on, each with the position after it.
    fn more_entries(
        &self,
        _: &Caller,
        _position: u64,
        _most: usize,
    ) -> Result<Vec<(Entry, u64)>, Errno> {
        Ok(Vec::new())
    }

    /// `lseek`, if the file does that itself.
    fn seek(&self, _: &Caller, _offset: i64, _whence: u32) -> Option<Result<u64, Errno>> {
        None
    }

    /// For a file that keeps track of its name.
    fn whereabouts(&self, _: &Caller) -> Option<Whereabouts> {
        None
    }

    fn map(&self, _: &Caller, _: &Descriptor, _: Prot) -> MapSource<'static> {
        MapSource::refused(Errno::ENODEV)
    }

    /// `fsync` or `fdatasync`.
    fn sync(&self, _: &mut HostCall, _: &Descriptor, _: &Call) -> SysResult {
        if self.class() == Class::Seekable { Ok(0) } else { Err(Errno::EINVAL.into()) }
    }

    /// What the run's locks know it by. With `None`, only the host's locks count.
    fn lock_key(&self, _: &Caller, fd: &Descriptor) -> Option<LockKey> {
        fd.open.path.as_deref().filter(|_| self.class() == Class::Seekable).map(LockKey::of_path)
    }

    /// The host's part in the record locks of `fcntl`.
    fn lock(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        host_call.forward_on_placeholders(call)
    }

    /// A call that could have named the file by its path, such as `fstat` or `fchmod`.
    fn apply(&self, request: &mut Request, fd: &Descriptor) -> SysResult {
        read_only::apply_to_file(request, fd)
    }

    /// Any other call, such as `ioctl` or those for sockets.
    fn control(&self, _: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        Err(descriptor_calls::refusal(call))
    }

    /// Whether a process that is sent the host's descriptor would have this same file.
    fn is_passable(&self) -> bool {
        self.class() == Class::Host
    }

    /// Comes before each of its descriptors is closed, as Linux's `flush` does. With `is_exec`, that
    /// happens only if the descriptor is marked close-on-exec.
    fn prepare_close(&self, _: &Caller, _: &Descriptor, _is_exec: bool) -> Option<Closing<'_>> {
        None
    }

    /// The process is ending with this descriptor open.
    fn prepare_exit(&self, _: &Caller, _: &Descriptor) {}

    /// From now on another process has it too.
    fn share(&self, _: &Caller) {}

    /// Opens it anew, for its link in `/proc`. With `None`, that leads to its path or to the host.
    fn reopen(&self, _: &Caller, _flags: u32) -> Option<Result<Arc<dyn File>, Errno>> {
        None
    }

    /// Whether its link in `/proc` leads to the file itself, although the host has no part in that.
    fn is_in_memory(&self) -> bool {
        false
    }

    /// `poll` or `epoll` says that a stream has hung up or failed. Gives the events to believe.
    fn confirm_hang_up(&self, _: &Caller, _asked: u32, events: u32) -> u32 {
        events
    }
}

/// An open file description: what copies of a descriptor have in common.
pub struct OpenFile {
    pub file: Arc<dyn File>,
    /// Where it was opened, if the enclave resolved that path. Empty for the root.
    pub path: Option<Vec<u8>>,
    flags: AtomicU32,
    /// The program's memory is never touched while this is held.
    pub(crate) position: Mutex<Position>,
    /// A directory's entries, as they were when the listing began.
    pub(crate) listing: Mutex<Arc<Vec<Entry>>>,
}

impl OpenFile {
    pub fn new(file: Arc<dyn File>, path: Option<&[u8]>, flags: u32) -> Arc<Self> {
        let (path, flags) = (path.map(Vec::from), AtomicU32::new(flags & KEPT_FLAGS));
        Arc::new(Self { file, path, flags, position: Mutex::default(), listing: Mutex::default() })
    }

    /// For a file whose position is the value of this object from the start.
    pub fn with_position(
        file: Arc<dyn File>,
        path: &[u8],
        flags: u32,
        handle: Arc<Handle>,
    ) -> Arc<Self> {
        let open = Self::new(file, Some(path), flags);
        *open.position.lock(handle.link.host) = Position::of(handle.clone());
        open
    }

    /// `None` if the enclave has not resolved its path.
    pub fn whereabouts(&self, cx: &Caller) -> Option<Whereabouts> {
        let fixed = || Some(Whereabouts { path: self.path.clone()?, ..Whereabouts::default() });
        self.file.whereabouts(cx).or_else(fixed)
    }

    /// As the program gave them. Of a file of the host's or a stream, only O_NOFOLLOW counts.
    pub fn flags(&self) -> u32 {
        self.flags.load(Relaxed)
    }

    pub(crate) fn set_flags(&self, mask: u32, new: u32) {
        let _ = self.flags.fetch_update(Relaxed, Relaxed, |old| Some(old & !mask | new & mask));
    }

    pub fn position(&self, host: &Host) -> u64 {
        self.position.lock(host).get()
    }

    pub fn set_position(&self, host: &Host, offset: u64) {
        let mut position = self.position.lock(host);
        position.lock();
        position.set(offset);
    }

    /// Comes before another process is given it.
    pub fn share(&self, cx: &Caller) {
        if self.file.class() == Class::Seekable {
            self.position.lock(cx.host).share(cx.link());
        }
        self.file.share(cx);
    }
}

impl Save for OpenFile {
    fn save(&self, to: &mut Saver) {
        let Self { file, path, flags: _, position, listing: _ } = self;
        to.context::<Vfs>().types.files.save(to, file, &**file);
        to.put(path);
        to.put(&self.flags());
        to.put(position);
    }

    fn load(from: &mut Loader) -> Self {
        let file = from.context::<Vfs>().types.files.load(from);
        let (path, flags) = (from.get(), AtomicU32::new(from.get()));
        Self { file, path, flags, position: from.get(), listing: Mutex::default() }
    }
}

/// An open file, and the host's descriptor through which the caller has reached it.
#[derive(Clone)]
pub struct Descriptor {
    pub number: i32,
    pub open: Arc<OpenFile>,
}

impl Descriptor {
    pub fn file(&self) -> &dyn File {
        &*self.open.file
    }

    pub fn class(&self) -> Class {
        self.file().class()
    }

    /// The file, if it is of this type.
    pub fn downcast<T: File>(&self) -> Option<&T> {
        (self.file() as &dyn Any).downcast_ref()
    }

    pub fn stat(&self, cx: &Caller) -> Result<Stat, Errno> {
        self.file().stat(cx, self)
    }

    /// For a directory: where its path leads now.
    pub fn resolve_again(&self, cx: &Caller) -> Result<Path, Errno> {
        cx.resolve(self.number, b".".into(), true)
    }

    /// Whether the enclave keeps its flags, and so must check them.
    pub(crate) fn has_own_flags(&self) -> bool {
        matches!(self.class(), Class::Seekable | Class::Device)
    }

    /// Whether it also keeps those that F_SETFL changes.
    pub(crate) fn has_own_status(&self) -> bool {
        self.has_own_flags() && !self.file().is_passable()
    }

    pub(crate) fn is_path_only(&self) -> bool {
        self.has_own_flags() && self.open.flags() & O_PATH != 0
    }

    /// True also where only the host can tell.
    pub fn allows(&self, writes: bool) -> bool {
        !self.has_own_flags() || allows(self.open.flags(), writes)
    }

    pub fn map(&self, cx: &Caller, prot: Prot) -> Result<MapSource<'static>, Errno> {
        let is_writing_end = cx.table().pipe_end(self.number) == Some(crate::PipeEnd::Writing);
        match () {
            _ if self.is_path_only() => Err(Errno::EBADF),
            _ if is_writing_end || !self.allows(false) => Ok(MapSource::refused(Errno::EACCES)),
            _ => Ok(self.file().map(cx, self, prot)),
        }
    }
}

pub(crate) fn allows(flags: u32, writes: bool) -> bool {
    let access = flags & (O_ACCMODE | O_PATH);
    access == O_RDWR || access == if writes { O_WRONLY } else { O_RDONLY }
}
