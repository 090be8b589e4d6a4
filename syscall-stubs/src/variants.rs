//! The shapes of calls that depend on a command or flag. A command that is not here is refused.

use crate::Errno;
use crate::layouts::*;
use crate::names::{self, Names};
use crate::shape::{Arg::*, Measure, Returns::*, Signature, Unknown};
use crate::table::{NUMBER, receives};
use linux_raw_sys::{general::*, net::*, prctl::*};

type Refined = Result<Signature, Unknown>;

fn unknown(errno: Errno, command: u32) -> Refined {
    Err(Unknown { errno, level: None, command })
}

/// Declares a call whose second argument is a command that shapes the third, and their names.
macro_rules! commands {
    ($call:ident, $names:ident, $errno:ident, $module:ident:
     $($($command:ident)+ => $arg:expr, $returns:expr;)*) => {
        pub const $names: Names =
            names::values(&[$($((linux_raw_sys::$module::$command, stringify!($command)),)+)*]);

        pub fn $call(base: Signature, args: &[u64; 6]) -> Refined {
            match args[1] as u32 {
                $($(linux_raw_sys::$module::$command)|+ => {
                    Ok(base.with(2, &[$arg]).returning($returns))
                })*
                command => unknown(Errno::$errno, command),
            }
        }
    };
}

commands! { fcntl, FCNTL, EINVAL, general:
    F_DUPFD F_DUPFD_CLOEXEC => Uint, CopiedFd;
    F_DUPFD_QUERY => Fd, Between(0, 1);
    F_GETFD F_CREATED_QUERY => Unused, Between(0, 1);
    F_GETFL F_GETSIG F_GETLEASE F_GETPIPE_SZ F_GET_SEALS => Unused, NUMBER;
    F_SETFL => Named(&names::OPEN), Zero;
    F_SETFD F_SETOWN F_SETSIG F_SETLEASE F_NOTIFY F_ADD_SEALS => Int, Zero;
    F_SETPIPE_SZ => Uint, Between(4096, 1 << 31);
    F_GETLK => InOut(&FLOCK), Zero;
    F_SETLK F_SETLKW => In(&FLOCK), Zero;
    F_OFD_GETLK => InOut(&OFD_FLOCK), Zero;
    F_OFD_SETLK F_OFD_SETLKW => In(&OFD_FLOCK), Zero;
    F_GETOWN => Unused, Raw;
    F_GETOWN_EX => Out(&OWNER), Zero;
    F_SETOWN_EX => In(&OWNER), Zero;
    F_GET_RW_HINT => Out(&LONG), Zero;
    F_SET_RW_HINT => In(&LONG), Zero;
}

commands! { ioctl, IOCTL, ENOTTY, ioctl:
    // Any descriptor
    FIOCLEX FIONCLEX => Unused, Zero;
    FIONBIO FIOASYNC => In(&INT), Zero;
    FIONREAD TIOCOUTQ FIGETBSZ => Out(&INT), Zero;
    // Terminals
    TCGETS => Out(&TERMIOS), Zero;
    TCSETS TCSETSW TCSETSF => In(&TERMIOS), Zero;
    TCGETS2 => Out(&TERMIOS2), Zero;
    TCSETS2 TCSETSW2 TCSETSF2 => In(&TERMIOS2), Zero;
    TCGETA => Out(&TERMIO), Zero;
    TCSETA TCSETAW TCSETAF => In(&TERMIO), Zero;
    TIOCGWINSZ => Out(&WINSIZE), Zero;
    TIOCSWINSZ => In(&WINSIZE), Zero;
    TIOCEXCL TIOCNXCL TIOCNOTTY TIOCSBRK TIOCCBRK TIOCCONS TIOCVHANGUP => Unused, Zero;
    TCSBRK TCSBRKP TCXONC TCFLSH TIOCSCTTY TIOCSIG TIOCMIWAIT => Int, Zero;
    TIOCGPGRP TIOCGSID TIOCGPTN TIOCGETD => Out(&NATURAL), Zero;
    TIOCMGET TIOCGSOFTCAR TIOCGDEV TIOCGEXCL TIOCGPKT TIOCGPTLCK KDGKBMODE => Out(&INT), Zero;
    TIOCSPGRP TIOCSETD TIOCMSET TIOCMBIS TIOCMBIC TIOCSSOFTCAR TIOCPKT TIOCSPTLCK => In(&INT), Zero;
    TIOCSTI => In(&BYTE), Zero;
    KDGKBTYPE => Out(&BYTE), Zero;
    TIOCGPTPEER => Named(&names::OPEN), FreshFd;
    // Files
    FICLONE => Fd, Zero;
    FICLONERANGE => In(&CLONE_RANGE), Zero;
    FIOQSIZE => Out(&LONG), Zero;
    FS_IOC_GETFLAGS FS_IOC_GETVERSION => Out(&INT), Zero;
    FS_IOC_SETFLAGS FS_IOC_SETVERSION => In(&INT), Zero;
    FS_IOC_FSGETXATTR => Out(&FSXATTR), Zero;
    FS_IOC_FSSETXATTR => In(&FSXATTR), Zero;
    // Devices and namespaces
    BLKGETSIZE BLKGETSIZE64 BLKRAGET BLKGETDISKSEQ => Out(&LONG), Zero;
    BLKROGET BLKSSZGET BLKPBSZGET BLKBSZGET BLKIOMIN BLKIOOPT BLKALIGNOFF => Out(&INT), Zero;
    BLKFLSBUF => Unused, Zero;
    RNDGETENTCNT NS_GET_OWNER_UID => Out(&INT), Zero;
    NS_GET_USERNS NS_GET_PARENT => Unused, FreshFd;
    NS_GET_NSTYPE => Unused, NUMBER;
    // Sockets
    SIOCATMARK FIOGETOWN SIOCGPGRP => Out(&INT), Zero;
    FIOSETOWN SIOCSPGRP => In(&INT), Zero;
    SIOCGSTAMP => Out(&TIMEVAL), Zero;
    SIOCGIFCONF => Interfaces, Zero;
    SIOCGIFNAME => InOut(&IFREQ_INDEX), Zero;
    SIOCGIFINDEX SIOCGIFFLAGS SIOCGIFADDR SIOCGIFDSTADDR SIOCGIFBRDADDR SIOCGIFNETMASK SIOCGIFMETRIC
        SIOCGIFMTU SIOCGIFHWADDR SIOCGIFMAP SIOCGIFTXQLEN => InOut(&IFREQ_NAME), Zero;
    SIOCSIFFLAGS => In(&IFREQ_SHORT), Zero;
    SIOCSIFMTU SIOCSIFTXQLEN => In(&IFREQ_INT), Zero;
    SIOCSIFADDR SIOCSIFDSTADDR SIOCSIFBRDADDR SIOCSIFNETMASK => In(&IFREQ_ADDRESS), Zero;
}

pub fn prctl(base: Signature, args: &[u64; 6]) -> Refined {
    // Linux wants the spare arguments of the newer options to be 0, so it has to see them.
    let strict = base.with(1, &[Size; 4]);
    Ok(match args[0] as u32 {
        PR_SET_NAME => base.with(1, &[Text(15)]),
        PR_GET_NAME => base.with(1, &[Out(&TASK_NAME)]),
        PR_GET_PDEATHSIG | PR_GET_CHILD_SUBREAPER => base.with(1, &[Out(&NATURAL)]),
        PR_GET_DUMPABLE | PR_GET_KEEPCAPS | PR_GET_SECUREBITS | PR_GET_SECCOMP | PR_GET_TIMING => {
            base.returning(NUMBER)
        }
        PR_GET_TIMERSLACK => base.returning(Raw),
        PR_CAPBSET_READ => base.with(1, &[Size]).returning(Between(0, 1)),
        PR_SET_PDEATHSIG
        | PR_SET_DUMPABLE
        | PR_SET_KEEPCAPS
        | PR_SET_SECUREBITS
        | PR_CAPBSET_DROP
        | PR_SET_TIMERSLACK
        | PR_SET_CHILD_SUBREAPER => base.with(1, &[Size]),
        PR_SET_NO_NEW_PRIVS | PR_SET_THP_DISABLE | PR_SET_SPECULATION_CTRL | PR_MCE_KILL => strict,
        PR_GET_NO_NEW_PRIVS
        | PR_GET_THP_DISABLE
        | PR_GET_SPECULATION_CTRL
        | PR_MCE_KILL_GET
        | PR_CAP_AMBIENT => strict.returning(NUMBER),
        option => return unknown(Errno::EINVAL, option),
    })
}

/// Whether an option's value is only bytes: no pointer, no descriptor, no hold on the buffer.
fn is_plain_option(level: u32, option: u32) -> bool {
    match level {
        SOL_SOCKET => match option {
            SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_BPF => false,
            SO_ATTACH_REUSEPORT_EBPF | SO_ZEROCOPY | SO_PEERPIDFD => false,
            _ => option <= SO_PASSPIDFD || option == SO_PASSRIGHTS,
        },
        SOL_IP | SOL_IPV6 if option == SO_ORIGINAL_DST => true,
        SOL_IP => option <= IP_PROTOCOL && !matches!(option, IP_MSFILTER | MCAST_MSFILTER),
        // Netfilter's tables, which hold pointers, share 64 and 65 with this level.
        SOL_IPV6 => {
            option <= IPV6_FREEBIND
                && !matches!(option, 64 | 65 | MCAST_MSFILTER | IPV6_FLOWLABEL_MGR)
        }
        SOL_TCP => option <= TCP_TX_DELAY && option != TCP_ZEROCOPY_RECEIVE,
        // The three below have no constants. UDP_CORK, then UDP_ENCAP to UDP_GRO.
        SOL_UDP => matches!(option, 1 | 100..=104),
        // All but the rings of NETLINK_RX_RING and NETLINK_TX_RING.
        SOL_NETLINK => matches!(option, 1..=5 | 8..=12),
        // Memberships, PACKET_STATISTICS and PACKET_AUXDATA.
        SOL_PACKET => matches!(option, 1 | 2 | 6 | 8),
        // The ICMP type filters.
        SOL_RAW | SOL_ICMPV6 => option == 1,
        _ => false,
    }
}

fn socket_option(base: Signature, level: u32, option: u32) -> Refined {
    if !is_plain_option(level, option) {
        return Err(Unknown { errno: Errno::ENOPROTOOPT, level: Some(level), command: option });
    }
    Ok(if level == SOL_SOCKET { base.with(2, &[Named(&names::SOCKET_OPTION)]) } else { base })
}

pub fn setsockopt(base: Signature, args: &[u64; 6]) -> Refined {
    match (args[1] as u32, args[2] as u32) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF) => Ok(base.with(3, &[Filter])),
        (level, option) => socket_option(base, level, option),
    }
}

pub fn getsockopt(base: Signature, args: &[u64; 6]) -> Refined {
    const NETLINK_LIST_MEMBERSHIPS: u32 = 9;
    match (args[1] as u32, args[2] as u32) {
        (SOL_SOCKET, SO_PEERSEC | SO_PEERGROUPS)
        | (SOL_TCP, TCP_SAVED_SYN)
        | (SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS) => Ok(base.with(3, &[Measured(Measure::Needed)])),
        (level, option) => socket_option(base, level, option),
    }
}

pub fn socket(base: Signature, args: &[u64; 6]) -> Refined {
    match args[0] as u32 {
        // Their control messages and options name memory by address.
        family @ (AF_RDS | AF_XDP) => unknown(Errno::EAFNOSUPPORT, family),
        _ => Ok(base),
    }
}

/// The mode follows the flags at position `FLAGS`, and counts only if a file may be created.
pub fn open<const FLAGS: usize>(base: Signature, args: &[u64; 6]) -> Refined {
    let creates = args[FLAGS] as u32 & (O_CREAT | __O_TMPFILE) != 0;
    Ok(if creates { base } else { base.with(FLAGS + 1, &[Unused]) })
}

pub fn mq_open(base: Signature, args: &[u64; 6]) -> Refined {
    Ok(if args[1] as u32 & O_CREAT != 0 { base } else { base.with(2, &[Unused, Unused]) })
}

pub fn clock_nanosleep(base: Signature, args: &[u64; 6]) -> Refined {
    Ok(if args[1] as u32 & TIMER_ABSTIME != 0 { base.with(3, &[Unused]) } else { base })
}

pub fn waitid(base: Signature, args: &[u64; 6]) -> Refined {
    Ok(if args[0] as u32 == P_PIDFD { base.with(1, &[Fd]) } else { base })
}

pub fn personality(base: Signature, args: &[u64; 6]) -> Refined {
    const QUERY: u32 = u32::MAX;
    // PER_LINUX32, UNAME26 and ADDR_NO_RANDOMIZE. Others change how the host maps memory.
    const HARMLESS: u32 = 0x8 | 0x2_0000 | 0x4_0000;
    match args[0] as u32 {
        persona if persona == QUERY || persona & !HARMLESS == 0 => Ok(base),
        persona => unknown(Errno::EINVAL, persona),
    }
}

pub fn syslog(base: Signature, args: &[u64; 6]) -> Refined {
    match args[0] as u32 {
        2..=4 => Ok(base.with(1, &[receives(2)]).returning(Count)),
        0 | 1 | 5..=10 => Ok(base),
        action => unknown(Errno::EINVAL, action),
    }
}

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
const IPC_STAT: u32 = 2;
const IPC_INFO: u32 = 3;

pub fn msgctl(base: Signature, args: &[u64; 6]) -> Refined {
    const MSG_STAT: u32 = 11;
    const MSG_INFO: u32 = 12;
    const MSG_STAT_ANY: u32 = 13;
    match args[1] as u32 {
        IPC_RMID => Ok(base),
        IPC_SET => Ok(base.with(2, &[In(&MSQID)])),
        IPC_STAT | MSG_STAT | MSG_STAT_ANY => Ok(base.with(2, &[Out(&MSQID)])),
        IPC_INFO | MSG_INFO => Ok(base.with(2, &[Out(&MSGINFO)])),
        command => unknown(Errno::EINVAL, command),
    }
}

pub fn shmctl(base: Signature, args: &[u64; 6]) -> Refined {
    const SHM_LOCK: u32 = 11;
    const SHM_UNLOCK: u32 = 12;
    const SHM_STAT: u32 = 13;
    const SHM_INFO: u32 = 14;
    const SHM_STAT_ANY: u32 = 15;
    match args[1] as u32 {
        IPC_RMID | SHM_LOCK | SHM_UNLOCK => Ok(base),
        IPC_SET => Ok(base.with(2, &[In(&SHMID)])),
        IPC_STAT | SHM_STAT | SHM_STAT_ANY => Ok(base.with(2, &[Out(&SHMID)])),
        IPC_INFO => Ok(base.with(2, &[Out(&SHM_LIMITS)])),
        SHM_INFO => Ok(base.with(2, &[Out(&SHM_USAGE)])),
        command => unknown(Errno::EINVAL, command),
    }
}

pub fn semctl(base: Signature, args: &[u64; 6]) -> Refined {
    const GETPID: u32 = 11;
    const GETVAL: u32 = 12;
    const GETNCNT: u32 = 14;
    const GETZCNT: u32 = 15;
    const SETVAL: u32 = 16;
    const SEM_STAT: u32 = 18;
    const SEM_INFO: u32 = 19;
    const SEM_STAT_ANY: u32 = 20;
    match args[2] as u32 {
        IPC_RMID | GETPID | GETVAL | GETNCNT | GETZCNT => Ok(base),
        SETVAL => Ok(base.with(3, &[Int])),
        IPC_SET => Ok(base.with(3, &[In(&SEMID)])),
        IPC_STAT | SEM_STAT | SEM_STAT_ANY => Ok(base.with(3, &[Out(&SEMID)])),
        IPC_INFO | SEM_INFO => Ok(base.with(3, &[Out(&SEMINFO)])),
        command => unknown(Errno::EINVAL, command),
    }
}

/// With a descriptor, it changes that one's mask and returns it.
pub fn signalfd(base: Signature, args: &[u64; 6]) -> Refined {
    let fd = i64::from(args[0] as i32);
    Ok(if fd == -1 { base } else { base.with(0, &[Fd]).returning(Between(fd, fd)) })
}

pub fn arch_prctl(base: Signature, args: &[u64; 6]) -> Refined {
    const ARCH_GET_FS: u32 = 0x1003;
    const ARCH_GET_GS: u32 = 0x1004;
    let gets = matches!(args[0] as u32, ARCH_GET_FS | ARCH_GET_GS);
    Ok(if gets { base.with(1, &[Out(&LONG)]) } else { base })
}

pub fn futex(base: Signature, args: &[u64; 6]) -> Refined {
    Ok(match args[1] as u32 & FUTEX_CMD_MASK as u32 {
        FUTEX_WAKE | FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => base,
        FUTEX_WAIT | FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => base.with(3, &[In(&TIMESPEC)]),
        FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI => base.with(3, &[In(&TIMESPEC), Hex, Uint]),
        _ => base.with(3, &[Uint, Hex, Uint]),
    })
}
