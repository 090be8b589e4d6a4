//! The kernel's interface to one enclave, as `asm/sgx.h` declares it.

use std::io;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};

use sgx_isa::{Secs, Sigstruct};

use crate::Transitions;
use crate::confine::keys::Key;
use crate::confine::stub::{ExitState, Request};

/// Request numbers of the ioctls.
pub mod request {
    use super::{AddPages, ModifyTypes, RemovePages, RestrictPermissions};

    const MAGIC: u32 = 0xa4;
    pub const CREATE: libc::Ioctl = libc::_IOW::<u64>(MAGIC, 0);
    pub const ADD_PAGES: libc::Ioctl = libc::_IOWR::<AddPages>(MAGIC, 1);
    pub const INIT: libc::Ioctl = libc::_IOW::<u64>(MAGIC, 2);
    pub const RESTRICT_PERMISSIONS: libc::Ioctl = libc::_IOWR::<RestrictPermissions>(MAGIC, 5);
    pub const MODIFY_TYPES: libc::Ioctl = libc::_IOWR::<ModifyTypes>(MAGIC, 6);
    pub const REMOVE_PAGES: libc::Ioctl = libc::_IOWR::<RemovePages>(MAGIC, 7);
}

/// In [`AddPages::flags`]: run EEXTEND over the contents.
pub const PAGE_MEASURE: u64 = 1;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct AddPages {
    pub src: u64,
    pub offset: u64,
    pub length: u64,
    pub secinfo: u64,
    pub flags: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RestrictPermissions {
    pub offset: u64,
    pub length: u64,
    pub permissions: u64,
    pub result: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ModifyTypes {
    pub offset: u64,
    pub length: u64,
    /// Not shifted, unlike in SECINFO.FLAGS.
    pub page_type: u64,
    pub result: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RemovePages {
    pub offset: u64,
    pub length: u64,
    pub count: u64,
}

/// `struct sgx_enclave_run`. Ratel sets no user handler.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Run {
    pub tcs: u64,
    /// The last leaf seen: EEXIT, or EENTER or ERESUME after an exception.
    pub function: u32,
    pub exception_vector: u16,
    pub exception_error_code: u16,
    pub exception_addr: u64,
    user_handler: u64,
    pub user_data: u64,
    pub reserved: [u64; 27],
}

impl Run {
    pub fn new(tcs: u64) -> Self {
        Self { tcs, ..Self::default() }
    }
}

/// One open `/dev/sgx_enclave`. Errors are the driver's errnos, and no call is retried.
pub trait Device: Send + Sync {
    /// Also reserves ELRANGE, for as long as the device lives.
    fn create(&mut self, secs: &Secs) -> io::Result<()>;

    /// # Safety
    /// `src` must point to `length` readable bytes, and `secinfo` to 64.
    unsafe fn add_pages(&self, arguments: &mut AddPages) -> io::Result<()>;

    /// The same for unmeasured pages whose source is known to hold only zeros.
    ///
    /// # Safety
    /// As for [`Self::add_pages`].
    unsafe fn add_blank_pages(&self, arguments: &mut AddPages) -> io::Result<()> {
        // SAFETY: the caller vouches for the same.
        unsafe { self.add_pages(arguments) }
    }

    /// A descriptor with which another process can go on using the enclave, once this one stops.
    fn hand_over(&self) -> io::Result<OwnedFd>;

    /// In place of [`Self::create`], for such a descriptor. Nothing of the enclave is mapped yet.
    fn take_over(&mut self, secs: &Secs) -> io::Result<()>;

    fn init(&self, sigstruct: &Sigstruct) -> io::Result<()>;
    fn restrict_permissions(&self, arguments: &mut RestrictPermissions) -> io::Result<()>;
    fn modify_types(&self, arguments: &mut ModifyTypes) -> io::Result<()>;
    fn remove_pages(&self, arguments: &mut RemovePages) -> io::Result<()>;

    /// A shared, fixed mapping of the device within ELRANGE.
    fn mmap(&self, range: Range<u64>, prot: i32) -> io::Result<()>;
    fn mprotect(&self, range: Range<u64>, prot: i32) -> io::Result<()>;

    /// `__vdso_sgx_enter_enclave`. `registers` are RDI, RSI, RDX, R8 and R9, in and out. Returns 0
    /// for EEXIT and exceptions alike, or a negated errno.
    fn enter(&self, function: u32, registers: &mut [u64; 5], run: &mut Run) -> i32;

    /// Prepares for confined entries, before anything is mapped. Mappings get `key`, if there is one.
    fn confine(&mut self, key: Option<Key>) -> io::Result<()>;
    /// ENCLU, through Ratel's own stub.
    fn enter_confined(&self, request: &Request) -> ExitState;

    fn descriptor(&self) -> RawFd;
    fn transitions(&self) -> Option<Transitions> {
        None
    }
}

pub(crate) fn errno<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

/// Turns the C convention of -1 and `errno` into a result.
pub(crate) fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
