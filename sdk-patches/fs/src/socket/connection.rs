//! `connect` and `accept`. Whatever the host says, a socket whose address is the run's own or a
//! channel's never carries plaintext.

use super::address::{self, Meaning};
use super::{Peer, Socket, State};
use crate::channel::{Channel, handshake};
use crate::stream::{HAS_TIMEOUT, back_off};
use alloc::{sync::Arc, vec, vec::Vec};
use core::cell::RefCell;
use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use ratel_abi::ocall::stream;
use ratel_coordinator::sockets::{Accept, Connect, Connected, Name, Route};
use ratel_coordinator::streams::Failed;
use ratel_platform::attestation::handshake::GREETING_SIZE;
use ratel_platform::{Handle, SysResult, call_of, syscall};
use ratel_syscalls::{Call, Errno, Failure};
use ratel_vfs::{Caller, HostCall, OpenFile, SCRATCH};

pub fn connect(host_call: &mut HostCall, socket: &Socket, call: &Call) -> SysResult {
    let (cx, state) = (&host_call.cx.clone(), socket.state(&host_call.cx));
    let given = address::read(host_call, call.args[1], call.args[2])?;
    host_call.pin(call.args[1], given.clone());
    let disconnects = address::family(&given) == Some(AF_UNSPEC);
    match state.peer {
        Peer::Channel if socket.channel(cx).is_ok() => return Err(Errno::EISCONN.into()),
        // The host knows how far it has got.
        Peer::Inside(..) if !socket.takes_datagrams() => {
            return go_on(host_call, socket, call, disconnects);
        }
        Peer::Listening => return host_call.forward_on_placeholders(call),
        _ => {}
    }
    let (name, may_be_outside) = match socket.meaning(cx, &given, false)? {
        Meaning::Channel(index) => return to_channel(host_call, socket, call, index),
        Meaning::Host => (None, true),
        Meaning::PrivatePath(path) => (Some(address::name_at(cx, &path)?), false),
        Meaning::Name(Name::Port(port)) => {
            (Some(Name::Port(port)), !cx.run().manifest().private_ports.contains(&port))
        }
        Meaning::Name(name) => (Some(name), true),
    };
    let peer = socket.is_unix.then(|| address::tidy(given));
    let inside = match name {
        Some(name) if socket.takes_datagrams() => cx.link().ask(Route(name))?.map(|to| {
            let connected = host_call.forward_on_placeholders(call);
            connected.inspect(|_| socket.change(cx, |it| it.peer = Peer::Inside(peer, Some(to))))
        }),
        Some(name) => to_run(host_call, socket, call, name, peer).transpose(),
        None => None,
    };
    match inside {
        Some(outcome) => outcome,
        None if !may_be_outside => {
            if state.peer == Peer::None && !socket.takes_datagrams() {
                socket.change(cx, |it| it.peer = Peer::Refused);
            }
            Err(Errno::ECONNREFUSED.into())
        }
        None => {
            let outcome = host_call.forward_on_placeholders(call);
            if matches!(outcome, Ok(_) | Err(Failure::Errno(Errno::EINPROGRESS))) {
                socket.change(cx, |it| {
                    it.peer = if disconnects { Peer::None } else { Peer::Outside }
                });
            }
            outcome
        }
    }
}

/// For a socket that is connected to one of the run's, or on its way there.
fn go_on(host_call: &mut HostCall, socket: &Socket, call: &Call, disconnects: bool) -> SysResult {
    let outcome = host_call.forward_on_placeholders(call);
    let is_over = match outcome {
        Err(Failure::Errno(errno)) => {
            matches!(errno, Errno::ECONNREFUSED | Errno::ECONNABORTED | Errno::ETIMEDOUT)
        }
        _ => disconnects && outcome.is_ok(),
    };
    if is_over && !socket.is_unix {
        give_up(&host_call.cx, socket);
    }
    outcome
}

fn give_up(cx: &Caller, socket: &Socket) {
    let client = socket.end.handle(cx.link()).id;
    cx.link().tell(Failed(client));
    cx.link().tell(Connected { client, key: None });
    socket.change(cx, |it| it.peer = Peer::Refused);
}

/// `None` if the name is not the run's.
fn to_run(
    host_call: &mut HostCall,
    socket: &Socket,
    call: &Call,
    name: Name,
    peer: Option<Vec<u8>>,
) -> Result<Option<u64>, Failure> {
    let (cx, fd, mut attempts) = (&host_call.cx.clone(), call.args[0] as i32, 0);
    let (link, own) = (cx.link(), socket.state(cx).address.unwrap_or(address::UNNAMED.into()));
    let client = socket.end.handle(link).id;
    loop {
        // The server waits from `Connect` to `Connected`, so the shadow must not wait in between.
        let connecting = cx.vfs.connecting.lock(cx.host);
        let (server, framing) = (cx.host.random_id(), socket.end.framing);
        if !link.ask(Connect {
            client,
            server,
            name: name.clone(),
            address: own.clone().into(),
            framing,
        })? {
            return Ok(None);
        }
        socket.change(cx, |it| it.peer = Peer::Inside(peer.clone(), None));
        let flags = syscall!(cx.host, __NR_fcntl, fd, F_GETFL).unwrap_or(0) as u32;
        let blocks = flags & O_NONBLOCK == 0;
        let set_flags = |flags| blocks.then(|| syscall!(cx.host, __NR_fcntl, fd, F_SETFL, flags));
        set_flags(flags | O_NONBLOCK);
        let outcome = host_call.uninterrupted(|it| it.forward_on_placeholders(call));
        set_flags(flags);
        let key = match outcome {
            Ok(_) if socket.is_unix => Some(cx.task.pid() as u32),
            Ok(_) | Err(Failure::Errno(Errno::EINPROGRESS)) => {
                let own = address::of_host(cx, __NR_getsockname, fd).unwrap_or_default();
                Some(own.get(2..4).map_or(0, |port| u16::from_be_bytes([port[0], port[1]]).into()))
            }
            Err(_) => None,
        };
        match key {
            Some(_) => link.tell(Connected { client, key }),
            None => give_up(cx, socket),
        }
        drop(connecting);
        let may_time_out = socket.end.impatience() & HAS_TIMEOUT != 0 && attempts > 100;
        match outcome {
            // The listener's queue is full.
            Err(Failure::Errno(Errno::EAGAIN)) if blocks && !may_time_out => {
                back_off(cx, &mut attempts)?
            }
            Err(Failure::Errno(Errno::EINPROGRESS)) if blocks => {
                return go_on(host_call, socket, call, false).map(Some);
            }
            outcome => return outcome.map(Some),
        }
    }
}

fn to_channel(host_call: &mut HostCall, socket: &Socket, call: &Call, index: usize) -> SysResult {
    let cx = &host_call.cx.clone();
    socket.change(cx, |it| it.peer = Peer::Channel);
    host_call.forward_on_placeholders(call)?;
    let host_call = RefCell::new(host_call.go_to_the_end());
    let remind = || {
        let host_call = &mut **host_call.borrow_mut();
        let open =
            call_of(__NR_socket, &[AF_UNIX.into(), (SOCK_STREAM | O_NONBLOCK | O_CLOEXEC).into()]);
        if let Ok(fd) = host_call.forward(&open) {
            let _ = host_call.forward(&call_of(__NR_connect, &[fd, call.args[1], call.args[2]]));
            host_call.close(fd);
        }
    };
    let keys = handshake::attest(cx, call.args[0] as i32, index, Some(&remind))
        .ok_or(Errno::ECONNREFUSED)?;
    *socket.channel.lock(cx.host) = Some(Arc::new(Channel::new(keys)));
    Ok(0)
}

pub fn accept(host_call: &mut HostCall, listener: &Socket, call: &Call) -> SysResult {
    let (cx, [fd, to, length_at, flags, ..]) = (&host_call.cx.clone(), call.args);
    let (state, flags) =
        (listener.state(cx), if call.number == __NR_accept4.into() { flags as u32 } else { 0 });
    let accepted = match (state.channel, &state.name) {
        _ if flags & !(O_NONBLOCK | O_CLOEXEC) != 0 => return Err(Errno::EINVAL.into()),
        (Some(index), _) if state.peer == Peer::Listening => {
            accept_channel(host_call, listener, [fd as u32, flags], index, state.address)
        }
        (_, Some(name)) => {
            accept_any(host_call, listener, [fd as u32, flags], name, &state.address)
        }
        _ => return host_call.forward_on_placeholders(call),
    };
    let (fd, peer) = accepted?;
    if to != 0 {
        address::give(cx, &peer, to, length_at).inspect_err(|_| host_call.close(fd))?;
    }
    Ok(fd)
}

fn accepted(listener: &Socket, flags: u32, handle: Option<Handle>, state: State) -> Socket {
    let socket = Socket::new(listener.is_unix, listener.kind | flags, handle, state);
    socket.end.set_impatience(HAS_TIMEOUT, listener.end.impatience() & HAS_TIMEOUT != 0);
    socket
}

/// Outsiders can reach a port, but not a Unix socket.
fn accept_any(
    host_call: &mut HostCall,
    listener: &Socket,
    [fd, flags]: [u32; 2],
    name: &Name,
    own: &Option<Vec<u8>>,
) -> Result<(u64, Vec<u8>), Failure> {
    let (cx, link) = (host_call.cx, host_call.cx.link());
    loop {
        let mut peer = vec![0; address::LONGEST];
        peer.extend((address::LONGEST as u32).to_ne_bytes());
        let call = call_of(
            __NR_accept4,
            &[fd.into(), SCRATCH, SCRATCH + address::LONGEST as u64, flags.into()],
        );
        let fd = host_call.forward_with(&call, &mut peer)?;
        peer.truncate(peer[address::LONGEST].into());
        let key = match listener.is_unix {
            true => cx.host.peer_process(fd as i32).ok(),
            false => address::local_port(&peer).map(u32::from),
        };
        let Some((id, client)) = key.and_then(|key| link.get(Accept { name: name.clone(), key }))
        else {
            if listener.is_unix {
                cx.host.log_once(format_args!(
                    "a connection from outside the run was refused, since its Unix socket is private\n\
                     help: to let others connect, bind it in a directory that `plain` lists"
                ));
                host_call.close(fd);
                continue;
            }
            return Ok((fd, peer));
        };
        let client = listener.is_unix.then(|| client.into_vec());
        let state = State {
            address: own.clone(),
            peer: Peer::Inside(client.clone(), None),
            ..State::default()
        };
        let socket = accepted(listener, flags, Some(Handle { link, id }), state);
        let _old = cx.table().set_file(fd as i32, socket.opened());
        return Ok((fd, client.unwrap_or(peer)));
    }
}

/// The program never sees a connection that has not been attested.
fn accept_channel(
    host_call: &mut HostCall,
    listener: &Socket,
    [fd, flags]: [u32; 2],
    index: usize,
    address: Option<Vec<u8>>,
) -> Result<(u64, Vec<u8>), Failure> {
    let (cx, state) = (host_call.cx, State { address, peer: Peer::Channel, ..State::default() });
    let socket = Arc::new(accepted(listener, flags, None, state));
    loop {
        let fd = cx.host.wait(listener.end.request(
            fd as i32,
            stream::ACCEPT,
            GREETING_SIZE,
            flags,
        ))??;
        host_call.adopt(fd, OpenFile::new(socket.clone(), None, O_RDWR))?;
        match handshake::attest(&cx, fd as i32, index, None) {
            None => host_call.close(fd),
            Some(keys) => {
                *socket.channel.lock(cx.host) = Some(Arc::new(Channel::new(keys)));
                return Ok((fd, address::UNNAMED.into()));
            }
        }
    }
}
