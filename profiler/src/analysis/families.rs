//! Calls that are alike for a report.

pub const READS: [&str; 8] =
    ["read", "readv", "pread64", "preadv", "preadv2", "recvfrom", "recvmsg", "getdents64"];
pub const WRITES: [&str; 7] =
    ["write", "writev", "pwrite64", "pwritev", "pwritev2", "sendto", "sendmsg"];
/// Their target is the file that they write to.
pub const COPIES: [&str; 2] = ["sendfile", "copy_file_range"];
pub const SYNCS: [&str; 3] = ["fsync", "fdatasync", "msync"];
pub const CLONES: [&str; 4] = ["clone", "clone3", "fork", "vfork"];
pub const EXECS: [&str; 2] = ["execve", "execveat"];

/// The OCALLs that do nothing but wait.
const WAITING: &str = "Sleep AwaitUnlock WaitSignal PublicFutex PublicFutexes wait4 waitid poll ppoll select \
    pselect6 epoll_wait epoll_pwait epoll_pwait2 nanosleep clock_nanosleep accept accept4 pause rt_sigsuspend";
/// The program's calls that may wait for another process, whatever they work on.
const MAY_WAIT: &str = "futex futex_wait futex_waitv flock fcntl semop semtimedop msgrcv msgsnd mq_timedreceive \
    mq_timedsend io_getevents connect wait4 waitid";

pub fn only_waits(ocall: &str) -> bool {
    WAITING.split(' ').any(|it| it == ocall)
}

pub fn may_wait(call: &str) -> bool {
    MAY_WAIT.split(' ').any(|it| it == call)
}

/// As opposed to a system call.
pub fn is_service(ocall: &str) -> bool {
    ocall.starts_with(char::is_uppercase)
}
