//! Unix and TCP sockets under a manifest. Each is the host's until it is bound or connected to
//! something that is not: another of the run's sockets, or one of the manifest's channels.

mod address;
mod binding;
mod connection;
mod message_calls;
mod messages;
mod rights;
mod udp;

pub(crate) use address::channel_at;
pub use address::host_path;
pub use rights::Unreceived;
pub use udp::UdpSocket;

use crate::channel::Channel;
use crate::pipe;
use crate::stream::{End, HAS_TIMEOUT, NEVER_WAITS, value};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::*;
use ratel_coordinator::Id;
use ratel_coordinator::sockets::{Name, Pair};
use ratel_coordinator::streams::{Framing, Shutdown};
use ratel_platform::{Handle, Loader, Mutex, Save, Saver, Stat, SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::{Caller, Class, Closing, Descriptor, File, HostCall, HostFile, OpenFile, Request};
use ratel_vfs::{Transfer, descriptor_calls};
use serde::{Deserialize, Serialize};

const TYPE_MASK: u32 = 0xf;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Peer {
    #[default]
    None,
    Listening,
    /// It has failed to connect to one of the run's sockets. The host may have connected it all the
    /// same, so it sends nothing.
    Refused,
    Outside,
    /// One of the run's sockets. A Unix one has an address, and one that takes datagrams an id.
    Inside(Option<Vec<u8>>, Option<Id>),
    /// The handshake may not be over.
    Channel,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    /// What the program has bound it to. The host knows a path by another name.
    address: Option<Vec<u8>>,
    /// What the run's other sockets find it by.
    name: Option<Name>,
    /// The manifest's channel that it is bound to.
    channel: Option<usize>,
    peer: Peer,
}

pub struct Socket {
    /// Otherwise it is one of TCP.
    is_unix: bool,
    /// SOCK_STREAM or the like.
    kind: u32,
    end: End,
    state: Mutex<State>,
    channel: Mutex<Option<Arc<Channel>>>,
    /// Whether its bytes go through this file, or might by now.
    is_inside: AtomicBool,
    /// Another process has it, and may yet bind or connect it. The coordinator then has its state.
    is_unsettled: AtomicBool,
}

impl Save for Socket {
    fn save(&self, to: &mut Saver) {
        let Self { is_unix, kind, end, state, channel, is_inside, is_unsettled } = self;
        to.put(&(*is_unix, *kind, is_inside.load(SeqCst), is_unsettled.load(SeqCst)));
        to.put(end);
        to.put(state);
        to.each(&channel.lock(to.host).clone(), Saver::shared);
    }

    fn load(from: &mut Loader) -> Self {
        let ((is_unix, kind, is_inside, is_unsettled), end, state) =
            (from.get(), from.get(), from.get());
        let channel = Mutex::new(from.each(Loader::shared).pop());
        let [is_inside, is_unsettled] = [is_inside, is_unsettled].map(AtomicBool::new);
        Self { is_unix, kind, end, state, channel, is_inside, is_unsettled }
    }
}

impl Socket {
    /// `kind` may have the flags that `socket` takes.
    fn new(is_unix: bool, kind: u32, handle: Option<Handle>, state: State) -> Self {
        let framing = match kind & TYPE_MASK {
            SOCK_STREAM => Framing::Bytes,
            SOCK_SEQPACKET => Framing::Packets,
            _ => Framing::Datagrams,
        };
        let impatience = if kind & O_NONBLOCK != 0 { NEVER_WAITS } else { 0 };
        let (end, (channel, is_inside, is_unsettled)) =
            (End::new(handle, false, framing, impatience), Default::default());
        let this = Self {
            is_unix,
            kind: kind & TYPE_MASK,
            end,
            state: Mutex::new(state.clone()),
            channel,
            is_inside,
            is_unsettled,
        };
        this.classify(&state);
        this
    }

    fn opened(self) -> Arc<OpenFile> {
        OpenFile::new(Arc::new(self), None, O_RDWR)
    }

    fn takes_datagrams(&self) -> bool {
        self.end.framing == Framing::Datagrams
    }

    fn is_settled(&self, state: &State) -> bool {
        match state.peer {
            Peer::None | Peer::Refused => false,
            Peer::Outside => !self.takes_datagrams(),
            _ => true,
        }
    }

    fn receives_inside(&self, state: &State) -> bool {
        match state.peer {
            Peer::Inside(_, None) => true,
            _ => self.takes_datagrams() && state.name.is_some(),
        }
    }

    fn classify(&self, state: &State) {
        let is_unsettled = self.is_unsettled.load(SeqCst) && !self.is_settled(state);
        let is_inside = matches!(state.peer, Peer::Inside(..) | Peer::Channel | Peer::Refused)
            || self.receives_inside(state);
        self.is_inside.store(is_inside || is_unsettled, SeqCst);
    }

    fn state(&self, cx: &Caller) -> State {
        let mut state = self.state.lock(cx.host);
        if self.is_unsettled.load(SeqCst) && !self.is_settled(&state) {
            *state =
                self.end.handle(cx.link()).get(value::SOCKET_STATE, false).expect("it is shared");
            self.classify(&state);
        }
        state.clone()
    }

    fn change(&self, cx: &Caller, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock(cx.host);
        change(&mut state);
        self.classify(&state);
        if self.is_unsettled.load(SeqCst) {
            self.end.handle(cx.link()).put(value::SOCKET_STATE, &*state);
        }
    }

    /// Its keys are only in the process that has connected it, and in those that came after.
    fn channel(&self, cx: &Caller) -> Result<Arc<Channel>, Errno> {
        self.channel.lock(cx.host).clone().ok_or(Errno::ENOTCONN)
    }

    fn shut_down(&self, host_call: &mut HostCall, fd: i32, call: &Call) -> SysResult {
        let (cx, how) = (&host_call.cx.clone(), call.args[1] as u32);
        let state = self.state(cx);
        match self.channel(cx) {
            _ if how > SHUT_RDWR => {}
            Ok(channel) => channel.shut_down(cx, fd, how),
            Err(_) if self.receives_inside(&state) => {
                // The peer of a datagram socket goes on waiting.
                let (reads, writes) = (how != SHUT_WR, how != SHUT_RD && !self.takes_datagrams());
                cx.link().tell(Shutdown { end: self.end.handle(cx.link()).id, reads, writes });
            }
            Err(_) => {}
        }
        host_call.go_to_the_end().forward_on_placeholders(call)
    }

    fn set_option(&self, host_call: &mut HostCall, call: &Call) -> SysResult {
        let is_inside = matches!(self.state(&host_call.cx).peer, Peer::Inside(..) | Peer::Channel);
        match (call.args[1] as u32, call.args[2] as u32) {
            (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_SNDTIMEO_OLD | SO_RCVTIMEO_NEW | SO_SNDTIMEO_NEW) => {
                self.end.set_impatience(HAS_TIMEOUT, true)
            }
            (SOL_SOCKET, SO_PEEK_OFF) | (SOL_TCP, TCP_ULP) if is_inside => {
                return Err(Failure::unsupported(
                    Errno::EOPNOTSUPP,
                    "this option on an encrypted socket",
                ));
            }
            _ => {}
        }
        host_call.forward_on_placeholders(call)
    }
}

impl File for Socket {
    fn class(&self) -> Class {
        if self.is_inside.load(SeqCst) { Class::Stream } else { Class::Host }
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        match self.state(cx) {
            State { peer: Peer::Channel, .. } => {
                self.channel(cx)?.receive(cx, &self.end, fd.number, to)
            }
            State { peer: Peer::Refused, .. } => Err(Errno::ENOTCONN.into()),
            state if !self.receives_inside(&state) => HostFile.read(cx, fd, to),
            _ if to.remaining() == 0 => Ok(0),
            _ => self.end.receive(cx, fd.number, to, None).map(|(count, _)| count),
        }
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        let state = self.state(cx);
        match state.peer {
            Peer::Channel => self.channel(cx)?.send(cx, &self.end, fd.number, from),
            Peer::Inside(_, to) => {
                self.send_inside(cx, fd.number, from, self.envelope(&state, to), None)
            }
            Peer::Refused => Err(Errno::ENOTCONN.into()),
            _ => HostFile.write(cx, fd, from),
        }
    }

    fn reserve(&self, cx: &Caller, fd: &Descriptor, _: Option<u64>, _: usize) -> Result<(), Errno> {
        // `poll` does not show that a socket has been shut down for sending, but an empty write does.
        match self.end.framing {
            Framing::Bytes => syscall!(cx.host, __NR_write, fd.number, &b""[..], 0).map(drop),
            Framing::Packets | Framing::Datagrams => Ok(()),
        }
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    /// [`serve`] has seen to the calls for sockets.
    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, [_, command, address, ..]) = (&host_call.cx.clone(), call.args);
        let count = match (call.number as u32, command as u32, self.channel(cx)) {
            (__NR_ioctl, FIONREAD, Ok(channel)) => channel.available(cx, fd.number),
            (__NR_ioctl, FIONREAD, _) if self.receives_inside(&self.state(cx)) => {
                self.end.available(cx, fd.number)?
            }
            // None of these moves bytes.
            (__NR_ioctl | __NR_fcntl | __NR_fallocate | __NR_getsockopt, ..) => {
                return host_call.forward_on_placeholders(call);
            }
            _ => return Err(descriptor_calls::refusal(call)),
        };
        Ok(cx.memory.write_value(address, &count).map(|()| 0)?)
    }

    fn prepare_close(&self, cx: &Caller, fd: &Descriptor, is_exec: bool) -> Option<Closing<'_>> {
        let channel = self.channel(cx).ok().filter(|_| !cx.host.is_vfork_child())?;
        let stays = is_exec && syscall!(cx.host, __NR_fcntl, fd.number, F_GETFD) == Ok(0);
        if !stays && cx.table().copies_of(&fd.open) == 1 {
            channel.close(cx, fd.number);
        }
        // So that it is closed before the next copy is looked at.
        Some(Box::new(|| {}))
    }

    fn prepare_exit(&self, cx: &Caller, fd: &Descriptor) {
        self.channel(cx).iter().for_each(|channel| channel.close(cx, fd.number));
    }

    fn share(&self, cx: &Caller) {
        self.channel(cx).iter().for_each(|channel| channel.share(cx));
        let is_settled = self.is_settled(&self.state.lock(cx.host));
        if !is_settled && cx.run().is_signed() && !self.is_unsettled.swap(true, SeqCst) {
            self.change(cx, |_| {});
        }
    }

    fn confirm_hang_up(&self, cx: &Caller, asked: u32, events: u32) -> u32 {
        match self.state(cx).peer {
            Peer::Inside(_, None) if !self.takes_datagrams() => {
                self.end.confirm(cx, asked, events, |it| it.has_no_writer)
            }
            // A read tells whether the end is true.
            Peer::Channel => events | asked & POLLIN,
            _ => events,
        }
    }
}

fn make_pair(host_call: &mut HostCall, call: &Call) -> SysResult {
    let (link, kind) = (host_call.cx.link(), call.args[1] as u32);
    let state =
        State { peer: Peer::Inside(Some(address::UNNAMED.into()), None), ..State::default() };
    let sockets = [(); 2].map(|()| Socket::new(true, kind, Some(link.new_handle()), state.clone()));
    link.tell(Pair {
        ends: sockets.each_ref().map(|it| it.end.handle(link).id),
        framing: sockets[0].end.framing,
    });
    host_call.installing(sockets.map(Socket::opened), |it| it.forward(call))
}

/// For a Unix socket that the program has inherited, this is the first that the runtime hears of it.
fn adopt(cx: &Caller, fd: &Descriptor) -> Option<Descriptor> {
    let ask = |option| cx.host.socket_option(fd.number, option).ok();
    let kind = ask(SO_TYPE).filter(|_| ask(SO_DOMAIN) == Some(AF_UNIX))?;
    let flags = syscall!(cx.host, __NR_fcntl, fd.number, F_GETFL).ok()? as u32;
    let open = Socket::new(true, kind | flags & O_NONBLOCK, None, State::default()).opened();
    let _old = cx.table().set_file(fd.number, open.clone());
    Some(Descriptor { number: fd.number, open })
}

/// The calls that make pipes and sockets, and those for sockets alone. `None` for one that needs
/// nothing here.
pub fn serve(host_call: &mut HostCall, call: &Call) -> Option<SysResult> {
    let (cx, [first, second, third, ..]) = (&host_call.cx.clone(), call.args.map(|it| it as u32));
    let (is_private, number) = (cx.run().manifest.as_ref()?.encrypts_pipes, call.number as u32);
    let is_tcp = || {
        matches!(first, AF_INET | AF_INET6)
            && second & TYPE_MASK == SOCK_STREAM
            && third != IPPROTO_SCTP as u32
    };
    let is_udp = || {
        matches!(first, AF_INET | AF_INET6)
            && second & TYPE_MASK == SOCK_DGRAM
            && [0, IPPROTO_UDP as u32].contains(&third)
    };
    match number {
        __NR_pipe | __NR_pipe2 if is_private => return Some(pipe::make(host_call, call)),
        __NR_socketpair if is_private && first == AF_UNIX => {
            return Some(make_pair(host_call, call));
        }
        __NR_socket if first == AF_UNIX || is_private && is_tcp() => {
            let socket = Socket::new(first == AF_UNIX, second, None, State::default());
            return Some(host_call.installing([socket.opened()], |it| it.forward(call)));
        }
        __NR_socket if is_private && is_udp() => {
            return Some(host_call.installing([UdpSocket::opened()], |it| it.forward(call)));
        }
        __NR_connect..=__NR_getpeername | __NR_setsockopt | __NR_accept4 => {}
        __NR_sendmmsg | __NR_recvmmsg | __NR_fcntl | __NR_ioctl => {}
        _ => return None,
    }
    let mut fd = cx.descriptor(first as i32).ok()?;
    if let Some(udp) = fd.downcast::<UdpSocket>() {
        return udp.serve(host_call, call);
    } else if fd.downcast::<HostFile>().is_some() && address::is_unix_in(cx, call) {
        fd = adopt(cx, &fd)?;
    }
    let (socket, at) = (fd.downcast::<Socket>()?, fd.number);
    Some(match number {
        __NR_bind => binding::bind(host_call, socket, call),
        __NR_listen => binding::listen(host_call, socket, call),
        __NR_getsockname | __NR_getpeername => binding::give_name(host_call, socket, call),
        __NR_connect => connection::connect(host_call, socket, call),
        __NR_accept | __NR_accept4 => connection::accept(host_call, socket, call),
        __NR_shutdown => socket.shut_down(host_call, at, call),
        __NR_setsockopt => socket.set_option(host_call, call),
        __NR_fcntl | __NR_ioctl => {
            pipe::note_blocking(cx, &socket.end, call);
            return None;
        }
        _ => messages::serve(host_call, socket, call),
    })
}
