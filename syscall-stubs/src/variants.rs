//! The shapes of calls that depend on a command or flag. A command that is not here is refused.

use crate::Errno;
use crate::layouts::*;
use crate::names::{self, Names};
use crate::shape::{Arg::*, Content, Direction::*, Limit::*, Measure, Returns::*};
use crate::shape::{Signature, Unknown};
use crate::table::{NUMBER, array, receives, sends};
use linux_raw_sys::{general, general::*, net::*, prctl::*};

pub type Refined = Result<Signature, Unknown>;

pub fn unknown(errno: Errno, command: u32) -> Refined {
    Err(Unknown { errno, level: None, command })
}

/// Declares a call whose second argument is a command that shapes the third, and their names.
macro_rules! commands {
    ($call:ident, $names:ident, $otherwise:expr, $module:ident:
     $($($command:ident)+ => $arg:expr, $returns:expr;)*) => {
        pub const $names: Names =
            names::values(&[$($(($module::$command, stringify!($command)),)+)*]);

        pub fn $call(base: Signature, args: &[u64; 6]) -> Refined {
            match args[1] as u32 {
                $($($module::$command)|+ => {
                    Ok(base.with(2, &[$arg]).returning($returns))
                })*
                command => unknown($otherwise(command), command),
            }
        }
    };
}
pub(crate) use commands;

commands! { fcntl, FCNTL, |_| Errno::EINVAL, general:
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
        | PR_SET_TIMING
        | PR_SET_PTRACER
        | PR_SET_CHILD_SUBREAPER => base.with(1, &[Size]),
        PR_TASK_PERF_EVENTS_DISABLE | PR_TASK_PERF_EVENTS_ENABLE => base,
        PR_SET_IO_FLUSHER => strict,
        PR_SET_NO_NEW_PRIVS | PR_SET_THP_DISABLE | PR_SET_SPECULATION_CTRL | PR_MCE_KILL => strict,
        PR_GET_NO_NEW_PRIVS
        | PR_GET_THP_DISABLE
        | PR_GET_SPECULATION_CTRL
        | PR_MCE_KILL_GET
        | PR_GET_IO_FLUSHER
        | PR_GET_MDWE
        | PR_GET_MEMORY_MERGE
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
            _ => option <= SO_PASSPIDFD || matches!(option, SO_RCVPRIORITY..=SO_INQ),
        },
        SOL_IP | SOL_IPV6 if option == SO_ORIGINAL_DST => true,
        SOL_IP => option <= IP_PROTOCOL && !matches!(option, IP_MSFILTER | MCAST_MSFILTER),
        // Netfilter's tables, which hold pointers, share 64 and 65 with this level.
        SOL_IPV6 => {
            option <= IPV6_FREEBIND
                && !matches!(option, 64 | 65 | MCAST_MSFILTER | IPV6_FLOWLABEL_MGR)
        }
        SOL_TCP if (TCP_IS_MPTCP..=TCP_DELACK_MAX_US).contains(&option) => true,
        SOL_TCP => option <= TCP_TX_DELAY && option != TCP_ZEROCOPY_RECEIVE,
        // Those below have no constants. UDP_CORK, then UDP_ENCAP to UDP_GRO.
        SOL_UDP => matches!(option, 1 | 100..=104),
        // All but the rings of NETLINK_RX_RING and NETLINK_TX_RING.
        SOL_NETLINK => matches!(option, 1..=5 | 8..=12),
        // Memberships, statistics, and the switches that have nothing to do with rings.
        SOL_PACKET => matches!(option, 1 | 2 | 6 | 8 | 9 | 15 | 17 | 20 | 23),
        // The checksum's coverage.
        SOL_UDPLITE => matches!(option, 10 | 11),
        // The keys of both directions, and two switches.
        SOL_TLS => matches!(option, 1..=4),
        // ALG_SET_KEY and ALG_SET_AEAD_AUTHSIZE.
        SOL_ALG => matches!(option, 1 | 5),
        // MPTCP_INFO
        SOL_MPTCP => option == 1,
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
        // Only in reading these does Linux go past the length that it is given.
        (SOL_IP, IP_MSFILTER | MCAST_MSFILTER) | (SOL_IPV6, MCAST_MSFILTER) => Ok(base),
        (level, option) => socket_option(base, level, option),
    }
}

pub fn getsockopt(base: Signature, args: &[u64; 6]) -> Refined {
    const NETLINK_LIST_MEMBERSHIPS: u32 = 9;
    match (args[1] as u32, args[2] as u32) {
        (SOL_SOCKET, SO_PEERSEC | SO_PEERGROUPS)
        | (SOL_TCP, TCP_SAVED_SYN)
        | (SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS) => Ok(base.with(3, &[Measured(Measure::Needed)])),
        (SOL_SOCKET, SO_PEERPIDFD) => Ok(base.with(3, &[Measured(Measure::Descriptor)])),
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
    // It would change how the host maps memory. The others wait for an `execve` of the host's.
    const READ_IMPLIES_EXEC: u32 = 0x40_0000;
    match args[0] as u32 {
        persona if persona == QUERY || persona & READ_IMPLIES_EXEC == 0 => Ok(base),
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

pub fn name_to_handle_at(base: Signature, args: &[u64; 6]) -> Refined {
    let is_unique = args[4] as u32 & AT_HANDLE_MNT_ID_UNIQUE != 0;
    Ok(if is_unique { base.with(3, &[Updated(&UNIQUE_MOUNT_ID)]) } else { base })
}

pub fn kcmp(base: Signature, args: &[u64; 6]) -> Refined {
    const FILE: u32 = 0;
    const ADDRESS_SPACE: u32 = 1;
    const EPOLL_TARGET: u32 = 7;
    match args[2] as u32 {
        FILE => Ok(base.with(3, &[TargetFd, TargetFd])),
        kind @ (ADDRESS_SPACE | EPOLL_TARGET..) => unknown(Errno::EINVAL, kind),
        _ => Ok(base),
    }
}

pub fn request_key(base: Signature, args: &[u64; 6]) -> Refined {
    // Given anything to pass to it, the kernel would start a helper outside the enclave.
    if args[2] == 0 { Ok(base) } else { unknown(Errno::ENOKEY, 1) }
}

pub fn keyctl(base: Signature, args: &[u64; 6]) -> Refined {
    const GET_KEYRING_ID: u32 = 0;
    const JOIN_SESSION_KEYRING: u32 = 1;
    const UPDATE: u32 = 2;
    const REVOKE: u32 = 3;
    const CHOWN: u32 = 4;
    const SETPERM: u32 = 5;
    const DESCRIBE: u32 = 6;
    const CLEAR: u32 = 7;
    const LINK: u32 = 8;
    const UNLINK: u32 = 9;
    const SEARCH: u32 = 10;
    const READ: u32 = 11;
    const SET_REQKEY_KEYRING: u32 = 14;
    const SET_TIMEOUT: u32 = 15;
    const INVALIDATE: u32 = 21;
    const GET_PERSISTENT: u32 = 22;
    const MOVE: u32 = 30;
    let value = |content| [Int, array(FromHost, 3, 1, Clamp(1 << 24), content), Size];
    let numbered = base.returning(NUMBER);
    Ok(match args[0] as u32 {
        GET_KEYRING_ID | GET_PERSISTENT => numbered.with(1, &[Int; 2]),
        JOIN_SESSION_KEYRING => numbered.with(1, &[Text(4096)]),
        SEARCH => numbered.with(1, &[Int, Text(32), Text(4096), Int]),
        SET_REQKEY_KEYRING => numbered.with(1, &[Int]),
        UPDATE => base.with(1, &[Int, sends(3, 4096), Size]),
        REVOKE | CLEAR | INVALIDATE => base.with(1, &[Int]),
        SETPERM | LINK | UNLINK | SET_TIMEOUT => base.with(1, &[Int; 2]),
        CHOWN => base.with(1, &[Int; 3]),
        MOVE => base.with(1, &[Int; 4]),
        DESCRIBE => base.with(1, &value(Content::CStringIfRoom)).returning(Count),
        READ => base.with(1, &value(Content::IfRoom)).returning(Count),
        command => return unknown(Errno::EOPNOTSUPP, command),
    })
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

/// For GETALL and SETALL, the runtime adds the size of the set as a fifth argument.
pub fn semctl(base: Signature, args: &[u64; 6]) -> Refined {
    const GETALL: u32 = 13;
    const SETALL: u32 = 17;
    const GETPID: u32 = 11;
    const GETVAL: u32 = 12;
    const GETNCNT: u32 = 14;
    const GETZCNT: u32 = 15;
    const SETVAL: u32 = 16;
    const SEM_STAT: u32 = 18;
    const SEM_INFO: u32 = 19;
    const SEM_STAT_ANY: u32 = 20;
    let values = |direction| [array(direction, 4, 2, Reject(1 << 25), Content::Semaphores), Uint];
    match args[2] as u32 {
        GETALL => Ok(base.with(3, &values(FromHost)).returning(Zero)),
        SETALL => Ok(base.with(3, &values(ToHost)).returning(Zero)),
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
