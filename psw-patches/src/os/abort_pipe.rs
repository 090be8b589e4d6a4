//! A pipe by which any process of a run ends all of them.
//!
//! Each has it open in its own way, and the kernel signals each when a byte arrives. Unlike `kill`,
//! that needs no list of the processes, and works after one has changed its user.

use super::{call, death_watch, process, relay};
use ratel_abi::exit_status::RATEL_FAILED;
use rustix::fs::{Mode, OFlags};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// A word that all of the processes share. It is 1 once the run has been aborted.
static RAISED: OnceLock<&AtomicU64> = OnceLock::new();

pub struct AbortPipe(OwnedFd);

/// For both reading and writing.
fn reopen(pipe: &OwnedFd) -> io::Result<OwnedFd> {
    let path = format!("/proc/thread-self/fd/{}", pipe.as_raw_fd());
    Ok(rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn new_pipe() -> io::Result<OwnedFd> {
    let (reader, _writer) = rustix::pipe::pipe()?;
    // It has no name, and a child may be another user's.
    rustix::fs::fchmod(&reader, Mode::from(0o666))?;
    reopen(&reader)
}

impl AbortPipe {
    /// In the first process, which must live to give the status.
    pub fn new(pipe: OwnedFd, raised: &'static AtomicU64) -> io::Result<Self> {
        RAISED.get_or_init(|| raised);
        death_watch::signal_when_readable(pipe.as_raw_fd(), relay::OWN_SIGNAL).map(|()| Self(pipe))
    }

    pub fn listen_in_child(&self) -> io::Result<()> {
        let own = reopen(&self.0)?;
        process::copy_descriptor(own.as_raw_fd(), self.0.as_raw_fd())?;
        death_watch::signal_when_readable(self.0.as_raw_fd(), libc::SIGKILL)
    }

    /// The calling process is left to end by itself.
    pub fn raise(&self) {
        RAISED.get().inspect(|raised| raised.store(1, SeqCst));
        // If these fail, each process ends at its next OCALL.
        let _ = rustix::fs::fcntl_setfl(&self.0, OFlags::empty());
        let _ = rustix::io::write(&self.0, &[0]);
    }
}

/// A signal handler may call this.
pub fn end_if_raised() {
    if RAISED.get().is_some_and(|raised| raised.load(SeqCst) != 0) {
        call::exit(RATEL_FAILED);
    }
}
