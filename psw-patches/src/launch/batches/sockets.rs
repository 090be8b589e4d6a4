//! Peeks at the sockets that `epoll_wait` reports, and finds out how much each can take.

use crate::launch::process::Process;
use crate::os::{call, ocall_buffer::OcallBuffer, tcp};
use libc::*;
use ratel_abi::ocall::{area, batch};
use ratel_syscalls::Call;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{RecvFlags, getpeername, getsockname};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::LazyLock;
use zerocopy::IntoBytes;

const LARGEST_PEEK: usize = 8 << 10;
/// So many take up a quarter of the service buffer.
const MOST_SOCKETS: usize = 4096;

/// After so many peeks in a row that the program has not used, only one event in so many gets one.
const WASTED_PEEKS: u32 = 4;
const RETRY_INTERVAL: u32 = 16;

const EVENT_SIZE: usize = 12;
const TCP_ULP: i32 = 31;

/// If `/proc` is missing, a send that then finds no room waits for it.
pub static USUAL_MOST_UNSENT: LazyLock<u32> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_notsent_lowat");
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(u32::MAX)
});

#[derive(Default)]
pub struct Sockets {
    by_number: BTreeMap<i32, Socket>,
    /// The data of an event, and the descriptor that it stands for.
    by_data: BTreeSet<(u64, i32)>,
    /// The ports that this process listens on, and those from which it has connected, with the socket.
    pub listening_ports: BTreeSet<u16>,
    connecting_ports: BTreeMap<u16, i32>,
}

#[derive(Default)]
struct Socket {
    /// The epoll descriptor, and the event's data.
    watch: Option<(i32, u64)>,
    fitness: Fitness,
    unused_peeks: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Fitness {
    #[default]
    Unknown,
    /// With what it is sure to take whenever it is writable.
    Fit(u32),
    /// Until one of its options or flags changes.
    Unfit,
    NeverFit,
}

pub struct Reported {
    fd: i32,
    /// `None` unless it is fit.
    room: Option<u32>,
    peeks: bool,
}

impl Reported {
    pub fn is_fit(&self) -> bool {
        self.room.is_some()
    }
}

#[allow(non_upper_case_globals)]
pub fn is_change(call: &Call) -> bool {
    let [_, command, third, fourth, ..] = call.args.map(|argument| argument as i32);
    match call.number as i64 {
        SYS_socket | SYS_accept | SYS_accept4 | SYS_connect | SYS_listen | SYS_shutdown => true,
        SYS_epoll_ctl | SYS_setsockopt => true,
        SYS_fcntl => command == F_SETFL,
        SYS_ioctl => [FIONBIO, FIOASYNC].contains(&(command as _)),
        SYS_recvfrom => fourth & MSG_OOB != 0,
        SYS_recvmsg => third & MSG_OOB != 0,
        _ => false,
    }
}

fn own_address(fd: i32) -> Option<SocketAddr> {
    call::examine(fd, |fd| getsockname(fd).ok()?.try_into().ok())
}

fn peer_address(fd: i32) -> Option<SocketAddr> {
    call::examine(fd, |fd| getpeername(fd).ok()??.try_into().ok())
}

impl Sockets {
    /// For a call that [`is_change`].
    #[allow(non_upper_case_globals)]
    pub fn note(&mut self, call: &Call, result: i64, buffer: &mut OcallBuffer) {
        let [fd, second, third, ..] = call.args.map(|argument| argument as i32);
        let port = || own_address(fd).map(|address| address.port());
        match call.number as i64 {
            _ if result < 0 && result != -i64::from(EINPROGRESS) => {}
            SYS_socket | SYS_accept | SYS_accept4 => {
                self.watch(result as i32, None);
                self.by_number.remove(&(result as i32));
                // The listener may have come from outside.
                let is_accepted = call.number != SYS_socket as u64;
                if is_accepted && !self.connecting_ports.is_empty() {
                    let peer =
                        peer_address(result as i32).filter(|it| self.is_own(result as i32, *it));
                    let own = peer.and_then(|it| self.connecting_ports.get(&it.port())).copied();
                    own.into_iter().for_each(|fd| self.socket(fd).fitness = Fitness::NeverFit);
                }
            }
            SYS_listen => self.listening_ports.extend(port()),
            SYS_epoll_ctl if second == EPOLL_CTL_DEL => self.watch(third, None),
            SYS_epoll_ctl => {
                let event = buffer.call_buffer().get(call.args[3] as usize..);
                let data = event.and_then(|event| data_of(event.get(..EVENT_SIZE)?));
                // The events of a second epoll instance would not renew what was read ahead.
                if second == EPOLL_CTL_ADD && self.socket(third).watch.is_some() {
                    self.socket(third).fitness = Fitness::NeverFit;
                }
                self.watch(third, data.map(|data| (fd, data)));
            }
            // `poll` shows neither a socket that is shut for sending, nor where urgent data was.
            SYS_shutdown | SYS_recvfrom | SYS_recvmsg => {
                self.socket(fd).fitness = Fitness::NeverFit
            }
            SYS_setsockopt if [second, third] == [SOL_TCP, TCP_CORK] => {}
            number => {
                if number == SYS_connect {
                    self.connecting_ports.extend(port().map(|port| (port, fd)));
                }
                let socket =
                    self.by_number.get_mut(&fd).filter(|it| it.fitness != Fitness::NeverFit);
                socket.into_iter().for_each(|socket| socket.fitness = Fitness::Unknown);
            }
        }
    }

    pub fn note_taken(&mut self, fd: i32) {
        self.socket(fd).unused_peeks = 0;
    }

    fn socket(&mut self, fd: i32) -> &mut Socket {
        self.by_number.entry(fd).or_default()
    }

    fn watch(&mut self, fd: i32, watch: Option<(i32, u64)>) {
        if let Some((_, data)) = std::mem::replace(&mut self.socket(fd).watch, watch) {
            self.by_data.remove(&(data, fd));
        }
        self.by_data.extend(watch.map(|(_, data)| (data, fd)));
    }

    /// The sockets behind the `count` events that `call` has left.
    pub fn find(&mut self, call: &Call, count: usize, buffer: &mut OcallBuffer) -> Vec<Reported> {
        let events = buffer.call_buffer().get(call.args[1] as usize..).unwrap_or_default();
        let mut found = Vec::with_capacity(count);
        for data in events.chunks_exact(EVENT_SIZE).take(count).filter_map(data_of) {
            let all = self.by_data.range((data, 0)..=(data, i32::MAX)).map(|(_, fd)| *fd);
            // Each epoll instance may have its own with this data. Or the program may wait on a copy
            // of the descriptor that it has added it to.
            let is_its = |fd: &i32| self.by_number[fd].watch == Some((call.args[0] as i32, data));
            let before = found.len();
            found.extend(all.clone().filter(is_its));
            if found.len() == before {
                found.extend(all);
            }
        }
        found.truncate(MOST_SOCKETS);
        for fd in &found {
            let socket = self.socket(*fd);
            socket.unused_peeks = socket.unused_peeks.wrapping_add(1);
        }
        found.into_iter().map(|fd| self.report(fd)).collect()
    }

    pub fn report(&mut self, fd: i32) -> Reported {
        if self.socket(fd).fitness == Fitness::Unknown {
            self.socket(fd).fitness = self.examine(fd);
        }
        let socket = self.socket(fd);
        let peeks = socket.unused_peeks <= WASTED_PEEKS
            || socket.unused_peeks.is_multiple_of(RETRY_INTERVAL);
        let room = if let Fitness::Fit(room) = socket.fitness { Some(room) } else { None };
        Reported { fd, room, peeks }
    }

    fn examine(&self, fd: i32) -> Fitness {
        let option = |level, name| tcp::option(fd, level, name).ok();
        let flags = call::examine(fd, |fd| fcntl_getfl(fd).unwrap_or(OFlags::empty()));
        if flags & (OFlags::NONBLOCK | OFlags::ASYNC) != OFlags::NONBLOCK
            || option(SOL_SOCKET, SO_PROTOCOL) != Some(IPPROTO_TCP)
            || option(SOL_SOCKET, SO_ACCEPTCONN) != Some(0)
        {
            return Fitness::Unfit;
        }
        let Some(peer) = peer_address(fd) else { return Fitness::Unknown };
        let unusual = [(SOL_SOCKET, SO_OOBINLINE), (SOL_TCP, TCP_ULP)];
        if unusual.into_iter().any(|(level, name)| option(level, name) != Some(0))
            || option(SOL_SOCKET, SO_PEEK_OFF).is_some_and(|offset| offset >= 0)
            // What an MPTCP listener has accepted has 0, which works as 1 does.
            || !matches!(option(SOL_SOCKET, SO_RCVLOWAT), Some(0 | 1))
            || self.is_own(fd, peer)
        {
            return Fitness::Unfit;
        }
        // A third of the buffer is free while it is writable. Small packets take up four times their
        // bytes at most.
        let room = option(SOL_SOCKET, SO_SNDBUF).unwrap_or(0) as u32 / 12;
        // Less than half of this limit is used while it is writable.
        let most_unsent = match option(SOL_TCP, TCP_NOTSENT_LOWAT) {
            Some(0) => *USUAL_MOST_UNSENT,
            own => own.unwrap_or(0) as u32,
        };
        Fitness::Fit(room.min(most_unsent / 2))
    }

    /// Whether this process may have the other end, and so expect to read at once what it has sent.
    fn is_own(&self, fd: i32, peer: SocketAddr) -> bool {
        let has_port = |fd: &i32| own_address(*fd).is_some_and(|it| it.port() == peer.port());
        (self.listening_ports.contains(&peer.port())
            || self.connecting_ports.get(&peer.port()).is_some_and(has_port))
            && (peer.ip().to_canonical().is_loopback()
                || own_address(fd).is_some_and(|own| own.ip() == peer.ip()))
    }
}

fn data_of(event: &[u8]) -> Option<u64> {
    event.last_chunk().copied().map(u64::from_ne_bytes)
}

/// Leaves the read-ahead, and gives its length.
pub fn read_ahead(
    process: &Process,
    header: batch::Header,
    reported: &[Reported],
    may_send: bool,
    buffer: &mut OcallBuffer,
) -> usize {
    let entry = |it: &Reported| pollfd {
        fd: if it.room.is_some() { it.fd } else { -1 },
        events: POLLIN | POLLOUT | POLLPRI | POLLRDHUP,
        revents: 0,
    };
    let mut polled = Vec::from_iter(reported.iter().map(entry));
    if polled.iter().any(|entry| entry.fd >= 0) {
        // After a failure, none counts as ready.
        let _ = tcp::poll(&mut polled);
    }
    let whole = buffer.service(area::SERVICE_SIZE).expect("that is its size");
    let (first, rest) = whole.split_at_mut(size_of_val(&header));
    first.copy_from_slice(header.as_bytes());
    let (list, mut free) = rest.split_at_mut(reported.len() * size_of::<batch::Socket>());
    let places = list.chunks_exact_mut(size_of::<batch::Socket>());
    for ((it, polled), place) in reported.iter().zip(polled).zip(places) {
        if polled.revents & POLLPRI != 0 {
            crate::os::lock(&process.batches.sockets).socket(it.fd).fitness = Fitness::NeverFit;
        }
        // A peek would use up an error, and would not show the end that follows the bytes.
        let events = if polled.revents & !(POLLIN | POLLOUT) == 0 { polled.revents } else { 0 };
        let room = it.room.filter(|_| may_send && events & POLLOUT != 0).unwrap_or(0);
        let is_drained = (events == POLLOUT).into();
        let mut socket = batch::Socket { fd: it.fd, room, is_drained, length: 0 };
        let most = free.len().min(LARGEST_PEEK);
        if events & POLLIN != 0 && it.peeks && most != 0 {
            let length = peek(process, it.fd, &mut free[..most]);
            (socket.length, socket.is_drained) =
                (length as u32, (1..most).contains(&length).into());
            free = &mut free[length..];
        }
        place.copy_from_slice(socket.as_bytes());
    }
    area::SERVICE_SIZE as usize - free.len()
}

fn peek(process: &Process, fd: i32, into: &mut [u8]) -> usize {
    let (guard, flags) =
        (process.sandbox.checks.guard.as_ref(), RecvFlags::PEEK | RecvFlags::DONTWAIT);
    let Ok(_held) = guard.map(|guard| guard.hold(fd)).transpose() else { return 0 };
    match call::examine(fd, |fd| rustix::net::recv(fd, into, flags)) {
        Ok((length, _)) => length,
        // Another thread has taken the bytes, and the connection has failed since.
        Err(error) => {
            process.batches.errors.hold(fd, &error.into());
            0
        }
    }
}
