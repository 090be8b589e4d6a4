//! What the marshalling needs of the runtime, for the program's calls and for Ratel's own.

use super::intent;
use crate::files::{self, hidden::HiddenFile};
use crate::host::{self, Area};
use crate::memory::GuestMemory;
use crate::threads::{self, Local};
use crate::{manifest, namespace, policy, process, signals};
use alloc::{vec, vec::Vec};
use core::cell::RefCell;
use core::ops::{Range, RangeInclusive};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::{__NR_getuid, PATH_MAX};
use ratel_abi::ocall::area;
use ratel_core::memory::Access;
use ratel_syscalls::{Call, Errno, Failure, Guest, Interruption, Lie, ProgramMemory, Watches};

/// The address at which [`own_call`]'s buffer seems to be.
pub const OWN: u64 = 0x1000;

pub const UNKNOWN_UID: u32 = u32::MAX;

enum Caller<'a> {
    Program(&'a mut Local),
    /// Ratel itself, whose descriptors are not in the program's table.
    Runtime(RefCell<&'a mut [u8]>),
}

/// Following a path takes no more of the call buffer than this.
const OWN_CALLS_REACH: usize = 24 << 10;

pub struct Link<'a> {
    caller: Caller<'a>,
    area: Area,
    /// Paths and structures that have been read already, by address: what was checked is what is used.
    pinned: Vec<(u64, Vec<u8>)>,
    /// The files that those paths lead through.
    held: Vec<HiddenFile>,
    /// See [`area::JUDGED_PATHS`].
    pub judged: [[u8; 16]; 2],
    was_elsewhere: bool,
    /// The manifest's channel that the call's address has led to.
    pub channel: Option<usize>,
    is_interruptible: bool,
}

impl<'a> Link<'a> {
    pub fn for_program(local: &'a mut Local) -> Self {
        Self { is_interruptible: true, ..Self::to_the_end(local) }
    }

    /// For a step in a call of the program's that is past the point where it could start over.
    pub fn to_the_end(local: &'a mut Local) -> Self {
        Self::new(Caller::Program(local))
    }

    fn new(caller: Caller<'a>) -> Self {
        Self {
            caller,
            area: Area::current(),
            pinned: Vec::new(),
            held: Vec::new(),
            judged: Default::default(),
            was_elsewhere: false,
            channel: None,
            is_interruptible: false,
        }
    }

    /// Makes `bytes` what the call finds at `address`.
    pub fn pin(&mut self, address: u64, bytes: Vec<u8>) {
        self.pinned.push((address, bytes));
    }

    fn pinned_at(&self, address: u64) -> Option<&[u8]> {
        self.pinned.iter().rfind(|(known, _)| *known == address).map(|(_, bytes)| &bytes[..])
    }

    pub fn hold(&mut self, file: HiddenFile) {
        self.held.push(file);
    }

    /// For a call that is made under a lock.
    pub fn go_to_the_end(&mut self) {
        self.is_interruptible = false;
    }

    /// `None` if the paths have led elsewhere, so that the call was not made.
    pub fn only_at<T>(
        &mut self,
        judged: [[u8; 16]; 2],
        make: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let pinned = self.pinned.len();
        self.judged = judged;
        let outcome = make(self);
        self.pinned.truncate(pinned);
        (!core::mem::take(&mut self.was_elsewhere)).then_some(outcome)
    }

    /// Lets `action` make calls of Ratel's own while this one is half staged.
    pub fn between_arguments<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let mut staged = vec![0; OWN_CALLS_REACH];
        self.area.get(area::CALL, &mut staged);
        let outcome = action(self);
        self.area.put(area::CALL, &staged);
        outcome
    }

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

    pub fn is_repeat(&self) -> bool {
        matches!(&self.caller, Caller::Program(local) if local.is_repeat)
    }

    fn is_program(&self) -> bool {
        matches!(self.caller, Caller::Program(_))
    }
}

/// Makes a host call for Ratel itself, to its end. Its pointers are [`OWN`] plus an offset into
/// `buffer`.
pub fn own_call(number: u32, args: &[u64], buffer: &mut [u8]) -> Result<u64, Errno> {
    let call = super::call_of(number, args);
    let caller = Caller::Runtime(RefCell::new(buffer));
    match ratel_syscalls::forward(&mut Link::new(caller), &call) {
        Ok(value) => Ok(value),
        Err(Failure::Errno(errno) | Failure::Unsupported { errno, .. }) => Err(errno),
        Err(Failure::Interrupted(_)) => Err(Errno::EINTR),
        Err(Failure::HostLied(lie)) => host::lied(lie),
    }
}

/// For the signals that the program sends to itself.
pub fn real_uid() -> u32 {
    let known = &process::current().real_uid;
    if known.load(Relaxed) == UNKNOWN_UID {
        known.store(own_call(__NR_getuid, &[], &mut []).unwrap_or(0) as u32, Relaxed);
    }
    known.load(Relaxed)
}

pub fn forget_real_uid() {
    process::current().real_uid.store(UNKNOWN_UID, Relaxed);
}

/// The part of an own call's buffer of `size` bytes that a range names.
fn own_part(size: usize, address: u64, len: u64) -> Range<usize> {
    let start = address.checked_sub(OWN).map_or(size, |start| size.min(start as usize));
    start..size.min(start.saturating_add(len as usize))
}

fn own_bytes(buffer: &mut [u8], address: u64, len: u64) -> Result<&mut [u8], Errno> {
    let part = own_part(buffer.len(), address, len);
    if part.len() as u64 == len { Ok(&mut buffer[part]) } else { Err(Errno::EFAULT) }
}

impl ProgramMemory for Link<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        if let Some(bytes) = self.pinned_at(address).and_then(|bytes| bytes.get(..into.len())) {
            into.copy_from_slice(bytes);
            return Ok(());
        }
        let Caller::Runtime(own) = &self.caller else {
            return GuestMemory::Program.read(address, into);
        };
        own_bytes(&mut own.borrow_mut(), address, into.len() as u64)
            .map(|bytes| into.copy_from_slice(bytes))
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        let Caller::Runtime(own) = &self.caller else {
            return GuestMemory::Program.write(address, from);
        };
        own_bytes(&mut own.borrow_mut(), address, from.len() as u64)
            .map(|bytes| bytes.copy_from_slice(from))
    }

    fn readable(&self, address: u64, len: u64) -> u64 {
        match &self.caller {
            Caller::Program(_) => GuestMemory::Program.readable(address, len),
            Caller::Runtime(own) => own_part(own.borrow().len(), address, len).len() as u64,
        }
    }

    fn writable(&self, address: u64, len: u64) -> u64 {
        if self.is_program() {
            GuestMemory::Program.writable(address, len)
        } else {
            self.readable(address, len)
        }
    }

    fn read_c_string(&self, address: u64, max: usize) -> Result<Vec<u8>, Errno> {
        if let Some(text) = self.pinned_at(address) {
            return Some(text.into()).filter(|_| text.len() <= max).ok_or(Errno::ENAMETOOLONG);
        }
        let Caller::Runtime(own) = &self.caller else {
            return GuestMemory::Program.read_c_string(address, max);
        };
        let own = own.borrow();
        let text =
            own[own_part(own.len(), address, u64::MAX)].iter().take_while(|byte| **byte != 0);
        Some(Vec::from_iter(text.copied()))
            .filter(|text| text.len() <= max)
            .ok_or(Errno::ENAMETOOLONG)
    }
}

impl Guest for Link<'_> {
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
        let (area, offset) = (self.area, area::CALL + offset);
        match &mut self.caller {
            _ if len == 0 => Ok(()),
            Caller::Runtime(own) => {
                own_bytes(own.get_mut(), address, len).map(|bytes| area.put(offset, bytes))
            }
            Caller::Program(_) => {
                GuestMemory::Program
                    .with_buffer(address, len, Access::Read, || area.copy_out(offset, address, len))
            }
        }
    }

    fn copy_in(&mut self, address: u64, offset: u64, len: u64) -> Result<(), Errno> {
        let (area, offset) = (self.area, area::CALL + offset);
        match &mut self.caller {
            _ if len == 0 => Ok(()),
            Caller::Runtime(own) => {
                own_bytes(own.get_mut(), address, len).map(|bytes| area.get(offset, bytes))
            }
            Caller::Program(_) => {
                GuestMemory::Program
                    .with_buffer(address, len, Access::Write, || area.copy_in(address, offset, len))
            }
        }
    }

    fn call_host(&mut self, request: &Call) -> Result<i64, Interruption> {
        if !self.is_interruptible {
            return Ok(self.call_host_to_end(request));
        }
        loop {
            let outcome = self.at_judged_paths(|| host::system_call(request));
            let (Caller::Program(local), Err(Interruption::NotBegun)) = (&self.caller, outcome)
            else {
                return outcome;
            };
            // The call is staged, so go on with it unless a signal really is due.
            threads::current().attention.store(false, SeqCst);
            if signals::ends_wait(local, GuestMemory::Program) {
                threads::current().attention.store(true, SeqCst);
                return outcome;
            }
        }
    }

    fn call_host_to_end(&mut self, request: &Call) -> i64 {
        self.at_judged_paths(|| host::whole_system_call(request))
    }

    fn path(&mut self, address: u64) -> Result<Vec<u8>, Errno> {
        match self.pinned_at(address) {
            Some(path) => Ok(path.into()),
            // Only a path that the namespace has followed may reach the host.
            None if self.is_program() && manifest::is_present() => Err(Errno::EACCES),
            None => self.read_c_string(address, PATH_MAX as usize - 1),
        }
    }

    fn screen_address(&mut self, call: u64, address: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
        policy::places::screen_address(self, call, address)
    }

    fn count_message(&mut self, was_sent: bool, bytes: u64) {
        policy::usage::count_message(was_sent, bytes);
    }

    fn check_passable(&self, fd: i32) -> Result<(), Failure> {
        self.check_descriptor(fd)?;
        let what = || "passing a protected file, or a pipe without encrypt_pipes = false".into();
        match namespace::is_protected(fd) {
            true => Err(Failure::Unsupported { errno: Errno::EPERM, what: what() }),
            false => Ok(()),
        }
    }

    fn check_descriptor(&self, fd: i32) -> Result<(), Errno> {
        if !self.is_program() || files::table().is_open(fd) { Ok(()) } else { Err(Errno::EBADF) }
    }

    fn opened(&mut self, fd: i32, copy_of: Option<i32>) -> Result<(), Lie> {
        intent::note_descriptor(fd, copy_of);
        let fresh = files::table().add(fd, copy_of);
        if fresh {
            Ok(())
        } else {
            Err(Lie::new("a new descriptor that is open already or out of range"))
        }
    }

    fn replaced(&mut self, fd: i32, copy_of: i32) {
        intent::note_descriptor(fd, Some(copy_of));
        let mut table = files::table();
        let inner_file = table.inner_file(copy_of);
        table.set(fd, inner_file);
    }

    fn closing(&mut self, fds: RangeInclusive<i32>) {
        files::table().remove(fds);
    }

    fn descriptor_limit(&self) -> i32 {
        files::descriptor_limit()
    }

    fn wait_mask(&mut self, mask: u64) {
        if let Caller::Program(local) = &mut self.caller {
            signals::calls::wait_under(local, mask);
        }
    }

    fn with_watches<R>(&mut self, action: impl FnOnce(&mut Watches) -> R) -> R {
        action(&mut process::current().watches.lock())
    }
}
