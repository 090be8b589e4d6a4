//! `sendfile`, `splice`, `tee` and `copy_file_range`, where one of the files is not the host's.
//!
//! A file's bytes are read by offset, and its position moves only once they have been written. Other
//! readers of a stream cannot be kept out, so its bytes are taken first, but only once the target has
//! made room for them.

use crate::file::allows;
use crate::{Caller, Class, Descriptor, Transfer, io};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_PEEK, SO_SNDBUF};
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure, Interruption, ProgramMemory};
use zerocopy::IntoBytes;

pub const SPLICE_FLAGS: u32 = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT;

/// A pipe that is not full takes this much without waiting.
const LEAST_PIPE_ROOM: usize = 4096;

/// One of a call's two files.
struct End {
    fd: Descriptor,
    /// `S_IFREG` or the like, as far as it matters here.
    kind: u32,
    flags: u32,
    /// Where the program keeps the offset, or 0 for the file's position.
    address: u64,
    offset: Option<u64>,
}

impl End {
    fn new(cx: &Caller, number: u32, [fd, address]: [u64; 2], writes: bool) -> Result<Self, Errno> {
        let fd = cx.descriptor(fd as i32)?;
        let (kind, flags) = match fd.class() {
            Class::Seekable => (S_IFREG, fd.open.flags()),
            Class::Device => (S_IFCHR, fd.open.flags()),
            _ if cx.is_socket(fd.number) => (S_IFSOCK, io::status_flags(cx, &fd)?),
            _ => (fd.stat(cx)?.kind(), io::status_flags(cx, &fd)?),
        };
        if !allows(flags, writes) {
            return Err(Errno::EBADF);
        }
        let mut end = Self { fd, kind, flags, address, offset: None };
        if address != 0 && end.is_stream() {
            let has_espipe = number == __NR_sendfile || number == __NR_splice && kind == S_IFIFO;
            return Err(if has_espipe { Errno::ESPIPE } else { Errno::EINVAL });
        } else if address != 0 {
            let offset: i64 = cx.memory.read_value(address)?;
            end.offset = Some(offset.try_into().or(Err(Errno::EINVAL))?);
        }
        Ok(end)
    }

    fn is_stream(&self) -> bool {
        matches!(self.kind, S_IFIFO | S_IFSOCK)
    }

    fn start(&self, cx: &Caller) -> Result<u64, Errno> {
        self.offset.map_or_else(|| io::seek(cx, &self.fd, 0, SEEK_CUR), Ok)
    }

    /// Waits until it is ready, or fails with EAGAIN. Says whether the other end is still there.
    fn wait_for(&self, cx: &Caller, events: u32, may_block: bool) -> Result<bool, Failure> {
        let mut entry = [self.fd.number as u32, events];
        let timeout = if may_block && self.flags & O_NONBLOCK == 0 { -1 } else { 0 };
        match cx.host.blocking_syscall(
            __NR_poll,
            &mut [entry.as_mut_bytes().into(), 1.into(), timeout.into()],
        ) {
            Ok(0) => Err(Errno::EAGAIN.into()),
            // Unlike `poll`, these calls start over under SA_RESTART.
            Err(Failure::Errno(Errno::EINTR)) => Err(Interruption::Restartable.into()),
            outcome => outcome.map(|_| entry[1] >> 16 & (POLLERR | POLLHUP) == 0),
        }
    }

    fn room(&self, cx: &Caller) -> Result<usize, Errno> {
        if self.kind == S_IFIFO { room_in_pipe(cx, self.fd.number) } else { Ok(io::CHUNK) }
    }

    fn read(&self, cx: &Caller, wanted: usize, message_flags: u32) -> Result<Vec<u8>, Failure> {
        let mut reading = Transfer::to_kernel(wanted);
        (reading.offset, reading.message_flags) = (self.offset, message_flags);
        match io::read(cx, &self.fd, &mut reading) {
            Err(Failure::Errno(Errno::EISDIR | Errno::ESPIPE)) => Err(Errno::EINVAL.into()),
            outcome => outcome.map(|_| reading.into_bytes()),
        }
    }

    fn write(&mut self, cx: &Caller, bytes: Vec<u8>, is_interruptible: bool) -> SysResult {
        if bytes.is_empty() {
            return Ok(0);
        }
        let mut writing = Transfer::from_kernel(bytes);
        (writing.offset, writing.is_interruptible) = (self.offset, is_interruptible);
        writing.message_flags = if is_interruptible { 0 } else { MSG_DONTWAIT };
        io::write(cx, &self.fd, &mut writing).inspect(|count| self.advance(*count))
    }

    fn advance(&mut self, count: u64) {
        if self.kind != S_IFCHR {
            self.offset = self.offset.map(|offset| offset + count);
        }
    }

    fn report_offset(&self, cx: &Caller) -> Result<(), Errno> {
        let given = self.offset.filter(|_| self.address != 0);
        given.map_or(Ok(()), |offset| cx.memory.write_value(self.address, &offset))
    }
}

/// Linux gives a pipe only what fits, since the caller may be the one that is to empty it.
pub fn room_in_pipe(cx: &Caller, fd: i32) -> Result<usize, Errno> {
    let mut waiting = 0u32;
    syscall!(cx.host, __NR_ioctl, fd, FIONREAD, waiting.as_mut_bytes())?;
    let size = syscall!(cx.host, __NR_fcntl, fd, F_GETPIPE_SZ)? as usize;
    Ok(if waiting == 0 { size } else { 0 }.clamp(LEAST_PIPE_ROOM, io::CHUNK))
}

pub(crate) fn copy(cx: &Caller, call: &Call) -> SysResult {
    let (number, [a, b, c, d, e, f]) = (call.number as u32, call.args);
    let (from, to, count, flags) = match number {
        __NR_sendfile => ([b, c], [a, 0], d, 0),
        __NR_tee => ([a, 0], [b, 0], c, d as u32),
        _ => ([a, b], [c, d], e, f as u32),
    };
    let known = if number == __NR_copy_file_range { 0 } else { SPLICE_FLAGS };
    if number == __NR_splice && count == 0 {
        return Ok(0);
    } else if flags & !known != 0 || (count as i64) < 0 && number == __NR_sendfile {
        return Err(Errno::EINVAL.into());
    }
    let (mut from, mut to) = (End::new(cx, number, from, false)?, End::new(cx, number, to, true)?);
    let count = count.min(crate::MAX_TRANSFER);
    let appends = to.flags & O_APPEND != 0 && to.kind != S_IFIFO;
    let is_valid = match number {
        __NR_copy_file_range => are_distinct_ranges(cx, &from, &to, count, appends)?,
        __NR_sendfile => {
            !appends && (!from.is_stream() || [from.kind, to.kind] == [S_IFSOCK, S_IFIFO])
        }
        _ if from.kind == S_IFIFO && to.kind == S_IFIFO => {
            from.fd.stat(cx)?.key() != to.fd.stat(cx)?.key()
        }
        __NR_tee => false,
        _ => !appends && (from.kind == S_IFIFO || to.kind == S_IFIFO),
    };
    if !is_valid || !from.fd.file().can_splice() {
        return Err(Errno::EINVAL.into());
    } else if count == 0 {
        return Ok(0);
    }
    let is_nonblocking_pipe = |end: &End| end.kind == S_IFIFO && end.flags & O_NONBLOCK != 0;
    if flags & SPLICE_F_NONBLOCK != 0 || is_nonblocking_pipe(&from) || is_nonblocking_pipe(&to) {
        for (end, events) in [(&from, POLLIN), (&to, POLLOUT)] {
            // Of the sockets, only Unix ones heed this, and the others are then the host's.
            if end.kind == S_IFIFO || events == POLLIN && end.fd.class() == Class::Stream {
                end.wait_for(cx, events, false)?;
            }
        }
    }

    let uses_position = from.offset.is_none() && !from.is_stream();
    if uses_position {
        from.offset = Some(from.start(cx).or(Err(Errno::EINVAL))?);
    }
    let total = match from.is_stream() {
        true => from_stream(cx, &from, &mut to, count, number != __NR_tee)?,
        false => from_file(cx, &mut from, &mut to, count)?,
    };
    if let Some(offset) = from.offset.filter(|_| uses_position) {
        io::seek(cx, &from.fd, offset as i64, SEEK_SET)?;
    }
    from.report_offset(cx).and_then(|()| to.report_offset(cx))?;
    Ok(total)
}

/// The rules of `copy_file_range`.
fn are_distinct_ranges(
    cx: &Caller,
    from: &End,
    to: &End,
    count: u64,
    appends: bool,
) -> Result<bool, Errno> {
    let (source, target) = (from.fd.stat(cx)?, to.fd.stat(cx)?);
    if source.kind() == S_IFDIR {
        return Err(Errno::EISDIR);
    } else if [source.kind(), target.kind()] != [S_IFREG; 2] {
        return Ok(false);
    } else if appends {
        return Err(Errno::EBADF);
    } else if source.key() != target.key() {
        return Ok(true);
    }
    let start = from.start(cx)?;
    Ok(start.abs_diff(to.start(cx)?) >= count.min(source.size.saturating_sub(start)))
}

fn from_file(cx: &Caller, from: &mut End, to: &mut End, count: u64) -> SysResult {
    let mut total = 0;
    while total < count {
        let wanted = to.room(cx)?.min((count - total) as usize);
        let moved = match from.read(cx, wanted, 0).and_then(|bytes| to.write(cx, bytes, true)) {
            Err(failure) if total == 0 || matches!(failure, Failure::HostLied(_)) => {
                return Err(failure);
            }
            outcome => outcome.unwrap_or(0),
        };
        from.advance(moved);
        total += moved;
        if moved < wanted as u64 || to.kind == S_IFIFO {
            break;
        }
    }
    Ok(total)
}

fn from_stream(cx: &Caller, from: &End, to: &mut End, count: u64, takes: bool) -> SysResult {
    let mut waiting = from.read(cx, io::CHUNK.min(count as usize), MSG_PEEK)?;
    let is_open = !to.is_stream() || waiting.is_empty() || to.wait_for(cx, POLLOUT, true)?;
    waiting.truncate(to.room(cx)?);
    if !takes || !is_open {
        return to.write(cx, waiting, true);
    } else if to.kind == S_IFSOCK {
        // It takes this much without waiting, once `poll` has found it ready.
        waiting.truncate(cx.host.socket_option(to.fd.number, SO_SNDBUF)? as usize / 4);
    }
    if !waiting.is_empty() {
        to.fd.file().reserve(cx, &to.fd, to.offset, waiting.len())?;
    }
    // An empty message must be taken too. Another reader may come first, so the bytes that count are
    // not those that were looked at.
    write_all(cx, to, from.read(cx, waiting.len().max(1), 0)?)
}

/// Whatever signal comes.
fn write_all(cx: &Caller, to: &mut End, mut rest: Vec<u8>) -> SysResult {
    let total = rest.len() as u64;
    while !rest.is_empty() {
        match to.write(cx, rest.clone(), false) {
            Err(Failure::Interrupted(_) | Failure::Errno(Errno::EAGAIN | Errno::EINTR)) => {
                let mut entry = [to.fd.number as u32, POLLOUT];
                let _ = syscall!(cx.host, __NR_poll, entry.as_mut_bytes(), 1, -1);
            }
            Ok(0) => return Err(Errno::EIO.into()),
            written => drop(rest.drain(..written? as usize)),
        }
    }
    Ok(total)
}
