//! What a debug enclave tells a profiler, and what it asks in order to follow the program's stack.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const DEEPEST_STACK: usize = 256;
/// In one note.
pub const MOST_TALLIES: usize = 256;
pub const LARGEST_PERF_MAP_PIECE: u64 = 32 << 10;

/// The first argument of [`crate::ocall::Op::Note`].
pub mod note {
    /// `(depth)`: the program was running. Its places are `u32`s, the innermost first.
    pub const PROGRAM_SAMPLE: u64 = 0;
    /// `(cause)`
    pub const TRANSLATOR_SAMPLE: u64 = 1;
    /// `(is working)`: the thread has been set up, or begins to end or to run another program.
    pub const PHASE: u64 = 2;
    /// `(number)`: the process makes this call for the first time.
    pub const FIRST_USE: u64 = 3;
    /// `(bytes)`: the program's mappings have grown to this size.
    pub const ADDRESS_SPACE: u64 = 4;
    /// `(count)`: so many of [`super::Tally`], for the time since the process's last.
    pub const TALLIES: u64 = 5;
    /// `(pid << 32 | length)`: the program has written these bytes to that process's perf map.
    pub const PERF_MAP: u64 = 6;
    /// `(inode)`: a path or a listing has led to this entry of the catalog, or through it.
    pub const CATALOG_ENTRY: u64 = 7;
    /// This is the process's service thread, for whose work the program's threads wait.
    pub const SERVICE_THREAD: u64 = 8;
}

/// Why the runtime is at work. A field of 0 stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cause {
    /// The number of the program's call plus 1, or one of [`fault`].
    pub reason: u32,
    /// The profile's number for the file or the socket.
    pub target: u32,
    pub place: u32,
}

impl Cause {
    const REASON_BITS: u32 = 10;
    pub const MOST_TARGETS: u32 = u32::MAX >> Self::REASON_BITS;

    pub fn to_word(self) -> u64 {
        u64::from(self.place) << 32 | u64::from(self.target << Self::REASON_BITS | self.reason)
    }

    pub fn from_word(word: u64) -> Self {
        let (low, place) = (word as u32, (word >> 32) as u32);
        Self { reason: low % (1 << Self::REASON_BITS), target: low >> Self::REASON_BITS, place }
    }
}

/// The reasons that are no calls.
pub mod fault {
    pub const PAGE: u32 = 1000;
    /// A touch of shared memory without its lease.
    pub const SHARED_PAGE: u32 = 1001;
    /// A write to a page that the translator watches.
    pub const CODE_WRITE: u32 = 1002;
    /// Translated code has turned out to have other bytes now.
    pub const CODE_CHANGE: u32 = 1003;
    /// The profiler's own work in the enclave.
    pub const PROFILING: u32 = 1004;
}

/// The sum of the program's calls or faults that have one cause and one detail.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tally {
    pub cause: u64,
    /// The child that was made or waited for, or the number of a shared page in its file.
    pub detail: u64,
    pub count: u64,
    /// Those that were moved, mapped or given up.
    pub bytes: u64,
    /// Of the time-stamp counter. SGX1 has none.
    pub ticks: u64,
}

/// What the bytes of [`crate::ocall::DescribeTarget`] are. With none, the host looks at its
/// descriptor.
pub mod target {
    /// A path as a call has named it. With a descriptor or AT_FDCWD, it starts there.
    pub const PATH: u64 = 0;
    /// The path of an open or mapped file.
    pub const FILE: u64 = 1;
    pub const ENCRYPTED_FILE: u64 = 2;
    /// A `sockaddr`.
    pub const ADDRESS: u64 = 3;
}

/// The host's answer to that.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    /// For [`Cause::target`].
    pub number: u32,
    /// The process whose perf map it is, or 0.
    pub perf_map_of: u32,
}

/// How to get from an address in the program to its caller.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    /// The profile's number for the address, or 0.
    pub place: u32,
    pub is_in_libc: u16,
    /// One of [`base`].
    pub base: u16,
    /// From that to the caller's RSP. The return address lies just below.
    pub size: i32,
    /// From the caller's RSP to its saved RBP, or 0 if RBP is unchanged.
    pub saved_rbp: i32,
}

pub mod base {
    pub const UNKNOWN: u16 = 0;
    pub const RSP: u16 = 1;
    pub const RBP: u16 = 2;
    /// RSP points to a `ucontext_t`.
    pub const SIGNAL: u16 = 3;
    pub const OUTERMOST: u16 = 4;
}
