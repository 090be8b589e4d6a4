//! `bind` and `listen`. The coordinator hears of a name before the host does, so that no connection
//! to it is ever made in the clear.

use super::address::{self, Meaning};
use super::{Peer, Socket};
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_coordinator::sockets::{Bind, Name, Unbind};
use ratel_platform::SysResult;
use ratel_syscalls::{Call, Errno};
use ratel_vfs::{Caller, HostCall};

fn register(cx: &Caller, socket: &Socket, name: &Name, is_kept: bool) {
    let (id, takes_datagrams) = (socket.end.handle(cx.link()).id, socket.takes_datagrams());
    let is_kept = is_kept && cx.host.defends(defence::KEPT_PORTS);
    cx.link().tell(Bind { socket: id, name: name.clone(), takes_datagrams, is_kept });
}

pub fn bind(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, fd) = (&host_call.cx.clone(), call.args[0] as i32);
    let mut given = address::read(host_call, call.args[1], call.args[2])?;
    host_call.pin(call.args[1], given.clone());
    let meaning = socket.meaning(cx, &given, true)?;
    if socket.is_unix && socket.state(cx).address.is_some() {
        return Err(Errno::EINVAL.into());
    }
    let mut name = match &meaning {
        Meaning::PrivatePath(path) => Some(address::make_name(cx, path)?),
        Meaning::Name(name @ Name::Abstract(..)) => Some(name.clone()),
        _ => None,
    };
    name.as_ref().inspect(|name| register(cx, socket, name, false));
    if let Err(failure) = host_call.go_to_the_end().forward_on_placeholders(call) {
        name.inspect(|_| cx.link().tell(Unbind(socket.end.handle(cx.link()).id)));
        if let Meaning::PrivatePath(path) = meaning {
            address::remove_name(cx, &path);
        }
        return Err(failure);
    }
    match (&meaning, given.get(2..4)) {
        (Meaning::Name(name @ Name::Abstract(..)), _) => register(cx, socket, name, true),
        // The host chooses the name or the port, but it is asked only once.
        _ if given == address::UNNAMED => {
            given = address::of_host(cx, __NR_getsockname, fd)?;
            if let Meaning::Name(chosen) = socket.meaning(cx, &given, true)? {
                register(cx, socket, name.insert(chosen), false);
            }
        }
        (_, Some([0, 0])) if !socket.is_unix => {
            let chosen = address::of_host(cx, __NR_getsockname, fd)?;
            given[2..4].copy_from_slice(chosen.get(2..4).unwrap_or(&[0; 2]));
        }
        _ => {}
    }
    let channel = if let Meaning::Channel(index) = meaning { Some(index) } else { None };
    socket.change(cx, |state| {
        (state.address, state.name, state.channel) = (Some(address::tidy(given)), name, channel)
    });
    Ok(0)
}

pub fn listen(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, state) = (&host_call.cx.clone(), socket.state(&host_call.cx));
    let name_of = |address: &[u8]| address::local_port(address).map(Name::Port);
    let (mut address, is_idle) =
        (state.address, matches!(state.peer, Peer::None | Peer::Refused | Peer::Listening));
    let mut name = address.as_deref().and_then(name_of).filter(|_| is_idle);
    name.as_ref().inspect(|name| register(cx, socket, name, true));
    host_call.go_to_the_end().forward_on_placeholders(call)?;
    if !socket.is_unix && address.is_none() {
        // It listens on every address, whatever the host says.
        let chosen = address.insert(address::of_host(cx, __NR_getsockname, call.args[0] as i32)?);
        chosen.iter_mut().skip(4).for_each(|byte| *byte = 0);
        name = name_of(chosen).inspect(|name| register(cx, socket, name, true));
    }
    if is_idle {
        socket.change(cx, |it| {
            (it.address, it.name, it.peer) = (address, name.or(it.name.take()), Peer::Listening)
        });
    }
    Ok(0)
}

/// `getsockname` and `getpeername`
pub fn give_name(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, [fd, to, length_at, ..]) = (&host_call.cx.clone(), call.args);
    let state = socket.state(cx);
    let known = match (call.number as u32, state.peer) {
        (__NR_getpeername, Peer::Inside(peer, _)) => peer,
        (__NR_getpeername, _) => None,
        _ if socket.is_unix => state.address,
        (_, Peer::None | Peer::Listening) if let Some(bound) = state.address => {
            let mut whole = address::of_host(cx, __NR_getsockname, fd as i32)?;
            whole.iter_mut().zip(bound).skip(2).take(2).for_each(|(byte, own)| *byte = own);
            Some(whole)
        }
        _ => None,
    };
    match known {
        Some(known) => Ok(address::give(cx, &known, to, length_at).map(|()| 0)?),
        None => host_call.forward_on_placeholders(call),
    }
}
