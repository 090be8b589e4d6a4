//! The pipes and sockets that carry zeros in place of a run's own bytes. Nothing here waits.

use crate::os::{call, errno};
use crate::services::Host;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, ReadWriteFlags, ioctl_fionread, pwritev2, write};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub fn fill(
    host: &Host,
    fd: BorrowedFd,
    is_pipe: bool,
    length: u64,
    flags: u32,
) -> io::Result<usize> {
    let Some(zeros) = ZEROS.get(..length as usize) else { return errno(libc::EINVAL) };
    let flags = SendFlags::from_bits_retain(flags) & (SendFlags::NOSIGNAL | SendFlags::MORE);
    host.charge(length)?;
    let sent =
        if is_pipe { fill_pipe(fd, zeros) } else { send(fd, zeros, flags | SendFlags::DONTWAIT) };
    host.shared_usage.inspect(|usage| usage.refund(length - sent.unwrap_or(0) as u64));
    Ok(sent?)
}

/// The enclave lets one process write at a time.
fn fill_pipe(fd: BorrowedFd, zeros: &[u8]) -> Result<usize, Errno> {
    match pwritev2(fd, &[IoSlice::new(zeros)], u64::MAX, ReadWriteFlags::NOWAIT) {
        // FIFOs do not know that flag, nor do any pipes before Linux 6.4.
        Err(Errno::OPNOTSUPP) => {}
        outcome => return outcome,
    }
    let (flags, is_atomic) = (fcntl_getfl(fd)?, zeros.len() <= libc::PIPE_BUF);
    if flags.contains(OFlags::NONBLOCK) || is_atomic && super::events(&fd, libc::POLLOUT) != 0 {
        return write(fd, zeros);
    }
    fcntl_setfl(fd, flags | OFlags::NONBLOCK)?;
    let written = write(fd, zeros);
    fcntl_setfl(fd, flags).and(written)
}

pub fn drain(fd: BorrowedFd, is_pipe: bool, into: &mut [u8], flags: u32) -> io::Result<usize> {
    let flags = RecvFlags::from_bits_retain(flags) & RecvFlags::PEEK;
    if !is_pipe {
        return Ok(recv(fd, into, flags | RecvFlags::DONTWAIT)?.0);
    } else if flags.is_empty() {
        return call::read_pipe_without_waiting(fd, into);
    }
    let has_ended = super::events(&fd, libc::POLLIN) & libc::POLLHUP != 0;
    match ioctl_fionread(fd)? as usize {
        0 if !has_ended => errno(libc::EAGAIN),
        count => Ok(count.min(into.len())),
    }
}
