//! How one exit carries many calls.
//!
//! With the result of `epoll_wait` or `open`, the host leaves a *read-ahead* in the service buffer.
//! The enclave answers later calls from that, and puts what they still have to do in the process's
//! *queue*. The host works through the queue before it serves any OCALL.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// In [`super::area::READ_AHEAD`]: the enclave would like one.
pub const WANTED: u64 = u64::MAX;

/// The start of a read-ahead. After `epoll_wait`, that many [`Socket`]s follow, and then the bytes
/// of each. After `open`, a [`File`] follows, then its `struct stat`, and then its first bytes.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// The address of the queue.
    pub queue: u64,
    /// What [`queue::CLOCK`] was before the host looked at the sockets.
    pub clock: u64,
    pub sockets: u64,
}

/// A socket that has had an event. Its bytes have only been peeked at.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Socket {
    pub fd: i32,
    pub length: u32,
    /// 1 if a read after those bytes would have given EAGAIN.
    pub is_drained: u32,
    /// What the kernel is sure to take. Each send counts as [`SEND_OVERHEAD`] more bytes.
    pub room: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct File {
    /// 1 if the bytes are the whole file.
    pub is_whole: u64,
}

pub const SEND_OVERHEAD: u32 = 256;
pub const LARGEST_SEND: u32 = 32 << 10;

/// An entry of the queue. The bytes of a send follow, padded to whole words.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    /// One of [`action`].
    pub action: u32,
    /// The call that the program has made.
    pub number: u32,
    pub fd: i32,
    pub length: u32,
    /// As [`super::area::CAUSE`].
    pub cause: u64,
}

impl Entry {
    /// With its bytes.
    pub fn size(&self) -> u64 {
        let is_send = matches!(self.action, action::SEND | action::SEND_MORE);
        let bytes = if is_send { u64::from(self.length).next_multiple_of(8) } else { 0 };
        size_of::<Self>() as u64 + bytes
    }
}

pub mod action {
    /// Discards bytes of a socket that were peeked at.
    pub const TAKE: u32 = 1;
    pub const SEND: u32 = 2;
    /// With MSG_MORE.
    pub const SEND_MORE: u32 = 3;
    /// Moves a file's position on.
    pub const SKIP: u32 = 4;
    pub const CLOSE: u32 = 5;
    /// Only a profile needs to hear of it. The length is the call's result, or a negative errno.
    pub const RECORD: u32 = 6;
}

/// Offsets in the queue.
pub mod queue {
    /// How many bytes of entries the enclave has added, ever.
    pub const ADDED: u64 = 0;
    /// It goes up with each use of a socket, once any entry for that has been added.
    pub const CLOCK: u64 = 8;
    /// How many bytes of entries the host is done with.
    pub const DONE: u64 = 0x40;

    /// An entry starts within the ring, and does not wrap round: it may run on past the end.
    pub const RING: u64 = 0x80;
    pub const RING_SIZE: u64 = 128 << 10;
    pub const SIZE: u64 = RING_SIZE + 2 * super::LARGEST_SEND as u64;
}
