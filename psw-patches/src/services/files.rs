//! The files that the runtime opens for itself, and its reads, writes and locks of them.

use super::{Context, Host};
use crate::os::{call, errno, file_io, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{FileSteps, OpenHidden, StatWithoutLinks, area, step};
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use zerocopy::FromBytes;

/// An [`OpenHidden`], with a copy of its path.
pub struct Open {
    pub path: Vec<u8>,
    /// Links may lead to the root, which is this many bytes of the path, but not on from there.
    pub root_length: usize,
    pub flags: OFlags,
    pub mode: Mode,
}

pub fn open_hidden(cx: &mut Context, request: OpenHidden) -> io::Result<u64> {
    Open::read(cx, request)?.make(cx.host).map(|fd| fd as u64)
}

impl Open {
    pub fn read(cx: &mut Context, request: OpenHidden) -> io::Result<Self> {
        Ok(Self {
            path: cx.buffer.read_service(request.path_length)?,
            root_length: request.root_length,
            flags: OFlags::from_bits_retain(request.flags),
            mode: Mode::from_bits_retain(request.mode),
        })
    }

    /// Gives a descriptor above the program's, which the enclave then owns.
    pub fn make(&self, host: &Host) -> io::Result<RawFd> {
        let [file] = host.hidden.open(|| Ok([self.open()?]))?;
        Ok(file.into_raw_fd())
    }

    fn open(&self) -> io::Result<OwnedFd> {
        let Self { ref path, root_length, flags, mode } = *self;
        let flags = if flags.contains(OFlags::PATH) { flags } else { flags | OFlags::NOCTTY };
        Ok(match path.split_at_checked(root_length) {
            None => return errno(libc::EINVAL),
            Some(([], [])) => rustix::fs::memfd_create("ratel", MemfdFlags::CLOEXEC)?,
            Some(([], _)) => rustix::fs::open(path, flags, mode)?,
            Some((root, rest)) => {
                let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
                let limits = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
                rustix::fs::openat2(root, [b".", rest].concat(), flags, mode, limits)?
            }
        })
    }
}

pub fn stat_without_links(cx: &mut Context, request: StatWithoutLinks) -> io::Result<()> {
    let path = cx.buffer.read_service(request.path_length)?;
    let (flags, rules) =
        (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
    let status = cx.host.hidden.with_spare_descriptor(|| {
        let file = rustix::fs::openat2(rustix::fs::CWD, &path[..], flags, Mode::empty(), rules)?;
        call::fstat(file.as_raw_fd())
    })?;
    cx.leave(request, status)
}

pub fn do_steps(cx: &mut Context, request: FileSteps) -> io::Result<()> {
    make_steps(cx.host, cx.buffer, request)
}

pub fn make_steps(
    host: &Host,
    buffer: &mut OcallBuffer,
    FileSteps { fd, count }: FileSteps,
) -> io::Result<()> {
    let moved = |list: &[[u64; 3]]| {
        list.iter()
            .filter(|it| matches!(it[0], step::READ | step::WRITE))
            .map(|it| it[2])
            .fold(0, u64::saturating_add)
    };
    let (list, mut bytes) = buffer.service(area::SERVICE_SIZE)?.split_at_mut(step::BYTES);
    let Ok((list, _)) = <[[u64; 3]]>::ref_from_prefix_with_elems(list, count) else {
        return errno(libc::EINVAL);
    };
    // The enclave could change the list meanwhile.
    let list = Vec::from(list);
    for &[kind, offset, length] in &list {
        let mut take = || bytes.split_off_mut(..length as usize).map_or(errno(libc::EINVAL), Ok);
        match kind {
            step::READ => file_io::read(fd, offset, take()?),
            step::WRITE => host.charge(length).and_then(|()| file_io::write(fd, offset, take()?)),
            step::TRUNCATE => file_io::truncate(fd, offset),
            step::ALLOCATE => {
                host.charge(length).and_then(|()| file_io::allocate(fd, offset, length))
            }
            step::PUNCH => file_io::punch(fd, offset, length),
            step::FLUSH => file_io::flush(fd),
            step::LOCK_SHARED => file_io::lock(fd, libc::F_RDLCK, offset, length),
            step::LOCK_EXCLUSIVE => file_io::lock(fd, libc::F_WRLCK, offset, length),
            step::UNLOCK => file_io::lock(fd, libc::F_UNLCK, offset, length),
            _ => errno(libc::EINVAL),
        }?;
    }
    buffer.set(area::COPIED, moved(&list));
    Ok(())
}
