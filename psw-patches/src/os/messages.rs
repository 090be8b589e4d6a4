//! Where Ratel's own lines go.

use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, IsTerminal, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

pub enum Messages {
    /// Stays what it was, whatever the program does with descriptor 2.
    FirstStderr(File),
    /// For a child: a copy would keep a pipe open after a daemon had let go of it.
    CurrentStderr,
    /// For a child in a signed image, whose descriptor 2 may be an encrypted file or pipe.
    Queued(&'static QueuedStderr),
    Nowhere,
}

/// The run's first stderr, which waits in a socket's queue. Each process can get a copy from there,
/// and the first can close it for them all.
pub struct QueuedStderr {
    socket: OwnedFd,
    /// Its device and inode.
    file: (u64, u64),
}

/// A socket with stderr in its queue, if there is one.
pub fn queue(stderr: Option<BorrowedFd>) -> io::Result<UnixDatagram> {
    let (sender, receiver) = UnixDatagram::pair()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(stderr.as_slice()));
    sendmsg(sender, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)?;
    Ok(receiver)
}

fn identity(fd: impl AsFd) -> Option<(u64, u64)> {
    fstat(fd).ok().map(|status| (status.st_dev, status.st_ino))
}

fn is_regular(fd: impl AsFd) -> bool {
    fstat(fd).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_file())
}

impl QueuedStderr {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, file: identity(io::stderr()).unwrap_or_default() }
    }

    fn receive(&self, flags: RecvFlags) -> Option<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        recvmsg(&self.socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).ok()?;
        control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        })
    }

    /// As the first process ends. Whoever reads a pipe or a socket waits until it is closed.
    pub fn release(&self) {
        if self.receive(RecvFlags::PEEK).is_some_and(|it| !is_regular(&it) && !it.is_terminal()) {
            self.receive(RecvFlags::empty());
        }
    }

    /// The runtime never has an encrypted file open only for writing.
    fn is_plain(&self, stderr: &io::Stderr) -> bool {
        let only_writes = fcntl_getfl(stderr).is_ok_and(|it| it & OFlags::RWMODE == OFlags::WRONLY);
        identity(stderr) == Some(self.file)
            || stderr.is_terminal()
            || is_regular(stderr) && only_writes
    }
}

impl Messages {
    /// It takes no lock and no memory. There is nowhere to complain of a failure.
    pub fn write(&self, bytes: &[u8]) {
        let to_current =
            || rustix::io::write(io::stderr(), bytes).map(drop).map_err(io::Error::from);
        let _ = match self {
            Self::FirstStderr(stderr) => (&*stderr).write_all(bytes),
            Self::CurrentStderr => to_current(),
            Self::Queued(queued) => match queued.receive(RecvFlags::PEEK) {
                Some(stderr) => File::from(stderr).write_all(bytes),
                None if queued.is_plain(&io::stderr()) => to_current(),
                None => Ok(()),
            },
            Self::Nowhere => Ok(()),
        };
    }
}
