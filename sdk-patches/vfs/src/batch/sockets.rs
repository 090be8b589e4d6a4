//! What `epoll_wait` has brought of the sockets that it reported: their bytes, and room to send.

use super::{State, entry_for, take};
use crate::{Caller, Class, Transfer};
use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::mem::offset_of;
use core::ops::{Range, RangeInclusive};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, msghdr};
use ratel_abi::ocall::batch::{self, Entry, LARGEST_SEND, SEND_OVERHEAD, action};
use ratel_platform::{Host, SysResult};
use ratel_syscalls::{Call, Errno, ProgramMemory};

/// Higher descriptors are never private.
const MOST_DESCRIPTORS: usize = 1 << 16;
const MOST_ROUNDS: usize = 32;

/// A program that keeps trying must come to hear of new bytes, and of a reset.
const MOST_EMPTY_READS: u8 = 3;
const MOST_SENDS: u8 = 16;

#[derive(Default)]
pub struct Sockets {
    /// It goes up whenever something happens to a socket. The host tells which value it saw before
    /// it peeked, so a peek that another thread has overtaken is known.
    pub clock: u64,
    /// When all that had been read ahead was last dropped.
    dropped_at: u64,
    by_number: Vec<Socket>,
    /// By epoll descriptor.
    rounds: BTreeMap<i32, Round>,
    /// The thread that has had the latest round.
    poller: usize,
}

/// The read-ahead of one `epoll_wait` or read. It lasts until the next.
struct Round {
    clock: u64,
    bytes: Arc<Vec<u8>>,
}

#[derive(Clone, Default)]
struct Socket {
    /// The process has made it, and no other descriptor anywhere stands for it.
    is_private: bool,
    /// The host has found it to be a TCP connection that leads out of this process.
    is_vetted: bool,
    /// The calls on this number that are under way on the host.
    users: u32,
    used_at: u64,
    view: Option<View>,
}

#[derive(Clone)]
struct View {
    /// The epoll descriptor and the clock of its [`Round`].
    round: (i32, u64),
    unread: Range<usize>,
    is_drained: bool,
    empty_reads: u8,
    room: u32,
    sends: u8,
}

impl Sockets {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn make_private(&mut self, fd: i32) {
        let (index, used_at) = (fd as usize, self.tick());
        if index < MOST_DESCRIPTORS {
            self.by_number.resize(self.by_number.len().max(index + 1), Socket::default());
            let socket = &mut self.by_number[index];
            *socket =
                Socket { is_private: true, users: socket.users, used_at, ..Socket::default() };
        }
    }

    pub fn forget(&mut self, fds: RangeInclusive<i32>) {
        let all = self.by_number.iter_mut().take((*fds.end() as usize).saturating_add(1));
        for socket in all.skip(*fds.start() as usize) {
            (socket.is_private, socket.view) = (false, None);
        }
    }

    pub fn forget_users(&mut self) {
        self.by_number.clear();
    }

    /// Says whether it is private, and so whether [`Self::end_use`] must follow.
    pub fn begin_use(&mut self, fd: i32) -> bool {
        let socket = self.by_number.get_mut(fd as usize).filter(|it| it.is_private);
        socket.map(|it| (it.users, it.view) = (it.users + 1, None)).is_some()
    }

    pub fn end_use(&mut self, fd: i32) {
        let now = self.tick();
        if let Some(socket) = self.by_number.get_mut(fd as usize) {
            (socket.users, socket.used_at) = (socket.users.saturating_sub(1), now);
        }
    }

    /// `None` unless the call is on a private socket. Says whether that is vetted.
    pub fn private(&self, call: &Call) -> Option<bool> {
        let socket = self.by_number.get(call.args[0] as u32 as usize)?;
        socket.is_private.then_some(socket.is_vetted)
    }

    pub fn is_poller(&self, host: &Host) -> bool {
        self.poller == host.thread().index
    }

    pub fn drop_all(&mut self) {
        self.dropped_at = self.tick();
        self.rounds.clear();
    }

    /// With the bytes of its round.
    fn view(&mut self, fd: i32) -> Option<(&mut View, &Arc<Vec<u8>>)> {
        let view = self.by_number.get_mut(fd as usize)?.view.as_mut()?;
        let round = self.rounds.get(&view.round.0).filter(|it| it.clock == view.round.1)?;
        Some((view, &round.bytes))
    }
}

/// For what has come with a wait on `epoll`. That is -1 after a read, which is still using `read_from`.
pub fn accept(cx: &Caller, epoll: i32, read_from: Option<i32>, read_ahead: Vec<u8>) {
    let host = cx.host;
    let table = cx.table();
    let state = &mut *cx.files.batches.lock(host);
    state.sockets.rounds.remove(&epoll);
    state.sockets.rounds.remove(&-1);
    if read_ahead.is_empty() {
        return;
    }
    let mut rest = &read_ahead[..];
    let header = state.read_header(host, &mut rest);
    let sockets = &mut state.sockets;
    let clock = sockets.tick();
    let mut end = (header.sockets as usize).saturating_mul(size_of::<batch::Socket>());
    end = end.saturating_add(size_of::<batch::Header>());
    for _ in 0..header.sockets {
        let batch::Socket { fd, length, is_drained, room } = take(host, &mut rest);
        let unread = end..end.saturating_add(length as usize);
        end = unread.end;
        if end > read_ahead.len() {
            host.lied("more bytes of a socket than were read ahead");
        }
        let socket = sockets.by_number.get_mut(fd as usize);
        let Some(socket) = socket.filter(|it| it.is_private) else { continue };
        let is_current = socket.users == u32::from(read_from == Some(fd))
            && socket.used_at.max(sockets.dropped_at) <= header.clock;
        let (round, is_drained) = ((epoll, clock), is_drained != 0);
        let view = View { round, unread, is_drained, empty_reads: 0, room, sends: 0 };
        // The bytes of a socket that the enclave encrypts never come this way.
        socket.view = (is_current && table.class(fd) == Some(Class::Host)).then_some(view);
        socket.is_vetted |= room != 0 || length != 0;
        socket.used_at = clock;
    }
    if sockets.rounds.len() == MOST_ROUNDS {
        sockets.rounds.pop_last();
    }
    sockets.rounds.insert(epoll, Round { clock, bytes: Arc::new(read_ahead) });
    sockets.poller = host.thread().index;
    state.show_clock();
}

pub fn answer(cx: &Caller, call: &Call) -> Option<SysResult> {
    let (memory, [fd, address, count, flags, name, name_length]) = (cx.memory, call.args);
    let number = call.number as u32;
    let sends = matches!(number, __NR_write | __NR_writev | __NR_sendto | __NR_sendmsg);
    if !sends && !matches!(number, __NR_read | __NR_readv | __NR_recvfrom | __NR_recvmsg) {
        return None;
    }
    // Most calls on other files end here, before the program's memory is read.
    cx.files.batches.lock(cx.host).sockets.view(fd as i32)?;
    let (transfer, flags) = match number {
        __NR_read | __NR_write => (Transfer::single(memory, address, count), 0),
        __NR_readv | __NR_writev => (Transfer::vector(memory, address, count), 0),
        __NR_recvfrom | __NR_sendto if name == 0 && (!sends || name_length == 0) => {
            (Transfer::single(memory, address, count), flags as u32)
        }
        __NR_recvmsg | __NR_sendmsg => {
            let [0, _, pieces, piece_count, _, 0] = memory.read_value::<[u64; 6]>(address).ok()?
            else {
                return None;
            };
            let header_size = size_of::<msghdr>() as u64;
            (sends || memory.writable(address, header_size) == header_size).then_some(())?;
            (Transfer::vector(memory, pieces, piece_count), count as u32)
        }
        _ => return None,
    };
    let transfer = transfer.ok().filter(|it| it.remaining() != 0)?;
    let outcome = match (sends, flags & !(MSG_DONTWAIT | MSG_NOSIGNAL)) {
        (true, 0) => send(cx, entry_for(call, action::SEND), transfer)?,
        (true, MSG_MORE) => send(cx, entry_for(call, action::SEND_MORE), transfer)?,
        (false, 0) => receive(cx, call, transfer)?,
        _ => return None,
    };
    if number == __NR_recvmsg && outcome.is_ok() {
        let _ = memory.write_value(address + offset_of!(msghdr, msg_flags) as u64, &0u32);
    }
    Some(outcome)
}

fn note_queued(state: &mut State, fd: i32) {
    state.sockets.by_number[fd as usize].used_at = state.sockets.tick();
    state.show_clock();
}

fn send(cx: &Caller, entry: Entry, mut from: Transfer) -> Option<SysResult> {
    let (host, length) = (cx.host, from.remaining());
    (length <= LARGEST_SEND as usize && host.may_queue()).then_some(())?;
    let bytes = from.take(length).ok().filter(|bytes| bytes.len() == length)?;
    let mut guard = cx.files.batches.lock(host);
    let state = &mut *guard;
    let (view, _) = state.sockets.view(entry.fd).filter(|(view, _)| view.sends < MOST_SENDS)?;
    let queue = State::queue_with_room(&mut state.queue)?;
    view.room = view.room.checked_sub(length as u32 + SEND_OVERHEAD)?;
    view.sends += 1;
    queue.add(host, Entry { length: length as u32, ..entry }, &bytes);
    note_queued(state, entry.fd);
    drop(guard);
    host.ensure_delivery();
    Some(Ok(length as u64))
}

fn receive(cx: &Caller, call: &Call, mut to: Transfer) -> Option<SysResult> {
    let (entry, wanted) = (entry_for(call, action::TAKE), to.remaining());
    let most = cx.files.batches.lock(cx.host).sockets.view(entry.fd)?.0.unread.len().min(wanted);
    // While the timer runs, the host has looked only a moment ago, and will soon take the bytes.
    (cx.host.may_queue() && to.room(most) == Ok(most)).then_some(())?;
    let mut guard = cx.files.batches.lock(cx.host);
    let state = &mut *guard;
    let (view, bytes) = state.sockets.view(entry.fd)?;
    // Programs take a short read to mean that there is no more.
    let length = wanted.min(view.unread.len());
    (length <= most && (length == wanted || view.is_drained)).then_some(())?;
    if length == 0 {
        view.empty_reads = Some(view.empty_reads + 1).filter(|it| *it <= MOST_EMPTY_READS)?;
        state.record(cx, call, Errno::EAGAIN.to_result());
        return Some(Err(Errno::EAGAIN.into()));
    }
    let entry = Entry { length: length as u32, ..entry };
    State::queue_with_room(&mut state.queue)?.add(cx.host, entry, &[]);
    let (start, bytes) = (view.unread.start, bytes.clone());
    view.unread.start += length;
    note_queued(state, entry.fd);
    drop(guard);
    cx.host.ensure_delivery();
    Some(to.fill(&bytes[start..][..length]).map(|()| length as u64).map_err(Into::into))
}
