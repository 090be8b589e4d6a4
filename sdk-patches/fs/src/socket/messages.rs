//! `sendmsg`, `recvmsg` and their relatives.

use super::address::{self, Meaning};
use super::{Peer, Socket, State, Unreceived, rights};
use crate::stream::{Envelope, Fill};
use alloc::{sync::Arc, vec, vec::Vec};
use core::mem::offset_of;
use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use ratel_coordinator::Id;
use ratel_coordinator::sockets::Route;
use ratel_coordinator::streams::Framing;
use ratel_platform::{SysResult, call_of, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory, descriptors_sent};
use ratel_vfs::{Caller, HostCall, OpenFile, SCRATCH, Transfer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Linux's default for `net.core.optmem_max`.
const MOST_CONTROL: u64 = 128 << 10;
/// A `struct mmsghdr` is a header, and then a count.
const LISTED_SIZE: u64 = size_of::<Header>() as u64 + 8;

const SECOND: i128 = 1_000_000_000;
const MSG_WAITFORONE: u32 = 0x1_0000;
const MSG_FASTOPEN: u32 = 0x2000_0000;

/// `struct msghdr`
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    name: u64,
    name_length: u32,
    padding: u32,
    pieces: u64,
    piece_count: u64,
    control: u64,
    control_length: u64,
    flags: u32,
    more_padding: u32,
}

/// Makes `sendmsg` or `recvmsg` on the shadow, with `length` zeros. Gives the count, the flags and
/// the control data that come back.
fn on_shadow(
    host_call: &mut HostCall,
    [number, fd, flags]: [u32; 3],
    [name, control]: [&[u8]; 2],
    length: usize,
) -> Result<(u64, u32, Vec<u8>), Failure> {
    let pieces = size_of::<Header>() as u64;
    let (name_at, control_at) = (pieces + 16, pieces + 16 + address::LONGEST as u64);
    let header = Header {
        name: if name.is_empty() { 0 } else { SCRATCH + name_at },
        name_length: name.len() as u32,
        pieces: SCRATCH + pieces,
        piece_count: 1,
        control: SCRATCH + control_at,
        control_length: control.len() as u64,
        ..Header::default()
    };
    let piece = [header.control + header.control_length, length as u64];
    let mut bytes = [header.as_bytes(), piece.as_bytes(), name].concat();
    bytes.resize(control_at as usize, 0);
    bytes.extend(control);
    bytes.resize(bytes.len() + length, 0);
    let call = call_of(number, &[fd.into(), SCRATCH, (flags | MSG_DONTWAIT).into()]);
    let count = host_call.uninterrupted(|it| it.forward_with(&call, &mut bytes))?;
    let (header, _) = Header::read_from_prefix(&bytes).expect("it is at the start");
    Ok((count, header.flags, bytes[control_at as usize..][..header.control_length as usize].into()))
}

fn unsupported(errno: Errno, what: &str) -> Failure {
    Failure::unsupported(errno, [what, " on an encrypted socket"].concat())
}

impl Socket {
    pub(super) fn envelope(&self, state: &State, to: Option<Id>) -> Envelope {
        let sender =
            state.address.clone().filter(|_| self.is_unix && self.end.framing != Framing::Bytes);
        Envelope { to, sender: sender.unwrap_or_default(), rights: None }
    }

    pub(super) fn send_inside(
        &self,
        cx: &Caller,
        fd: i32,
        from: &mut Transfer,
        envelope: Envelope,
        fill: Option<Fill>,
    ) -> SysResult {
        if from.remaining() == 0 && self.end.framing == Framing::Bytes {
            return Ok(syscall!(
                cx.host,
                __NR_sendto,
                fd,
                &b""[..],
                0,
                from.message_flags & MSG_NOSIGNAL
            )?);
        }
        self.end.handle(cx.link());
        self.end.send(cx, fd, from, envelope, fill)
    }

    /// The peer of a message to this address, which may be empty.
    fn destination(
        &self,
        cx: &Caller,
        state: &State,
        name: &[u8],
        flags: u32,
    ) -> Result<Peer, Failure> {
        let connects = flags & MSG_FASTOPEN != 0 && !self.is_unix;
        if name.is_empty() || !self.takes_datagrams() && !connects {
            return Ok(state.peer.clone());
        }
        Ok(match self.meaning(cx, name, false)? {
            Meaning::Name(_) if connects => {
                return Err(unsupported(Errno::EOPNOTSUPP, "MSG_FASTOPEN"));
            }
            _ if connects => state.peer.clone(),
            Meaning::Name(name) => {
                cx.link().ask(Route(name))?.map_or(Peer::Outside, |to| Peer::Inside(None, Some(to)))
            }
            Meaning::PrivatePath(path) => {
                let to = cx.link().ask(Route(address::name_at(cx, &path)?))?;
                Peer::Inside(None, Some(to.ok_or(Errno::ECONNREFUSED)?))
            }
            Meaning::Host | Meaning::Channel(_) => Peer::Outside,
        })
    }
}

/// `call` is `sendto` or `sendmsg`.
fn send(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, [fd, second, third, fourth, fifth, sixth]) = (&host_call.cx.clone(), call.args);
    let (header, flags) = match call.number as u32 {
        __NR_sendto => {
            (Header { name: fifth, name_length: sixth as u32, ..Header::default() }, fourth as u32)
        }
        _ => (cx.memory.read_value(second)?, third as u32),
    };
    let length = if header.name == 0 { 0 } else { header.name_length.min(address::LONGEST as u32) };
    let (state, name) = (socket.state(cx), address::read(&cx.memory, header.name, length.into())?);
    let to = match socket.destination(cx, &state, &name, flags)? {
        Peer::Inside(_, to) => Some(to),
        Peer::Channel => None,
        Peer::Refused => return Err(Errno::ENOTCONN.into()),
        _ => return host_call.forward_on_placeholders(call),
    };
    let mut from = transfer(cx, call, &header, flags)?;
    let Some(to) = to else {
        return match header.control_length {
            0 => socket.channel(cx)?.send(cx, &socket.end, fd as i32, &mut from),
            _ => Err(Failure::unsupported(Errno::EPERM, "passing descriptors over a channel")),
        };
    };
    let mut envelope = socket.envelope(&state, to);
    if header.control_length == 0 && name.is_empty() {
        return socket.send_inside(cx, fd as i32, &mut from, envelope, None);
    } else if header.control_length > MOST_CONTROL {
        return Err(Errno::ENOBUFS.into());
    }
    let mut control = vec![0; header.control_length as usize];
    cx.memory.read(header.control, &mut control)?;
    let passed = descriptors_sent(&mut control.clone());
    let saved =
        (socket.is_unix && !passed.is_empty()).then(|| rights::save(cx, &passed)).transpose()?;
    let _sending;
    (envelope.rights, _sending) = saved.unzip();
    let call = [__NR_sendmsg, fd as u32, flags & MSG_NOSIGNAL];
    let mut fill = |length| on_shadow(host_call, call, [&name, &control], length).map(|it| it.0);
    socket.send_inside(cx, fd as i32, &mut from, envelope, Some(&mut fill))
}

fn transfer(cx: &Caller, call: &Call, header: &Header, flags: u32) -> Result<Transfer, Failure> {
    let mut transfer = match call.number as u32 {
        _ if flags & MSG_OOB != 0 => return Err(unsupported(Errno::EOPNOTSUPP, "MSG_OOB")),
        __NR_sendto | __NR_recvfrom => Transfer::single(cx.memory, call.args[1], call.args[2])?,
        _ if header.piece_count > UIO_MAXIOV.into() => return Err(Errno::EMSGSIZE.into()),
        _ => Transfer::vector(cx.memory, header.pieces, header.piece_count)?,
    };
    transfer.message_flags = flags;
    Ok(transfer)
}

/// `call` is `recvfrom` or `recvmsg`.
fn receive(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, [fd, second, third, fourth, fifth, sixth]) = (&host_call.cx.clone(), call.args);
    let (state, is_msg) = (socket.state(cx), call.number == __NR_recvmsg.into());
    let flags = if is_msg { third } else { fourth } as u32;
    if state.peer == Peer::Refused {
        return Err(Errno::ENOTCONN.into());
    } else if state.peer != Peer::Channel && !socket.receives_inside(&state)
        || flags & MSG_ERRQUEUE != 0 && !socket.is_unix
    {
        return host_call.forward_on_placeholders(call);
    }
    let header = if is_msg {
        cx.memory.read_value(second)?
    } else {
        Header { name: fifth, ..Header::default() }
    };
    let mut to = transfer(cx, call, &header, flags)?;
    let (room, mut control, mut returned) =
        (vec![0; header.control_length.min(MOST_CONTROL) as usize], Vec::new(), 0);
    let (count, data) = if state.peer == Peer::Channel {
        (socket.channel(cx)?.receive(cx, &socket.end, fd as i32, &mut to)?, Default::default())
    } else if !is_msg || !socket.is_unix {
        socket.end.receive(cx, fd as i32, &mut to, None)?
    } else {
        host_call.receiving = Some((OpenFile::new(Arc::new(Unreceived), None, O_PATH), Vec::new()));
        let call = [__NR_recvmsg, fd as u32, flags & (MSG_PEEK | MSG_CMSG_CLOEXEC)];
        let mut drain = |length| {
            let count;
            (count, returned, control) = on_shadow(host_call, call, [&[], &room], length)?;
            Ok((count as usize, !descriptors_sent(&mut control).is_empty()))
        };
        let outcome = socket.end.receive(cx, fd as i32, &mut to, Some(&mut drain));
        let opened = host_call.receiving.take().map_or_else(Vec::new, |it| it.1);
        let (count, mut data) =
            outcome.inspect_err(|_| opened.iter().for_each(|fd| host_call.close(*fd as u64)))?;
        rights::install(cx, data.rights.take(), &descriptors_sent(&mut control), &opened);
        (count, data)
    };
    let sender = match &state.peer {
        Peer::Inside(Some(peer), None)
            if socket.end.framing == Framing::Bytes && peer.len() > 2 =>
        {
            peer
        }
        _ => &*data.sender,
    };
    let field = |offset: usize| second + offset as u64;
    if header.name != 0 {
        address::give(
            cx,
            sender,
            header.name,
            if is_msg { field(offset_of!(Header, name_length)) } else { sixth },
        )?;
    }
    if is_msg {
        let is_cut = data.length > data.bytes.len();
        cx.memory.write(header.control, &control)?;
        cx.memory.write_value(field(offset_of!(Header, control_length)), &control.len())?;
        let flags = returned & (MSG_CTRUNC | MSG_CMSG_CLOEXEC) | if is_cut { MSG_TRUNC } else { 0 };
        cx.memory.write_value(field(offset_of!(Header, flags)), &flags)?;
    }
    Ok(count)
}

/// `sendmmsg` and `recvmmsg`. Linux looks at the latter's timeout only after each message.
fn each(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, [fd, list, count, mut flags, limit, _]) = (host_call.cx, call.args);
    let sends = call.number == __NR_sendmmsg.into();
    let now = || {
        let mut time = [0i64; 2];
        syscall!(cx.host, __NR_clock_gettime, CLOCK_MONOTONIC, time.as_mut_bytes())
            .map(|_| nanoseconds(time))
    };
    let time =
        (!sends && limit != 0).then(|| cx.memory.read_value(limit).map(nanoseconds)).transpose()?;
    let deadline = time.map(|time| now().map(|now| now + time)).transpose()?;
    for index in 0..u64::from(count as u32).min(UIO_MAXIOV.into()) {
        let at = list.wrapping_add(index * LISTED_SIZE);
        let one = call_of(
            if sends { __NR_sendmsg } else { __NR_recvmsg },
            &[fd, at, flags & !u64::from(MSG_WAITFORONE)],
        );
        let length = match if sends {
            send(host_call, socket, &one)
        } else {
            receive(host_call, socket, &one)
        } {
            Ok(length) => length,
            Err(failure) if index == 0 || matches!(failure, Failure::HostLied(_)) => {
                return Err(failure);
            }
            Err(_) => return Ok(index),
        };
        host_call.screen.inspect(|screen| screen.count_message(sends, length));
        cx.memory.write_value(at + size_of::<Header>() as u64, &(length as u32))?;
        if flags as u32 & MSG_WAITFORONE != 0 && !sends {
            flags |= u64::from(MSG_DONTWAIT);
        }
        if let Some(deadline) = deadline {
            let left = (deadline - now()?).max(0);
            cx.memory.write_value(limit, &[(left / SECOND) as i64, (left % SECOND) as i64])?;
            if left == 0 {
                return Ok(index + 1);
            }
        }
    }
    Ok(u64::from(count as u32).min(UIO_MAXIOV.into()))
}

fn nanoseconds([seconds, rest]: [i64; 2]) -> i128 {
    i128::from(seconds) * SECOND + i128::from(rest)
}

pub fn serve(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    match call.number as u32 {
        __NR_sendto | __NR_sendmsg => send(host_call, socket, call),
        __NR_recvfrom | __NR_recvmsg => receive(host_call, socket, call),
        _ => each(host_call, socket, call),
    }
}
