//! One call of the program's on its way to the host: what the marshalling needs of the runtime.

use crate::batch::Wish;
use crate::table::Slot;
use crate::{Caller, Class, File, OpenFile, PipeEnd, coherence, unopened};
use alloc::{sync::Arc, vec, vec::Vec};
use core::cell::RefCell;
use core::ops::RangeInclusive;
use linux_raw_sys::{general::*, net::AF_NETLINK};
use ratel_abi::ocall::area;
use ratel_platform::{HostFd, OcallArea, SysResult, call_of, shown};
use ratel_syscalls::{Call, Errno, Failure, Guest, Interruption, Lie, ProgramMemory, Watches};
use zerocopy::IntoBytes;

/// Following a path takes no more of the call buffer than this.
const RUNTIME_CALLS_REACH: usize = 24 << 10;

/// Where [`HostCall::forward_with`] shows its bytes. No memory of the program's lies there.
pub const SCRATCH: u64 = 0x7000_0000_0000;

/// The fingerprints of the real paths that a policy has judged. See [`area::JUDGED_PATHS`].
type Fingerprints = [[u8; 16]; 2];

/// Sees the socket addresses and the messages of a call, as they are staged.
pub trait AddressScreen: Sync {
    /// Gives the host's path for a socket's, if that is another.
    fn screen(
        &self,
        call: &mut HostCall,
        number: u64,
        address: &[u8],
    ) -> Result<Option<Vec<u8>>, Errno>;
    fn count_message(&self, was_sent: bool, bytes: u64);
}

pub struct HostCall {
    pub cx: Caller,
    area: OcallArea,
    /// The call that is being forwarded.
    number: u32,
    first_argument: u64,
    is_interruptible: bool,
    takes_placeholders: bool,
    pub screen: Option<&'static dyn AddressScreen>,
    /// Paths and structures that have been read already, by address: what was checked is what is
    /// used.
    pinned: Vec<(u64, Vec<u8>)>,
    /// The files that those paths lead through.
    held: Vec<HostFd>,
    /// What the next new descriptors are to stand for, the last first.
    installing: Vec<Arc<OpenFile>>,
    opened: u8,
    /// Files that have lost a descriptor. They are dropped when the call is over.
    released: Vec<Arc<OpenFile>>,
    pub judged: Fingerprints,
    was_elsewhere: bool,
    /// What lies at [`SCRATCH`].
    scratch: RefCell<Vec<u8>>,
    /// What the descriptors that a message brings stand for, and their numbers.
    pub receiving: Option<(Arc<OpenFile>, Vec<i32>)>,
    /// `None` unless the call that is being forwarded asks for one.
    read_ahead: Option<Vec<u8>>,
}

impl HostCall {
    #[inline]
    pub fn new(cx: Caller) -> Self {
        Self {
            cx,
            area: cx.host.area(),
            number: 0,
            first_argument: 0,
            is_interruptible: true,
            takes_placeholders: false,
            screen: None,
            pinned: Vec::new(),
            held: Vec::new(),
            installing: Vec::new(),
            opened: 0,
            released: Vec::new(),
            judged: Default::default(),
            was_elsewhere: false,
            scratch: RefCell::default(),
            receiving: None,
            read_ahead: None,
        }
    }

    /// For a call that is made under a lock, or is past the point where it could start over.
    pub fn go_to_the_end(&mut self) -> &mut Self {
        self.is_interruptible = false;
        self
    }

    /// The same, for only some calls.
    pub fn uninterrupted<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let before = core::mem::replace(&mut self.is_interruptible, false);
        let outcome = action(self);
        self.is_interruptible = before;
        outcome
    }

    /// Has the host make the call. A descriptor that is not the host's own counts as closed.
    // Otherwise each calling crate would get its own copy of the marshalling.
    #[inline(never)]
    pub fn forward(&mut self, call: &Call) -> SysResult {
        (self.number, self.first_argument, self.opened) = (call.number as u32, call.args[0], 0);
        let _numbering = unopened::before_forwarding(&self.cx, call);
        let class = || self.installing.last().map_or(Class::Host, |open| open.file.class());
        let Some(wish) = Wish::of(&self.cx, call, class) else {
            return ratel_syscalls::forward(self, call);
        };
        self.read_ahead = wish.is_worthwhile(&self.cx).then(Vec::new);
        let outcome = ratel_syscalls::forward(self, call);
        let read_ahead = self.read_ahead.take().unwrap_or_default();
        outcome.inspect(|result| wish.accept(&self.cx, call, *result, read_ahead))
    }

    /// The same, for a call that moves no file's bytes, so that placeholders may take part.
    pub fn forward_on_placeholders(&mut self, call: &Call) -> SysResult {
        self.with_placeholders(|this| this.forward(call))
    }

    /// The same, for a call whose buffers are `bytes`, at [`SCRATCH`]. It may pass any descriptor.
    pub fn forward_with(&mut self, call: &Call, bytes: &mut Vec<u8>) -> SysResult {
        core::mem::swap(self.scratch.get_mut(), bytes);
        let outcome = self.forward_on_placeholders(call);
        core::mem::swap(self.scratch.get_mut(), bytes);
        outcome
    }

    /// Shows `action` the bytes at an address from [`SCRATCH`] on.
    #[cold]
    fn in_scratch(
        &self,
        address: u64,
        len: u64,
        action: impl FnOnce(&mut [u8]),
    ) -> Result<(), Errno> {
        let mut scratch = self.scratch.borrow_mut();
        let rest = scratch.get_mut((address - SCRATCH) as usize..);
        rest.and_then(|rest| rest.get_mut(..len as usize)).map(action).ok_or(Errno::EFAULT)
    }

    fn room_in_scratch(&self, address: u64) -> u64 {
        (SCRATCH + self.scratch.borrow().len() as u64).saturating_sub(address)
    }

    /// Takes note of a descriptor that an OCALL other than a system call has given.
    pub fn adopt(&mut self, fd: u64, file: Arc<OpenFile>) -> SysResult {
        self.number = __NR_accept;
        self.installing([file], |this| {
            Ok(this.opened(fd.min(i32::MAX as u64) as i32, None).map(|()| fd)?)
        })
    }

    pub(crate) fn with_placeholders<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let before = core::mem::replace(&mut self.takes_placeholders, true);
        let outcome = action(self);
        self.takes_placeholders = before;
        outcome
    }

    /// For a call that gives new descriptors. They stand for these files from the moment that any
    /// thread can use them.
    pub fn installing<const N: usize>(
        &mut self,
        files: [Arc<OpenFile>; N],
        make: impl FnOnce(&mut Self) -> SysResult,
    ) -> SysResult {
        self.installing = files.into_iter().rev().collect();
        let outcome = make(self);
        self.installing.clear();
        outcome
    }

    /// Gives the program a descriptor for `file`, which the host opens at `host_path`.
    pub fn open(
        &mut self,
        file: Arc<OpenFile>,
        host_path: Vec<u8>,
        flags: u32,
        mode: u32,
    ) -> SysResult {
        let mut call = call_of(__NR_openat, &[AT_FDCWD as u64, 0, flags.into(), mode.into()]);
        self.set_path(&mut call, 1, host_path);
        self.installing([file], |this| coherence::forward(this, &call))
    }

    /// The same, but with ELOOP if there is any link in the path. It makes no file.
    pub fn open_without_links(
        &mut self,
        file: Arc<OpenFile>,
        host_path: Vec<u8>,
        flags: u32,
    ) -> SysResult {
        let how = [flags, 0, RESOLVE_NO_SYMLINKS].map(u64::from);
        let mut call =
            call_of(__NR_openat2, &[AT_FDCWD as u64, 0, SCRATCH, size_of_val(&how) as u64]);
        self.set_path(&mut call, 1, host_path);
        self.installing([file], |this| this.forward_with(&call, &mut how.as_bytes().into()))
    }

    /// The same for a file that the host has no part in. `path` is the enclave's.
    pub fn open_inside(&mut self, file: Arc<dyn File>, path: &[u8], flags: u32) -> SysResult {
        self.open_placeholder(OpenFile::new(file, Some(path), flags), flags)
    }

    pub fn open_placeholder(&mut self, file: Arc<OpenFile>, flags: u32) -> SysResult {
        let cx = self.cx;
        self.go_to_the_end();
        if cx.vfs.has_host_root() {
            // The program may have moved to a root without /dev, or a policy may deny it.
            let flags = if flags & O_CLOEXEC != 0 { MFD_CLOEXEC } else { 0 };
            let mut call = call_of(__NR_memfd_create, &[0, flags.into()]);
            self.set_path(&mut call, 0, "ratel".into());
            return self.installing([file], |this| this.forward(&call));
        }
        match self.open(file.clone(), "/dev/null".into(), flags & O_CLOEXEC | O_RDWR, 0) {
            // A program would take the host's errno for the file's absence.
            Err(Failure::Errno(errno))
                if cx.run().is_signed()
                    && !(errno == Errno::EMFILE && cx.task.may_lack_descriptors()) =>
            {
                cx.host.end_run(format_args!(
                    "the host gives no descriptor for {}: {errno}; it needs /dev/null, and room \
                     under `ulimit -n`",
                    shown(file.path.as_deref().filter(|path| !path.is_empty()).unwrap_or(b"/"))
                ))
            }
            outcome => outcome,
        }
    }

    /// Takes back a descriptor that the program has not been told of.
    pub fn close(&mut self, fd: u64) {
        let _ = self.forward_on_placeholders(&call_of(__NR_close, &[fd]));
    }

    /// Makes `bytes` what the call finds at `address`.
    pub fn pin(&mut self, address: u64, bytes: Vec<u8>) {
        self.pinned.push((address, bytes));
    }

    /// Gives the host `path` as argument `index`.
    pub fn set_path(&mut self, call: &mut Call, index: usize, path: Vec<u8>) {
        // Both paths of a call may lie at one address. None of the program's lies at these.
        call.args[index] = 1 + index as u64;
        self.pin(call.args[index], path);
    }

    fn pinned_at(&self, address: u64) -> Option<&[u8]> {
        self.pinned.iter().rfind(|(known, _)| *known == address).map(|(_, bytes)| &bytes[..])
    }

    /// Keeps a file open until the call is over.
    pub fn hold(&mut self, file: impl IntoIterator<Item = HostFd>) {
        self.held.extend(file);
    }

    /// `None` if the paths have led elsewhere, so that the call was not made.
    pub fn only_at<T>(
        &mut self,
        judged: Fingerprints,
        make: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let pinned = self.pinned.len();
        self.judged = judged;
        let outcome = make(self);
        self.pinned.truncate(pinned);
        (!core::mem::take(&mut self.was_elsewhere)).then_some(outcome)
    }

    /// Lets `action` make calls of the runtime's own while this one is half staged.
    pub fn between_arguments<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let mut staged = vec![0; RUNTIME_CALLS_REACH];
        self.area.get(area::CALL, &mut staged);
        let outcome = action(self);
        self.area.put(area::CALL, &staged);
        outcome
    }

    /// `call` makes the OCALL.
    #[inline]
    fn around_ocall<T>(&mut self, call: impl FnOnce() -> T) -> T {
        if self.read_ahead.is_none() {
            return self.at_judged_paths(call);
        }
        let (outcome, bytes) = self.cx.host.with_read_ahead(|| self.at_judged_paths(call));
        self.read_ahead = Some(bytes);
        outcome
    }

    #[inline]
    fn at_judged_paths<T>(&mut self, call: impl FnOnce() -> T) -> T {
        if self.judged[0] == [0; 16] {
            return call();
        }
        self.area.put(area::JUDGED_PATHS, self.judged.as_flattened());
        let outcome = call();
        self.was_elsewhere |= self.area.word(area::IS_ELSEWHERE) != 0;
        self.area.put(area::JUDGED_PATHS, &[0; 40]);
        outcome
    }

    fn new_slot(&mut self) -> Slot {
        let usual = self.receiving.as_ref().map_or(&self.cx.vfs.unknown_file, |it| &it.0);
        let open = self.installing.pop().unwrap_or_else(|| usual.clone());
        let is_pipe = matches!(self.number, __NR_pipe | __NR_pipe2);
        let end = if self.opened == 0 { PipeEnd::Reading } else { PipeEnd::Writing };
        self.opened = 1;
        let is_socket = match self.number {
            __NR_socket | __NR_socketpair | __NR_accept | __NR_accept4 => Some(true),
            __NR_open | __NR_openat | __NR_openat2 | __NR_creat => Some(false),
            __NR_pipe | __NR_pipe2 => Some(false),
            _ => None,
        };
        let mut slot = Slot::new(open, is_pipe.then_some(end), is_socket);
        slot.process = (self.number == __NR_pidfd_open).then_some(self.first_argument as i32);
        slot.is_netlink = self.number == __NR_socket && self.first_argument as u32 == AF_NETLINK;
        slot
    }

    /// Another thread may have closed the original meanwhile.
    fn copy_of(&mut self, original: i32) -> Slot {
        self.cx.files.batches.forget(self.cx.host, original..=original);
        let known = self.cx.table().slot(original).cloned();
        known.unwrap_or_else(|| self.new_slot())
    }
}

impl ProgramMemory for HostCall {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        match self.pinned_at(address).and_then(|bytes| bytes.get(..into.len())) {
            Some(bytes) => into.copy_from_slice(bytes),
            None if address >= SCRATCH => {
                self.in_scratch(address, into.len() as u64, |it| into.copy_from_slice(it))?
            }
            None => self.cx.memory.read(address, into)?,
        }
        Ok(())
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        match address {
            SCRATCH.. => self.in_scratch(address, from.len() as u64, |it| it.copy_from_slice(from)),
            _ => self.cx.memory.write(address, from),
        }
    }

    fn readable(&self, address: u64, len: u64) -> u64 {
        if address >= SCRATCH {
            len.min(self.room_in_scratch(address))
        } else {
            self.cx.memory.readable(address, len)
        }
    }

    fn writable(&self, address: u64, len: u64) -> u64 {
        if address >= SCRATCH {
            len.min(self.room_in_scratch(address))
        } else {
            self.cx.memory.writable(address, len)
        }
    }

    fn read_c_string(&self, address: u64, max: usize) -> Result<Vec<u8>, Errno> {
        match self.pinned_at(address) {
            Some(text) if text.len() > max => Err(Errno::ENAMETOOLONG),
            Some(text) => Ok(text.into()),
            None => self.cx.memory.read_c_string(address, max),
        }
    }
}

impl Guest for HostCall {
    fn capacity(&self) -> u64 {
        self.area.call_buffer_size()
    }

    fn put(&mut self, offset: u64, bytes: &[u8]) {
        self.area.put(area::CALL + offset, bytes);
    }

    fn get(&mut self, offset: u64, into: &mut [u8]) {
        self.area.get(area::CALL + offset, into);
    }

    fn copy_out(&mut self, offset: u64, address: u64, len: u64) -> Result<(), Errno> {
        let to = self.area.address(area::CALL + offset, len);
        match address {
            _ if len == 0 => Ok(()),
            SCRATCH.. => self.in_scratch(address, len, |it| self.area.put(area::CALL + offset, it)),
            _ => self.cx.memory.copy_to_host(to, address, len),
        }
    }

    fn copy_in(&mut self, address: u64, offset: u64, len: u64) -> Result<(), Errno> {
        let from = self.area.address(area::CALL + offset, len);
        match address {
            _ if len == 0 => Ok(()),
            SCRATCH.. => self.in_scratch(address, len, |it| self.area.get(area::CALL + offset, it)),
            _ => self.cx.memory.copy_from_host(address, from, len),
        }
    }

    fn call_host(&mut self, request: &Call) -> Result<i64, Interruption> {
        if !self.is_interruptible {
            return Ok(self.call_host_to_end(request));
        }
        let host = self.cx.host;
        loop {
            let outcome = self.around_ocall(|| host.send_syscall(request));
            // The call is staged, so go on with it unless a signal really is due.
            if outcome != Err(Interruption::NotBegun) || self.cx.task.must_stop_waiting() {
                return outcome;
            }
        }
    }

    fn call_host_to_end(&mut self, request: &Call) -> i64 {
        let host = self.cx.host;
        self.around_ocall(|| host.send_whole_syscall(request))
    }

    fn path(&mut self, address: u64) -> Result<Vec<u8>, Errno> {
        match self.pinned_at(address) {
            Some(path) => Ok(path.into()),
            None if self.cx.vfs.has_host_root() => {
                self.read_c_string(address, PATH_MAX as usize - 1)
            }
            // Only a path that the resolver has followed may reach the host.
            None => Err(Errno::EACCES),
        }
    }

    fn screen_address(&mut self, call: u64, address: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
        self.screen.expect("a call with an address has a screen").screen(self, call, address)
    }

    fn count_message(&mut self, was_sent: bool, bytes: u64) {
        self.screen.inspect(|screen| screen.count_message(was_sent, bytes));
    }

    fn check_passable(&self, fd: i32) -> Result<(), Failure> {
        let what = "passing a protected file, pipe or socket over a socket that the host can read";
        self.cx.files.batches.forget(self.cx.host, fd..=fd);
        if self.cx.is_closed_here(fd) {
            return Err(Errno::EBADF.into());
        }
        match self.cx.descriptor(fd)?.file().is_passable() || !self.scratch.borrow().is_empty() {
            true => Ok(()),
            false => Err(Failure::unsupported(Errno::EPERM, what)),
        }
    }

    #[inline]
    fn check_descriptor(&self, fd: i32) -> Result<(), Errno> {
        match self.cx.table().class(fd) {
            Some(class) if class == Class::Host || self.takes_placeholders => Ok(()),
            _ => Err(Errno::EBADF),
        }
    }

    fn opened(&mut self, fd: i32, copy_of: Option<i32>) -> Result<(), Lie> {
        let slot = match copy_of {
            Some(original) => self.copy_of(original),
            None => self.new_slot(),
        };
        let mut table = self.cx.table();
        if !(0..self.descriptor_limit()).contains(&fd) || table.is_open(fd) {
            return Err(Lie::new("a new descriptor that is open already or out of range"));
        }
        table.insert(fd, slot);
        self.cx.note_holder(&mut table.sharers, fd);
        let is_new_socket = matches!(self.number, __NR_socket | __NR_accept | __NR_accept4);
        self.cx.files.batches.note_opened(self.cx.host, fd, is_new_socket);
        self.receiving.iter_mut().for_each(|(_, numbers)| numbers.push(fd));
        Ok(())
    }

    fn replaced(&mut self, fd: i32, copy_of: i32) {
        let slot = self.copy_of(copy_of);
        self.cx.files.batches.forget(self.cx.host, fd..=fd);
        let mut table = self.cx.table();
        self.released.extend(table.insert(fd, slot));
        self.cx.note_holder(&mut table.sharers, fd);
    }

    fn closing(&mut self, fds: RangeInclusive<i32>) {
        self.cx.files.batches.forget(self.cx.host, fds.clone());
        self.released.extend(self.cx.table().remove(fds));
    }

    fn descriptor_limit(&self) -> i32 {
        self.cx.host.descriptor_limit()
    }

    fn confirm_hang_up(&mut self, fd: i32, asked: u32, events: u32) -> u32 {
        let fd = self.cx.table().inside(fd);
        fd.map_or(events, |fd| fd.file().confirm_hang_up(&self.cx, asked, events))
    }

    fn wait_mask(&mut self, mask: u64) {
        self.cx.task.wait_under(mask);
    }

    fn with_watches<R>(&mut self, action: impl FnOnce(&mut Watches) -> R) -> R {
        action(&mut self.cx.files.watches.lock(self.cx.host))
    }
}
