//! The shapes of `ioctl`'s requests. One that is not here is refused.

use crate::Errno;
use crate::layouts::*;
use crate::names::{self, Names};
use crate::shape::{self, Arg::*, Returns::*, Signature};
use crate::table::NUMBER;
use crate::variants::{Refined, commands, unknown};

mod request {
    pub use linux_raw_sys::ioctl::*;

    pub const FS_IOC_GETFSUUID: u32 = 0x8011_1500;
    pub const HDIO_GETGEO: u32 = 0x301;
    pub const LOOP_GET_STATUS64: u32 = 0x4c05;
    pub const NS_GET_MNTNS_ID: u32 = 0x8008_b705;
    pub const SIOCGSTAMPNS: u32 = 0x8907;
    pub const SIOCETHTOOL: u32 = 0x8946;
    pub const SIOCOUTQNSD: u32 = 0x894b;
    pub const SIOCGSKNS: u32 = 0x894c;

    pub const PIDFD_GET_CGROUP_NAMESPACE: u32 = 0xff01;
    pub const PIDFD_GET_IPC_NAMESPACE: u32 = 0xff02;
    pub const PIDFD_GET_MNT_NAMESPACE: u32 = 0xff03;
    pub const PIDFD_GET_NET_NAMESPACE: u32 = 0xff04;
    pub const PIDFD_GET_PID_NAMESPACE: u32 = 0xff05;
    pub const PIDFD_GET_TIME_NAMESPACE: u32 = 0xff07;
    pub const PIDFD_GET_USER_NAMESPACE: u32 = 0xff09;
    pub const PIDFD_GET_UTS_NAMESPACE: u32 = 0xff0a;
    // The request's number holds the size of the structure, which has grown.
    pub const PIDFD_GET_INFO: u32 = 0xc040_ff0b;
    pub const PIDFD_GET_INFO_V1: u32 = 0xc048_ff0b;
    pub const PIDFD_GET_INFO_V2: u32 = 0xc050_ff0b;
}

/// Programs expect an interface that knows nothing of ethtool, but no socket that does not.
fn refusal(command: u32) -> Errno {
    if command == request::SIOCETHTOOL { Errno::EOPNOTSUPP } else { Errno::ENOTTY }
}

commands! { ioctl, IOCTL, refusal, request:
    // Any descriptor
    FIOCLEX FIONCLEX => Unused, Zero;
    FIONBIO FIOASYNC => In(&INT), Zero;
    FIONREAD TIOCOUTQ FIGETBSZ => Out(&INT), Zero;
    // Terminals
    TCGETS TIOCGLCKTRMIOS => Out(&TERMIOS), Zero;
    TCSETS TCSETSW TCSETSF TIOCSLCKTRMIOS => In(&TERMIOS), Zero;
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
    TIOCGICOUNT => Out(&LINE_COUNTS), Zero;
    TIOCSTI => In(&BYTE), Zero;
    KDGKBTYPE => Out(&BYTE), Zero;
    TIOCGPTPEER => Named(&names::OPEN), FreshFd;
    // Files
    FICLONE => Fd, Zero;
    FICLONERANGE => In(&CLONE_RANGE), Zero;
    FIDEDUPERANGE => Tailed(shape::Tailed::Duplicates), Zero;
    FS_IOC_FIEMAP => Tailed(shape::Tailed::Extents), Zero;
    FIBMAP => InOut(&INT), Zero;
    FITRIM => InOut(&TRIM_RANGE), Zero;
    FS_IOC_GETFSLABEL => Out(&FS_LABEL), Zero;
    FS_IOC_GETFSUUID => Out(&FS_UUID), Zero;
    TFD_IOC_SET_TICKS => In(&LONG), Zero;
    FIOQSIZE => Out(&LONG), Zero;
    FS_IOC_GETFLAGS FS_IOC_GETVERSION => Out(&INT), Zero;
    FS_IOC_SETFLAGS FS_IOC_SETVERSION => In(&INT), Zero;
    FS_IOC_FSGETXATTR => Out(&FSXATTR), Zero;
    FS_IOC_FSSETXATTR => In(&FSXATTR), Zero;
    // Devices and namespaces
    BLKGETSIZE BLKGETSIZE64 BLKRAGET BLKGETDISKSEQ => Out(&LONG), Zero;
    BLKROGET BLKSSZGET BLKPBSZGET BLKBSZGET BLKIOMIN BLKIOOPT BLKALIGNOFF => Out(&INT), Zero;
    BLKDISCARDZEROES BLKGETZONESZ BLKGETNRZONES => Out(&INT), Zero;
    BLKROTATIONAL BLKSECTGET => Out(&SHORT), Zero;
    BLKFLSBUF BLKRRPART => Unused, Zero;
    BLKROSET => In(&INT), Zero;
    BLKDISCARD BLKZEROOUT => In(&BYTE_RANGE), Zero;
    HDIO_GETGEO => Out(&GEOMETRY), Zero;
    LOOP_GET_STATUS64 => Out(&LOOP_INFO), Zero;
    RTC_RD_TIME => Out(&RTC_TIME), Zero;
    RNDGETENTCNT NS_GET_OWNER_UID => Out(&INT), Zero;
    NS_GET_USERNS NS_GET_PARENT => Unused, FreshFd;
    NS_GET_NSTYPE => Unused, NUMBER;
    NS_GET_MNTNS_ID => Out(&LONG), Zero;
    // Processes
    PIDFD_GET_CGROUP_NAMESPACE PIDFD_GET_IPC_NAMESPACE PIDFD_GET_MNT_NAMESPACE
        PIDFD_GET_NET_NAMESPACE PIDFD_GET_PID_NAMESPACE PIDFD_GET_TIME_NAMESPACE
        PIDFD_GET_USER_NAMESPACE PIDFD_GET_UTS_NAMESPACE => Unused, FreshFd;
    PIDFD_GET_INFO => InOut(&const { process_info::<64>() }), Zero;
    PIDFD_GET_INFO_V1 => InOut(&const { process_info::<72>() }), Zero;
    PIDFD_GET_INFO_V2 => InOut(&const { process_info::<80>() }), Zero;
    // Sockets
    SIOCATMARK SIOCOUTQNSD FIOGETOWN SIOCGPGRP => Out(&INT), Zero;
    FIOSETOWN SIOCSPGRP => In(&INT), Zero;
    SIOCGSTAMP => Out(&TIMEVAL), Zero;
    SIOCGSTAMPNS => Out(&TIMESPEC), Zero;
    SIOCGSKNS => Unused, FreshFd;
    SIOCGIFCONF => Interfaces, Zero;
    SIOCGIFNAME => InOut(&IFREQ_INDEX), Zero;
    SIOCGIFINDEX SIOCGIFFLAGS SIOCGIFADDR SIOCGIFDSTADDR SIOCGIFBRDADDR SIOCGIFNETMASK SIOCGIFMETRIC
        SIOCGIFMTU SIOCGIFHWADDR SIOCGIFMAP SIOCGIFTXQLEN => InOut(&IFREQ_NAME), Zero;
    SIOCSIFFLAGS => In(&IFREQ_SHORT), Zero;
    SIOCSIFMTU SIOCSIFTXQLEN => In(&IFREQ_INT), Zero;
    SIOCSIFADDR SIOCSIFDSTADDR SIOCSIFBRDADDR SIOCSIFNETMASK => In(&IFREQ_ADDRESS), Zero;
}
