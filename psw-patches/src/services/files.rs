//! The files that the runtime opens for itself, and its reads, writes and locks of them.

use super::{Host, Ocall};
use crate::os::{errno, file_io, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Op, area, step};
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags};
use std::io;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use zerocopy::FromBytes;

/// A copy of the request of [`Op::OpenHidden`].
pub struct Open {
    pub path: Vec<u8>,
    /// Links may lead to the root, which is this many bytes of the path, but not on from there.
    pub root_length: usize,
    pub flags: OFlags,
    pub mode: Mode,
}

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, op, args: [first, second, ..], .. } = *ocall;
    match op {
        Op::OpenHidden => Open::read(ocall)?.make(host).map(|fd| fd as u64),
        Op::FileSteps => do_steps(host, ocall.buffer, first as RawFd, second).map(|()| 0),
        _ => errno(libc::EINVAL),
    }
}

impl Open {
    pub fn read(ocall: &mut Ocall) -> io::Result<Self> {
        let [length, flags, mode, root_length, ..] = ocall.args;
        Ok(Self {
            path: ocall.buffer.service(length)?.to_vec(),
            root_length: root_length as usize,
            flags: OFlags::from_bits_retain(flags as u32),
            mode: Mode::from_bits_retain(mode as u32),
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

fn do_steps(host: &Host, buffer: &mut OcallBuffer, fd: RawFd, count: u64) -> io::Result<()> {
    let moved = |list: &[[u64; 3]]| {
        list.iter()
            .filter(|it| matches!(it[0], step::READ | step::WRITE))
            .map(|it| it[2])
            .fold(0, u64::saturating_add)
    };
    let (list, mut bytes) = buffer.service(area::SERVICE_SIZE)?.split_at_mut(step::BYTES);
    let Ok((list, _)) = <[[u64; 3]]>::ref_from_prefix_with_elems(list, count as usize) else {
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
            step::LOCK_SHARED => file_io::lock(fd, libc::F_RDLCK, offset, length),
            step::LOCK_EXCLUSIVE => file_io::lock(fd, libc::F_WRLCK, offset, length),
            step::UNLOCK => file_io::lock(fd, libc::F_UNLCK, offset, length),
            _ => errno(libc::EINVAL),
        }?;
    }
    buffer.set(area::COPIED, moved(&list));
    Ok(())
}
