//! The coordinator's side. It never waits for one member, which may be stopped.

use crate::os::ocall_buffer::OcallBuffer;
use crate::os::{errno, requests};
use ratel_abi::ocall::{ReplyHeader, area};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use zerocopy::FromBytes;

/// In place of a member's id.
const REQUESTS: u64 = 0;

struct Lane {
    socket: OwnedFd,
    /// The threads and records that the socket has had no room for.
    backlog: VecDeque<(u16, Vec<u8>)>,
}

pub struct Server {
    requests: OwnedFd,
    /// The members' end of that. A hang-up is sent through it, so that it follows their records.
    members_end: OwnedFd,
    epoll: OwnedFd,
    members: HashMap<u64, [Lane; 2]>,
}

impl Lane {
    /// False if there is no room. A member that has ended needs no reply.
    fn try_to_send(&self, thread: u16, record: &[u8]) -> bool {
        let (thread, flags) = (thread.to_ne_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        let parts = [IoSlice::new(&thread), IoSlice::new(record)];
        sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), flags)
            != Err(Errno::AGAIN)
    }

    fn watch(&self, epoll: &OwnedFd, member: u64) -> io::Result<()> {
        let events = if self.backlog.is_empty() { EventFlags::empty() } else { EventFlags::OUT };
        Ok(epoll::modify(epoll, &self.socket, EventData::new_u64(member), events)?)
    }
}

impl Server {
    pub fn new(requests: OwnedFd, members_end: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &requests, EventData::new_u64(REQUESTS), EventFlags::IN)?;
        Ok(Self { requests, members_end, epoll, members: HashMap::new() })
    }

    pub(super) fn send(&mut self, mut replies: &[u8]) -> io::Result<()> {
        while let Ok((header, rest)) = ReplyHeader::read_from_prefix(replies) {
            let Some((record, rest)) = rest.split_at_checked(header.length as usize) else {
                return errno(libc::EINVAL);
            };
            replies = rest;
            let Some(lanes) = self.members.get_mut(&header.member) else { continue };
            let lane = &mut lanes[usize::from(header.is_service != 0)];
            if !lane.backlog.is_empty() || !lane.try_to_send(header.thread, record) {
                lane.backlog.push_back((header.thread, record.into()));
                lane.watch(&self.epoll, header.member)?;
            }
        }
        Ok(())
    }

    pub(super) fn receive(&mut self, buffer: &mut OcallBuffer) -> io::Result<u64> {
        super::poll_briefly(self.requests.as_fd());
        loop {
            let (mut events, mut has_request) = ([MaybeUninit::uninit(); 16], false);
            let ready = retry_on_intr(|| {
                epoll::wait(&self.epoll, &mut events, None).map(|it| it.0.to_vec())
            })?;
            for event in ready {
                match event.data.u64() {
                    REQUESTS => has_request = true,
                    member => self.attend_to(member, event.flags)?,
                }
            }
            if has_request {
                let into = buffer.service(area::SERVICE_SIZE)?;
                let (length, sockets) = requests::receive(self.requests.as_fd(), into)?;
                let member = u64::from_ne_bytes(*into.first_chunk().expect("it is large"));
                // A member whose sockets have not all come seems to hang up.
                match <[_; 2]>::try_from(sockets) {
                    Ok(sockets) => self.add(member, sockets)?,
                    Err(_) => return Ok(length as u64),
                }
            }
        }
    }

    fn add(&mut self, member: u64, sockets: [OwnedFd; 2]) -> io::Result<()> {
        for socket in &sockets {
            epoll::add(&self.epoll, socket, EventData::new_u64(member), EventFlags::empty())?;
        }
        self.members
            .insert(member, sockets.map(|socket| Lane { socket, backlog: VecDeque::new() }));
        Ok(())
    }

    fn attend_to(&mut self, member: u64, events: EventFlags) -> io::Result<()> {
        let Some(lanes) = self.members.get_mut(&member) else { return Ok(()) };
        if events.contains(EventFlags::HUP) {
            // If there is no room now, the event comes again.
            if requests::send(self.members_end.as_fd(), member, &[], &[], SendFlags::DONTWAIT)
                .is_ok()
            {
                self.members.remove(&member);
            }
            return Ok(());
        }
        for lane in lanes {
            while lane.backlog.front().is_some_and(|(thread, it)| lane.try_to_send(*thread, it)) {
                lane.backlog.pop_front();
            }
            lane.watch(&self.epoll, member)?;
        }
        Ok(())
    }
}
