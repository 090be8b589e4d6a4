//! Ends a watched run if `ratel init` is killed, and lets the process that then cleans up wait for that.
//!
//! `init` is the only writer of a FIFO, so the kernel signals each reader when it dies. Each process
//! also holds a shared lock on the FIFO for as long as it lives.

use super::{call, death_watch, descriptors::HiddenFds, process};
use ratel_abi::exit_status::RATEL_FAILED;
use rustix::fs::{FlockOperation, Mode, OFlags, fcntl_setfl, flock};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

pub struct WatcherPipe(OwnedFd);

fn open(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let pipe = rustix::fs::open(path, flags, Mode::empty())?;
    flock(&pipe, FlockOperation::LockShared)?;
    Ok(pipe)
}

impl WatcherPipe {
    pub fn open(hidden: &HiddenFds, path: &Path) -> io::Result<Self> {
        let [pipe] = hidden.open(|| Ok([open(path)?]))?.map(Self);
        pipe.listen().map(|()| pipe)
    }

    /// An open file signals only one process.
    pub fn listen_in_child(&self) -> io::Result<()> {
        let own = open(format!("/proc/thread-self/fd/{}", self.0.as_raw_fd()).as_ref())?;
        process::copy_descriptor(own.as_raw_fd(), self.0.as_raw_fd())?;
        self.listen()
    }

    fn listen(&self) -> io::Result<()> {
        death_watch::signal_when_readable(self.0.as_raw_fd(), libc::SIGKILL)?;
        fcntl_setfl(&self.0, OFlags::ASYNC | OFlags::NONBLOCK)?;
        if rustix::io::read(&self.0, &mut [0]) == Ok(0) {
            call::exit(RATEL_FAILED);
        }
        Ok(())
    }
}
