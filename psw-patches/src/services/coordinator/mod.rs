//! Carries records between a run's processes and its coordinator. It can read none of them.

mod member;
mod server;

pub use member::Member;
pub use server::Server;

use super::Context;
use crate::os::{call::Outcome, errno, lock, requests};
use ratel_abi::ocall::{ReceiveReply, SendRequest, ServeRequests};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// What a process is to its run's coordinator.
#[derive(Clone, Default)]
pub enum Role {
    #[default]
    None,
    Member(Arc<Member>),
    Coordinator(Arc<Mutex<Server>>),
}

#[derive(Default)]
pub struct CurrentRole(Mutex<Role>);

impl CurrentRole {
    pub fn lock(&self) -> MutexGuard<'_, Role> {
        lock(&self.0)
    }

    pub fn member(&self) -> io::Result<Arc<Member>> {
        match &*self.lock() {
            Role::Member(member) => Ok(member.clone()),
            _ => errno(libc::ENOTCONN),
        }
    }

    pub fn is_coordinator(&self) -> bool {
        matches!(*self.lock(), Role::Coordinator(_))
    }
}

/// Waking a core that has gone idle takes longer than most requests do.
fn poll_briefly(fd: BorrowedFd) {
    const LONGEST: Duration = Duration::from_micros(100);
    let (start, at_once) = (Instant::now(), Timespec::default());
    while poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&at_once)) == Ok(0)
        && start.elapsed() < LONGEST
    {
        std::thread::yield_now();
    }
}

pub fn send_request(cx: &mut Context, SendRequest { length }: SendRequest) -> io::Result<()> {
    let (member, record) = (cx.host.role.member()?, cx.buffer.service(length.max(1) as u64)?);
    requests::send(member.requests.as_fd(), member.id, record, &[], SendFlags::empty())
}

pub fn receive_reply(cx: &mut Context, request: ReceiveReply) -> io::Result<Outcome> {
    cx.host.role.member()?.receive(cx, request)
}

pub fn serve_requests(cx: &mut Context, request: ServeRequests) -> io::Result<u64> {
    let Role::Coordinator(server) = cx.host.role.lock().clone() else { return errno(libc::EINVAL) };
    let mut server = lock(&server);
    server.send(cx.buffer.service(request.length as u64)?)?;
    if request.receives { server.receive(cx.buffer) } else { Ok(0) }
}
