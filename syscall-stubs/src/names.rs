//! The names under which the trace shows commands and flags.

use core::fmt::{self, Write};
use linux_raw_sys::{general, net, prctl};

type List = &'static [(u32, &'static str)];

/// The bits under `mask` are one of `values`; the others are `flags`.
pub struct Names {
    pub mask: u32,
    pub values: List,
    pub flags: List,
}

macro_rules! list {
    ($module:ident: $($name:ident)*) => { &[$(($module::$name, stringify!($name))),*] };
}

pub const fn values(values: List) -> Names {
    Names { mask: u32::MAX, values, flags: &[] }
}

const fn flags(flags: List) -> Names {
    Names { mask: 0, values: &[], flags }
}

impl Names {
    pub fn write(&self, out: &mut impl Write, number: u32) -> fmt::Result {
        let mut rest = number;
        let mut separator = "";
        let value = self.values.iter().find(|(value, _)| *value == number & self.mask);
        if let Some((_, name)) = value {
            out.write_str(name)?;
            (rest, separator) = (number & !self.mask, "|");
        }
        for (flag, name) in self.flags {
            if rest & flag == *flag {
                write!(out, "{separator}{name}")?;
                (rest, separator) = (rest & !flag, "|");
            }
        }
        match rest {
            0 if !separator.is_empty() => Ok(()),
            0..100 if self.flags.is_empty() => write!(out, "{rest}"),
            0 => out.write_str("0"),
            _ => write!(out, "{separator}{rest:#x}"),
        }
    }
}

pub const FD_FLAGS: Names = flags(
    list!(general: O_TMPFILE O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC O_DSYNC
    O_DIRECT O_LARGEFILE O_DIRECTORY O_NOFOLLOW O_NOATIME O_CLOEXEC O_PATH),
);
pub const OPEN: Names = Names {
    mask: general::O_ACCMODE,
    values: list!(general: O_RDONLY O_WRONLY O_RDWR),
    ..FD_FLAGS
};
pub const AT: Names = flags(list!(general: AT_SYMLINK_NOFOLLOW AT_REMOVEDIR AT_SYMLINK_FOLLOW
    AT_NO_AUTOMOUNT AT_EMPTY_PATH));
pub const ACCESS_AT: Names = flags(list!(general: AT_SYMLINK_NOFOLLOW AT_EACCESS AT_EMPTY_PATH));
pub const ACCESS: Names =
    Names { mask: 7, values: list!(general: F_OK), flags: list!(general: R_OK W_OK X_OK) };
pub const SEEK: Names = values(list!(general: SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE));
pub const LOCK: Names = flags(list!(general: LOCK_SH LOCK_EX LOCK_NB LOCK_UN));

pub const PROT: Names = Names {
    mask: 7,
    values: list!(general: PROT_NONE),
    flags: list!(general: PROT_READ PROT_WRITE PROT_EXEC PROT_GROWSDOWN),
};
pub const MAP: Names = Names {
    mask: general::MAP_TYPE,
    values: list!(general: MAP_SHARED MAP_PRIVATE MAP_SHARED_VALIDATE),
    flags: list!(general: MAP_FIXED MAP_ANONYMOUS MAP_32BIT MAP_GROWSDOWN MAP_DENYWRITE MAP_LOCKED
        MAP_NORESERVE MAP_POPULATE MAP_STACK MAP_HUGETLB MAP_FIXED_NOREPLACE),
};
pub const REMAP: Names = flags(list!(general: MREMAP_MAYMOVE MREMAP_FIXED MREMAP_DONTUNMAP));
pub const SYNC: Names = flags(list!(general: MS_ASYNC MS_INVALIDATE MS_SYNC));
pub const ADVICE: Names = values(list!(general: MADV_NORMAL MADV_RANDOM MADV_SEQUENTIAL
    MADV_WILLNEED MADV_DONTNEED MADV_FREE MADV_REMOVE MADV_DONTFORK MADV_DOFORK MADV_HUGEPAGE
    MADV_NOHUGEPAGE MADV_DONTDUMP MADV_DODUMP MADV_WIPEONFORK));

pub const SIGNAL: Names =
    values(list!(general: SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS
    SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGSTKFLT SIGCHLD SIGCONT SIGSTOP
    SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS));
pub const MASK_CHANGE: Names = values(list!(general: SIG_BLOCK SIG_UNBLOCK SIG_SETMASK));
pub const FUTEX: Names = Names {
    mask: 0x7f,
    values: list!(general: FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP
        FUTEX_LOCK_PI FUTEX_UNLOCK_PI FUTEX_TRYLOCK_PI FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET),
    flags: list!(general: FUTEX_PRIVATE_FLAG FUTEX_CLOCK_REALTIME),
};
pub const ARCH: Names = values(&[
    (0x1001, "ARCH_SET_GS"),
    (0x1002, "ARCH_SET_FS"),
    (0x1003, "ARCH_GET_FS"),
    (0x1004, "ARCH_GET_GS"),
]);
pub const PRCTL: Names = values(list!(prctl: PR_SET_PDEATHSIG PR_GET_PDEATHSIG PR_GET_DUMPABLE
    PR_SET_DUMPABLE PR_SET_NAME PR_GET_NAME PR_GET_SECCOMP PR_SET_SECCOMP PR_CAPBSET_READ PR_SET_TSC
    PR_SET_MM PR_SET_NO_NEW_PRIVS PR_GET_NO_NEW_PRIVS PR_CAP_AMBIENT PR_SET_VMA));
pub const RESOURCE: Names = values(list!(general: RLIMIT_CPU RLIMIT_FSIZE RLIMIT_DATA RLIMIT_STACK
    RLIMIT_CORE RLIMIT_RSS RLIMIT_NPROC RLIMIT_NOFILE RLIMIT_MEMLOCK RLIMIT_AS RLIMIT_SIGPENDING));
pub const CLOCK: Names = values(list!(general: CLOCK_REALTIME CLOCK_MONOTONIC
    CLOCK_PROCESS_CPUTIME_ID CLOCK_THREAD_CPUTIME_ID CLOCK_MONOTONIC_RAW CLOCK_REALTIME_COARSE
    CLOCK_MONOTONIC_COARSE CLOCK_BOOTTIME));
pub const RANDOM: Names = flags(list!(general: GRND_NONBLOCK GRND_RANDOM GRND_INSECURE));
pub const EPOLL: Names = values(list!(general: EPOLL_CTL_ADD EPOLL_CTL_DEL EPOLL_CTL_MOD));

pub const FAMILY: Names =
    values(list!(net: AF_UNSPEC AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET));
pub const SOCKET_FLAGS: Names =
    flags(&[(general::O_NONBLOCK, "SOCK_NONBLOCK"), (general::O_CLOEXEC, "SOCK_CLOEXEC")]);
pub const SOCKET: Names = Names {
    mask: 0xf,
    values: list!(net: SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_SEQPACKET),
    ..SOCKET_FLAGS
};
pub const LEVEL: Names =
    values(list!(net: SOL_IP SOL_SOCKET SOL_TCP SOL_UDP SOL_IPV6 SOL_PACKET SOL_NETLINK));
pub const SOCKET_OPTION: Names = values(list!(net: SO_REUSEADDR SO_TYPE SO_ERROR SO_BROADCAST
    SO_SNDBUF SO_RCVBUF SO_KEEPALIVE SO_LINGER SO_REUSEPORT SO_PASSCRED SO_PEERCRED SO_RCVTIMEO
    SO_SNDTIMEO SO_ATTACH_FILTER));
pub const MESSAGE: Names = flags(list!(net: MSG_OOB MSG_PEEK MSG_TRUNC MSG_DONTWAIT MSG_EOR
    MSG_WAITALL MSG_ERRQUEUE MSG_NOSIGNAL MSG_MORE MSG_CMSG_CLOEXEC));

/// A number that reads best in hexadecimal.
pub const BITS: Names = flags(&[(u32::MAX, "-1")]);
