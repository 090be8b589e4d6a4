//! The backend for `/dev/sgx_enclave`.

mod confined;
mod firmware;
mod probe;
pub mod vdso;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use sgx_isa::{Secs, Sigstruct};

pub use probe::{hardware_findings, hardware_present, has_aex_notify, limits};

use crate::confine::keys::Key;
use crate::confine::stub::{ExitState, Request};
use crate::device::{
    AddPages, Device, ModifyTypes, RemovePages, RestrictPermissions, Run, check, errno, request,
};
use crate::mapping::Elrange;
use crate::signals::SignalStack;

pub const DEVICE: &str = "/dev/sgx_enclave";

struct Installed(SignalStack);

impl Drop for Installed {
    fn drop(&mut self) {
        self.0.uninstall();
    }
}

thread_local! {
    /// After an exit RSP is the enclave's choice, so no handler may run on it.
    static SIGNAL_STACK: Installed = {
        let stack = SignalStack::new().and_then(|stack| stack.install().map(|()| stack));
        Installed(stack.expect("no memory for a signal stack"))
    };
}

pub struct Hardware {
    file: File,
    elrange: Option<Elrange>,
    vdso: vdso::Entry,
    /// The protection key of a confined enclave's pages.
    key: Option<Key>,
}

fn open_device() -> io::Result<File> {
    File::options().read(true).write(true).open(DEVICE)
}

/// # Safety
/// `T` must be the argument of `request`, and any addresses in it valid.
unsafe fn ioctl<T>(file: &File, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller vouches for the argument.
    check(unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_mut(argument)) })
}

fn remove_pages(file: &File, arguments: &mut RemovePages) -> io::Result<()> {
    // SAFETY: the argument is the request's, and holds no address.
    unsafe { ioctl(file, request::REMOVE_PAGES, arguments) }
}

impl Hardware {
    pub fn new(file: File) -> io::Result<Self> {
        let vdso = vdso::Entry::find().ok_or_else(|| io::Error::other("the vDSO lacks SGX"))?;
        Ok(Self { file, elrange: None, vdso, key: None })
    }

    fn elrange(&self) -> io::Result<&Elrange> {
        self.elrange.as_ref().map_or_else(|| errno(libc::EINVAL), Ok)
    }
}

impl Device for Hardware {
    fn create(&mut self, secs: &Secs) -> io::Result<()> {
        if self.elrange.is_some() {
            return errno(libc::EINVAL);
        }
        let elrange = Elrange::reserve(secs.baseaddr, secs.size)?;
        // SAFETY: the argument is the address of a SECS, which the driver only reads.
        unsafe { ioctl(&self.file, request::CREATE, &mut &*secs) }?;
        self.elrange = Some(elrange);
        Ok(())
    }

    unsafe fn add_pages(&self, arguments: &mut AddPages) -> io::Result<()> {
        // SAFETY: the argument is the request's, and the caller vouches for its addresses.
        unsafe { ioctl(&self.file, request::ADD_PAGES, arguments) }
    }

    /// Linux lets any process that has the file map the enclave.
    fn hand_over(&self) -> io::Result<std::os::fd::OwnedFd> {
        self.file.try_clone().map(Into::into)
    }

    fn take_over(&mut self, secs: &Secs) -> io::Result<()> {
        self.elrange = Some(Elrange::reserve(secs.baseaddr, secs.size)?);
        Ok(())
    }

    fn init(&self, sigstruct: &Sigstruct) -> io::Result<()> {
        // SAFETY: the argument is the address of a SIGSTRUCT, which the driver only reads.
        unsafe { ioctl(&self.file, request::INIT, &mut &*sigstruct) }
    }

    fn restrict_permissions(&self, arguments: &mut RestrictPermissions) -> io::Result<()> {
        // SAFETY: the argument is the request's, and holds no address.
        unsafe { ioctl(&self.file, request::RESTRICT_PERMISSIONS, arguments) }
    }

    fn modify_types(&self, arguments: &mut ModifyTypes) -> io::Result<()> {
        // SAFETY: the argument is the request's, and holds no address.
        unsafe { ioctl(&self.file, request::MODIFY_TYPES, arguments) }
    }

    fn remove_pages(&self, arguments: &mut RemovePages) -> io::Result<()> {
        remove_pages(&self.file, arguments)
    }

    fn mmap(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        self.elrange()?.map_device(&range, prot, self.file.as_raw_fd())?;
        self.key.map_or(Ok(()), |_| self.mprotect(range, prot))
    }

    fn mprotect(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        self.elrange()?.protect_under(self.key, &range, prot)
    }

    fn enter(&self, function: u32, registers: &mut [u64; 5], run: &mut Run) -> i32 {
        SIGNAL_STACK.with(|_| self.vdso.call(function, registers, run))
    }

    fn confine(&mut self, key: Option<Key>) -> io::Result<()> {
        self.key = key;
        confined::catch_faults()
    }

    fn enter_confined(&self, request: &Request) -> ExitState {
        confined::enter(request, None)
    }

    fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
