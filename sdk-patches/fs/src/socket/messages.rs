//! `sendmsg`, `recvmsg` and their relatives, on Unix and TCP sockets.

use super::address::{self, Meaning};
use super::message_calls::{Header, MOST_CONTROL, Message, each, transfer, unsupported};
use super::{Peer, Socket, State, Unreceived, rights};
use crate::stream::{Envelope, Fill};
use alloc::{sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use ratel_coordinator::Id;
use ratel_coordinator::sockets::Route;
use ratel_coordinator::streams::Framing;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure, descriptors_sent};
use ratel_vfs::{Caller, HostCall, OpenFile, Transfer};

const MSG_FASTOPEN: u32 = 0x2000_0000;

/// Makes `sendmsg` or `recvmsg` on the shadow, with `length` zeros. Gives the count, the flags and
/// the control data that come back.
fn on_shadow(
    host_call: &mut HostCall,
    [number, fd, flags]: [u32; 3],
    [name, control]: [&[u8]; 2],
    length: usize,
) -> Result<(u64, u32, Vec<u8>), Failure> {
    let message =
        Message { name: name.into(), control: control.into(), bytes: vec![0; length], flags: 0 };
    let (count, back) =
        host_call.uninterrupted(|it| message.pass(it, [number, fd, flags | MSG_DONTWAIT]))?;
    Ok((count, back.flags, back.control))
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
    let (cx, fd) = (&host_call.cx.clone(), call.args[0]);
    let (header, flags) = Header::of(cx, call)?;
    let (state, name) = (socket.state(cx), header.name(cx)?);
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
    }
    let control = header.control(cx)?;
    let passed = descriptors_sent(&mut control.clone());
    let saved =
        (socket.is_unix && !passed.is_empty()).then(|| rights::save(cx, &passed)).transpose()?;
    let _sending;
    (envelope.rights, _sending) = saved.unzip();
    let call = [__NR_sendmsg, fd as u32, flags & MSG_NOSIGNAL];
    let mut fill = |length| on_shadow(host_call, call, [&name, &control], length).map(|it| it.0);
    socket.send_inside(cx, fd as i32, &mut from, envelope, Some(&mut fill))
}

/// `call` is `recvfrom` or `recvmsg`.
fn receive(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, [fd, _, third, fourth, ..]) = (&host_call.cx.clone(), call.args);
    let (state, is_msg) = (socket.state(cx), call.number == __NR_recvmsg.into());
    let flags = if is_msg { third } else { fourth } as u32;
    if state.peer == Peer::Refused {
        return Err(Errno::ENOTCONN.into());
    } else if state.peer != Peer::Channel && !socket.receives_inside(&state)
        || flags & MSG_ERRQUEUE != 0 && !socket.is_unix
    {
        return host_call.forward_on_placeholders(call);
    }
    let (header, _) = Header::of(cx, call)?;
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
    let is_cut = data.length > data.bytes.len();
    let flags = returned & (MSG_CTRUNC | MSG_CMSG_CLOEXEC) | if is_cut { MSG_TRUNC } else { 0 };
    header.give_back(cx, call, [sender, &control], flags)?;
    Ok(count)
}

pub fn serve(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    match call.number as u32 {
        __NR_sendto | __NR_sendmsg => send(host_call, socket, call),
        __NR_recvfrom | __NR_recvmsg => receive(host_call, socket, call),
        _ => each(host_call, call, |host_call, one| serve(host_call, socket, one)),
    }
}
