//! One end of the socket between a parent's thread and its new child. It carries whole records.

use std::io::{self, IoSlice, Read};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

/// Not behind a lock, since a forked child closes those of threads that it no longer has.
pub struct Channel(AtomicI32);

impl Default for Channel {
    fn default() -> Self {
        Self(AtomicI32::new(-1))
    }
}

impl Channel {
    pub fn connect(&self, socket: OwnedFd) {
        self.close();
        self.0.store(socket.into_raw_fd(), SeqCst);
    }

    pub fn take(&self) -> Option<OwnedFd> {
        let fd = self.0.swap(-1, SeqCst);
        // SAFETY: `connect` took the descriptor over, and the swap hands it on only once.
        (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub fn is_open(&self) -> bool {
        self.0.load(SeqCst) >= 0
    }

    pub fn close(&self) {
        self.take();
    }

    fn socket(&self) -> io::Result<ManuallyDrop<UnixStream>> {
        let fd = self.0.load(SeqCst);
        // SAFETY: only the thread that is using the channel closes it, and this value never does.
        let socket = (fd >= 0).then(|| ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(fd) }));
        socket.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOTCONN))
    }

    pub fn send(&self, record: &[u8]) -> io::Result<()> {
        let (socket, length) = (self.socket()?, record.len().to_ne_bytes());
        let mut parts = &mut [IoSlice::new(&length), IoSlice::new(record)][..];
        while !parts.is_empty() {
            let send = || {
                sendmsg(&*socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
            };
            let sent = rustix::io::retry_on_intr(send)?;
            IoSlice::advance_slices(&mut parts, sent);
        }
        Ok(())
    }

    /// Gives the record's length.
    pub fn receive(&self, into: &mut [u8]) -> io::Result<usize> {
        let (mut socket, mut length) = (self.socket()?, [0; 8]);
        socket.read_exact(&mut length)?;
        let record = into.get_mut(..usize::from_ne_bytes(length));
        let record = record.ok_or_else(|| io::Error::from_raw_os_error(libc::EMSGSIZE))?;
        socket.read_exact(record).map(|()| record.len())
    }
}
