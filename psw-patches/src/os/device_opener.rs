//! A process that opens the SGX device for those of a run that no longer can.
//!
//! Each enclave needs the device opened anew. So before the program changes its user, its root or
//! its mounts, this starts with the old ones. It lasts until the last process that has its socket ends.

use super::descriptors::HiddenFds;
use super::{call, passing, process, relay};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, socketpair};
use std::ffi::{CStr, CString};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

const NAME: &CStr = c"ratel-device";
const NONE: RawFd = -1;

/// Its socket. A forked child keeps that, and no lock could be left held for it.
pub struct DeviceOpener(AtomicI32);

impl DeviceOpener {
    pub fn new() -> Self {
        Self(AtomicI32::new(NONE))
    }

    /// Unless it is there already. `shared` holds the program's mappings, which it must not keep.
    pub fn start(&self, hidden: &HiddenFds, device: &Path, shared: Range<u64>) -> io::Result<()> {
        if self.0.load(SeqCst) != NONE {
            return Ok(());
        }
        let path = CString::new(device.as_os_str().as_bytes())?;
        let pair =
            || socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        let [ours, theirs] = hidden.open(|| Ok(<[_; 2]>::from(pair()?)))?;
        relay::with_all_blocked(|| {
            if process::fork_hidden()?.is_none() {
                // SAFETY: the child never returns, and nothing that it uses lies in that range.
                unsafe { libc::munmap(shared.start as _, (shared.end - shared.start) as usize) };
                serve(theirs.as_fd(), &path);
            }
            io::Result::Ok(())
        })?;
        if self.0.compare_exchange(NONE, ours.as_raw_fd(), SeqCst, SeqCst).is_ok() {
            let _kept_for_good = ours.into_raw_fd();
        }
        Ok(())
    }

    pub fn socket(&self) -> Option<RawFd> {
        Some(self.0.load(SeqCst)).filter(|fd| *fd != NONE)
    }

    /// `None` if there is no such process, or it has failed. Any reply will do for any request, so
    /// all of a run's processes can share the socket.
    pub fn open(&self) -> Option<OwnedFd> {
        call::examine(self.socket()?, |socket| {
            let ask = || rustix::net::send(socket, &[0], SendFlags::NOSIGNAL);
            rustix::io::retry_on_intr(ask).ok()?;
            passing::receive(socket, RecvFlags::CMSG_CLOEXEC).ok()?
        })
    }
}

/// Another thread may have held any lock at the fork, so this makes only system calls.
fn serve(socket: BorrowedFd, path: &CStr) -> ! {
    relay::pass_all_signals_on();
    process::close_all_but(&[socket.as_raw_fd()], 0..RawFd::MAX);
    // It can do its work without any of these.
    let _ =
        (rustix::process::setsid(), rustix::process::chdir(c"/"), rustix::thread::set_name(NAME));
    let _ = process::raise_descriptor_limit();
    while rustix::io::retry_on_intr(|| rustix::io::read(socket, &mut [0])) == Ok(1) {
        // SAFETY: the path is a C string, and nothing else owns the new descriptor.
        let device = unsafe {
            let fd = libc::open(path.as_ptr(), libc::O_RDWR);
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))
        };
        let _ = passing::send(socket, device.as_ref().map(AsFd::as_fd), SendFlags::empty());
    }
    call::exit(0)
}
