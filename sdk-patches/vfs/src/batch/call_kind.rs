//! What a call can mean for the sockets that it does not name.
//!
//! A program that has learnt of another process's send expects to read those bytes. So any call that
//! could tell it of one ends all that has been read ahead.

use crate::Caller;
use linux_raw_sys::general::*;
use ratel_syscalls::Call;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// It names no descriptor, and concerns only this process.
    Internal,
    /// It tells the program nothing of other processes.
    Quiet,
    /// Quiet if it reads a file, or another TCP connection: nothing keeps those in order.
    Reads,
    /// Quiet but in the thread that waits for events.
    Sleeps,
    /// Afterwards a store to memory may be an effect that the world can see.
    MaySharePages,
    Other,
}

impl CallKind {
    #[inline]
    pub fn of(cx: &Caller, call: &Call) -> Self {
        let [first, second, _, flags, ..] = call.args;
        match call.number as u32 {
            __NR_mmap if flags as u32 & MAP_SHARED != 0 => Self::MaySharePages,
            __NR_mprotect if cx.host.is_public(first) => Self::MaySharePages,
            __NR_shmat => Self::MaySharePages,

            __NR_mmap if flags as u32 & MAP_ANONYMOUS != 0 => Self::Internal,
            __NR_futex if second as u32 & FUTEX_PRIVATE_FLAG != 0 => Self::Internal,
            __NR_mprotect | __NR_munmap | __NR_mremap | __NR_brk | __NR_madvise => Self::Internal,
            __NR_rt_sigprocmask | __NR_rt_sigaction | __NR_sigaltstack => Self::Internal,
            __NR_getpid | __NR_gettid | __NR_getrandom | __NR_sched_yield => Self::Internal,
            __NR_clock_gettime | __NR_gettimeofday | __NR_time | __NR_getrusage => Self::Internal,

            __NR_epoll_wait | __NR_epoll_pwait | __NR_epoll_pwait2 | __NR_epoll_ctl => Self::Quiet,
            __NR_open | __NR_openat | __NR_close | __NR_lseek | __NR_pread64 => Self::Quiet,
            __NR_stat | __NR_fstat | __NR_lstat | __NR_newfstatat | __NR_statx => Self::Quiet,
            __NR_write | __NR_writev | __NR_pwrite64 | __NR_sendfile => Self::Quiet,
            __NR_sendto | __NR_sendmsg | __NR_accept | __NR_accept4 | __NR_shutdown => Self::Quiet,
            __NR_getsockname | __NR_getpeername | __NR_setsockopt | __NR_getsockopt => Self::Quiet,

            __NR_read | __NR_readv | __NR_recvfrom | __NR_recvmsg => Self::Reads,
            __NR_nanosleep | __NR_clock_nanosleep => Self::Sleeps,
            _ => Self::Other,
        }
    }

    pub fn may_bring_news(self) -> bool {
        !matches!(self, Self::Internal | Self::Quiet)
    }
}
