//! Every OCALL, with its arguments and the rule for its result.
//!
//! A text, a path or other bytes that a request gives the length of are at the start of the service
//! buffer. That is also where the host "leaves" things. A result is 0 unless an entry says what the
//! host "gives", or it is a negative errno.

use super::words::{Ocall, Word, Words, ocalls};
use super::{MAX_QUOTE_SIZE, TARGET_SIZE, area};
use crate::profile::{Frame, Target};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PAGE_SIZE: u64 = 4096;

/// A lock's word has room for only so large an id (FUTEX_TID_MASK).
pub const LARGEST_ID: u64 = 0x3fff_ffff;

/// The address and size of a thread's area.
pub type Extent = [u64; 2];

/// What identifies a file of the host's. Its path follows in the service buffer.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FileInfo {
    pub device: u64,
    pub inode: u64,
    pub is_writable: u64,
    pub path_length: u64,
}

/// Where a record of the coordinator's goes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyHeader {
    pub member: u64,
    pub length: u32,
    pub thread: u16,
    /// 1 for the thread that gives pages up.
    pub is_service: u16,
}

ocalls! {
    /// A system call, marshalled in the call buffer.
    1 Syscall { number: u64, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64 };
    /// The report is in the call buffer. Never returns.
    2 Exit { wait_status: u64, report_length: usize };
    /// Ratel itself cannot go on, in this process or in any of the run's. Never returns.
    3 Abort { status: u8, length: usize, ends_run: bool };
    /// Lines for Ratel's own stderr.
    4 Log { length: usize };
    /// Leaves EAX, EBX, ECX and EDX.
    5 Cpuid { leaf: u32, subleaf: u32 } -> [u32; 4];
    /// Leaves the time-stamp counter and TSC_AUX.
    6 Timestamp {} -> [u64; 2];
    /// As [`Syscall`], but no signal cuts it short.
    7 WholeSyscall { number: u64, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64 };
    /// A line for stderr, which the host ends with that offset in that file. The path follows the
    /// text.
    8 LogPlace { text_length: usize, path_length: usize, offset: u64 };
    /// As [`Syscall`], for a call that was offered to a helper too. If the helper has made it,
    /// gives that result. A `close` is as [`WholeSyscall`].
    9 OfferedSyscall { number: u64, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64 };

    /// Page-table rights, in the enclave or the public window.
    10 Protect { start: u64, size: u64, prot: u64 };
    /// EMODPR.
    11 Restrict { start: u64, size: u64, rights: u64 };
    /// EMODT. A TCS is also mapped as the driver wants it.
    12 Retype { start: u64, size: u64, page_type: u64 };
    /// EREMOVE of trimmed pages.
    13 Remove { start: u64, size: u64 };
    /// A new TCS is ready for use.
    14 AddTcs { address: u64 };

    /// `fd` is -1 for anonymous memory, and then nothing is left.
    20 MapPublic { start: u64, size: u64, prot: u64, fd: i32, offset: u64 } -> FileInfo;
    21 UnmapPublic { start: u64, size: u64 };
    22 MovePublic { start: u64, size: u64, new_start: u64, new_size: u64 };
    /// `msync`.
    23 SyncPublic { start: u64, size: u64, flags: u32 };
    /// `shmat`. `flags` is SHM_RDONLY or 0.
    24 AttachPublic { start: u64, size: u64, segment: u64, flags: u64 };
    /// `futex`, on words in the public window. If `is_timed`, `fourth` is a timeout in nanoseconds.
    /// A signal cuts it short.
    25 PublicFutex {
        address: u64, operation: u32, value: u32, fourth: u64, other: u64, last: u32, is_timed: bool
    }, where |_, count| count <= i32::MAX as u64 => "the result of a futex call";
    /// `futex_waitv` on that many words of the public window, listed as Linux wants them. `clock` is
    /// one of [`super::timeout`], but not the relative one. A signal cuts it short.
    29 PublicFutexes { count: usize, clock: u64, nanoseconds: i64 },
        where |request, position| position < request.count as u64 => "the result of a futex call";
    /// MADV_REMOVE.
    26 PunchPublic { start: u64, size: u64 };
    /// MADV_DONTNEED, for a private mapping.
    28 DiscardPublic { start: u64, size: u64 };
    /// Leaves what `mincore` gives.
    27 ProbePublic { start: u64, size: u64 };

    /// Gives a view: a handle that keeps a file open for a mapping. A shared one gets EBUSY if it
    /// could disagree with another process's mapping.
    30 OpenView { fd: i32, offset: u64, size: u64, prot: u64, is_shared: bool } -> FileInfo;
    /// Gives how many bytes it left, in whole pages.
    31 ReadView { view: u64, offset: u64, size: u64 },
        where |request, filled| filled <= request.size && filled.is_multiple_of(PAGE_SIZE)
        => "the length of a mapped file's pages";
    32 WriteView { view: u64, offset: u64, size: u64 };
    /// Writes the view to stable storage.
    33 SyncView { view: u64 };
    34 CloseView { view: u64 };
    /// MADV_REMOVE.
    35 PunchView { view: u64, offset: u64, size: u64 };
    /// Leaves what `mincore` gives.
    36 ProbeView { view: u64, offset: u64, size: u64 };

    /// Gives a descriptor above the program's limit. If the path starts with a root, the rest of it
    /// may lead through no link, and not out of that. An empty path gives a new file in memory.
    40 OpenHidden { path_length: usize, flags: u32, mode: u32, root_length: usize },
        where |_, fd| fd <= i32::MAX as u64 => "a hidden descriptor out of range";
    /// ETXTBSY if `execve` would give that.
    41 CheckExecutable { fd: i32 } -> FileInfo;
    /// Leaves three words that belong to one moment: the time-stamp counter, that clock's
    /// nanoseconds, and those of a clock that runs as fast and is never set.
    42 SampleClock { clock: u32 } -> [u64; 3];
    /// Leaves those bytes of the image's catalog.
    43 ReadCatalog { offset: u64, size: usize };
    /// Leaves the quoting enclave's TARGETINFO.
    44 QuoteTarget {} -> [u8; TARGET_SIZE];
    /// Turns the REPORT in the service buffer into a quote, and gives its length.
    45 Quote {}, where |_, length| length <= MAX_QUOTE_SIZE as u64
        => "a quote past the largest size";
    /// Does that many of [`super::step`], up to the first that fails. No signal cuts it short.
    46 FileSteps { fd: i32, count: usize };
    /// Tells the user of one of [`super::denial`]. `home_length` bytes of the path are the first
    /// working directory. Gives 1 if there is such a file, or one would have been made.
    47 Denied { path_length: usize, home_length: usize, denial: u64 };
    /// Sends a request in version 1 of the exchange to the image's key server. Leaves the reply, and gives its length.
    48 FetchKeys { length: usize },
        where |_, length| length <= area::SERVICE_SIZE => "the length of the key server's reply";
    /// Leaves three words about the process's cgroups: the microseconds of CPU time that it may use
    /// in 100 ms, the bytes that it may use, and those in use. 0 stands for no limit.
    49 CgroupLimits {} -> [u64; 3];

    /// One of [`super::disposition`]. `flags` holds SA_NOCLDSTOP and SA_NOCLDWAIT.
    50 SetDisposition { signal: i32, disposition: u64, flags: u64 };
    /// Applies [`area::BLOCKED`], as every OCALL does first, and nothing else.
    51 SyncSignals {};
    /// Gives the kernel the `siginfo_t` in the service buffer.
    52 Raise { to_this_thread: bool };
    /// Gives the set of signals that the kernel holds for this thread. Any word is a set.
    53 PendingSignals {};
    /// `sigtimedwait`, with -1 for no timeout. Leaves the `siginfo_t`.
    54 WaitSignal { set: u64, nanoseconds: i64 };
    /// The CPU time between ticks, or 0 for none.
    55 SetProfileTimer { nanoseconds: i64 };

    /// Lasts until [`Wake`], a signal or the time on one of [`super::timeout`]. Gives ETIMEDOUT, or
    /// the deadline on the monotonic clock for a relative timeout.
    60 Sleep { clock: u64, nanoseconds: i64 };
    /// Wakes the thread with that index, and `others` more, listed as `u16`s.
    61 Wake { thread: usize, others: usize };
    /// Lets another thread run, and have this TCS.
    62 Yield {};
    /// Makes the thread with that index leave its wait, or enter the primary handler.
    63 Interrupt { thread: usize };
    /// Starts a host thread that enters the thread with that index after a [`Wake`]. Gives its id.
    /// Its area starts with the caller's [`area::BLOCKED`].
    64 Spawn { thread: usize } -> Extent,
        where |_, id| (1..=LARGEST_ID).contains(&id) => "a process or thread id out of range";
    /// Ends this host thread. Never returns.
    65 ExitThread {};
    /// Moves this thread to the process's first host thread, once that has nothing to run.
    66 BecomeLeader {};
    /// Lasts until an [`Unlocked`] for that lock, which may have come already, or gives ETIMEDOUT.
    67 AwaitUnlock { lock: u64, nanoseconds: u64 };
    /// Ends one [`AwaitUnlock`].
    68 Unlocked { lock: u64 };

    /// Makes a child process with a channel to this thread, and gives its id. The child keeps only
    /// the `count` descriptors listed, as rising `i32`s, in the call buffer. It starts an enclave
    /// of its own: at once, or with `is_vfork` after [`EndVfork`]. Until then this thread uses the
    /// area that is left, and the child serves what [`Op::is_the_childs`]. Gives EBUSY while other
    /// threads' channels take all the descriptors that the host has.
    /// Unless `member` is 0, the child is connected to the coordinator under that id.
    /// `changes` has the bits in which the flags of `clone` differ from those for `fork`: any of the
    /// signal's, and any of [`Fork::FLAGS`].
    70 Fork { is_vfork: bool, count: usize, member: u64, changes: u32 } -> Extent;
    /// The thread goes back to its own area.
    71 EndVfork {};
    /// Sends bytes over the channel, as one record.
    72 Send { length: usize };
    /// Leaves the next record, and gives its length.
    73 Receive {};
    /// Closes the channel. With `kills_child`, the child is also killed and waited for.
    74 HangUp { kills_child: bool };
    /// Closes those of the listed descriptors that are marked close-on-exec, and puts -1 in the
    /// place of the others. The list is as for [`Fork`].
    75 CloseOnExec { count: usize };
    /// Does to timers and credentials what `execve` does.
    76 ForgetProgram {};
    /// What other processes are to see of the program. The strings are in the call buffer. The file
    /// is copied to the first number above the program's.
    77 ShowProgram { fd: i32, arguments_length: usize, environment_length: usize };
    /// Passes a record to another process of the run, with [`super::tick::MEMORY`]. Leaves the
    /// answer, and gives its length. Gives EPERM unless this process may trace that one, EXDEV if
    /// that is not the run's, EAGAIN while another record is under way, and ETIMEDOUT.
    78 AskProcess { pid: i32, length: usize },
        where |_, length| length <= area::SERVICE_SIZE => "the length of another process's answer";
    /// Answers the record that waits for this process. With a length of 0 it leaves that record
    /// instead, and gives its length.
    79 AnswerProcess { length: usize },
        where |_, length| length <= area::SERVICE_SIZE => "the length of another process's record";

    /// Leaves an encoded `Found`, and gives its length. An empty path stands for the descriptor.
    80 RealPath { path_length: usize, directory: i32, follows: bool },
        where |_, length| length <= area::SERVICE_SIZE => "a malformed path";
    /// Tells of an encoded `Incident`, as one of [`super::incident`].
    81 Incident { length: usize, kind: u64 };
    /// Appends a frame to the receipts, or to the audit log.
    82 Evidence { length: usize, is_for_receipts: bool };
    /// Leaves the time of day and the process's CPU time, in nanoseconds.
    83 Times {} -> [u64; 2];
    /// How much memory the program now uses in this process.
    84 Memory { bytes: u64 };
    /// One of [`super::stream`], which says what its arguments are.
    85 Stream { fd: i32, is_pipe: bool, action: u64, first: u64, second: u64, third: u64 };
    /// Leaves what `lstat` gives. ELOOP if there is a link on the way to the last name.
    86 StatWithoutLinks { path_length: usize } -> [u64; 18];

    /// One of [`crate::profile::note`].
    90 Note { note: u64, argument: u64 };
    /// With no path, the offset is an address.
    91 DescribeFrame { path_length: usize, offset: u64 } -> Frame;
    /// Names what a call works on, for a profile. `kind` is one of [`crate::profile::target`], `flags`
    /// are the open file's, and `fd` is -1 if the bytes say all.
    99 DescribeTarget { fd: i32, kind: u64, flags: u32, length: usize } -> Target;

    /// Sends bytes to the key server, over a new connection if it `connects`. Leaves the body of the
    /// next frame, and gives its length. Unless it `waits`, that is 0 if none has come, and
    /// a new connection gets only a moment.
    92 AskKeyServer { length: usize, connects: bool, waits: bool },
        where |_, length| length <= u16::MAX.into() => "the length of the key server's reply";
    /// One of [`super::key_server`]. The bytes say what was wrong with the server's reply, if any came.
    93 KeyServerEvent { event: u64, length: usize };
    /// Leaves the name of the replica that this run is to be, and gives its length.
    94 Replica {}, where |_, length| length <= 4096 => "the length of a replica's name";

    /// As [`Fork`], for a process that the program cannot wait for and that keeps only the `count`
    /// hidden descriptors listed, as `i32`s. This process is connected to it as `member`.
    100 StartCoordinator { member: u64, count: usize };
    /// Sends a record to the coordinator. It gets those of all members in the order of their sending.
    101 SendRequest { length: usize };
    /// Leaves the coordinator's next record for this thread, and gives its length. It waits as
    /// [`Sleep`] does, for a time that is not relative, and may give EAGAIN at any moment.
    102 ReceiveReply { is_service: bool, is_interruptible: bool, clock: u64, nanoseconds: i64 },
        where |_, length| length <= area::SERVICE_SIZE => "the length of a reply";
    /// In the coordinator: sends records, each after its [`ReplyHeader`]. With `receives`, it then
    /// leaves a member's id and its next record, or the id alone once that member has hung up, and
    /// gives their length.
    103 ServeRequests { length: usize, receives: bool },
        where |request, length| length <= area::SERVICE_SIZE && (length >= 8 || !request.receives)
            => "the length of a request";

    /// Sends the debugger a `Reply` about one stop of a thread, unless the length is 0. Leaves its
    /// next `Request` for that stop, and gives the length. It may give EAGAIN at any moment.
    110 AskDebugger { stop: u64, length: usize },
        where |_, length| length <= area::SERVICE_SIZE => "the length of a debugger's request";
    /// Fails unless the host wants this process's core. With signal 0, there are only denied paths.
    111 OpenCore { signal: u32, tid: i32, is_sealed: bool };
    /// The next part of [the core](crate::core_dump). A length of 0 ends it.
    112 WriteCore { length: usize };
}

impl Fork {
    /// The flags that take a child out of its parent's namespaces or family: `CLONE_NEWNS`,
    /// `CLONE_NEWCGROUP` to `CLONE_NEWNET`, and `CLONE_PARENT`.
    pub const LEAVING: u32 = 0x2_0000 | 0x7e00_0000 | 0x8000;
    /// Those, with `CLONE_FS`, `CLONE_SYSVSEM` and `CLONE_IO`.
    pub const FLAGS: u32 = Self::LEAVING | 0x200 | 0x4_0000 | 0x8000_0000;
}

impl MapPublic {
    /// In `prot`, for a mapping that no other process is to share.
    pub const PRIVATE: u64 = 1 << 32;
}
