//! The system calls that the runtime makes for itself. They go through the same marshalling as the
//! program's, so their replies get the same checks.

use crate::{Host, OcallArea, SysResult};
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ops::RangeInclusive;
use linux_raw_sys::general::PATH_MAX;
use ratel_abi::ocall::area;
use ratel_syscalls::{Call, Errno, Failure, Guest, Interruption, Lie, ProgramMemory, Watches};

/// Makes a call to its end: `syscall!(host, __NR_fstat, fd, stat.as_mut_bytes())`.
#[macro_export]
macro_rules! syscall {
    ($host:expr, $number:expr $(, $argument:expr)* $(,)?) => {
        $host.syscall($number, &mut [$($crate::Argument::from($argument)),*])
    };
}

pub enum Argument<'a> {
    Word(u64),
    /// A string needs no NUL.
    In(&'a [u8]),
    InOut(&'a mut [u8]),
}

impl From<u64> for Argument<'_> {
    fn from(word: u64) -> Self {
        Self::Word(word)
    }
}

impl From<u32> for Argument<'_> {
    fn from(word: u32) -> Self {
        Self::Word(word.into())
    }
}

impl From<i32> for Argument<'_> {
    fn from(word: i32) -> Self {
        Self::Word(word as u64)
    }
}

impl From<usize> for Argument<'_> {
    fn from(word: usize) -> Self {
        Self::Word(word as u64)
    }
}

impl<'a> From<&'a [u8]> for Argument<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::In(bytes)
    }
}

impl<'a> From<&'a mut [u8]> for Argument<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::InOut(bytes)
    }
}

/// A call by its number and its first arguments.
pub fn call_of(number: u32, args: &[u64]) -> Call {
    let args = core::array::from_fn(|at| args.get(at).copied().unwrap_or(0));
    Call { number: number.into(), args }
}

/// The marshalling knows a buffer by an address, whose high bits here number its argument.
const OFFSET_BITS: u32 = 32;

struct RuntimeCall<'a, 'b> {
    host: &'a Host,
    area: OcallArea,
    arguments: RefCell<&'a mut [Argument<'b>]>,
    may_wait: bool,
}

impl Host {
    /// See [`syscall!`]. It is not for a call that gives a descriptor.
    pub fn syscall(&self, number: u32, arguments: &mut [Argument]) -> Result<u64, Errno> {
        self.marshal(number, arguments, false).map_err(|failure| self.errno_of(failure))
    }

    /// The same, for a call that may wait on the program's behalf, so that a signal cuts it short.
    pub fn blocking_syscall(&self, number: u32, arguments: &mut [Argument]) -> SysResult {
        self.marshal(number, arguments, true)
    }

    fn marshal(&self, number: u32, arguments: &mut [Argument], may_wait: bool) -> SysResult {
        let args = core::array::from_fn(|at| match arguments.get(at) {
            None => 0,
            Some(Argument::Word(word)) => *word,
            Some(_) => (at as u64 + 1) << OFFSET_BITS,
        });
        let (area, arguments) = (self.area(), arguments.into());
        let mut own = RuntimeCall { host: self, area, arguments, may_wait };
        ratel_syscalls::forward(&mut own, &Call { number: number.into(), args })
    }

    /// For a caller that can neither start over nor report what is unsupported.
    pub fn errno_of(&self, failure: Failure) -> Errno {
        match failure {
            Failure::Errno(errno) | Failure::Unsupported { errno, .. } => errno,
            Failure::Interrupted(_) => Errno::EINTR,
            Failure::HostLied(lie) => self.lied(lie),
        }
    }
}

impl RuntimeCall<'_, '_> {
    fn locate(address: u64) -> (usize, usize) {
        (((address >> OFFSET_BITS) as usize).wrapping_sub(1), address as u32 as usize)
    }

    /// Shows `look` the rest of a buffer.
    fn source<T>(&self, address: u64, look: impl FnOnce(&[u8]) -> Option<T>) -> Result<T, Errno> {
        let ((index, offset), arguments) = (Self::locate(address), self.arguments.borrow());
        match arguments.get(index) {
            Some(Argument::In(bytes)) => bytes.get(offset..),
            Some(Argument::InOut(bytes)) => bytes.get(offset..),
            _ => None,
        }
        .and_then(look)
        .ok_or(Errno::EFAULT)
    }

    fn target<T>(
        &self,
        address: u64,
        change: impl FnOnce(&mut [u8]) -> Option<T>,
    ) -> Result<T, Errno> {
        let (index, offset) = Self::locate(address);
        match self.arguments.borrow_mut().get_mut(index) {
            Some(Argument::InOut(bytes)) => bytes.get_mut(offset..).and_then(change),
            _ => None,
        }
        .ok_or(Errno::EFAULT)
    }
}

impl ProgramMemory for RuntimeCall<'_, '_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        self.source(address, |rest| rest.get(..into.len()).map(|it| into.copy_from_slice(it)))
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        self.target(address, |rest| rest.get_mut(..from.len()).map(|it| it.copy_from_slice(from)))
    }

    fn readable(&self, address: u64, len: u64) -> u64 {
        self.source(address, |rest| Some(len.min(rest.len() as u64))).unwrap_or(0)
    }

    fn writable(&self, address: u64, len: u64) -> u64 {
        self.target(address, |rest| Some(len.min(rest.len() as u64))).unwrap_or(0)
    }

    fn read_c_string(&self, address: u64, max: usize) -> Result<Vec<u8>, Errno> {
        let text =
            self.source(address, |rest| rest.split(|byte| *byte == 0).next().map(Vec::from))?;
        if text.len() <= max { Ok(text) } else { Err(Errno::ENAMETOOLONG) }
    }
}

impl Guest for RuntimeCall<'_, '_> {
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
        let put = |bytes: &[u8]| self.area.put(area::CALL + offset, bytes);
        self.source(address, |rest| rest.get(..len as usize).map(put))
    }

    fn copy_in(&mut self, address: u64, offset: u64, len: u64) -> Result<(), Errno> {
        let get = |into: &mut [u8]| self.area.get(area::CALL + offset, into);
        self.target(address, |rest| rest.get_mut(..len as usize).map(get))
    }

    fn call_host(&mut self, request: &Call) -> Result<i64, Interruption> {
        if self.may_wait {
            self.host.send_syscall(request)
        } else {
            Ok(self.call_host_to_end(request))
        }
    }

    fn call_host_to_end(&mut self, request: &Call) -> i64 {
        self.host.send_whole_syscall(request)
    }

    fn path(&mut self, address: u64) -> Result<Vec<u8>, Errno> {
        self.read_c_string(address, PATH_MAX as usize - 1)
    }

    /// The runtime's descriptors are in no table.
    fn check_descriptor(&self, _: i32) -> Result<(), Errno> {
        Ok(())
    }

    fn opened(&mut self, _: i32, _: Option<i32>) -> Result<(), Lie> {
        unreachable!("the runtime opens its own files with `HostFd`")
    }

    fn replaced(&mut self, _: i32, _: i32) {}

    fn closing(&mut self, _: RangeInclusive<i32>) {}

    fn descriptor_limit(&self) -> i32 {
        self.host.descriptor_limit()
    }

    fn with_watches<R>(&mut self, action: impl FnOnce(&mut Watches) -> R) -> R {
        action(&mut Watches::new())
    }

    fn wait_mask(&mut self, _: u64) {}
}
