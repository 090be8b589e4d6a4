//! How the host enters the enclave, and how the enclave asks the host for things.
//!
//! Each thread has one area of host memory, laid out as in [`area`]. An OCALL is an [`Op`] and
//! its arguments there; data travels as offsets into that area, never as addresses. Signed images
//! outlive releases, so a number here is never reused or given a new meaning.

use zerocopy::TryFromBytes;

/// The newest version of this interface. The host passes it in R8 at [`entry::START`].
pub const INTERFACE_VERSION: u64 = 1;

/// The most threads that can be alive at once.
pub const MAX_THREADS: usize = 4096;

pub const REPORT_SIZE: usize = 432;
pub const TARGET_SIZE: usize = 512;
/// With its certificates, a quote has about 5 KiB.
pub const MAX_QUOTE_SIZE: usize = 64 << 10;

/// RDI at EENTER.
///
/// With CSSA 0 it is [`entry::START`], or the index of a thread whose OCALL has been served. With
/// CSSA 1 it is a hint of why the enclave was interrupted.
pub mod entry {
    /// RSI and RDX are the address and size of the first thread's area. Its [`super::area::RESULT`]
    /// is the length of the start message, which is in the call buffer.
    pub const START: u64 = u64::MAX;

    /// Look at the mailbox and at pending signals.
    pub const HINT_SIGNAL: u64 = 0;
    /// The interrupted instruction faulted.
    pub const HINT_FAULT: u64 = 1;
    /// Another thread is waiting for a TCS.
    pub const HINT_YIELD: u64 = 2;
}

/// RDI at EEXIT.
pub mod exit {
    /// The thread is parked, with a request in its area. The TCS is free.
    pub const OCALL: u64 = 1;
    /// The primary handler is done, so ERESUME; or the start is, so enter thread 0.
    pub const HANDLED: u64 = 2;
    /// The enclave was in no state to take this entry, and ignored it.
    pub const REFUSED: u64 = 3;
    /// The enclave has stopped where it could make no OCALL. RSI is the runtime's pc or 0.
    pub const STOPPED: u64 = 4;
}

/// Offsets in a thread's area. The words before the mailbox's slots are `u64`s.
pub mod area {
    pub const OP: u64 = 0;
    /// Seven words.
    pub const ARGS: u64 = 8;
    /// The signals that the program blocks, so that the host's kernel holds them.
    pub const BLOCKED: u64 = 0x40;
    /// A value or a negative errno.
    pub const RESULT: u64 = 0x48;
    /// One of [`super::status`].
    pub const STATUS: u64 = 0x50;
    /// When the host began to serve the OCALL, in nanoseconds on its coarse monotonic clock.
    pub const BEGAN: u64 = 0x58;

    /// Signals that the host has put in the mailbox, and that the enclave has taken, ever.
    pub const POSTED: u64 = 0x80;
    pub const TAKEN: u64 = 0x88;
    /// The host sets this with each signal or [`super::Op::Interrupt`], and begins no wait until
    /// the enclave has cleared it.
    pub const ATTENTION: u64 = 0x90;
    /// Two fingerprints of 16 bytes, or zeros: the real paths that the enclave's policy has judged
    /// for the call. If they are others, the host does not make it, and sets [`IS_ELSEWHERE`].
    pub const JUDGED_PATHS: u64 = 0xa0;
    pub const IS_ELSEWHERE: u64 = 0xc0;
    /// Ticks of the profiler's timer that have found the thread inside, and that no sample has used.
    pub const TICKS: u64 = 0xc8;
    /// For the profiler: the program's call that is under way, plus 1, and above its 32 bits the
    /// place of its caller. And how many pages the process has accepted so far.
    pub const CAUSE: u64 = 0xd0;
    pub const PAGES_ACCEPTED: u64 = 0xd8;
    /// How many bytes the host has seen the latest request move.
    pub const COPIED: u64 = 0xe0;
    /// A ring of `siginfo_t`. Signal 0 has one of [`super::tick`] for its code.
    pub const MAILBOX: u64 = 0x100;
    pub const MAILBOX_SLOTS: u64 = 16;
    pub const SIGINFO_SIZE: u64 = 128;

    /// 1 while a helper, which is another thread of the host's, watches [`TURN`].
    pub const LISTENING: u64 = 0x900;
    /// One of [`super::turn`]. It shares a cache line with the offer, and with nothing else.
    pub const TURN: u64 = 0x980;
    /// The arguments of [`super::Op::Syscall`]. The helper's result replaces the first.
    pub const OFFER: u64 = 0x988;

    /// From here to the service buffer, the host keeps words of its own.
    pub const HOSTS: u64 = 0xc00;

    /// For every OCALL but those that make system calls. It is apart from the call buffer because
    /// staging a call's arguments can page a file in.
    pub const SERVICE: u64 = 0x1000;
    pub const SERVICE_SIZE: u64 = 0x4_0000;

    /// The parameter buffer of forwarded calls: the rest of the area.
    pub const CALL: u64 = SERVICE + SERVICE_SIZE;
    pub const MIN_CALL_SIZE: u64 = 1 << 20;
}

pub mod status {
    pub const DONE: u64 = 0;
    /// A signal arrived before the call began.
    pub const NOT_BEGUN: u64 = 1;
    /// A signal interrupted a call that Linux restarts under SA_RESTART.
    pub const RESTARTABLE: u64 = 2;
}

/// The steps of an exitless call.
pub mod turn {
    /// The enclave waits for the helper. If it gives up, it makes [`super::Op::OfferedSyscall`].
    pub const OFFERED: u64 = 1;
    pub const ANSWERED: u64 = 2;
    /// The call has had no effect, and needs an exit.
    pub const DECLINED: u64 = 3;
}

/// What [`Op::FileSteps`] can do. A step is three words at the start of the service buffer: one of
/// these, an offset in the file, and a length. The bytes of reads and writes follow in their order.
pub mod step {
    /// Zeros stand for what lies past the end.
    pub const READ: u64 = 1;
    pub const WRITE: u64 = 2;
    pub const TRUNCATE: u64 = 3;
    /// These wait for a lock of the process's.
    pub const LOCK_SHARED: u64 = 4;
    pub const LOCK_EXCLUSIVE: u64 = 5;
    pub const UNLOCK: u64 = 6;

    pub const MOST: usize = 128;
    pub const BYTES: usize = 24 * MOST;
}

/// What the manifest kept the program from: the argument of [`Op::Denied`].
pub mod denial {
    pub const READ: u64 = 0;
    pub const WRITE: u64 = 1;
    pub const CREATE: u64 = 2;
    /// The host is not told what. It says so only if the run fails.
    pub const UNNAMED: u64 = 3;
    /// A bit: the user has been told before.
    pub const QUIET: u64 = 8;
}

/// What the host can ask of a thread, whatever signals that blocks.
pub mod tick {
    /// Of [`super::Op::SetProfileTimer`].
    pub const PROFILE: i32 = 0;
    pub const RECEIPT: i32 = 1;
    /// The process is to end, as by SIGKILL.
    pub const END: i32 = 2;
}

/// The argument of [`Op::Incident`].
pub mod incident {
    /// A line for stderr: it was logged, denied, or stops the process.
    pub const LOGGED: u64 = 0;
    pub const DENIED: u64 = 1;
    pub const KILLED: u64 = 2;
    pub const NOTIFY: u64 = 3;
    /// Gives 0 to allow it, an errno, or [`KILL`].
    pub const TRAP: u64 = 4;
    pub const LEARN: u64 = 5;

    pub const KILL: u64 = 1 << 16;
}

/// What [`Op::Stream`] can do with a pipe or socket. Only the last two wait.
pub mod stream {
    /// `(length)`: leaves up to so many bytes without taking them, and gives their number.
    pub const PEEK: u64 = 0;
    /// `(length)`: discards bytes that were peeked at.
    pub const TAKE: u64 = 1;
    /// `(length, size of a record, MSG_*)`: sends as many whole records as fit, and gives their bytes.
    pub const SEND: u64 = 2;
    /// `(to send, whether a part of a record has come)`: EAGAIN if the descriptor would not wait, or
    /// no longer. A signal cuts it short.
    pub const AWAIT: u64 = 3;
    /// `(length)`: waits a while for just so many bytes, and takes them.
    pub const RECEIVE: u64 = 4;
}

/// The clock of [`Op::Sleep`].
pub mod timeout {
    pub const NONE: u64 = 0;
    pub const RELATIVE: u64 = 1;
    pub const MONOTONIC: u64 = 2;
    pub const REALTIME: u64 = 3;
}

/// What the host's kernel does with a signal: the argument of [`Op::SetDisposition`].
pub mod disposition {
    pub const DEFAULT: u64 = 0;
    pub const IGNORE: u64 = 1;
    pub const RELAY: u64 = 2;
}

/// "Text" and "bytes" are at the start of the service buffer.
///
/// Numbers 10 to 29 must be served in the process that maps the enclave, and 50 and up on the
/// caller's own host thread. A forwarded call's row says where it must run. The rest run anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub enum Op {
    /// `(number, six arguments)`, marshalled in the call buffer.
    Syscall = 1,
    /// `(wait status, length of the report)`. The report is in the call buffer. Never returns.
    Exit = 2,
    /// `(exit status, length of text, ends the run)`: Ratel itself cannot go on, in this process or
    /// in any of the run's. Never returns.
    Abort = 3,
    /// `(length of text)`: lines for Ratel's own stderr.
    Log = 4,
    /// `(leaf, subleaf)`: leaves EAX, EBX, ECX and EDX as bytes.
    Cpuid = 5,
    /// Leaves the time-stamp counter and TSC_AUX as two words.
    Timestamp = 6,
    /// As [`Op::Syscall`], but no signal cuts it short.
    WholeSyscall = 7,
    /// `(length of text, length of path, offset)`: a line for stderr, which the host ends with that
    /// place in that file. The path follows the text.
    LogPlace = 8,
    /// As [`Op::Syscall`], for a call that was offered too. If the helper has made it, gives that
    /// result. A `close` is as [`Op::WholeSyscall`].
    OfferedSyscall = 9,

    /// `(start, size, PROT_*)`: page-table rights, in the enclave or the public window.
    Protect = 10,
    /// `(start, size, rights)`: EMODPR.
    Restrict = 11,
    /// `(start, size, page type)`: EMODT. A TCS is also mapped as the driver wants it.
    Retype = 12,
    /// `(start, size)`: EREMOVE of trimmed pages.
    Remove = 13,
    /// `(address)`: a new TCS is ready for use.
    AddTcs = 14,

    /// `(start, size, PROT_*, descriptor or -1, offset)`. With a descriptor, as [`Op::OpenView`],
    /// leaves the file's identity.
    MapPublic = 20,
    /// `(start, size)`
    UnmapPublic = 21,
    /// `(start, size, new start, new size)`
    MovePublic = 22,
    /// `(start, size, MS_*)`
    SyncPublic = 23,
    /// `(start, size, System V segment, SHM_RDONLY)`
    AttachPublic = 24,
    /// The six arguments of `futex`, on words in the public window. With a seventh of 1, the fourth
    /// is a timeout in nanoseconds. A signal cuts it short.
    PublicFutex = 25,
    /// `(start, size)`: MADV_REMOVE.
    PunchPublic = 26,
    /// `(start, size)`: leaves what `mincore` gives.
    ProbePublic = 27,

    /// `(descriptor, offset, size, PROT_*, shared)`: a handle that keeps a file open for a
    /// mapping. Leaves device, inode, whether it may be written, the path's length and the path.
    /// A shared one gets EBUSY if it could disagree with another process's mapping.
    OpenView = 30,
    /// `(handle, file offset, size)`: how many bytes it left, in whole pages.
    ReadView = 31,
    /// `(handle, file offset, size)`
    WriteView = 32,
    /// `(handle)`: to stable storage.
    SyncView = 33,
    /// `(handle)`
    CloseView = 34,
    /// `(handle, file offset, size)`: MADV_REMOVE.
    PunchView = 35,
    /// `(handle, file offset, size)`: leaves what `mincore` gives.
    ProbeView = 36,

    /// `(length of path, flags, mode, length of root)`: a descriptor above the program's limit. If
    /// the path starts with a root, the rest of it may lead through no link, and not out of that.
    /// An empty path gives a new file in memory.
    OpenHidden = 40,
    /// `(descriptor)`: ETXTBSY if `execve` would give that. Leaves what [`Op::OpenView`] does.
    CheckExecutable = 41,
    /// `(clock id)`: leaves three words that belong to one moment: the time-stamp counter, that
    /// clock's nanoseconds, and those of a clock that runs as fast and is never set.
    SampleClock = 42,
    /// `(offset, size)`: leaves those bytes of the image's catalog.
    ReadCatalog = 43,
    /// Leaves the quoting enclave's TARGETINFO.
    QuoteTarget = 44,
    /// Turns the REPORT in the service buffer into a quote, and gives its length.
    Quote = 45,
    /// `(descriptor, count)`: does that many of [`step`], up to the first that fails. No signal cuts
    /// it short.
    FileSteps = 46,
    /// `(length of path, length of its start that is the first working directory, denial)`: tells
    /// the user of one of [`denial`]. Gives 1 if there is such a file, or one would have been made.
    Denied = 47,
    /// `(length)`: sends a request to the image's key server. Leaves the reply, and gives its length.
    FetchKeys = 48,
    /// Leaves three words about the process's cgroups: the microseconds of CPU time that it may use
    /// in 100 ms, the bytes that it may use, and those in use. 0 stands for no limit.
    CgroupLimits = 49,

    /// `(signal, disposition, SA_NOCLDSTOP and SA_NOCLDWAIT)`
    SetDisposition = 50,
    /// Applies [`area::BLOCKED`], as every OCALL does first, and nothing else.
    SyncSignals = 51,
    /// `(to this thread alone)`: gives the kernel the `siginfo_t` in the service buffer.
    Raise = 52,
    /// The set of signals that the kernel holds for this thread.
    PendingSignals = 53,
    /// `(set, nanoseconds or -1)`: `sigtimedwait`. Leaves the `siginfo_t`.
    WaitSignal = 54,
    /// `(nanoseconds of CPU time between ticks, or 0)`
    SetProfileTimer = 55,

    /// `(clock, nanoseconds)`: until [`Op::Wake`], a signal or the time. Gives ETIMEDOUT, or the
    /// deadline on the monotonic clock for a relative timeout.
    Sleep = 60,
    /// `(thread index, count)`: wakes that thread, and `count` more, listed as `u16`s.
    Wake = 61,
    /// Lets another thread run, and have this TCS.
    Yield = 62,
    /// `(thread index)`: makes that thread leave its wait, or enter the primary handler.
    Interrupt = 63,
    /// `(thread index)`: a host thread that enters it after a [`Op::Wake`]. Gives its id, and
    /// leaves its area's address and size. That starts with the caller's [`area::BLOCKED`].
    Spawn = 64,
    /// Ends this host thread. Never returns.
    ExitThread = 65,
    /// Moves this thread to the process's first host thread, once that has nothing to run.
    BecomeLeader = 66,

    /// `(lend, count)`: a child process with a channel to this thread, which keeps only the `count`
    /// descriptors listed, as rising `i32`s, in the call buffer. Gives its id. It starts an enclave
    /// of its own: at once, or if `lend` is 1, after [`Op::EndLoan`]. Until then this thread uses
    /// the area whose address and size are left, and the child serves what [`Op::is_the_childs`].
    /// Gives EBUSY while other threads' channels take all the descriptors that the host has.
    Fork = 70,
    /// The thread goes back to its own area.
    EndLoan = 71,
    /// `(length)`: sends bytes over the channel, as one record.
    Send = 72,
    /// Leaves the next record, and gives its length.
    Receive = 73,
    /// `(kill)`: closes the channel. If `kill` is 1, the child is also killed and waited for.
    HangUp = 74,
    /// `(count)`: closes those of the listed descriptors that are marked close-on-exec, and puts -1
    /// in the place of the others. The list is as for [`Op::Fork`].
    CloseOnExec = 75,
    /// Does to timers and credentials what `execve` does.
    ForgetProgram = 76,
    /// `(descriptor, length of the arguments, length of the environment)`: what other processes are
    /// to see of the program. The strings are in the call buffer. The file is copied to the first
    /// number above the program's.
    ShowProgram = 77,

    /// `(length of path, directory, follows)`: leaves an encoded `Found`, and gives its length. An
    /// empty path stands for the descriptor.
    RealPath = 80,
    /// `(length, incident)`: an encoded `Incident`.
    Incident = 81,
    /// `(length, is for the receipts)`: appends a frame to those, or to the audit log.
    Evidence = 82,
    /// Leaves two words of nanoseconds: the time of day, and the process's CPU time.
    Times = 83,
    /// `(bytes)`: how much memory the program now uses in this process.
    Memory = 84,
    /// `(descriptor, is a pipe, one of stream, its arguments)`
    Stream = 85,

    /// `(one of [`crate::profile::note`], its argument)`
    Note = 90,
    /// `(length of path, offset in that file)`: leaves a [`crate::profile::Frame`]. With no path, the
    /// offset is an address.
    DescribeFrame = 91,
}

impl Op {
    pub fn from_number(number: u64) -> Option<Self> {
        Self::try_read_from_bytes(&number.to_ne_bytes()).ok()
    }

    /// Whether it concerns the process, rather than the address space or its threads. A `vfork`
    /// child has its own of the one, and borrows the other.
    pub fn is_the_childs(self) -> bool {
        use Op::*;
        matches!(self, Syscall | WholeSyscall | Exit | OpenHidden | CheckExecutable)
            || matches!(self, SetDisposition | SyncSignals | Raise | PendingSignals | WaitSignal)
            || matches!(
                self,
                CloseOnExec | ForgetProgram | FileSteps | RealPath | Incident | Stream
            )
    }
}
