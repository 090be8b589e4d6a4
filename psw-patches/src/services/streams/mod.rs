//! Moves the records of channels, and of the pipes of images from the first release. The enclave
//! holds a lock on the stream while it asks for any of this, except while it waits.

mod accept;
mod shadow;

pub use accept::SilentConnections;

use super::{Context, Host};
use crate::os::call::{self, Outcome};
use crate::os::{errno, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Stream, status, stream};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ReadWriteFlags, pwritev2, retry_on_intr};
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::pipe::{SpliceFlags, pipe, tee};
use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// For each step of a handshake. A server answers only when its program accepts.
const TIMEOUT: Duration = Duration::from_secs(30);
/// It counts against no limit on writing.
const LARGEST_LAST_RECORD: u64 = 64;
/// `poll` cannot tell when the rest of a record has come.
const PAUSE_NANOSECONDS: i64 = 1_000_000;

thread_local! {
    /// Through this a pipe can be peeked at. A forked child needs another, so it has its process's id.
    static SPARE_PIPE: RefCell<Option<(u32, [OwnedFd; 2])>> = RefCell::default();
    static SAW_END: Cell<bool> = const { Cell::new(false) };
}

pub fn serve(cx: &mut Context, request: Stream) -> io::Result<Outcome> {
    let Context { host, buffer, .. } = cx;
    let Stream { fd, is_pipe, action, first: length, second: record, third: flags } = request;
    if fd < 0 {
        return errno(libc::EBADF);
    }
    if action == stream::TAKE {
        SAW_END.set(false);
    }
    call::examine(fd, |fd| {
        let count = match (action, is_pipe) {
            (stream::AWAIT, _) => return wait(fd, buffer, length != 0, record != 0),
            (stream::ACCEPT, _) => return accept::accept(host, buffer, fd, length, record as i32),
            (stream::FILL, _) => shadow::fill(host, fd, is_pipe, length, record as u32)?,
            (stream::DRAIN, _) => {
                shadow::drain(fd, is_pipe, buffer.service(length)?, record as u32)?
            }
            (stream::SEND_LAST, _) => {
                send_last(fd, buffer.service(length.min(LARGEST_LAST_RECORD))?)?
            }
            (stream::PEEK, true) => peek_at_pipe(host, fd, buffer.service(length)?)?,
            (stream::PEEK, false) => {
                recv(fd, buffer.service(length)?, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0
            }
            (stream::TAKE, true) => rustix::io::read(fd, buffer.service(length)?)?,
            (stream::TAKE, false) => recv(fd, buffer.service(length)?, RecvFlags::DONTWAIT)?.0,
            (stream::RECEIVE, _) => receive_all(fd, buffer.service(length)?, record)?,
            (stream::SEND, is_pipe) if record > 0 => {
                let (bytes, flags) =
                    (buffer.service(length)?, SendFlags::from_bits_retain(flags as u32));
                host.charge(length)?;
                let sent = send_records(bytes, |rest| match is_pipe {
                    true => write_to_pipe(fd, rest, record as usize),
                    false => send_record(fd, &rest[..rest.len().min(record as usize)], flags),
                });
                host.shared_usage.inspect(|shared_usage| {
                    shared_usage.refund(length - *sent.as_ref().unwrap_or(&0) as u64)
                });
                sent?
            }
            _ => return errno(libc::EINVAL),
        };
        Ok(Outcome::of(Ok(count as u64)))
    })
}

fn peek_at_pipe(host: &Host, fd: BorrowedFd, into: &mut [u8]) -> io::Result<usize> {
    SPARE_PIPE.with_borrow_mut(|spare| {
        let [from, to] = match spare {
            Some((owner, ends)) if *owner == std::process::id() => ends,
            _ => {
                &mut spare
                    .insert((std::process::id(), host.hidden.open(|| Ok(<[_; 2]>::from(pipe()?)))?))
                    .1
            }
        };
        match retry_on_intr(|| tee(fd, &*to, into.len(), SpliceFlags::NONBLOCK))? {
            0 => Ok(0),
            count => Ok(rustix::io::read(from, &mut into[..count])?),
        }
    })
}

fn send_records(
    bytes: &[u8],
    mut send_some: impl FnMut(&[u8]) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut sent = 0;
    while sent < bytes.len() {
        match send_some(&bytes[sent..]) {
            Ok(count) => sent += count,
            Err(error) if sent == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(sent)
}

/// A record is a page, and Linux cuts a write of whole pages only between them.
fn write_to_pipe(fd: BorrowedFd, bytes: &[u8], record: usize) -> io::Result<usize> {
    let whole = if bytes.len() < record { bytes } else { &bytes[..bytes.len() / record * record] };
    match pwritev2(fd, &[IoSlice::new(whole)], u64::MAX, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP)
            if call::poll(fd.as_raw_fd(), libc::POLLOUT, Some(0), None).result <= 0 =>
        {
            errno(libc::EAGAIN)
        }
        Err(Errno::OPNOTSUPP) => Ok(rustix::io::write(fd, &whole[..whole.len().min(record)])?),
        outcome => Ok(outcome?),
    }
}

/// Only a socket with a small buffer takes a part of one.
fn send_record(fd: BorrowedFd, record: &[u8], flags: SendFlags) -> io::Result<usize> {
    let flags = flags & SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let mut sent = send(fd, record, flags)?;
    while sent < record.len() {
        match send(fd, &record[sent..], flags) {
            Err(Errno::AGAIN) => _ = call::poll(fd.as_raw_fd(), libc::POLLOUT, None, None),
            outcome => sent += outcome?,
        }
    }
    Ok(sent)
}

/// Those that it has now.
fn events(fd: &impl AsRawFd, wanted: i16) -> i16 {
    call::poll(fd.as_raw_fd(), wanted, Some(0), None).result.max(0) as i16
}

/// A close must not wait for the other end to read.
fn send_last(fd: BorrowedFd, record: &[u8]) -> io::Result<usize> {
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    if let sent @ (Ok(_) | Err(Errno::PIPE)) = send(fd, record, flags) {
        return Ok(sent?);
    }
    // Linux doubles what it is given.
    set_socket_send_buffer_size(fd, socket_send_buffer_size(fd)?.max(64 << 10))?;
    Ok(send(fd, record, flags)?)
}

fn receive_all(fd: BorrowedFd, into: &mut [u8], milliseconds: u64) -> io::Result<usize> {
    let limit = if milliseconds == 0 { TIMEOUT } else { Duration::from_millis(milliseconds) };
    let (began, mut count) = (Instant::now(), 0);
    while count < into.len()
        && let Some(left) = limit.checked_sub(began.elapsed())
    {
        match recv(fd, &mut into[count..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => {
                _ = call::poll(fd.as_raw_fd(), libc::POLLIN, Some(left.as_nanos() as i64), None)
            }
            Ok((0, _)) => return Ok(count),
            outcome => count += outcome?.0,
        }
    }
    if count == 0 && milliseconds != 0 { errno(libc::EAGAIN) } else { Ok(count) }
}

/// It ends as a read or a write would.
fn wait(
    fd: BorrowedFd,
    buffer: &OcallBuffer,
    to_send: bool,
    has_part: bool,
) -> io::Result<Outcome> {
    let waits = !fcntl_getfl(fd)?.contains(OFlags::NONBLOCK);
    let (events, limit) = match to_send {
        _ if has_part => (libc::POLLRDHUP, Some(if waits { PAUSE_NANOSECONDS } else { 0 })),
        _ if !waits => return errno(libc::EAGAIN),
        true => (libc::POLLOUT, timeout(fd, Timeout::Send)),
        false => (libc::POLLIN, timeout(fd, Timeout::Recv)),
    };
    let outcome = call::poll(fd.as_raw_fd(), events, limit, Some(buffer.work_pending()));
    match outcome.result {
        _ if outcome.status != status::DONE => Ok(outcome),
        // The rest may have come just before the end, so the enclave first looks once more.
        1.. if has_part && SAW_END.replace(true) => errno(libc::EPIPE),
        0 if !has_part || !waits => errno(libc::EAGAIN),
        result if result == -i64::from(libc::EINTR) && (limit.is_none() || has_part) => {
            Ok(Outcome { result: 0, status: status::RESTARTABLE })
        }
        _ => Ok(outcome),
    }
}

fn timeout(fd: BorrowedFd, kind: Timeout) -> Option<i64> {
    Some(socket_timeout(fd, kind).ok()??.as_nanos() as i64)
}
