//! The sockets between a run's processes and its coordinator.
//!
//! All requests go through one socket, so that they arrive in the order in which they were sent.
//! Each member has two sockets for its replies, of which one is its service thread's. Their hanging
//! up shows that the member has ended.

use super::descriptors::HiddenFds;
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};
use rustix::net::{recvmsg, sendmsg, socketpair};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub type ReplySockets = [OwnedFd; 2];

pub fn pair(hidden: &HiddenFds) -> io::Result<[OwnedFd; 2]> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    hidden.open(|| Ok(<[_; 2]>::from(socketpair(family, kind, SocketFlags::CLOEXEC, None)?)))
}

/// With no record and no sockets, it says that the member has hung up.
pub fn send(
    socket: BorrowedFd,
    member: u64,
    record: &[u8],
    sockets: &[BorrowedFd],
    flags: SendFlags,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, member) = (SendAncillaryBuffer::new(&mut space), member.to_ne_bytes());
    if !sockets.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(sockets));
    }
    let parts = [IoSlice::new(&member), IoSlice::new(record)];
    retry_on_intr(|| sendmsg(socket, &parts, &mut control, flags | SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Makes a member's sockets, and sends the coordinator its ends of them.
pub fn connect(hidden: &HiddenFds, socket: BorrowedFd, member: u64) -> io::Result<ReplySockets> {
    let ([first, far_first], [second, far_second]) = (pair(hidden)?, pair(hidden)?);
    let far = [far_first.as_fd(), far_second.as_fd()];
    // Descriptors in flight count against the limit too.
    hidden.with_limit_raised(|| send(socket, member, &[], &far, SendFlags::empty()))?;
    Ok([first, second])
}

/// Gives the length of the member's id and its record, and the sockets of a new member. Those are
/// too few if the coordinator had no room for them.
pub fn receive(socket: BorrowedFd, into: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, parts) = (RecvAncillaryBuffer::new(&mut space), &mut [IoSliceMut::new(into)]);
    let received = recvmsg(socket, parts, &mut control, RecvFlags::DONTWAIT)?;
    let sockets = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(sockets) => Some(sockets.collect()),
        _ => None,
    });
    Ok((received.bytes, sockets.unwrap_or_default()))
}
