//! Where gdb connects: a Unix socket, or a port.

use rustix::fs::Mode;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::{fmt, fs, io};

pub enum Listener {
    Unix(UnixListener, PathBuf),
    Tcp(TcpListener),
}

impl Listener {
    /// `address` is `PORT`, `HOST:PORT` or a path.
    pub fn bind(address: &str) -> io::Result<Self> {
        let port = address.strip_prefix(':').unwrap_or(address);
        if port.bytes().all(|byte| byte.is_ascii_digit()) {
            let port = port.parse().map_err(|_| io::Error::other("a port is from 0 to 65535"))?;
            return TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map(Self::Tcp);
        } else if address.contains(':') && !address.contains('/') {
            return TcpListener::bind(address).map(Self::Tcp);
        }
        let is_socket = fs::symlink_metadata(address).is_ok_and(|it| it.file_type().is_socket());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && UnixStream::connect(address).is_err_and(is_refused) {
            fs::remove_file(address)?;
        }
        // Whoever connects can run any code as this user.
        let mask = rustix::process::umask(Mode::from_raw_mode(0o177));
        let listener = UnixListener::bind(address);
        rustix::process::umask(mask);
        Ok(Self::Unix(listener?, address.into()))
    }

    /// Whether other machines may reach it.
    pub fn is_public(&self) -> bool {
        matches!(self, Self::Tcp(it) if it.local_addr().is_ok_and(|it| !it.ip().is_loopback()))
    }

    pub(crate) fn accept(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix(listener, _) => Ok(listener.accept()?.0.into()),
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept()?;
                stream.set_nodelay(true).map(|()| stream.into())
            }
        }
    }

    pub(crate) fn close(self) {
        if let Self::Unix(_, path) = self {
            let _ = fs::remove_file(path);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener, _) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

/// As gdb's `target remote` takes it.
impl fmt::Display for Listener {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unix(_, path) => path.display().fmt(out),
            Self::Tcp(listener) => listener.local_addr().or(Err(fmt::Error))?.fmt(out),
        }
    }
}
