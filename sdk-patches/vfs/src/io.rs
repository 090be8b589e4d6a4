//! Reading, writing, seeking and listing, with the checks that are the same for every file.

use crate::directory::{Entry, Format};
use crate::file::KEPT_FLAGS;
use crate::{Caller, Class, Descriptor, Transfer};
use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, ProgramMemory};

/// The most that a file is asked for, or given, at once.
pub const CHUNK: usize = ratel_volume::MOST_AT_ONCE;

const USUAL_RECORD_SIZE: usize = 32;
const KNOWN_FLAGS: u32 = RWF_HIPRI | RWF_APPEND | RWF_DSYNC | RWF_SYNC;

fn check(fd: &Descriptor, transfer: &Transfer, writes: bool) -> Result<(), Errno> {
    match fd.class() {
        Class::Stream if transfer.offset.is_some() => Err(Errno::ESPIPE),
        _ if !fd.allows(writes) => Err(Errno::EBADF),
        Class::Seekable if transfer.flags & !KNOWN_FLAGS != 0 => Err(Errno::EOPNOTSUPP),
        Class::Device if transfer.flags & !(KNOWN_FLAGS | RWF_NOWAIT) != 0 => {
            Err(Errno::EOPNOTSUPP)
        }
        _ => Ok(()),
    }
}

pub fn read(cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
    check(fd, to, false)?;
    fd.file().read(cx, fd, to)
}

pub fn write(cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
    check(fd, from, true)?;
    fd.file().write(cx, fd, from)
}

/// Repeats `step`, which is given the offset if the caller has named one, and says how much it has
/// moved and whether that was the end. An error after the first byte only ends the transfer.
pub fn in_chunks(
    transfer: &mut Transfer,
    mut step: impl FnMut(&mut Transfer, Option<u64>) -> Result<(usize, bool), Errno>,
) -> Result<u64, Errno> {
    let mut total = 0;
    while transfer.remaining() != 0 {
        match step(transfer, transfer.offset.map(|start| start + total)) {
            Ok((count, is_last)) => {
                total += count as u64;
                if is_last {
                    break;
                }
            }
            Err(errno) if total == 0 => return Err(errno),
            Err(_) => break,
        }
    }
    Ok(total)
}

/// [`crate::File::read`], for a file that has [`crate::File::read_at`].
pub fn read_by_offset(cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> Result<u64, Errno> {
    in_chunks(to, |to, offset| {
        let room = to.room(CHUNK)?;
        let bytes = match offset.or((fd.class() == Class::Device).then_some(0)) {
            Some(offset) => fd.file().read_at(cx, fd, offset, room)?,
            None => {
                let mut position = fd.open.position.lock(cx.host);
                let start = position.lock();
                let bytes = fd.file().read_at(cx, fd, start, room);
                position.set(start + bytes.as_ref().map_or(0, Vec::len) as u64);
                bytes?
            }
        };
        to.fill(&bytes).map(|()| (bytes.len(), bytes.len() < room))
    })
}

/// [`crate::File::write`], for a seekable file. `write` stores one chunk at an offset, or else at the
/// end, and gives the part of the file that it has written. `written` follows it, with no lock held.
pub fn write_by_offset(
    cx: &Caller,
    fd: &Descriptor,
    from: &mut Transfer,
    write: impl Fn(&[u8], Option<u64>) -> Result<Range<u64>, Errno>,
    written: impl Fn(Range<u64>),
) -> Result<u64, Errno> {
    let appends = fd.open.flags() & O_APPEND != 0 || from.flags & RWF_APPEND != 0;
    in_chunks(from, |from, offset| {
        let bytes = from.take(CHUNK)?;
        let write = |start| write(&bytes, (!appends).then_some(start));
        let range = match offset {
            Some(offset) => write(offset)?,
            None => {
                let mut position = fd.open.position.lock(cx.host);
                let start = position.lock();
                let outcome = write(start);
                position.set(outcome.as_ref().map_or(start, |range| range.end));
                outcome?
            }
        };
        let count = (range.end - range.start) as usize;
        written(range);
        Ok((count, count < bytes.len()))
    })
}

/// The offset that a `whence` stands for, in a seekable file.
pub fn origin(cx: &Caller, fd: &Descriptor, whence: u32) -> Result<u64, Errno> {
    match whence {
        SEEK_SET => Ok(0),
        SEEK_CUR => Ok(fd.open.position(cx.host)),
        SEEK_END => fd.file().size(cx, fd),
        _ => Err(Errno::EINVAL),
    }
}

pub fn seek(cx: &Caller, fd: &Descriptor, offset: i64, whence: u32) -> Result<u64, Errno> {
    let position = match (fd.class(), whence) {
        _ if whence > SEEK_MAX => return Err(Errno::EINVAL),
        (Class::Host | Class::Stream, _) => {
            return syscall!(cx.host, __NR_lseek, fd.number, offset as u64, whence);
        }
        (Class::Device, _) => return Ok(0),
        _ if let Some(outcome) = fd.file().seek(cx, offset, whence) => return outcome,
        // As on file systems that do not track holes, the only one is at the end.
        (_, SEEK_DATA | SEEK_HOLE) => match origin(cx, fd, SEEK_END)? {
            size if offset as u64 >= size => return Err(Errno::ENXIO),
            size => Some(if whence == SEEK_DATA { offset } else { size as i64 }),
        },
        (_, SEEK_CUR) if offset == 0 => return origin(cx, fd, whence),
        _ => (origin(cx, fd, whence)? as i64).checked_add(offset),
    };
    let position = position.and_then(|it| u64::try_from(it).ok()).ok_or(Errno::EINVAL)?;
    fd.open.set_position(cx.host, position);
    Ok(position)
}

/// What F_GETFL gives.
pub fn status_flags(cx: &Caller, fd: &Descriptor) -> Result<u32, Errno> {
    let on_host = syscall!(cx.host, __NR_fcntl, fd.number, F_GETFL)? as u32;
    Ok(merge_flags(fd, on_host))
}

/// From the flags of the host's descriptor to those that the program is shown.
pub fn merge_flags(fd: &Descriptor, on_host: u32) -> u32 {
    // The runtime opens the host's files with O_NOFOLLOW, to notice links.
    let kept = if fd.has_own_status() { KEPT_FLAGS } else { O_NOFOLLOW };
    let flags = on_host & !kept | fd.open.flags() & kept;
    if fd.is_path_only() { flags & (O_PATH | O_DIRECTORY | O_NOFOLLOW) } else { flags }
}

/// `getdents` or `getdents64`. A directory's position counts [`crate::File::entries`].
pub fn list(cx: &Caller, fd: &Descriptor, call: &Call) -> Result<u64, Errno> {
    let [_, address, room, ..] = call.args;
    let (mut position, mut entries) =
        (fd.open.position(cx.host), fd.open.listing.lock(cx.host).clone());
    if position == 0 || entries.is_empty() {
        let children = fd.file().entries(cx, fd)?;
        let inode = fd.stat(cx)?.inode.max(1);
        let dots = [(".", inode), ("..", 1)];
        let dots = dots.map(|(name, inode)| Entry { name: name.into(), inode, kind: DT_DIR });
        entries = Arc::new(dots.into_iter().chain(children).collect());
        *fd.open.listing.lock(cx.host) = entries.clone();
    }
    let mut listing = Vec::new();
    let more =
        fd.file().more_entries(cx, position, room as u32 as usize / USUAL_RECORD_SIZE + 1)?;
    let counted = entries.iter().zip(1..).skip(position as usize);
    for (entry, next) in counted.chain(more.iter().map(|(entry, next)| (entry, *next))) {
        let record = Format::of(call).record(entry, next);
        match listing.len() + record.len() <= room as u32 as usize {
            true => listing.extend(record),
            false if listing.is_empty() => return Err(Errno::EINVAL),
            false => break,
        }
        position = next;
    }
    cx.memory.write(address, &listing)?;
    fd.open.set_position(cx.host, position);
    Ok(listing.len() as u64)
}

/// [`crate::File::read_at`], for bytes that are at hand.
pub fn part_of(bytes: &[u8], offset: u64, length: usize) -> Vec<u8> {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    rest[..rest.len().min(length)].into()
}

/// Calls `read` until `into` is full or the file ends, and says how much that gave.
pub fn fill(
    offset: u64,
    into: &mut [u8],
    read: impl Fn(u64, usize) -> Result<Vec<u8>, Errno>,
) -> Result<usize, Errno> {
    let mut done = 0;
    while done < into.len() {
        let bytes = read(offset.saturating_add(done as u64), CHUNK.min(into.len() - done))?;
        into[done..][..bytes.len()].copy_from_slice(&bytes);
        done += bytes.len();
        if bytes.is_empty() {
            break;
        }
    }
    Ok(done)
}

/// [`ratel_mm::map::MappedFile::read`], for a file that cannot fail to be read.
pub fn fill_pages(offset: u64, into: &mut [u8], read: impl Fn(u64, usize) -> Vec<u8>) -> usize {
    let length = fill(offset, into, |at, length| Ok(read(at, length))).unwrap_or_default();
    let filled = length.next_multiple_of(ratel_volume::BLOCK);
    into[length..filled].fill(0);
    filled
}
