//! How the host enters the enclave, and how the enclave asks the host for things.
//!
//! Each thread has one area of host memory, laid out as in [`area`]. An OCALL is an [`Op`] and
//! its arguments there; data travels as offsets into that area, never as addresses. Signed images
//! outlive releases, so a number here is never reused or given a new meaning.

pub mod batch;
mod requests;
mod words;

pub use requests::*;
pub use words::{Ocall, Words};

use zerocopy::TryFromBytes;

/// The newest version of this interface. The host passes it in R8 at [`entry::START`].
pub const INTERFACE_VERSION: u64 = 2;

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
    /// is the length of the start message, which is in the call buffer. R8 is the interface's
    /// version, and R9 is 1 if the host would keep the enclave for another child.
    pub const START: u64 = u64::MAX;

    /// Look at the mailbox and at pending signals.
    pub const HINT_SIGNAL: u64 = 0;
    /// The interrupted instruction faulted.
    pub const HINT_FAULT: u64 = 1;
    /// Another thread is waiting for a TCS.
    pub const HINT_YIELD: u64 = 2;
    /// RSI beside a hint. Under AEX-Notify, an entry without this is taken for an ERESUME.
    pub const WITH_HINT: u64 = 1;
}

/// RDI at EEXIT.
pub mod exit {
    /// The thread is parked, with a request in its area. The TCS is free. RSI is 0 or [`WIPED`].
    pub const OCALL: u64 = 1;
    /// The request is the process's last, and the enclave can be started again.
    pub const WIPED: u64 = 1;
    /// The primary handler is done, so ERESUME; or the start is, so enter thread 0. RSI is 0, or a
    /// page that could not be accepted, whose entry in the page tables the host is to drop.
    /// After the start, it counts the pages that are left from an earlier process.
    pub const HANDLED: u64 = 2;
    /// The enclave was in no state to take this entry, and ignored it.
    pub const REFUSED: u64 = 3;
    /// The enclave has stopped where it could make no OCALL. RSI is the runtime's pc or 0.
    pub const STOPPED: u64 = 4;
    /// The pages are not those that were signed.
    pub const ALTERED: u64 = 5;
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
    /// Ticks of the profiler's timer that have found the thread inside, and that no sample has
    /// used.
    pub const TICKS: u64 = 0xc8;
    /// For the profiler: a [`crate::profile::Cause`].
    /// And how many pages the process has accepted so far.
    pub const CAUSE: u64 = 0xd0;
    pub const PAGES_ACCEPTED: u64 = 0xd8;
    /// How many bytes the host has seen the latest request move.
    pub const COPIED: u64 = 0xe0;
    /// The enclave may put [`super::batch::WANTED`] here for a call. The host may then replace that
    /// with the length of a read-ahead.
    pub const READ_AHEAD: u64 = 0xe8;
    /// 1 while a timer runs that is going to empty the queue, even if this thread only computes.
    pub const MAY_QUEUE: u64 = 0xf0;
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
    /// Stands for the number of a system call in an offer of steps, whose arguments follow. If no
    /// helper has done them, an [`super::OfferedSyscall`] with it gives EAGAIN.
    pub const OFFER: u64 = u64::MAX;
    /// Moving more than this to another core's cache costs more than an exit.
    pub const LARGEST_OFFER: u64 = 32 << 10;

    /// Zeros stand for what lies past the end.
    pub const READ: u64 = 1;
    pub const WRITE: u64 = 2;
    pub const TRUNCATE: u64 = 3;
    /// These wait for a lock of the process's. Only the images that write format 1 take one.
    pub const LOCK_SHARED: u64 = 4;
    pub const LOCK_EXCLUSIVE: u64 = 5;
    pub const UNLOCK: u64 = 6;
    pub const ALLOCATE: u64 = 7;
    pub const PUNCH: u64 = 8;
    pub const FLUSH: u64 = 9;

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
    /// A record of [`super::Op::AskProcess`] is waiting.
    pub const MEMORY: i32 = 3;
    /// All threads are to stop for the debugger.
    pub const STOP: i32 = 4;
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

/// What [`Op::Stream`] can do with a pipe or socket. Only those that say so wait.
pub mod stream {
    /// `(length)`: leaves up to so many bytes without taking them, and gives their number.
    pub const PEEK: u64 = 0;
    /// `(length)`: discards bytes that were peeked at.
    pub const TAKE: u64 = 1;
    /// `(length, size of a record, MSG_*)`: sends as many whole records as fit, and gives their bytes.
    pub const SEND: u64 = 2;
    /// `(to send, whether a part of a record has come)`: waits. It gives EAGAIN if the descriptor
    /// would not wait, or no longer. A signal cuts it short.
    pub const AWAIT: u64 = 3;
    /// `(length, milliseconds)`: waits for just so many bytes, and takes them. Unless the time is 0,
    /// it gives EAGAIN if none has come by then.
    pub const RECEIVE: u64 = 4;
    /// `(length, MSG_*)`: writes up to so many zeros, and gives their number.
    pub const FILL: u64 = 5;
    /// `(length, MSG_*)`: reads up to so many bytes, and gives only their number.
    pub const DRAIN: u64 = 6;
    /// `(length, SOCK_*)`: as `accept4`, but it passes over connections that have not sent so many
    /// bytes yet. A signal cuts it short.
    pub const ACCEPT: u64 = 7;
    /// `(length)`: sends a last record, for which it makes room if it must.
    pub const SEND_LAST: u64 = 8;
}

/// The argument of [`Op::KeyServerEvent`].
pub mod key_server {
    /// The first four say that the server has failed, and how long the enclave would try. The host
    /// turns to the next address, and gives an error when it is time to give up.
    pub const TRY_LATER: u64 = 0;
    pub const TRY_EACH: u64 = 1;
    pub const TRY_BRIEFLY: u64 = 2;
    pub const TRY_FOR_EVER: u64 = 3;
    pub const IS_BACK: u64 = 4;
    pub const HANG_UP: u64 = 5;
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

impl Op {
    pub fn from_number(number: u64) -> Option<Self> {
        Self::try_read_from_bytes(&number.to_ne_bytes()).ok()
    }

    /// Whether it concerns the process, rather than the address space or its threads. A `vfork`
    /// child has its own of the one, and borrows the other.
    pub fn is_the_childs(self) -> bool {
        use Op::*;
        matches!(self, Syscall | WholeSyscall | Exit | OpenHidden | CheckExecutable)
            || matches!(self, StatWithoutLinks | OpenCore | WriteCore)
            || matches!(self, SetDisposition | SyncSignals | Raise | PendingSignals | WaitSignal)
            || matches!(
                self,
                CloseOnExec | ForgetProgram | FileSteps | RealPath | Incident | Stream
            )
    }
}
