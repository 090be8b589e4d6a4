//! `sendfile`, `splice`, `tee` and `copy_file_range`, where one of the files is not the host's.
//!
//! Bytes are first only looked at, and taken from their source once they have been written. So none
//! is lost if the target is full, or a signal makes the call start over.

use crate::file::allows;
use crate::{Caller, Class, Descriptor, Transfer, io};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::MSG_PEEK;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use zerocopy::IntoBytes;

const SPLICE_FLAGS: u32 = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT;

/// A pipe that is not full takes this much without waiting, even as an encrypted record.
const LEAST_PIPE_ROOM: usize = 4000;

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
            _ if cx.is_socket(fd.number) => (S_IFSOCK, O_RDWR),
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

    /// For SPLICE_F_NONBLOCK, which concerns only pipes.
    fn check_ready(&self, cx: &Caller, events: u32) -> Result<(), Errno> {
        let mut entry = [self.fd.number as u32, events];
        let is_ready =
            self.kind != S_IFIFO || syscall!(cx.host, __NR_poll, entry.as_mut_bytes(), 1, 0)? != 0;
        if is_ready { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    fn room(&self, cx: &Caller) -> Result<usize, Errno> {
        if self.kind == S_IFIFO { room_in_pipe(cx, self.fd.number) } else { Ok(io::CHUNK) }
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
    Ok(if waiting == 0 { size / 16 * 15 } else { 0 }.clamp(LEAST_PIPE_ROOM, io::CHUNK))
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
    } else if flags & !known != 0 || (count as i64) < 0 {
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
    } else if flags & SPLICE_F_NONBLOCK != 0 && count != 0 {
        from.check_ready(cx, POLLIN).and_then(|()| to.check_ready(cx, POLLOUT))?;
    }

    let uses_position = from.offset.is_none() && !from.is_stream();
    if uses_position {
        from.offset = Some(from.start(cx).or(Err(Errno::EINVAL))?);
    }
    let total = move_bytes(cx, &mut from, &mut to, count, number != __NR_tee)?;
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

fn move_bytes(cx: &Caller, from: &mut End, to: &mut End, count: u64, takes: bool) -> SysResult {
    let mut total = 0;
    while total < count {
        let wanted = to.room(cx)?.min((count - total) as usize);
        let moved = match move_chunk(cx, from, to, wanted, takes) {
            Err(failure) if total == 0 || matches!(failure, Failure::HostLied(_)) => {
                return Err(failure);
            }
            outcome => outcome.unwrap_or(0),
        };
        total += moved;
        if moved < wanted as u64 || from.is_stream() || to.kind == S_IFIFO {
            break;
        }
    }
    Ok(total)
}

fn move_chunk(cx: &Caller, from: &mut End, to: &mut End, wanted: usize, takes: bool) -> SysResult {
    let mut reading = Transfer::to_kernel(wanted);
    reading.offset = from.offset;
    reading.message_flags = if from.is_stream() { MSG_PEEK } else { 0 };
    match io::read(cx, &from.fd, &mut reading) {
        Err(Failure::Errno(Errno::EISDIR | Errno::ESPIPE)) => return Err(Errno::EINVAL.into()),
        Ok(0) => return Ok(0),
        outcome => outcome?,
    };
    let mut writing = Transfer::from_kernel(reading.into_bytes());
    writing.offset = to.offset;
    let moved = io::write(cx, &to.fd, &mut writing)?;
    if from.is_stream() && takes {
        from.fd.file().discard(cx, &from.fd, moved as usize)?;
    }
    from.advance(moved);
    to.advance(moved);
    Ok(moved)
}
