//! A member's side. Of the threads that wait for replies, one reads the socket for all.

use crate::os::call::{self, Outcome};
use crate::os::descriptors::HiddenFds;
use crate::os::requests::{self, ReplySockets};
use crate::os::{errno, lock, process, relay};
use crate::services::{Context, cpu::now, threads::LONGEST_VFORK_SLEEP};
use ratel_abi::ocall::{ReceiveReply, area, status, timeout};
use rustix::io::{Errno, readv};
use rustix::time::ClockId;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

#[derive(Default)]
struct Inbox {
    /// By the index of their thread.
    records: BTreeMap<u64, VecDeque<Vec<u8>>>,
    has_reader: bool,
    sleepers: Vec<u64>,
}

pub struct Member {
    pub id: u64,
    /// All members share it.
    pub requests: Arc<OwnedFd>,
    replies: ReplySockets,
    inboxes: [Mutex<Inbox>; 2],
}

impl Member {
    pub fn connect(hidden: &HiddenFds, requests: Arc<OwnedFd>, id: u64) -> io::Result<Arc<Self>> {
        let replies = requests::connect(hidden, requests.as_fd(), id)?;
        Ok(Arc::new(Self { id, requests, replies, inboxes: Default::default() }))
    }

    /// In a child, which must not keep its parent's sockets from hanging up. Threads that it does
    /// not have may refer to this value, so it is never dropped.
    pub fn leave_to_parent(self: Arc<Self>) {
        self.replies.iter().for_each(|socket| _ = process::close(socket.as_raw_fd()));
        std::mem::forget(self);
    }

    pub(super) fn receive(&self, cx: &mut Context, request: ReceiveReply) -> io::Result<Outcome> {
        let (lane, index) = (usize::from(request.is_service), cx.thread.index);
        let mut inbox = lock(&self.inboxes[lane]);
        let ready = inbox.records.get_mut(&index).and_then(VecDeque::pop_front);
        let outcome = if let Some(record) = ready {
            cx.buffer.leave(&record);
            Ok((record.len() as u64).into())
        } else if inbox.has_reader {
            inbox.sleepers.push(index);
            drop(inbox);
            let outcome = sleep(cx, request);
            inbox = lock(&self.inboxes[lane]);
            inbox.sleepers.retain(|other| *other != index);
            outcome
        } else {
            inbox.has_reader = true;
            drop(inbox);
            let outcome = self.read(cx, request, lane);
            inbox = lock(&self.inboxes[lane]);
            inbox.has_reader = false;
            outcome
        };
        // This thread need not come back, even if it was woken to be the next reader.
        let next = inbox.sleepers.first().copied().filter(|_| !inbox.has_reader);
        drop(inbox);
        next.inspect(|next| wake(cx, *next));
        outcome
    }

    /// Until a record for this thread comes.
    fn read(&self, cx: &mut Context, request: ReceiveReply, lane: usize) -> io::Result<Outcome> {
        let socket = self.replies[lane].as_fd();
        if !request.is_service {
            super::poll_briefly(socket);
        }
        loop {
            let (deadline, clock) = deadline(cx, request);
            let left = deadline.map(|end| (end - now(clock)).max(0));
            let work_pending = request.is_interruptible.then(|| cx.buffer.work_pending());
            // Without a limit, the read does the waiting.
            if left.is_some() || work_pending.is_some() {
                match call::poll(socket.as_raw_fd(), libc::POLLIN, left, work_pending) {
                    outcome if outcome.status != status::DONE || outcome.result < 0 => {
                        return Ok(outcome);
                    }
                    Outcome { result: 0, .. } => return time_out(request),
                    _ => {}
                }
            }
            let (mut thread, record) = ([0; 2], cx.buffer.service(area::SERVICE_SIZE)?);
            let length =
                match readv(socket, &mut [IoSliceMut::new(&mut thread), IoSliceMut::new(record)]) {
                    Err(Errno::INTR) => continue,
                    outcome => outcome?.checked_sub(thread.len()).ok_or(Errno::PIPE)?,
                };
            let thread = u16::from_ne_bytes(thread).into();
            if thread == cx.thread.index {
                if request.is_service {
                    relay::take_pending_stop();
                }
                return Ok((length as u64).into());
            }
            let record = record[..length].to_vec();
            lock(&self.inboxes[lane]).records.entry(thread).or_default().push_back(record);
            wake(cx, thread);
        }
    }
}

fn wake(cx: &Context, index: u64) {
    cx.host.threads.get(index).inspect(|thread| thread.wake()).ok();
}

fn clock_of(request: ReceiveReply) -> ClockId {
    if request.clock == timeout::REALTIME { ClockId::Realtime } else { ClockId::Monotonic }
}

fn deadline(cx: &Context, request: ReceiveReply) -> (Option<i64>, ClockId) {
    let (clock, asked) = (clock_of(request), request.clock != timeout::NONE);
    let soon = cx.is_in_vfork.then(|| now(clock) + LONGEST_VFORK_SLEEP.as_nanos() as i64);
    (asked.then_some(request.nanoseconds).into_iter().chain(soon).min(), clock)
}

fn time_out(request: ReceiveReply) -> io::Result<Outcome> {
    let is_due = request.clock != timeout::NONE && now(clock_of(request)) >= request.nanoseconds;
    errno(if is_due { libc::ETIMEDOUT } else { libc::EAGAIN })
}

/// Until the reader has something for this thread, or has stopped reading.
fn sleep(cx: &Context, request: ReceiveReply) -> io::Result<Outcome> {
    let ((deadline, clock), no_work) = (deadline(cx, request), AtomicU64::new(0));
    let work_pending = if request.is_interruptible { cx.buffer.work_pending() } else { &no_work };
    call::sleep(&cx.thread.event, deadline, clock == ClockId::Realtime, work_pending);
    cx.thread.event.store(0, SeqCst);
    time_out(request)
}
