//! System calls by number, which a signal can cut short without a race.

use super::{check, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{area, status};
use ratel_syscalls::{Call, host::Resolved};
use std::arch::global_asm;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread::JoinHandle;
use std::{io, mem, ptr};

#[repr(C)]
pub struct Outcome {
    pub result: i64,
    /// One of [`status`].
    pub status: u64,
}

impl Outcome {
    pub fn of(result: io::Result<u64>) -> Self {
        let errno = |error: io::Error| -i64::from(error.raw_os_error().unwrap_or(libc::EIO));
        Self { result: result.map_or_else(errno, |value| value as i64), status: status::DONE }
    }

    pub fn has_succeeded(&self) -> bool {
        self.status == status::DONE && self.result >= 0
    }

    pub fn leave_in(self, buffer: &OcallBuffer) {
        buffer.set(area::RESULT, self.result as u64);
        buffer.set(area::STATUS, self.status);
    }
}

impl From<u64> for Outcome {
    fn from(value: u64) -> Self {
        Self::of(Ok(value))
    }
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::of(Ok(0))
    }
}

// Handlers have SA_RESTART, so the kernel rewinds to the SYSCALL exactly those calls that it would
// restart. RCX tells such a call from one that has not begun.
global_asm!(
    "
    .globl ratel_host_call, ratel_host_call_checks, ratel_host_call_done, ratel_host_call_cut_short
    ratel_host_call:
        mov r11, rdi
        mov rax, rsi
        mov rdi, [rdx]
        mov rsi, [rdx + 8]
        mov r10, [rdx + 24]
        mov r8, [rdx + 32]
        mov r9, [rdx + 40]
        mov rdx, [rdx + 16]
        xor ecx, ecx
    ratel_host_call_checks:
        cmp qword ptr [r11], 0
        jne ratel_host_call_cut_short
        syscall
    ratel_host_call_done:
        mov edx, {DONE}
        ret
    ratel_host_call_cut_short:
        xor eax, eax
        mov edx, {NOT_BEGUN}
        jrcxz 2f
        mov edx, {RESTARTABLE}
    2:  ret
    ",
    DONE = const status::DONE,
    NOT_BEGUN = const status::NOT_BEGUN,
    RESTARTABLE = const status::RESTARTABLE,
);

unsafe extern "C" {
    fn ratel_host_call(work_pending: &AtomicU64, number: u64, args: &[u64; 6]) -> Outcome;
    static ratel_host_call_checks: u8;
    static ratel_host_call_done: u8;
    static ratel_host_call_cut_short: u8;
    static environ: *const *const libc::c_char;
}

/// For the signal handler: makes an interrupted call return, unless it is over.
pub(super) fn cut_short(rip: &mut i64) {
    let pending = &raw const ratel_host_call_checks as i64..&raw const ratel_host_call_done as i64;
    if pending.contains(rip) {
        *rip = &raw const ratel_host_call_cut_short as i64;
    }
}

/// Does not begin while `work_pending` is set. Without it, goes on until the call is over.
///
/// # Safety
/// The call must be one that may be made with these arguments.
pub(super) unsafe fn make(
    number: i64,
    args: [u64; 6],
    work_pending: Option<&AtomicU64>,
) -> Outcome {
    static NO_WORK: AtomicU64 = AtomicU64::new(0);
    loop {
        // SAFETY: the caller vouches for the call, and the stub follows the C convention.
        let outcome =
            unsafe { ratel_host_call(work_pending.unwrap_or(&NO_WORK), number as u64, &args) };
        if outcome.status == status::DONE || work_pending.is_some() {
            return outcome;
        }
    }
}

pub fn make_resolved(resolved: &Resolved, work_pending: Option<&AtomicU64>) -> Outcome {
    let call = resolved.call();
    // SAFETY: `resolve` admits only calls that leave the host's memory alone, with pointers into
    // the parameter buffer or into `resolved`.
    unsafe { make(call.number as i64, call.args, work_pending) }
}

/// Makes a transfer on a pipe or socket as if that had O_NONBLOCK. `None` for any other call.
pub fn make_without_waiting(resolved: &Resolved) -> Option<Outcome> {
    let Call { number, mut args } = resolved.call();
    let [fd, address, count, ..] = args;
    let piece = [address, count];
    let with_vector = |pieces, count| [fd, pieces, count, u64::MAX, 0, libc::RWF_NOWAIT as u64];
    let mut flag = |at: usize| {
        args[at] |= libc::MSG_DONTWAIT as u64;
        (number as i64, args)
    };
    let (number, args) = match number as i64 {
        libc::SYS_sendto | libc::SYS_recvfrom => flag(3),
        libc::SYS_sendmsg | libc::SYS_recvmsg => flag(2),
        // An empty vector would send no empty datagram.
        libc::SYS_read | libc::SYS_write if count == 0 => return None,
        libc::SYS_read => (libc::SYS_preadv2, with_vector(&raw const piece as u64, 1)),
        libc::SYS_write => (libc::SYS_pwritev2, with_vector(&raw const piece as u64, 1)),
        libc::SYS_readv => (libc::SYS_preadv2, with_vector(address, count)),
        libc::SYS_writev => (libc::SYS_pwritev2, with_vector(address, count)),
        _ => return None,
    };
    // SAFETY: this touches the memory that the resolved call would, and reads `piece`.
    Some(unsafe { make(number, args, None) })
}

/// Unlike RWF_NOWAIT, `vmsplice` does this on every kernel. `fd` must be for reading only, or that
/// would write.
fn splice_from_pipe(fd: RawFd, into: &mut [u8]) -> io::Result<usize> {
    let piece = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: the one piece is `into`, which Linux copies to.
    check(unsafe { libc::vmsplice(fd, &piece, 1, libc::SPLICE_F_NONBLOCK) } as i64)
        .map(|it| it as usize)
}

pub fn read_pipe_without_waiting(fd: BorrowedFd, into: &mut [u8]) -> io::Result<usize> {
    use rustix::fs::{OFlags, fcntl_getfl};
    use rustix::io::{Errno, ReadWriteFlags, preadv2};
    match preadv2(fd, &mut [io::IoSliceMut::new(into)], u64::MAX, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP) => {}
        outcome => return Ok(outcome?),
    }
    match fcntl_getfl(fd)? {
        flags if flags & OFlags::RWMODE == OFlags::RDONLY => splice_from_pipe(fd.as_raw_fd(), into),
        // Such an end is a writer too, so the pipe has not ended. If another reader comes first,
        // this waits after all.
        flags if !flags.contains(OFlags::NONBLOCK) && rustix::io::ioctl_fionread(fd)? == 0 => {
            Err(Errno::AGAIN.into())
        }
        _ => Ok(rustix::io::read(fd, into)?),
    }
}

pub fn accept(listener: BorrowedFd, work_pending: &AtomicU64) -> Result<OwnedFd, Outcome> {
    let args = [listener.as_raw_fd() as u64, 0, 0, libc::SOCK_CLOEXEC as u64, 0, 0];
    // SAFETY: the call is given no pointers.
    let outcome = unsafe { make(libc::SYS_accept4, args, Some(work_pending)) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    outcome
        .has_succeeded()
        .then(|| unsafe { OwnedFd::from_raw_fd(outcome.result as RawFd) })
        .ok_or(outcome)
}

/// `openat`, but ELOOP at any link.
pub fn open_without_links(
    directory: RawFd,
    path: &[u8],
    [flags, mode]: [u32; 2],
    work_pending: Option<&AtomicU64>,
) -> Outcome {
    // Unlike `openat`, `openat2` refuses what has no meaning.
    const KNOWN: i32 = 0o37777703;
    const WITH_PATH: i32 = libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW | libc::O_CLOEXEC;
    const CREATING: i32 = libc::O_CREAT | libc::O_TMPFILE & !libc::O_DIRECTORY;
    let flags = flags as i32 & if flags as i32 & libc::O_PATH == 0 { KNOWN } else { WITH_PATH };
    let mode = if flags & CREATING == 0 { 0 } else { mode.into() };
    let (how, path) = ([flags as u64, mode, libc::RESOLVE_NO_SYMLINKS], [path, b"\0"].concat());
    let args = [directory as u64, path.as_ptr() as u64, &raw const how as u64, 24, 0, 0];
    // SAFETY: Linux only reads the path and `how`, which outlive the call.
    unsafe { make(libc::SYS_openat2, args, work_pending) }
}

/// Gives the events that have come: none if the time is up.
pub fn poll(
    fd: RawFd,
    events: i16,
    limit: Option<i64>,
    work_pending: Option<&AtomicU64>,
) -> Outcome {
    let (mut polled, mut limit) = (libc::pollfd { fd, events, revents: 0 }, limit.map(timespec));
    let limit = limit.as_mut().map_or(ptr::null_mut(), ptr::from_mut) as u64;
    // SAFETY: the pointers are null or to locals of the right size.
    let outcome =
        unsafe { make(libc::SYS_ppoll, [&raw mut polled as u64, 1, limit, 0, 0, 0], work_pending) };
    if outcome.has_succeeded() {
        Outcome { result: polled.revents.into(), ..outcome }
    } else {
        outcome
    }
}

pub(super) fn timespec(nanoseconds: i64) -> libc::timespec {
    libc::timespec { tv_sec: nanoseconds / 1_000_000_000, tv_nsec: nanoseconds % 1_000_000_000 }
}

fn futex(
    word: &AtomicU32,
    operation: i32,
    value: u64,
    deadline: Option<i64>,
    work_pending: Option<&AtomicU64>,
) -> Outcome {
    let deadline = deadline.map(timespec);
    let deadline = deadline.as_ref().map_or(ptr::null(), ptr::from_ref) as u64;
    let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as u64;
    let args = [word.as_ptr() as u64, operation, value, deadline, 0, u32::MAX.into()];
    // SAFETY: waiting and waking only read the word and the deadline, which outlive the call.
    unsafe { make(libc::SYS_futex, args, work_pending) }
}

/// Sleeps while `event` is 0.
pub fn sleep(
    event: &AtomicU32,
    deadline: Option<i64>,
    realtime: bool,
    work_pending: &AtomicU64,
) -> Outcome {
    let clock = if realtime { libc::FUTEX_CLOCK_REALTIME } else { 0 };
    futex(event, libc::FUTEX_WAIT_BITSET | clock, 0, deadline, Some(work_pending))
}

pub fn sleep_through_signals(event: &AtomicU32) {
    futex(event, libc::FUTEX_WAIT, 0, None, None);
}

pub fn wake(event: &AtomicU32) {
    futex(event, libc::FUTEX_WAKE, 1, None, None);
}

/// The kernel's id of a thread, without waiting for it to run: its CPU clock is named after it.
pub fn id_of<T>(thread: &JoinHandle<T>) -> i32 {
    let mut clock = 0;
    // SAFETY: the handle keeps the thread's record alive, and `clock` is writable.
    unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) };
    !(clock >> 3)
}

/// Whether the kernel still counts this thread as one of the process's.
pub fn is_thread(tid: i32) -> bool {
    is_thread_of(std::process::id() as i32, tid)
}

pub fn is_thread_of(pid: i32, tid: i32) -> bool {
    // SAFETY: signal 0 is not sent.
    let outcome = check(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, 0) });
    outcome.map_or_else(|error| error.raw_os_error() == Some(libc::EPERM), |_| true)
}

/// For looking at one of the enclave's descriptors, which is not negative.
pub fn examine<T>(fd: RawFd, look: impl FnOnce(BorrowedFd) -> T) -> T {
    // SAFETY: no value in Ratel owns it. If it is closed meanwhile, the look fails or is outdated.
    look(unsafe { BorrowedFd::borrow_raw(fd) })
}

pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: F_GETFD takes no pointer and changes nothing.
    unsafe { libc::fcntl(fd, libc::F_GETFD) != -1 }
}

pub fn fstat(fd: RawFd) -> io::Result<[u64; 18]> {
    let mut words = [0; size_of::<libc::stat>() / 8];
    // SAFETY: Linux writes one `struct stat`.
    check(unsafe { libc::syscall(libc::SYS_fstat, fd, words.as_mut_ptr()) }).map(|_| words)
}

/// A file's device and inode, and whether it is open for writing.
pub fn identify(fd: RawFd) -> io::Result<(u64, u64, bool)> {
    // SAFETY: zeros are a valid `stat`, and neither call changes the descriptor.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        check(libc::fstat(fd, &mut status))?;
        let mode = check(libc::fcntl(fd, libc::F_GETFL))? as i32 & libc::O_ACCMODE;
        Ok((status.st_dev, status.st_ino, mode == libc::O_RDWR))
    }
}

/// Every entry, even one without `=`, which `std::env` leaves out.
pub fn environment() -> Vec<Vec<u8>> {
    // SAFETY: `environ` ends in a null pointer, and Ratel never changes it.
    let entries = (0..).map(|index| unsafe { *environ.add(index) });
    // SAFETY: each entry is a C string.
    let copy = |entry| unsafe { CStr::from_ptr(entry) }.to_bytes().to_vec();
    entries.take_while(|entry| !entry.is_null()).map(copy).collect()
}

/// The time-stamp counter and TSC_AUX.
pub fn timestamp() -> [u64; 2] {
    let mut aux = 0;
    // SAFETY: every CPU with SGX or XSAVE has RDTSCP, and `aux` is writable.
    [unsafe { std::arch::x86_64::__rdtscp(&mut aux) }, aux.into()]
}

pub fn exit(status: u8) -> ! {
    // SAFETY: this ends the process at once, without the handlers that other threads could race.
    unsafe { libc::_exit(status.into()) }
}
