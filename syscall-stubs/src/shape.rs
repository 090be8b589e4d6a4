//! The words in which the table describes arguments and results.

use crate::wire::{MAX_RW_COUNT, field};
use crate::{Errno, names::Names};

/// The shape of one argument. A `u8` is the position of the argument that holds a count or length.
#[derive(Clone, Copy)]
pub enum Arg {
    /// Linux ignores the register, so the host gets 0.
    Unused,
    Int,
    Uint,
    Long,
    Size,
    Hex,
    Mode,
    Named(&'static Names),

    Fd,
    /// A descriptor or AT_FDCWD, which Linux ignores beside an absolute path.
    DirFd,
    /// A number that a program's descriptor may have, such as the one `dup2` gives to its copy.
    TargetFd,

    Path,
    /// A string that names no file. Linux reads at most this many bytes of it.
    Text(u16),

    In(&'static Layout),
    /// Written on success.
    Out(&'static Layout),
    InOut(&'static Layout),
    /// Written if the result is positive.
    OutIfAny(&'static Layout),
    /// Written on EINTR.
    OutIfInterrupted(&'static Layout),
    /// Read, and perhaps changed whatever the result. At most 16 bytes.
    Updated(&'static Layout),

    Buffer(Direction, Buffer),
    /// An array of `struct iovec`.
    Vector(Direction, u8),
    /// A `struct msghdr`. The call's flags follow it.
    Message(Direction),
    /// An array of `struct mmsghdr`. Its count and the call's flags follow it.
    Messages(Direction),
    /// A buffer whose length goes in and comes back through the [`Arg::Length`] after it.
    Measured(Measure),
    Length,

    /// An array of `struct pollfd`. Its count follows it.
    PollFds,
    /// The first argument of `select`.
    FdCount,
    FdSet,
    /// The `struct epoll_event` of `epoll_ctl`.
    Watch,
    /// A signal mask to wait under. Its size follows it.
    WaitMask,
    /// A pointer to a [`Arg::WaitMask`] and its size.
    WaitMaskPair,

    /// `struct sigevent`.
    SignalEvent,
    /// `struct ifconf`.
    Interfaces,
    /// `struct sock_fprog`.
    Filter,
    /// `struct xattr_args`. Its size follows it.
    Attribute(Direction),
    Tailed(Tailed),
}

/// A header that says how many elements follow it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tailed {
    /// `struct file_handle`
    Handle,
    /// `struct fiemap`
    Extents,
    /// `struct file_dedupe_range`
    Duplicates,
}

impl Tailed {
    pub const fn header_size(self) -> usize {
        match self {
            Self::Handle => 8,
            Self::Extents => 32,
            Self::Duplicates => 24,
        }
    }

    pub fn count(self, header: &[u8]) -> usize {
        match self {
            Self::Handle => field::<u32>(header, 0) as usize,
            Self::Extents => field::<u32>(header, 24) as usize,
            Self::Duplicates => field::<u16>(header, 16).into(),
        }
    }

    /// The largest count. Linux has none for extents, but callers ask again until the last one.
    pub const fn most(self) -> usize {
        match self {
            Self::Handle => 128,
            Self::Extents => 1 << 18,
            Self::Duplicates => 127,
        }
    }

    /// The size with `count` elements, if there may be so many.
    pub fn size(self, count: usize) -> Result<usize, Errno> {
        let (unit, too_many) = match self {
            Self::Handle => (1, Errno::EINVAL),
            Self::Extents => (56, Errno::EINVAL),
            Self::Duplicates => (32, Errno::ENOMEM),
        };
        if count <= self.most() { Ok(self.header_size() + count * unit) } else { Err(too_many) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    FromHost,
}

/// A structure of fixed size that holds no pointer for Linux to follow.
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    /// Clears what Linux does not read before the bytes leave. False for a form that Ratel refuses.
    pub prepare: fn(&mut [u8]) -> bool,
    /// Whether Linux could have written these bytes.
    pub possible: fn(&[u8]) -> bool,
    pub role: Role,
    /// The trace shows these fields: a name, an offset and a size each.
    pub fields: &'static [(&'static str, usize, usize)],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Data,
    StartsWithFd,
    FreshFds,
    /// A `struct flock`.
    Lock,
}

/// An array whose count is another argument.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub count: u8,
    pub unit: u8,
    pub limit: Limit,
    pub content: Content,
}

/// What becomes of a count above some number.
#[derive(Clone, Copy)]
pub enum Limit {
    /// Linux would use no more than this, or may return less than was asked for.
    Clamp(u32),
    /// Linux fails, so no bytes are sent.
    Reject(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Plain,
    /// File data. The number is that of the same call with a vector, which can stop at a bad page.
    Stream(u16),
    /// Socket data. The call's flags follow the count.
    Packet,
    SocketAddress,
    /// A System V message: its type comes before the counted bytes.
    Queued,
    /// Written whole, whatever the result counts.
    Whole,
    /// A count of 0 asks how large the buffer must be.
    Queryable,
    /// A queryable run of C strings.
    Strings,
    CString,
    /// Directory entries, with the name at this offset.
    Entries(u8),
    EpollEvents,
    /// The result is the size of the whole value, which is written only if it fits.
    IfRoom,
    CStringIfRoom,
    /// `struct statmount`, which starts with its size.
    Mount,
    /// The values of a whole set of semaphores, whatever the count says.
    Semaphores,
}

impl Buffer {
    pub const fn bytes(count: u8, content: Content) -> Self {
        Self { count, unit: 1, limit: Limit::Clamp(MAX_RW_COUNT as u32), content }
    }

    pub fn size(&self, count: u64) -> u64 {
        let header = if self.content == Content::Queued { 8 } else { 0 };
        count.saturating_mul(self.unit.into()).saturating_add(header)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    SocketAddress,
    /// The length that comes back is what was written.
    Written,
    /// The length that comes back may be what the whole value needs.
    Needed,
    /// A fresh descriptor.
    Descriptor,
}

/// What a successful call may return.
#[derive(Clone, Copy)]
pub enum Returns {
    Zero,
    Between(i64, i64),
    /// At most the argument in this position.
    AtMost(u8),
    /// At most what the call's buffer, vector or messages hold.
    Count,
    /// Exactly the number of ready descriptors.
    Ready,
    Offset,
    /// The process that `wait4` was asked for.
    Child,
    Address,
    /// Any value, even one that looks like an errno.
    Raw,
    FreshFd,
    /// A fresh copy of the first argument. For `fcntl`, no lower than the third.
    CopiedFd,
    /// The second argument, now a copy of the first.
    ReplacedFd,
    ClosedFd,
    ClosedRange,
}

#[derive(Clone, Copy)]
pub struct Signature {
    pub args: [Arg; 6],
    pub returns: Returns,
}

impl Signature {
    /// Sets the shapes of the arguments from position `first` on.
    pub const fn with(mut self, first: usize, args: &[Arg]) -> Self {
        self.args.split_at_mut(first).1.split_at_mut(args.len()).0.copy_from_slice(args);
        self
    }

    pub const fn returning(self, returns: Returns) -> Self {
        Self { returns, ..self }
    }
}

/// Completes the signature of a call whose shapes depend on a command or flag. It sees only
/// numbers, so both halves reach the same answer.
pub type Refine = fn(Signature, &[u64; 6]) -> Result<Signature, Unknown>;

/// A command that has no described shape.
pub struct Unknown {
    pub errno: Errno,
    pub level: Option<u32>,
    pub command: u32,
}

impl Arg {
    /// Whether it is a number that needs no check.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Unused | Self::Int | Self::Uint | Self::Long | Self::Size | Self::Hex)
            || matches!(self, Self::Mode | Self::Named(_))
    }

    /// The part of a register that Linux reads as a number. 0 for a pointer.
    pub fn number(self, register: u64) -> u64 {
        match self {
            Self::Int | Self::Fd | Self::DirFd | Self::TargetFd | Self::FdCount => {
                i64::from(register as i32) as u64
            }
            Self::Uint | Self::Mode | Self::Named(_) => u64::from(register as u32),
            Self::Long | Self::Size | Self::Hex => register,
            _ => 0,
        }
    }
}
