//! Carries records between a process's stopped threads and the run's debugger, which is a helper
//! process. Each process has a connection of its own, whose end shows that it has died.

use super::{Context, Host};
use crate::os::descriptors::HiddenFds;
use crate::os::{call, errno, helper_process, lock, process, relay};
use ratel_abi::messages::encode;
use ratel_abi::ocall::{AskDebugger, area, tick};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

/// How soon a stopped thread notices that it has been interrupted.
const NAP: Duration = Duration::from_millis(50);

/// To the debugger. Its own records are the id of a stop, and then a request.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// With the process's id, as the program sees it.
    Hello(i32),
    /// With the id of a stop.
    Reply(u64, Vec<u8>),
    /// With the wait status.
    Ended(i32),
}

/// For the debugger: has all threads of a process stop. The kernel may drop this.
pub fn interrupt(pid: i32) {
    relay::send_tick(pid, tick::STOP);
}

pub struct Connection {
    helper: OwnedFd,
    own: OwnedFd,
    has_heard: AtomicBool,
}

fn connect(hidden: &HiddenFds, helper: &OwnedFd) -> io::Result<OwnedFd> {
    let hello = encode(&Message::Hello(std::process::id() as i32));
    helper_process::connect(hidden, helper.as_fd(), &hello)
}

impl Connection {
    pub(crate) fn new(hidden: &HiddenFds, helper: OwnedFd) -> io::Result<Self> {
        Ok(Self { own: connect(hidden, &helper)?, helper, has_heard: false.into() })
    }

    /// In a new child, which must let go of its parent's connection. If it cannot have one, its
    /// threads go on as if the debugger had gone.
    pub(crate) fn join(&self, hidden: &HiddenFds) {
        let new = connect(hidden, &self.helper)
            .or_else(|_| hidden.open(|| Ok([io::pipe()?.0])).map(|[it]| it));
        let replace =
            |new: OwnedFd| process::copy_descriptor(new.as_raw_fd(), self.own.as_raw_fd());
        let _ = new.and_then(|new| hidden.with_limit_raised(|| replace(new)));
    }
}

pub(crate) fn note_end(host: &Host, wait_status: i32) {
    if let Some(connection) = host.debugger.as_ref().filter(|_| !host.is_jail()) {
        // The debugger may have gone.
        let _ = helper_process::send(connection.own.as_fd(), &encode(&Message::Ended(wait_status)));
    }
}

/// One of a process's stopped threads reads the connection for all.
#[derive(Default)]
pub(crate) struct Stops(Mutex<State>);

#[derive(Default)]
struct State {
    requests: BTreeMap<u64, VecDeque<Vec<u8>>>,
    waiters: BTreeMap<u64, Thread>,
    is_being_read: bool,
    is_closed: bool,
}

impl Stops {
    /// `None` if nothing has come for this stop yet.
    fn next(&self, connection: &Connection, stop: u64) -> Option<io::Result<Vec<u8>>> {
        let mut state = lock(&self.0);
        if let Some(mut all) = state.requests.remove(&stop) {
            let first = all.pop_front();
            state.requests.extend((!all.is_empty()).then_some((stop, all)));
            return first.map(Ok);
        } else if state.is_closed {
            return Some(errno(libc::EPIPE));
        }
        state.waiters.insert(stop, thread::current());
        let is_reader = !std::mem::replace(&mut state.is_being_read, true);
        drop(state);
        if !is_reader {
            thread::park_timeout(NAP);
            return None;
        }
        let limit = Some(NAP.as_nanos() as i64);
        let is_ready = call::poll(connection.own.as_raw_fd(), libc::POLLIN, limit, None).result > 0;
        let record = is_ready.then(|| helper_process::receive(connection.own.as_fd()));
        let mut state = lock(&self.0);
        state.is_being_read = false;
        if let Some((stop, request)) = record.as_deref().and_then(<[u8]>::split_first_chunk) {
            let stop = u64::from_ne_bytes(*stop);
            state.requests.entry(stop).or_default().push_back(request.into());
            state.waiters.get(&stop).inspect(|it| it.unpark());
            connection.has_heard.store(true, SeqCst);
        } else if record.is_some() {
            state.is_closed = true;
        }
        None
    }

    fn leave(&self, stop: u64) {
        let mut state = lock(&self.0);
        state.waiters.remove(&stop);
        if !state.is_being_read {
            state.waiters.values().take(1).for_each(Thread::unpark);
        }
    }
}

pub(crate) fn ask(cx: &mut Context, AskDebugger { stop, length }: AskDebugger) -> io::Result<u64> {
    let Some(connection) = &cx.host.debugger else { return errno(libc::EINVAL) };
    if length != 0 {
        let reply = Message::Reply(stop, cx.buffer.read_service(length)?);
        helper_process::send(connection.own.as_fd(), &encode(&reply))?;
    }
    let request = loop {
        match cx.host.stops.next(connection, stop) {
            Some(outcome) => break outcome,
            // So that Ctrl-C ends a run that is still waiting for gdb.
            None if relay::was_asked_to_stop() && !connection.has_heard.load(SeqCst) => {
                let _ = rustix::net::shutdown(&connection.own, rustix::net::Shutdown::Both);
            }
            None if cx.is_in_vfork || cx.buffer.get(area::ATTENTION) != 0 => {
                break errno(libc::EAGAIN);
            }
            None => {}
        }
    };
    cx.host.stops.leave(stop);
    request.inspect(|request| cx.buffer.leave(request)).map(|request| request.len() as u64)
}
