//! What the enclave half needs from the trusted runtime, and how a call can fail.

use crate::{Call, Errno, Watches, wire::PAGE_SIZE};
use alloc::{string::String, vec::Vec};
use core::{fmt, ops::RangeInclusive};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    Errno(Errno),
    /// Ratel refuses this use of the call. `what` names it, as in "ioctl 0x5412".
    Unsupported {
        errno: Errno,
        what: String,
    },
    Interrupted(Interruption),
    HostLied(Lie),
}

/// How a signal kept the host from finishing a call. A plain EINTR is an [`Errno`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// The signal came first.
    NotBegun,
    /// The kernel would restart the call under SA_RESTART.
    Restartable,
}

/// A reply that Linux could never give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lie(&'static str);

impl Lie {
    pub const fn new(what: &'static str) -> Self {
        Self(what)
    }
}

impl fmt::Display for Lie {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl Failure {
    pub fn unsupported(errno: Errno, what: impl Into<String>) -> Self {
        Self::Unsupported { errno, what: what.into() }
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Interruption> for Failure {
    fn from(interruption: Interruption) -> Self {
        Self::Interrupted(interruption)
    }
}

impl From<Lie> for Failure {
    fn from(lie: Lie) -> Self {
        Self::HostLied(lie)
    }
}

/// The program's memory. An access outside it, or against its permissions, gives EFAULT.
pub trait ProgramMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno>;
    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno>;
    /// The length of the range's readable prefix. Any `address` and `len` may be asked about.
    fn readable(&self, address: u64, len: u64) -> u64;
    /// The length of the range's writable prefix.
    fn writable(&self, address: u64, len: u64) -> u64;

    fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T, Errno> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    fn write_value<T: IntoBytes + Immutable>(&self, address: u64, value: &T) -> Result<(), Errno> {
        self.write(address, value.as_bytes())
    }

    /// Reads a string of at most `max` bytes, not counting its NUL, which is left out. A longer one
    /// gives ENAMETOOLONG. No page after the one with the NUL is touched.
    fn read_c_string(&self, address: u64, max: usize) -> Result<Vec<u8>, Errno> {
        let mut text = Vec::new();
        let mut chunk = [0; 256];
        while text.len() <= max {
            let at = address.checked_add(text.len() as u64).ok_or(Errno::EFAULT)?;
            let wanted = (max - text.len()).saturating_add(1).min(chunk.len());
            let chunk = &mut chunk[..wanted.min((PAGE_SIZE - at % PAGE_SIZE) as usize)];
            self.read(at, chunk)?;
            let end = chunk.iter().position(|&byte| byte == 0);
            text.extend_from_slice(&chunk[..end.unwrap_or(chunk.len())]);
            if end.is_some() {
                return Ok(text);
            }
        }
        Err(Errno::ENAMETOOLONG)
    }
}

/// The calling thread's view of the runtime, for one call. Offsets are into its parameter buffer.
pub trait Guest: ProgramMemory {
    /// The size of the parameter buffer. It starts on a page and holds bytes of the host's choice.
    fn capacity(&self) -> u64;
    fn put(&mut self, offset: u64, bytes: &[u8]);
    fn get(&mut self, offset: u64, into: &mut [u8]);
    fn copy_out(&mut self, offset: u64, address: u64, len: u64) -> Result<(), Errno>;
    fn copy_in(&mut self, address: u64, offset: u64, len: u64) -> Result<(), Errno>;
    /// The OCALL. Returns the raw, unchecked result.
    fn call_host(&mut self, request: &Call) -> Result<i64, Interruption>;
    /// The same, for a call that no signal may keep from running.
    fn call_host_to_end(&mut self, request: &Call) -> i64;

    /// Reads a path argument once and maps it to the host's name for the file, without a NUL.
    fn path(&mut self, address: u64) -> Result<Vec<u8>, Errno>;

    /// Sees each address that a call sends. Gives the host's path for a socket's, if that is another.
    fn screen_address(&mut self, _call: u64, _address: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
        Ok(None)
    }

    /// One of the messages of `sendmmsg` or `recvmmsg` had so many bytes.
    fn count_message(&mut self, _was_sent: bool, _bytes: u64) {}

    /// Fails if another process could not use the descriptor as this one does.
    fn check_passable(&self, fd: i32) -> Result<(), Failure> {
        Ok(self.check_descriptor(fd)?)
    }

    /// EBADF unless the descriptor is open and the program's.
    fn check_descriptor(&self, fd: i32) -> Result<(), Errno>;
    /// Records a fresh descriptor. One that is already open or out of range is a lie.
    fn opened(&mut self, fd: i32, copy_of: Option<i32>) -> Result<(), Lie>;
    /// Records that `fd`, open or not, became a copy of another descriptor.
    fn replaced(&mut self, fd: i32, copy_of: i32);
    /// Forgets descriptors that the call is about to close.
    fn closing(&mut self, fds: RangeInclusive<i32>);
    /// Ratel's own descriptors sit at or above this.
    fn descriptor_limit(&self) -> i32;

    /// Lends the process's one [`Watches`], which starts as `Watches::new()`.
    fn with_watches<R>(&mut self, action: impl FnOnce(&mut Watches) -> R) -> R;

    /// The host says that a descriptor has hung up or failed. Gives the events to report, which
    /// must be some. It makes no call that uses the parameter buffer.
    fn confirm_hang_up(&mut self, _fd: i32, _asked: u32, events: u32) -> u32 {
        events
    }

    /// Uses `mask` as the signal mask until the call ends.
    fn wait_mask(&mut self, mask: u64);
}
