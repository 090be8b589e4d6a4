//! `accept` on a channel. A connection is given to the enclave only once its first message is
//! there, so that a silent one keeps nobody waiting.

use crate::os::call::{self, Outcome};
use crate::os::{errno, lock, ocall_buffer::OcallBuffer};
use crate::services::Host;
use ratel_abi::ocall::status;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstat};
use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd, ioctl_fionread};
use rustix::net::sockopt::Timeout;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The oldest is closed to make room.
const MOST_KEPT: usize = 32;
/// How long a listener that does not block waits for a new connection to speak. A client that is
/// slower than this connects once more, only to make the listener readable.
const GRACE: Duration = Duration::from_millis(2);

/// Each with the inode of its listener.
type Kept = VecDeque<(u64, OwnedFd)>;

#[derive(Default)]
pub struct SilentConnections(Mutex<Kept>);

impl SilentConnections {
    pub fn lock(&self) -> MutexGuard<'_, Kept> {
        lock(&self.0)
    }
}

/// Gives one that has spoken, and closes those that have hung up without that.
fn take_ready(host: &Host, listener: u64, length: u64) -> Option<OwnedFd> {
    let has_spoken = |fd: &OwnedFd| ioctl_fionread(fd).is_ok_and(|count| count >= length);
    let mut kept = host.silent_connections.lock();
    kept.retain(|(_, fd)| super::events(fd, libc::POLLIN) & libc::POLLHUP == 0 || has_spoken(fd));
    let at = kept.iter().position(|(own, fd)| *own == listener && has_spoken(fd))?;
    kept.remove(at).map(|(_, fd)| fd)
}

pub fn accept(
    host: &Host,
    buffer: &OcallBuffer,
    listener: BorrowedFd,
    length: u64,
    flags: i32,
) -> io::Result<Outcome> {
    let (inode, began) = (fstat(listener)?.st_ino, Instant::now());
    let blocks = !fcntl_getfl(listener)?.contains(OFlags::NONBLOCK);
    let timeout = super::timeout(listener, Timeout::Recv).map(|it| Duration::from_nanos(it as u64));
    let mut limit = if blocks { timeout } else { Some(Duration::ZERO) };
    loop {
        if let Some(connection) = take_ready(host, inode, length) {
            return give(host, connection, flags);
        }
        if super::events(&listener, libc::POLLIN) != 0 {
            // Another process may come first, and then this waits for the next connection.
            let connection = match call::accept(listener, buffer.work_pending()) {
                Ok(connection) => connection,
                Err(outcome) => return Ok(outcome),
            };
            let [connection] = host.hidden.open(|| Ok([connection]))?;
            let mut kept = host.silent_connections.lock();
            if kept.len() == MOST_KEPT {
                kept.pop_front();
            }
            kept.push_back((inode, connection));
            limit = if blocks { limit } else { Some(GRACE) };
            continue;
        }
        let left = limit.map(|limit| limit.saturating_sub(began.elapsed()));
        if left == Some(Duration::ZERO) {
            return errno(libc::EAGAIN);
        }
        let outcome = wait(host, buffer, listener, inode, length, left)?;
        if !outcome.has_succeeded() {
            return Ok(outcome);
        }
    }
}

/// Until the listener or one of the connections has something new.
fn wait(
    host: &Host,
    buffer: &OcallBuffer,
    listener: BorrowedFd,
    inode: u64,
    length: u64,
    limit: Option<Duration>,
) -> io::Result<Outcome> {
    let [set] = host.hidden.open(|| Ok([epoll::create(CreateFlags::CLOEXEC)?]))?;
    epoll::add(&set, listener, EventData::new_u64(0), EventFlags::IN)?;
    for (_, fd) in host.silent_connections.lock().iter().filter(|it| it.0 == inode) {
        // One that has sent only a part would be readable for ever.
        let has_part = (1..length).contains(&ioctl_fionread(fd)?);
        let wanted = if has_part { EventFlags::empty() } else { EventFlags::IN };
        epoll::add(&set, fd, EventData::new_u64(0), wanted)?;
    }
    let limit = limit.map(|it| it.as_nanos() as i64);
    let outcome = call::poll(set.as_raw_fd(), libc::POLLIN, limit, Some(buffer.work_pending()));
    let restarts = outcome.result == -i64::from(Errno::INTR.raw_os_error()) && limit.is_none();
    Ok(if restarts { Outcome { result: 0, status: status::RESTARTABLE } } else { outcome })
}

/// Under one of the program's numbers.
fn give(host: &Host, connection: OwnedFd, flags: i32) -> io::Result<Outcome> {
    let _own_limit = host.hidden.pause_opening();
    let fd = fcntl_dupfd_cloexec(connection, 0)?;
    if flags & libc::SOCK_CLOEXEC == 0 {
        fcntl_setfd(&fd, FdFlags::empty())?;
    }
    if flags & libc::SOCK_NONBLOCK != 0 {
        fcntl_setfl(&fd, OFlags::NONBLOCK)?;
    }
    Ok((fd.into_raw_fd() as u64).into())
}
