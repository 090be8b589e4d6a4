//! Pipes and Unix sockets under a manifest: their paths, and which of them are encrypted.

use super::{Description, MEMORY, lookup, plain, with_description};
use crate::arch::lock::Mutex;
use crate::calls::link::{Link, own_call};
use crate::files::{self, hidden, hidden::HiddenFile};
use crate::streams::{Kind, Stream, channel};
use crate::{manifest, random};
use alloc::{sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_UNIX, SOCK_STREAM};
use ratel_catalog::Mount;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_core::proc_path;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use serde::{Deserialize, Serialize};
use zerocopy::transmute;

const LONGEST_PATH: usize = 107;
/// With the records' overhead, this holds what an ordinary pipe does.
const PIPE_SIZE: u64 = 128 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Socket {
    /// What the program has bound it to, since the host knows it by another path.
    address: Option<Vec<u8>>,
    channel: Option<usize>,
    pub stream: Option<Arc<Stream>>,
}

pub fn channel_at(place: &ResolvedPath) -> Option<usize> {
    manifest::get().channels.iter().position(|channel| channel.path == place.path)
}

/// The host's path for a socket's.
pub fn socket_path(link: &mut Link, place: &ResolvedPath, call: u64) -> Result<Vec<u8>, Errno> {
    let binds = call == __NR_bind.into();
    link.channel = channel_at(place);
    let path = match place.mount() {
        _ if link.channel.is_some() && !binds && call != __NR_connect.into() => {
            Err(Errno::EPROTOTYPE)
        }
        Some(mount) if *mount != Mount::Plain && !mount.is_encrypted() => Err(Errno::EACCES),
        Some(_) => plain::hold(link, place, !binds),
        None if place.node == Node::Absent && !binds => Err(Errno::ENOENT),
        None => {
            Err(lookup::deny(place, if binds { FileOp::MakeDirectory } else { FileOp::Unlink }))
        }
    }?;
    if path.len() <= LONGEST_PATH {
        return Ok(path);
    }
    let (parent, name) = proc_path::split(&path);
    let directory = HiddenFile::open(parent, O_PATH | O_DIRECTORY, 0)?;
    let shorter = [&hidden::link_to(directory.descriptor()), &b"/"[..], name].concat();
    link.hold(directory);
    Ok(shorter)
}

fn with_socket<T>(fd: u64, action: impl FnOnce(&mut Socket) -> T) -> Option<T> {
    with_description(fd as i32, |description| match description {
        Description::Socket(socket) => Some(action(&mut socket.lock())),
        _ => None,
    })
}

/// For one that the program has inherited, this is the first that the runtime hears of it.
fn change(fd: u64, change: impl FnOnce(&mut Socket)) {
    if with_socket(fd, |_| ()).is_none() && files::table().is_open(fd as i32) {
        files::describe(fd, Description::Socket(Mutex::default()));
    }
    with_socket(fd, change);
}

/// `None` for a call that needs nothing here.
pub fn forward(link: &mut Link, call: &Call) -> Option<Result<u64, Failure>> {
    let [first, second, third, fourth, ..] = call.args;
    let encrypts = manifest::get().encrypts_pipes;
    let mut make = || ratel_syscalls::forward(link, call);
    Some(match call.number as u32 {
        __NR_pipe | __NR_pipe2 if encrypts => make().and_then(|_| join(first, Kind::Pipe)),
        __NR_socketpair if encrypts => {
            let kind =
                if second as u32 & 0xf == SOCK_STREAM { Kind::Socket } else { Kind::Messages };
            make().and_then(|_| join(fourth, kind))
        }
        __NR_socket if first as u32 == AF_UNIX => make().inspect(|fd| change(*fd, |_| ())),
        __NR_bind => make().inspect(|_| note_address(call, link.channel)),
        __NR_connect => {
            let outcome = make();
            match link.channel {
                Some(index) => connect(first, index, outcome),
                None => outcome,
            }
        }
        __NR_accept | __NR_accept4 => accept(link, call, with_socket(first, |it| it.channel)??),
        __NR_getsockname => {
            let address = with_socket(first, |socket| socket.address.clone())??;
            let give = || {
                let room = MEMORY.read_value::<u32>(third)? as usize;
                MEMORY.write(second, &address[..room.min(address.len())])?;
                MEMORY.write_value(third, &(address.len() as u32)).map(|()| 0)
            };
            give().map_err(Failure::from)
        }
        _ => return None,
    })
}

fn join(address: u64, kind: Kind) -> Result<u64, Failure> {
    let ends: [u32; 2] = MEMORY.read_value(address)?;
    let [one_way, other_way]: [[u8; 16]; 2] = transmute!(random::key());
    for (fd, keys) in ends.into_iter().zip([[one_way, other_way], [other_way, one_way]]) {
        files::describe(fd.into(), Description::Stream(Arc::new(Stream::new(kind, Some(keys)))));
    }
    if kind == Kind::Pipe {
        // A user may have only so many large pipes.
        let _ = own_call(__NR_fcntl, &[ends[0].into(), F_SETPIPE_SZ.into(), PIPE_SIZE], &mut []);
    }
    Ok(0)
}

fn note_address(call: &Call, channel: Option<usize>) {
    let mut address = vec![0; call.args[2] as u32 as usize];
    if MEMORY.read(call.args[1], &mut address).is_ok()
        && let [family, 0, 1..=255, ..] = address[..]
        && u32::from(family) == AF_UNIX
    {
        address.truncate(2 + address[2..].iter().take_while(|byte| **byte != 0).count());
        address.push(0);
        change(call.args[0], |socket| (socket.address, socket.channel) = (Some(address), channel));
    }
}

/// Whatever the host says, nothing can be sent on the socket unless the handshake has succeeded.
fn connect(fd: u64, index: usize, connected: Result<u64, Failure>) -> Result<u64, Failure> {
    if with_socket(fd, |socket| socket.stream.as_deref().is_some_and(Stream::has_keys))
        == Some(true)
    {
        return Err(Errno::EISCONN.into());
    }
    let keys = connected.is_ok().then(|| channel::attest(fd as i32, index, true)).flatten();
    change(fd, |socket| socket.stream = Some(Arc::new(Stream::new(Kind::Socket, keys))));
    connected.and(keys.map(|_| 0).ok_or(Errno::ECONNREFUSED.into()))
}

/// The program never sees a stranger's connection.
fn accept(link: &mut Link, call: &Call, index: usize) -> Result<u64, Failure> {
    loop {
        let fd = ratel_syscalls::forward(link, call)?;
        let Some(keys) = channel::attest(fd as i32, index, false) else {
            files::close(link, fd);
            continue;
        };
        let stream = Arc::new(Stream::new(Kind::Socket, Some(keys)));
        return Ok(files::describe(fd, Description::Stream(stream)));
    }
}
