//! The structures of fixed size: what of them leaves, and what Linux can write in them.

use crate::shape::{Layout, Role};
use crate::wire::field;
use core::mem::offset_of;
use linux_raw_sys::general as linux;

/// No layout is larger.
pub const MAX_SIZE: usize = 392;

const fn plain(name: &'static str, size: usize) -> Layout {
    assert!(size <= MAX_SIZE);
    Layout { name, size, prepare: |_| true, possible: |_| true, role: Role::Data, fields: &[] }
}

/// Zeroes the bytes from each start to its end.
fn clear(bytes: &mut [u8], gaps: &[(usize, usize)]) -> bool {
    gaps.iter().for_each(|&(start, end)| bytes[start..end].fill(0));
    true
}

pub fn clear_after_nul(bytes: &mut [u8]) {
    let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
    bytes[end..].fill(0);
}

/// Whether the bytes are pairs of seconds and a fraction, neither negative nor overfull.
fn times(bytes: &[u8], per_second: u64) -> bool {
    bytes.chunks(16).all(|time| field::<i64>(time, 0) >= 0 && field::<u64>(time, 8) < per_second)
}

const NANO: u64 = 1_000_000_000;
const MICRO: u64 = 1_000_000;

pub const BYTE: Layout = Layout { fields: &[("", 0, 1)], ..plain("char", 1) };
pub const SHORT: Layout = Layout { fields: &[("", 0, 2)], ..plain("short", 2) };
pub const INT: Layout = Layout { fields: &[("", 0, 4)], ..plain("int", 4) };
pub const LONG: Layout = Layout { fields: &[("", 0, 8)], ..plain("long", 8) };
pub const NATURAL: Layout = Layout { possible: |b| field::<i32>(b, 0) >= 0, ..INT };
pub const FD_PAIR: Layout =
    Layout { role: Role::FreshFds, fields: &[("", 0, 4), ("", 4, 4)], ..plain("int[2]", 8) };

pub const TIMESPEC: Layout = Layout {
    possible: |b| times(b, NANO),
    fields: &[("tv_sec", 0, 8), ("tv_nsec", 8, 8)],
    ..plain("timespec", 16)
};
pub const TIMEVAL: Layout = Layout {
    possible: |b| times(b, MICRO),
    fields: &[("tv_sec", 0, 8), ("tv_usec", 8, 8)],
    ..plain("timeval", 16)
};
pub const TIMESPECS: Layout = Layout { possible: |b| times(b, NANO), ..plain("timespec[2]", 32) };
pub const TIMEVALS: Layout = Layout { possible: |b| times(b, MICRO), ..plain("timeval[2]", 32) };
pub const TIMEZONE: Layout = plain("timezone", 8);
pub const UTIMBUF: Layout = plain("utimbuf", 16);
pub const TMS: Layout = plain("tms", 32);
pub const TIMEX: Layout = Layout {
    prepare: |b| match field::<u32>(b, 0) {
        0 => clear(b, &[(4, 208)]),
        _ => clear(b, &[(4, 8), (44, 48), (96, 208)]),
    },
    ..plain("timex", 208)
};

/// For a `struct stat` that the host has given by other means than a call's result.
pub fn is_possible_stat(bytes: &[u8]) -> bool {
    (STAT.possible)(bytes)
}

pub const STAT: Layout = Layout {
    possible: |b| {
        let fractions = [
            offset_of!(linux::stat, st_atime_nsec),
            offset_of!(linux::stat, st_mtime_nsec),
            offset_of!(linux::stat, st_ctime_nsec),
        ];
        field::<i64>(b, offset_of!(linux::stat, st_size)) >= 0
            && fractions.iter().all(|&at| field::<u64>(b, at) < NANO)
    },
    fields: &[
        ("st_mode", offset_of!(linux::stat, st_mode), 4),
        ("st_size", offset_of!(linux::stat, st_size), 8),
    ],
    ..plain("stat", size_of::<linux::stat>())
};
pub const STATX: Layout = Layout {
    possible: |b| {
        let stamps = &b[offset_of!(linux::statx, stx_atime)..][..4 * 16];
        field::<i64>(b, offset_of!(linux::statx, stx_size)) >= 0
            && stamps.chunks(16).all(|stamp| u64::from(field::<u32>(stamp, 8)) < NANO)
    },
    fields: &[("stx_size", offset_of!(linux::statx, stx_size), 8)],
    ..plain("statx", size_of::<linux::statx>())
};
pub const STATFS: Layout = plain("statfs", size_of::<linux::statfs>());
pub const CACHESTAT_RANGE: Layout = plain("cachestat_range", size_of::<linux::cachestat_range>());
pub const CACHESTAT: Layout = plain("cachestat", size_of::<linux::cachestat>());
pub const FSXATTR: Layout = Layout { prepare: |b| clear(b, &[(20, 28)]), ..plain("fsxattr", 28) };
pub const CLONE_RANGE: Layout = Layout { role: Role::StartsWithFd, ..plain("clone_range", 32) };
pub const BYTE_RANGE: Layout = plain("u64[2]", 16);
pub const TRIM_RANGE: Layout = plain("fstrim_range", 24);
pub const FS_LABEL: Layout = Layout { possible: |b| b.contains(&0), ..plain("label", 256) };
pub const FS_UUID: Layout = Layout { possible: |b| b[0] <= 16, ..plain("fsuuid2", 17) };
pub const GEOMETRY: Layout = plain("hd_geometry", 16);
pub const LOOP_INFO: Layout = plain("loop_info64", 232);
pub const RTC_TIME: Layout = plain("rtc_time", 36);

/// A mount's id, which Linux gives even with EOVERFLOW. It goes out as an id that no mount has.
const fn mount_id(size: usize) -> Layout {
    Layout {
        prepare: |b| {
            b.fill(0xff);
            true
        },
        ..plain("mount id", size)
    }
}
pub const MOUNT_ID: Layout = mount_id(4);
pub const UNIQUE_MOUNT_ID: Layout = mount_id(8);
/// Newer kernels take a descriptor after the size.
pub const MOUNT_REQUEST: Layout = Layout {
    prepare: |b| match field::<[u32; 2]>(b, 0) {
        [24, 0] => clear(b, &[(24, 32)]),
        start => start == [32, 0],
    },
    ..plain("mnt_id_req", 32)
};

/// Linux reads `l_pid` only for the locks of an open file description.
pub const FLOCK: Layout = Layout { prepare: |b| clear(b, &[(4, 8), (24, 32)]), ..OFD_FLOCK };
pub const OFD_FLOCK: Layout = Layout {
    prepare: |b| clear(b, &[(4, 8), (28, 32)]),
    possible: |b| u32::from(field::<u16>(b, 0)) <= linux::F_UNLCK,
    role: Role::Lock,
    fields: &[("l_type", 0, 2), ("l_start", 8, 8), ("l_len", 16, 8)],
    ..plain("flock", size_of::<linux::flock>())
};
pub const USTAT: Layout = plain("ustat", 32);
pub const OWNER: Layout = plain("f_owner_ex", size_of::<linux::f_owner_ex>());

pub const TERMIOS: Layout = plain("termios", size_of::<linux::termios>());
pub const TERMIOS2: Layout = plain("termios2", size_of::<linux::termios2>());
pub const TERMIO: Layout = Layout { prepare: |b| clear(b, &[(17, 18)]), ..plain("termio", 18) };
pub const LINE_COUNTS: Layout = plain("serial_icounter_struct", 80);
pub const WINSIZE: Layout =
    Layout { fields: &[("ws_row", 0, 2), ("ws_col", 2, 2)], ..plain("winsize", 8) };

/// `struct ifreq`, of which Linux reads the name and this many bytes after it.
const fn interface<const READ: usize>() -> Layout {
    Layout {
        prepare: |b| {
            clear_after_nul(&mut b[..16]);
            clear(b, &[(16 + READ, 40)])
        },
        possible: |b| b[..16].contains(&0),
        ..plain("ifreq", 40)
    }
}
pub const IFREQ_NAME: Layout = interface::<0>();
pub const IFREQ_SHORT: Layout = interface::<2>();
pub const IFREQ_INT: Layout = interface::<4>();
pub const IFREQ_ADDRESS: Layout = interface::<8>();
pub const IFREQ_INDEX: Layout =
    Layout { prepare: |b| clear(b, &[(0, 16), (20, 40)]), ..IFREQ_NAME };

pub const UTSNAME: Layout =
    Layout { possible: |b| b.chunks(65).all(|name| name.contains(&0)), ..plain("utsname", 390) };
pub const TASK_NAME: Layout = Layout { possible: |b| b.contains(&0), ..plain("name", 16) };
pub const SYSINFO: Layout =
    Layout { possible: |b| field::<u32>(b, 104).is_power_of_two(), ..plain("sysinfo", 112) };
pub const RUSAGE: Layout =
    Layout { possible: |b| times(&b[..32], MICRO), ..plain("rusage", size_of::<linux::rusage>()) };
pub const RLIMIT: Layout = Layout {
    possible: |b| field::<u64>(b, 0) <= field::<u64>(b, 8),
    fields: &[("rlim_cur", 0, 8), ("rlim_max", 8, 8)],
    ..plain("rlimit", 16)
};
pub const WAIT_STATUS: Layout = Layout { possible: |b| field::<u32>(b, 0) < 1 << 24, ..INT };
/// The part of `siginfo_t` that `waitid` fills.
pub const CHILD_INFO: Layout = Layout {
    possible: |b| matches!(field(b, 0), 0 | linux::SIGCHLD) && field::<i32>(b, 16) >= 0,
    ..plain("siginfo", 28)
};
/// `struct pidfd_info` in one of its sizes. Linux reads only the mask at its start.
pub const fn process_info<const SIZE: usize>() -> Layout {
    Layout { prepare: |b| clear(b, &[(8, SIZE)]), ..plain("pidfd_info", SIZE) }
}
pub const SCHED_ATTR: Layout = Layout {
    prepare: |b| match field::<u32>(b, 0) {
        0 | 48 => clear(b, &[(48, 56)]),
        size => size == 56,
    },
    ..plain("sched_attr", 56)
};

/// The runtime sends version 1 as version 3, since its sets are half the size of [`CAPABILITIES`].
pub const CAPABILITY_HEADER: Layout = Layout {
    prepare: |b| field::<u32>(b, 0) != linux::_LINUX_CAPABILITY_VERSION_1,
    ..plain("cap_header", 8)
};
pub const CAPABILITIES: Layout = plain("cap_data", 24);

pub const SIGSET: Layout = LONG;
pub const SIGACTION: Layout = plain("sigaction", size_of::<linux::kernel_sigaction>());
pub const SIGNAL_STACK: Layout = plain("stack_t", size_of::<linux::stack_t>());
pub const SIGINFO: Layout = Layout {
    prepare: |b| clear(b, &[(12, 16), (48, 128)]),
    fields: &[("si_signo", 0, 4), ("si_code", 8, 4)],
    ..plain("siginfo", 128)
};
/// With SIGEV_THREAD, `mq_notify` would follow the value as a pointer.
pub const SIGEVENT: Layout = Layout {
    prepare: |b| match field(b, 12) {
        linux::SIGEV_THREAD => false,
        linux::SIGEV_THREAD_ID => clear(b, &[(20, 64)]),
        linux::SIGEV_NONE => clear(b, &[(0, 12), (16, 64)]),
        _ => clear(b, &[(16, 64)]),
    },
    ..plain("sigevent", 64)
};

/// NOTIFY_COOKIE_LEN
pub const COOKIE_SIZE: usize = 32;

pub const MQ_LIMITS: Layout =
    Layout { prepare: |b| clear(b, &[(0, 8), (24, 64)]), ..plain("mq_attr", 64) };
pub const MQ_FLAGS: Layout = Layout { prepare: |b| clear(b, &[(8, 64)]), ..MQ_LIMITS };
// IPC_SET reads the owner, the mode and, of a queue, its capacity.
pub const MSQID: Layout = Layout {
    prepare: |b| clear(b, &[(0, 4), (12, 20), (24, 88), (96, 120)]),
    ..plain("msqid_ds", 120)
};
pub const SEMID: Layout =
    Layout { prepare: |b| clear(b, &[(0, 4), (12, 20), (24, 104)]), ..plain("semid_ds", 104) };
pub const MSGINFO: Layout = plain("msginfo", 32);
pub const SEMINFO: Layout = plain("seminfo", 40);
pub const SHMID: Layout =
    Layout { prepare: |b| clear(b, &[(0, 4), (12, 20), (24, 112)]), ..plain("shmid_ds", 112) };
pub const SHM_LIMITS: Layout = plain("shminfo", 72);
pub const SHM_USAGE: Layout = plain("shm_info", 48);
