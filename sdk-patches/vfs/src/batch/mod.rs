//! Answers calls from what the host has read ahead, and queues what they leave to do.
//!
//! All of this is the host's word on its own sockets and files, so a lie gains it nothing that it
//! could not say in a call's result. What is kept here is when an honest host's word has grown old.

mod block;
mod call_kind;
mod sockets;

use crate::{Caller, Class, unopened};
use alloc::vec::Vec;
use call_kind::CallKind;
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};
use linux_raw_sys::general::*;
use ratel_abi::ocall::batch::{Entry, Header, action};
use ratel_platform::{Guard, Host, Mutex, Queue, SysResult};
use ratel_syscalls::{Call, row};
use zerocopy::FromBytes;

/// A process's. A child starts with none.
#[derive(Default)]
pub struct Batches {
    /// Set once the process has made a socket, so that other processes never take the lock.
    has_sockets: AtomicBool,
    /// How many calls have ended, other than those that a [`block::Block`] has answered.
    calls: AtomicU64,
    /// How many grants of shared pages the process was last seen to have had.
    grants: AtomicU64,
    latest_open: block::LatestOpen,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The first read-ahead says where it is.
    queue: Option<Queue>,
    sockets: sockets::Sockets,
    block: Option<block::Block>,
}

impl State {
    fn queue_with_room(queue: &mut Option<Queue>) -> Option<&mut Queue> {
        queue.as_mut().filter(|queue| queue.has_room())
    }

    /// For a call that leaves nothing to do.
    fn record(&mut self, cx: &Caller, call: &Call, result: i64) {
        if cx.run().settings.is_profiled
            && let Some(queue) = Self::queue_with_room(&mut self.queue)
        {
            let entry = Entry { length: result as u32, ..entry_for(call, action::RECORD) };
            queue.add(cx.host, entry, &[]);
        }
    }

    fn show_clock(&self) {
        self.queue.as_ref().inspect(|queue| queue.show_clock(self.sockets.clock));
    }

    /// Gives the header, and takes it off the read-ahead.
    fn read_header(&mut self, host: &Host, read_ahead: &mut &[u8]) -> Header {
        let header: Header = take(host, read_ahead);
        self.queue.get_or_insert_with(|| Queue::at(host, header.queue));
        header
    }
}

fn entry_for(call: &Call, action: u32) -> Entry {
    Entry { action, number: call.number as u32, fd: call.args[0] as i32, ..Entry::default() }
}

fn take<T: FromBytes>(host: &Host, bytes: &mut &[u8]) -> T {
    let (value, rest) =
        T::read_from_prefix(bytes).unwrap_or_else(|_| host.lied("a read-ahead that is cut short"));
    *bytes = rest;
    value
}

impl Batches {
    fn lock<'a>(&'a self, host: &'a Host) -> Guard<'a, State> {
        self.state.lock(host)
    }

    /// The descriptor is new. A socket is private until the process may have another for it.
    pub(crate) fn note_opened(&self, host: &Host, fd: i32, is_new_socket: bool) {
        self.forget(host, fd..=fd);
        if is_new_socket {
            self.has_sockets.store(true, SeqCst);
            self.lock(host).sockets.make_private(fd);
        }
    }

    /// These descriptors are about to be closed, copied or given to another process.
    pub fn forget(&self, host: &Host, fds: RangeInclusive<i32>) {
        self.latest_open.forget(&fds);
        if self.has_sockets.load(SeqCst) {
            self.lock(host).sockets.forget(fds);
        }
    }

    /// The program may learn of another process's work without a call, as through a signal.
    pub fn note_news(&self, host: &Host) {
        self.calls.fetch_add(1, SeqCst);
        if self.has_sockets.load(SeqCst) {
            let mut state = self.lock(host);
            state.sockets.drop_all();
            state.show_clock();
        }
    }

    /// For `execve`, which may have ended threads in the middle of their calls.
    pub(crate) fn reset(&self, host: &Host) {
        self.forget(host, 0..=i32::MAX);
        self.lock(host).sockets.forget_users();
    }
}

/// `None` unless the call has been made, as far as the program can tell.
#[inline]
pub fn answer(cx: &Caller, call: &Call) -> Option<SysResult> {
    let (batches, grants) = (&cx.files.batches, cx.run().link.grants.load(SeqCst));
    if grants != batches.grants.load(SeqCst) {
        batches.note_news(cx.host);
        batches.grants.store(grants, SeqCst);
    }
    if batches.latest_open.is(call.args[0] as i32) {
        block::answer(cx, call)
    } else if batches.has_sockets.load(Relaxed) {
        let outcome = sockets::answer(cx, call);
        outcome.inspect(|_| _ = batches.calls.fetch_add(1, SeqCst))
    } else {
        None
    }
}

/// A call of the program's that [`answer`] has not answered. Dropping this ends it.
pub struct Unbatched<'a> {
    cx: &'a Caller,
    kind: CallKind,
    /// The private sockets that it names.
    sockets: [Option<i32>; 2],
    _numbering: Option<unopened::Numbering>,
}

impl<'a> Unbatched<'a> {
    #[inline]
    pub fn begin(cx: &'a Caller, call: &Call) -> Self {
        let (batches, kind) = (&cx.files.batches, CallKind::of(cx, call));
        let _numbering = unopened::before_call(cx, call);
        let mut this = Self { cx, kind, sockets: [None; 2], _numbering };
        if kind != CallKind::Internal {
            let descriptors = || row(call.number).into_iter().flat_map(|row| row.descriptors(call));
            if batches.latest_open.is_known() {
                descriptors().for_each(|fd| batches.latest_open.note_use(fd, call));
            }
            if batches.has_sockets.load(SeqCst) {
                this.use_sockets(call, descriptors());
            }
        }
        this
    }

    fn use_sockets(&mut self, call: &Call, descriptors: impl Iterator<Item = i32>) {
        let Caller { host, files, .. } = self.cx;
        if call.number == __NR_io_submit.into() {
            // Its descriptors lie in memory.
            return files.batches.forget(host, 0..=i32::MAX);
        }
        let is_by_path = |fd| self.cx.table().slot(fd).is_some_and(|it| it.is_opened_by_path());
        let reads_file = self.kind == CallKind::Reads && is_by_path(call.args[0] as i32);
        let sockets = &mut files.batches.lock(host).sockets;
        let private = descriptors.filter(|fd| sockets.begin_use(*fd));
        self.sockets.iter_mut().zip(private).for_each(|(place, fd)| *place = Some(fd));
        self.kind = match self.kind {
            CallKind::Reads if reads_file || sockets.private(call) == Some(true) => CallKind::Quiet,
            CallKind::Sleeps if !sockets.is_poller(host) => CallKind::Quiet,
            kind => kind,
        };
    }
}

impl Drop for Unbatched<'_> {
    #[inline]
    fn drop(&mut self) {
        let Caller { host, files, .. } = self.cx;
        let (batches, brings_news) = (&files.batches, self.kind.may_bring_news());
        batches.calls.fetch_add(1, SeqCst);
        if self.sockets[0].is_some() || brings_news && batches.has_sockets.load(SeqCst) {
            let mut state = batches.lock(host);
            self.sockets.into_iter().flatten().for_each(|fd| state.sockets.end_use(fd));
            if brings_news {
                state.sockets.drop_all();
            }
            state.show_clock();
        }
        // Another thread may have queued a call while the host was making the mapping.
        if self.kind == CallKind::MaySharePages && batches.lock(host).queue.is_some() {
            host.empty_queue();
        }
    }
}

fn only_looks(wait: &Call) -> bool {
    wait.number != __NR_epoll_pwait2.into() && wait.args[3] as i32 == 0
}

/// A call that is being forwarded, and with which the host may read ahead.
pub(crate) enum Wish {
    Sockets,
    /// Without this, a connection whose client is quick would never lead back to `epoll_wait`.
    Socket,
    /// With the number of calls that had ended before.
    Block(u64),
}

impl Wish {
    /// `class` is that of the file that the call would open.
    #[inline]
    pub fn of(cx: &Caller, call: &Call, class: impl Fn() -> Class) -> Option<Self> {
        let batches = &cx.files.batches;
        match call.number as u32 {
            __NR_epoll_wait | __NR_epoll_pwait | __NR_epoll_pwait2 => {
                batches.has_sockets.load(SeqCst).then_some(Self::Sockets)
            }
            __NR_read | __NR_readv | __NR_recvfrom | __NR_recvmsg => {
                let is_private = || batches.lock(cx.host).sockets.private(call).is_some();
                (batches.has_sockets.load(Relaxed) && is_private()).then_some(Self::Socket)
            }
            __NR_open | __NR_openat | __NR_openat2 if class() == Class::Host => {
                Some(Self::Block(batches.calls.load(SeqCst)))
            }
            _ => None,
        }
        .filter(|_| !cx.host.is_vfork_child())
    }

    /// Whether to ask the host.
    pub fn is_worthwhile(&self, cx: &Caller) -> bool {
        !matches!(self, Self::Block(_)) || cx.files.batches.latest_open.expects_read()
    }

    /// The call has given `result`.
    pub fn accept(self, cx: &Caller, call: &Call, result: u64, read_ahead: Vec<u8>) {
        match self {
            Self::Sockets if result == 0 && only_looks(call) => {}
            Self::Sockets => sockets::accept(cx, call.args[0] as i32, None, read_ahead),
            Self::Socket => sockets::accept(cx, -1, Some(call.args[0] as i32), read_ahead),
            Self::Block(calls) => block::accept(cx, result as i32, calls, read_ahead),
        }
    }
}
