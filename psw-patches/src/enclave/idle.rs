//! The wiped enclaves of a run's children, which wait in a socket for the next ones.

use crate::os::descriptors::HiddenFds;
use crate::os::passing;
use rustix::net::{RecvFlags, SendFlags};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

/// Each holds several MiB of EPC until the run ends.
const MOST: u64 = 4;

/// The two ends, which each process of the run inherits. A run that never forks has none.
#[derive(Default)]
pub struct IdleEnclaves(OnceLock<[OwnedFd; 2]>);

impl IdleEnclaves {
    /// Before a fork. If it fails, children build their own enclaves.
    pub fn open(&self, hidden: &HiddenFds) {
        #[cfg(feature = "test-hooks")]
        if let Some(shared) = super::hostile::socket_for_all_runs(hidden) {
            let _ = self.0.set(shared);
        }
        if !self.is_open() && hidden.has_plenty() {
            let pair = hidden.open(|| UnixStream::pair().map(<[_; 2]>::from));
            let _ = pair.map(|pair| self.0.set(pair));
        }
    }

    pub fn is_open(&self) -> bool {
        self.0.get().is_some()
    }

    /// Calls `device` only if there is room. Each message is one byte.
    pub fn give(&self, hidden: &HiddenFds, device: impl FnOnce() -> io::Result<OwnedFd>) {
        let Some([sender, receiver]) = self.0.get() else { return };
        if rustix::io::ioctl_fionread(receiver).is_ok_and(|waiting| waiting < MOST) {
            let send =
                || passing::send(sender.as_fd(), Some(device()?.as_fd()), SendFlags::DONTWAIT);
            let _ = hidden.with_limit_raised(send);
        }
    }

    pub fn take(&self, hidden: &HiddenFds) -> Option<OwnedFd> {
        let ([_, receiver], flags) = (self.0.get()?, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let receive =
            || Ok([passing::receive(receiver.as_fd(), flags)?.ok_or(io::ErrorKind::NotFound)?]);
        hidden.open(receive).ok().map(|[device]| device)
    }
}
