//! What a socket's address means to the run.

use super::Socket;
use crate::{memory, volume};
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::net::AF_UNIX;
use ratel_catalog::Mount;
use ratel_catalog::walk::ResolvedPath;
use ratel_coordinator::sockets::Name;
use ratel_platform::{HostFd, Run, syscall};
pub use ratel_syscalls::local_port;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::{Caller, HostCall, Path, path};
use zerocopy::IntoBytes;

const LONGEST_PATH: usize = 107;
/// The size of `struct sockaddr_storage`.
pub const LONGEST: usize = 128;
pub const UNNAMED: [u8; 2] = (AF_UNIX as u16).to_ne_bytes();

pub enum Meaning {
    Host,
    Channel(usize),
    /// In a directory that is not the host's, so it is the run's own or nobody's.
    PrivatePath(Path),
    /// It is the run's own if the run has bound it.
    Name(Name),
}

pub(crate) fn channel_at(run: &Run, path: &ResolvedPath) -> Option<usize> {
    run.manifest().channels.iter().position(|channel| channel.path == path.path)
}

/// The host's path for a socket's, in the call with this number.
pub fn host_path(call: &mut HostCall, path: &Path, number: u32) -> Result<Vec<u8>, Errno> {
    if channel_at(call.cx.run(), path).is_some() && !matches!(number, __NR_bind | __NR_connect) {
        return Err(Errno::EPROTOTYPE);
    }
    let on_host = path.file_system.socket_path(call, path, number == __NR_bind)?;
    if on_host.len() <= LONGEST_PATH {
        return Ok(on_host);
    }
    let (parent, name) = path::split(&on_host);
    let directory = HostFd::open(call.cx.host, parent, O_PATH | O_DIRECTORY, 0)?;
    let shorter = [&directory.link(), &b"/"[..], name].concat();
    call.hold(Some(directory));
    Ok(shorter)
}

pub fn family(address: &[u8]) -> Option<u32> {
    address.first_chunk().map(|bytes| u16::from_ne_bytes(*bytes).into())
}

pub fn read(memory: &impl ProgramMemory, address: u64, length: u64) -> Result<Vec<u8>, Errno> {
    let length = Some(length as u32 as usize).filter(|it| *it <= LONGEST).ok_or(Errno::EINVAL)?;
    let mut bytes = vec![0; length];
    memory.read(address, &mut bytes).map(|()| bytes)
}

/// Whether a call binds, connects or sends to a Unix address.
pub fn is_unix_in(cx: &Caller, call: &Call) -> bool {
    let address = match call.number as u32 {
        __NR_bind | __NR_connect => call.args[1],
        __NR_sendto => call.args[4],
        __NR_sendmsg | __NR_sendmmsg => cx.memory.read_value(call.args[1]).unwrap_or(0),
        _ => 0,
    };
    address != 0 && cx.memory.read_value(address) == Ok(UNNAMED)
}

/// As Linux gives it back: a path ends with one NUL.
pub fn tidy(mut address: Vec<u8>) -> Vec<u8> {
    if family(&address) == Some(AF_UNIX) && address.get(2).is_some_and(|first| *first != 0) {
        address.truncate(2 + address[2..].iter().take_while(|byte| **byte != 0).count());
        address.push(0);
    }
    address
}

/// `getsockname` or `getpeername`, as the host answers it.
pub fn of_host(cx: &Caller, number: u32, fd: i32) -> Result<Vec<u8>, Errno> {
    let (mut address, mut length) = (vec![0; LONGEST], LONGEST as u32);
    syscall!(cx.host, number, fd, &mut address[..], length.as_mut_bytes())?;
    address.truncate(length as usize);
    Ok(address)
}

/// Writes as much as the length at `length_at` allows, and then the whole length there.
pub fn give(cx: &Caller, address: &[u8], to: u64, length_at: u64) -> Result<(), Errno> {
    let room = usize::try_from(cx.memory.read_value::<i32>(length_at)?).or(Err(Errno::EINVAL))?;
    cx.memory.write(to, &address[..room.min(address.len())])?;
    cx.memory.write_value(length_at, &(address.len() as u32))
}

impl Socket {
    pub(super) fn meaning(
        &self,
        cx: &Caller,
        address: &[u8],
        binds: bool,
    ) -> Result<Meaning, Errno> {
        let is_private = cx.run().has_private_streams();
        if !self.is_unix {
            return Ok(
                local_port(address).map_or(Meaning::Host, |port| Meaning::Name(Name::Port(port)))
            );
        }
        Ok(match address.split_first_chunk().filter(|it| *it.0 == UNNAMED).map(|it| it.1) {
            Some(name @ [0, ..]) if is_private => {
                Meaning::Name(Name::Abstract(self.kind, name.into()))
            }
            Some(name @ [1..=255, ..]) => {
                let name = name.split(|byte| *byte == 0).next().unwrap_or_default();
                let path = cx.resolve(AT_FDCWD, name.into(), !binds)?;
                match (channel_at(cx.run(), &path), path.mount()) {
                    (Some(index), _) => Meaning::Channel(index),
                    (_, Some(Mount::Memory | Mount::Private | Mount::Encrypted(_))) => {
                        Meaning::PrivatePath(path)
                    }
                    _ => Meaning::Host,
                }
            }
            _ => Meaning::Host,
        })
    }
}

/// For a socket that is to be connected or sent to.
pub fn name_at(cx: &Caller, path: &Path) -> Result<Name, Errno> {
    let (id, kind) = match path.mount() {
        Some(Mount::Memory) => memory::find(cx, path).map(|it| (it.id, it.kind())),
        _ => {
            volume::examine(cx, volume::location(cx, path), W_OK).map(|it| (it.id, it.inode.kind()))
        }
    }?;
    if kind == S_IFSOCK { Ok(Name::Path(id)) } else { Err(Errno::ECONNREFUSED) }
}

/// Makes the file for a socket that is to be bound.
pub fn make_name(cx: &Caller, path: &Path) -> Result<Name, Errno> {
    let made = match path.mount() {
        Some(Mount::Memory) => memory::create(cx, path, S_IFSOCK | 0o777, &[]).map(|it| it.0.id),
        _ => volume::create(cx, path, S_IFSOCK | 0o777, Vec::new()),
    };
    made.map(Name::Path)
        .map_err(|errno| if errno == Errno::EEXIST { Errno::EADDRINUSE } else { errno })
}

/// Takes that back.
pub fn remove_name(cx: &Caller, path: &Path) {
    let _ = match path.mount() {
        Some(Mount::Memory) => memory::remove(cx, path, false),
        _ => volume::remove(cx, path, false),
    };
}
