//! Every x86-64 system call.
//!
//! A row gives the shapes of the arguments, the rule for the result and the [`RunsOn`]. A list in
//! brackets holds the errnos that the call may give besides those of any call (see
//! `forward::results`); an empty list means that it never fails.

use crate::layouts::*;
use crate::names::*;
use crate::row::{Action, Row, RunsOn, syscalls};
use crate::shape::{self, Arg, Arg::*, Content, Direction, Direction::*, Limit, Limit::*};
use crate::shape::{Measure, Returns, Returns::*};
use crate::{Errno, ioctls, variants};
use linux_raw_sys::general::{__NR_preadv, __NR_pwritev, __NR_readv, __NR_writev};

pub const NUMBER: Returns = Between(0, i32::MAX as i64);
const PID: Returns = Between(0, 1 << 22);
const ID: Returns = Between(0, u32::MAX as i64);

pub const fn array(
    direction: Direction,
    count: u8,
    unit: u8,
    limit: Limit,
    content: Content,
) -> Arg {
    Buffer(direction, shape::Buffer { count, unit, limit, content })
}

pub const fn sends(count: u8, most: u32) -> Arg {
    array(ToHost, count, 1, Reject(most), Content::Plain)
}

pub const fn receives(count: u8) -> Arg {
    Buffer(FromHost, shape::Buffer::bytes(count, Content::Plain))
}

const fn stream(direction: Direction, with_vector: u32) -> Arg {
    Buffer(direction, shape::Buffer::bytes(2, Content::Stream(with_vector as u16)))
}

const fn packet(direction: Direction) -> Arg {
    Buffer(direction, shape::Buffer::bytes(2, Content::Packet))
}

const fn address(count: u8) -> Arg {
    array(ToHost, count, 1, Reject(128), Content::SocketAddress)
}

const fn entries(name_offset: u8) -> Arg {
    array(FromHost, 2, 1, Clamp(1 << 20), Content::Entries(name_offset))
}

const PEER: Arg = Measured(Measure::SocketAddress);
const FLAGS: Arg = Named(&BITS);
const MSG: Arg = Named(&MESSAGE);
const SIG: Arg = Named(&SIGNAL);
const PATH_TEXT: Arg = Text(4096);
const XATTR_NAME: Arg = Text(256);
const XATTR_NEW: Arg = sends(3, 1 << 16);
const XATTR_VALUE: Arg = array(FromHost, 3, 1, Clamp(1 << 16), Content::Queryable);
const XATTR_LIST: Arg = array(FromHost, 2, 1, Clamp(1 << 16), Content::Strings);
const EVENTS: Arg = array(FromHost, 2, 12, Clamp(1 << 16), Content::EpollEvents);
const SEM_OPS: Arg = array(ToHost, 2, 6, Reject(1 << 20), Content::Plain);

const EPOLL_NOTE: &str = "only events that this process registered are reported";
const OPTION_NOTE: &str = "options that hold pointers or descriptors (netfilter, eBPF, rings, \
    zero-copy, reading a filter), and unknown ones, get ENOPROTOOPT";
const TRUNC_NOTE: &str = "on TCP, MSG_TRUNC leaves unspecified bytes in the buffer";
const CONTROL_NOTE: &str = "control messages of unknown levels get EINVAL";

const EXEC_NOTE: &str = "the file must be readable; set-user-ID bits and file capabilities have no \
    effect";
const PRIVATE_NOTE: &str = "with private shared memory, it is answered inside";
const IPC_NOTE: &str = "a signed image answers it inside, unless its manifest has `host_ipc`";
const KEY_NOTE: &str = "the host's kernel holds the keys, in the clear";
const OWN_PROCESS: &str = "on the caller's own process; another gets EPERM";
const OWN_RUN: &str = "on a process of the same run that is not stopped";
const ONE_NODE: &str = "there is one node";
const RING: &str = "requests in the ring would bypass every check";
const KEYS: &str = "Ratel keeps the protection keys for itself";
const SEGMENTS: &str = "an enclave cannot load segments of its own";
const OTHER_MEMORY: &str = "the kernel cannot reach a program's memory inside an enclave";
const NUMA: &str = "the kernel does not place or move enclave pages on request";
const KERNEL: &str = "an enclave has no business changing the host's kernel";
const PORTS: &str = "port I/O is illegal inside an enclave";
const MOUNT_API: &str = "a tree that is mounted nowhere has no paths to check; use mount";
const QUOTA: &str = "its structures vary by file system and are not described";
const FANOTIFY: &str = "its events carry descriptors that Ratel could not check; use inotify";
const LANDLOCK: &str = "the rules would bind Ratel's host runtime too";
const LSM: &str = "its structures are not described; use /proc/self/attr";
const TIME_NOTE: &str = "on SGX2 the runtime answers, from a recent sample of the host's clock";
const OBSOLETE: &str = "obsolete";
const ABSENT: &str = "Linux does not implement it";

syscalls! {
    forwarded {
        // File data
        0 read(Fd, stream(FromHost, __NR_readv), Size) => Count, ByDescriptor;
        1 write(Fd, stream(ToHost, __NR_writev), Size) => Count, ByDescriptor;
        17 pread64(Fd, stream(FromHost, __NR_preadv), Size, Long) => Count, ByDescriptor;
        18 pwrite64(Fd, stream(ToHost, __NR_pwritev), Size, Long) => Count, ByDescriptor;
        19 readv(Fd, Vector(FromHost, 2), Uint) => Count, ByDescriptor;
        20 writev(Fd, Vector(ToHost, 2), Uint) => Count, ByDescriptor;
        295 preadv(Fd, Vector(FromHost, 2), Uint, Long) => Count, ByDescriptor;
        296 pwritev(Fd, Vector(ToHost, 2), Uint, Long) => Count, ByDescriptor;
        327 preadv2(Fd, Vector(FromHost, 2), Uint, Long, Unused, FLAGS) => Count, OwnThread;
        328 pwritev2(Fd, Vector(ToHost, 2), Uint, Long, Unused, FLAGS) => Count, OwnThread;
        8 lseek(Fd, Long, Named(&SEEK)) => Offset, Anywhere;
        40 sendfile(Fd, Fd, InOut(&LONG), Size) => AtMost(3), OwnThread;
        275 splice(Fd, InOut(&LONG), Fd, InOut(&LONG), Size, FLAGS) => AtMost(4), OwnThread;
        276 tee(Fd, Fd, Size, FLAGS) => AtMost(2), OwnThread;
        326 copy_file_range(Fd, InOut(&LONG), Fd, InOut(&LONG), Size, FLAGS)
            => AtMost(4), OwnThread;
        76 truncate(Path, Long) => Zero, OwnThread;
        77 ftruncate(Fd, Long) => Zero, OwnThread;
        285 fallocate(Fd, FLAGS, Long, Long) => Zero, OwnThread;
        74 fsync(Fd) => Zero, OwnThread;
        75 fdatasync(Fd) => Zero, OwnThread;
        162 sync() => Zero, OwnThread [];
        306 syncfs(Fd) => Zero, OwnThread;
        277 sync_file_range(Fd, Long, Long, FLAGS) => Zero, OwnThread;
        187 readahead(Fd, Long, Size) => Zero, Anywhere;
        221 fadvise64(Fd, Long, Long, Int) => Zero, Anywhere;
        451 cachestat(Fd, In(&CACHESTAT_RANGE), Out(&CACHESTAT), FLAGS) => Zero, OwnThread;
        73 flock(Fd, Named(&LOCK)) => Zero, OwnThread;

        // Descriptors
        2 open(Path, Named(&OPEN), Mode) => FreshFd, OwnThread.shaped_by(variants::open::<1>);
        257 openat(DirFd, Path, Named(&OPEN), Mode) => FreshFd, OwnThread
            .shaped_by(variants::open::<2>);
        437 openat2(DirFd, Path, sends(3, 4096), Size) => FreshFd, OwnThread;
        85 creat(Path, Mode) => FreshFd, OwnThread;
        3 close(Fd) => ClosedFd, ByDescriptor;
        32 dup(Fd) => CopiedFd, Anywhere [EBADF EMFILE];
        33 dup2(Fd, TargetFd) => ReplacedFd, OwnThread [EBADF EBUSY EINTR EMFILE];
        292 dup3(Fd, TargetFd, Named(&FD_FLAGS))
            => ReplacedFd, OwnThread [EBADF EBUSY EINTR EMFILE];
        22 pipe(Out(&FD_PAIR)) => Zero, OwnThread [EMFILE ENFILE];
        293 pipe2(Out(&FD_PAIR), Named(&FD_FLAGS)) => Zero, OwnThread [EMFILE ENFILE ENOPKG];
        284 eventfd(Uint) => FreshFd, Anywhere [EMFILE ENFILE ENODEV];
        290 eventfd2(Uint, Named(&FD_FLAGS)) => FreshFd, Anywhere [EMFILE ENFILE ENODEV];
        319 memfd_create(Text(250), FLAGS) => FreshFd, OwnThread.note(PRIVATE_NOTE);
        72 fcntl(Fd, Named(&variants::FCNTL)) => Zero, OwnThread.shaped_by(variants::fcntl)
            .note("unknown commands get EINVAL");
        16 ioctl(Fd, Named(&ioctls::IOCTL)) => Zero, OwnThread.shaped_by(ioctls::ioctl)
            .note("the common requests for terminals, files, block devices, pidfds and \
                interfaces; SIOCETHTOOL gets EOPNOTSUPP, and others ENOTTY");

        // Names and attributes of files
        4 stat(Path, Out(&STAT)) => Zero, OwnThread;
        5 fstat(Fd, Out(&STAT)) => Zero, Anywhere;
        6 lstat(Path, Out(&STAT)) => Zero, OwnThread;
        262 newfstatat(DirFd, Path, Out(&STAT), Named(&AT)) => Zero, OwnThread;
        332 statx(DirFd, Path, Named(&AT), FLAGS, Out(&STATX)) => Zero, OwnThread;
        137 statfs(Path, Out(&STATFS)) => Zero, OwnThread;
        138 fstatfs(Fd, Out(&STATFS)) => Zero, Anywhere;
        21 access(Path, Named(&ACCESS)) => Zero, OwnThread;
        269 faccessat(DirFd, Path, Named(&ACCESS)) => Zero, OwnThread;
        439 faccessat2(DirFd, Path, Named(&ACCESS), Named(&ACCESS_AT)) => Zero, OwnThread;
        78 getdents(Fd, entries(18), Uint) => Count, OwnThread;
        217 getdents64(Fd, entries(19), Uint) => Count, OwnThread;
        79 getcwd(array(FromHost, 1, 1, Clamp(4096), Content::CString), Size) => Count, OwnThread
            [ENOENT ENAMETOOLONG ERANGE];
        80 chdir(Path) => Zero, OwnThread;
        81 fchdir(Fd) => Zero, OwnThread;
        83 mkdir(Path, Mode) => Zero, OwnThread;
        258 mkdirat(DirFd, Path, Mode) => Zero, OwnThread;
        84 rmdir(Path) => Zero, OwnThread;
        133 mknod(Path, Mode, Uint) => Zero, OwnThread;
        259 mknodat(DirFd, Path, Mode, Uint) => Zero, OwnThread;
        82 rename(Path, Path) => Zero, OwnThread;
        264 renameat(DirFd, Path, DirFd, Path) => Zero, OwnThread;
        316 renameat2(DirFd, Path, DirFd, Path, FLAGS) => Zero, OwnThread;
        86 link(Path, Path) => Zero, OwnThread;
        265 linkat(DirFd, Path, DirFd, Path, Named(&AT)) => Zero, OwnThread;
        87 unlink(Path) => Zero, OwnThread;
        263 unlinkat(DirFd, Path, Named(&AT)) => Zero, OwnThread;
        88 symlink(PATH_TEXT, Path) => Zero, OwnThread;
        266 symlinkat(PATH_TEXT, DirFd, Path) => Zero, OwnThread;
        89 readlink(Path, receives(2), Int) => Count, OwnThread;
        267 readlinkat(DirFd, Path, receives(3), Int) => Count, OwnThread;
        90 chmod(Path, Mode) => Zero, OwnThread;
        91 fchmod(Fd, Mode) => Zero, OwnThread;
        268 fchmodat(DirFd, Path, Mode) => Zero, OwnThread;
        452 fchmodat2(DirFd, Path, Mode, Named(&AT)) => Zero, OwnThread;
        92 chown(Path, Int, Int) => Zero, OwnThread;
        93 fchown(Fd, Int, Int) => Zero, OwnThread;
        94 lchown(Path, Int, Int) => Zero, OwnThread;
        260 fchownat(DirFd, Path, Int, Int, Named(&AT)) => Zero, OwnThread;
        95 umask(Mode) => Between(0, 0o777), OwnThread [];
        132 utime(Path, In(&UTIMBUF)) => Zero, OwnThread;
        235 utimes(Path, In(&TIMEVALS)) => Zero, OwnThread;
        261 futimesat(DirFd, Path, In(&TIMEVALS)) => Zero, OwnThread;
        280 utimensat(DirFd, Path, In(&TIMESPECS), Named(&AT)) => Zero, OwnThread;
        188 setxattr(Path, XATTR_NAME, XATTR_NEW, Size, FLAGS) => Zero, OwnThread;
        189 lsetxattr(Path, XATTR_NAME, XATTR_NEW, Size, FLAGS) => Zero, OwnThread;
        190 fsetxattr(Fd, XATTR_NAME, XATTR_NEW, Size, FLAGS) => Zero, OwnThread;
        191 getxattr(Path, XATTR_NAME, XATTR_VALUE, Size) => Count, OwnThread;
        192 lgetxattr(Path, XATTR_NAME, XATTR_VALUE, Size) => Count, OwnThread;
        193 fgetxattr(Fd, XATTR_NAME, XATTR_VALUE, Size) => Count, OwnThread;
        194 listxattr(Path, XATTR_LIST, Size) => Count, OwnThread;
        195 llistxattr(Path, XATTR_LIST, Size) => Count, OwnThread;
        196 flistxattr(Fd, XATTR_LIST, Size) => Count, OwnThread;
        197 removexattr(Path, XATTR_NAME) => Zero, OwnThread;
        198 lremovexattr(Path, XATTR_NAME) => Zero, OwnThread;
        199 fremovexattr(Fd, XATTR_NAME) => Zero, OwnThread;
        463 setxattrat(DirFd, Path, Named(&AT), XATTR_NAME, Attribute(ToHost), Size)
            => Zero, OwnThread;
        464 getxattrat(DirFd, Path, Named(&AT), XATTR_NAME, Attribute(FromHost), Size)
            => Count, OwnThread;
        465 listxattrat(DirFd, Path, Named(&AT),
            array(FromHost, 4, 1, Clamp(1 << 16), Content::Strings), Size) => Count, OwnThread;
        466 removexattrat(DirFd, Path, Named(&AT), XATTR_NAME) => Zero, OwnThread;
        303 name_to_handle_at(DirFd, Path, Tailed(shape::Tailed::Handle), Updated(&MOUNT_ID),
            Named(&AT)) => Zero, OwnThread.shaped_by(variants::name_to_handle_at);
        468 file_getattr(DirFd, Path, array(FromHost, 3, 1, Reject(4096), Content::Whole), Size,
            Named(&AT)) => Zero, OwnThread;
        469 file_setattr(DirFd, Path, sends(3, 4096), Size, Named(&AT)) => Zero, OwnThread;
        253 inotify_init() => FreshFd, OwnThread [EMFILE ENFILE];
        294 inotify_init1(Named(&FD_FLAGS)) => FreshFd, OwnThread [EMFILE ENFILE];
        254 inotify_add_watch(Fd, Path, FLAGS) => NUMBER, OwnThread;
        255 inotify_rm_watch(Fd, Int) => Zero, Anywhere [EBADF];

        // Sockets
        41 socket(Named(&FAMILY), Named(&SOCKET), Int) => FreshFd, OwnThread
            .shaped_by(variants::socket).note("AF_RDS and AF_XDP get EAFNOSUPPORT");
        53 socketpair(Named(&FAMILY), Named(&SOCKET), Int, Out(&FD_PAIR)) => Zero, OwnThread;
        49 bind(Fd, address(2), Int) => Zero, OwnThread;
        42 connect(Fd, address(2), Int) => Zero, OwnThread;
        50 listen(Fd, Int) => Zero, OwnThread;
        43 accept(Fd, PEER, Length) => FreshFd, OwnThread;
        288 accept4(Fd, PEER, Length, Named(&SOCKET_FLAGS)) => FreshFd, OwnThread;
        48 shutdown(Fd, Int) => Zero, Anywhere;
        51 getsockname(Fd, PEER, Length) => Zero, Anywhere;
        52 getpeername(Fd, PEER, Length) => Zero, Anywhere;
        44 sendto(Fd, packet(ToHost), Size, MSG, address(5), Int) => Count, ByDescriptor;
        45 recvfrom(Fd, packet(FromHost), Size, MSG, PEER, Length) => Count, ByDescriptor
            .note(TRUNC_NOTE);
        46 sendmsg(Fd, Message(ToHost), MSG) => Count, ByDescriptor.note(CONTROL_NOTE);
        47 recvmsg(Fd, Message(FromHost), MSG) => Count, ByDescriptor.note(TRUNC_NOTE);
        307 sendmmsg(Fd, Messages(ToHost), Uint, MSG) => Count, OwnThread.note(CONTROL_NOTE);
        299 recvmmsg(Fd, Messages(FromHost), Uint, MSG, Updated(&TIMESPEC)) => Count, OwnThread
            .note(TRUNC_NOTE);
        54 setsockopt(Fd, Named(&LEVEL), Int, sends(4, 1 << 20), Int) => Zero, OwnThread
            .shaped_by(variants::setsockopt).note(OPTION_NOTE);
        55 getsockopt(Fd, Named(&LEVEL), Int, Measured(Measure::Written), Length) => Zero, OwnThread
            .shaped_by(variants::getsockopt).note(OPTION_NOTE);

        // Polling
        7 poll(PollFds, Uint, Int) => Ready, OwnThread [EINTR];
        271 ppoll(PollFds, Uint, Updated(&TIMESPEC), WaitMask, Size) => Ready, OwnThread [EINTR];
        23 select(FdCount, FdSet, FdSet, FdSet, Updated(&TIMEVAL))
            => Ready, OwnThread [EBADF EINTR];
        270 pselect6(FdCount, FdSet, FdSet, FdSet, Updated(&TIMESPEC), WaitMaskPair)
            => Ready, OwnThread [EBADF EINTR];
        213 epoll_create(Int) => FreshFd, OwnThread [EMFILE ENFILE];
        291 epoll_create1(Named(&FD_FLAGS)) => FreshFd, OwnThread [EMFILE ENFILE];
        233 epoll_ctl(Fd, Named(&EPOLL), Fd, Watch) => Zero, Anywhere
            [EBADF EEXIST ELOOP ENOENT ENOSPC];
        232 epoll_wait(Fd, EVENTS, Int, Int) => Count, OwnThread [EBADF EINTR].note(EPOLL_NOTE);
        441 epoll_pwait2(Fd, EVENTS, Int, In(&TIMESPEC), WaitMask, Size) => Count, OwnThread
            [EBADF EINTR];
        281 epoll_pwait(Fd, EVENTS, Int, Int, WaitMask, Size) => Count, OwnThread [EBADF EINTR]
            .note(EPOLL_NOTE);

        // Time
        201 time(Out(&LONG)) => Between(0, i64::MAX), Anywhere [EOVERFLOW].note(TIME_NOTE);
        96 gettimeofday(Out(&TIMEVAL), Out(&TIMEZONE)) => Zero, Anywhere [EOVERFLOW]
            .note(TIME_NOTE);
        164 settimeofday(In(&TIMEVAL), In(&TIMEZONE)) => Zero, OwnThread;
        228 clock_gettime(Named(&CLOCK), Out(&TIMESPEC)) => Zero, OwnThread [ENODEV EOPNOTSUPP]
            .note(TIME_NOTE);
        229 clock_getres(Named(&CLOCK), Out(&TIMESPEC)) => Zero, OwnThread [ENODEV EOPNOTSUPP];
        227 clock_settime(Named(&CLOCK), In(&TIMESPEC)) => Zero, OwnThread;
        159 adjtimex(InOut(&TIMEX)) => Between(0, 5), OwnThread;
        305 clock_adjtime(Named(&CLOCK), InOut(&TIMEX)) => Between(0, 5), OwnThread;
        35 nanosleep(In(&TIMESPEC), OutIfInterrupted(&TIMESPEC)) => Zero, OwnThread [EINTR];
        230 clock_nanosleep(Named(&CLOCK), FLAGS, In(&TIMESPEC), OutIfInterrupted(&TIMESPEC))
            => Zero, OwnThread [EINTR EOPNOTSUPP].shaped_by(variants::clock_nanosleep);
        100 times(Out(&TMS)) => Raw, OwnThread;
        37 alarm(Uint) => ID, OwnThread [];
        36 getitimer(Int, Out(&TIMEVALS)) => Zero, OwnThread [EINVAL];
        38 setitimer(Int, In(&TIMEVALS), Out(&TIMEVALS)) => Zero, OwnThread [EINVAL];
        222 timer_create(Named(&CLOCK), SignalEvent, Out(&NATURAL)) => Zero, OwnThread
            [EAGAIN EOPNOTSUPP];
        223 timer_settime(Int, FLAGS, In(&TIMESPECS), Out(&TIMESPECS)) => Zero, OwnThread [ESRCH];
        224 timer_gettime(Int, Out(&TIMESPECS)) => Zero, OwnThread [EINVAL];
        225 timer_getoverrun(Int) => NUMBER, OwnThread [EINVAL];
        226 timer_delete(Int) => Zero, OwnThread [EINVAL];
        283 timerfd_create(Named(&CLOCK), Named(&FD_FLAGS)) => FreshFd, OwnThread
            [EMFILE ENFILE ENODEV];
        286 timerfd_settime(Fd, FLAGS, In(&TIMESPECS), Out(&TIMESPECS)) => Zero, OwnThread
            [EBADF ECANCELED];
        287 timerfd_gettime(Fd, Out(&TIMESPECS)) => Zero, Anywhere [EBADF];

        // Identity
        102 getuid() => ID, OwnThread [];
        104 getgid() => ID, OwnThread [];
        107 geteuid() => ID, OwnThread [];
        108 getegid() => ID, OwnThread [];
        118 getresuid(Out(&INT), Out(&INT), Out(&INT)) => Zero, OwnThread [EINVAL];
        120 getresgid(Out(&INT), Out(&INT), Out(&INT)) => Zero, OwnThread [EINVAL];
        105 setuid(Int) => Zero, OwnThread [EAGAIN];
        106 setgid(Int) => Zero, OwnThread [EAGAIN];
        113 setreuid(Int, Int) => Zero, OwnThread [EAGAIN];
        114 setregid(Int, Int) => Zero, OwnThread [EAGAIN];
        117 setresuid(Int, Int, Int) => Zero, OwnThread [EAGAIN];
        119 setresgid(Int, Int, Int) => Zero, OwnThread [EAGAIN];
        122 setfsuid(Int) => ID, OwnThread [];
        123 setfsgid(Int) => ID, OwnThread [];
        115 getgroups(Int, array(FromHost, 0, 4, Clamp(1 << 16), Content::Queryable))
            => Count, OwnThread [EINVAL];
        116 setgroups(Int, array(ToHost, 0, 4, Reject(1 << 16), Content::Plain))
            => Zero, OwnThread [EINVAL];
        125 capget(Updated(&CAPABILITY_HEADER), Out(&CAPABILITIES)) => Zero, OwnThread [ESRCH];
        126 capset(Updated(&CAPABILITY_HEADER), In(&CAPABILITIES)) => Zero, OwnThread [ESRCH];
        110 getppid() => PID, Anywhere [];
        111 getpgrp() => PID, Anywhere [];
        121 getpgid(Int) => PID, OwnThread [ESRCH];
        109 setpgid(Int, Int) => Zero, OwnThread [ESRCH];
        124 getsid(Int) => PID, OwnThread [ESRCH];
        112 setsid() => PID, OwnThread [EPERM];
        63 uname(Out(&UTSNAME)) => Zero, OwnThread [EINVAL];

        // Processes and scheduling
        61 wait4(Int, OutIfAny(&WAIT_STATUS), FLAGS, OutIfAny(&RUSAGE)) => Child, OwnThread
            [ECHILD EINTR ESRCH];
        247 waitid(Int, Int, Out(&CHILD_INFO), FLAGS, Out(&RUSAGE)) => Zero, OwnThread
            [EAGAIN EBADF ECHILD EINTR ESRCH].shaped_by(variants::waitid);
        434 pidfd_open(Int, FLAGS) => FreshFd, OwnThread [EMFILE ENFILE ENODEV ENOENT ESRCH];
        424 pidfd_send_signal(Fd, SIG, In(&SIGINFO), FLAGS) => Zero, OwnThread [EAGAIN EBADF ESRCH];
        448 process_mrelease(Fd, FLAGS) => Zero, OwnThread [EAGAIN EBADF EINTR ESRCH];
        312 kcmp(Int, Int, Int) => Between(0, 3), OwnThread [EBADF ESRCH].shaped_by(variants::kcmp)
            .note("KCMP_VM and KCMP_EPOLL_TFD get EINVAL");
        98 getrusage(Int, Out(&RUSAGE)) => Zero, OwnThread [EINVAL]
            .note("the figures include Ratel's own work");
        157 prctl(Named(&PRCTL)) => Zero, OwnThread.shaped_by(variants::prctl)
            .note("options that would break the enclave or its host (such as PR_SET_MM, \
                PR_SET_TSC, PR_SET_SYSCALL_USER_DISPATCH), PR_SET_VMA and \
                unknown ones get EINVAL");
        135 personality(FLAGS) => ID, OwnThread [EINVAL].shaped_by(variants::personality)
            .note("READ_IMPLIES_EXEC gets EINVAL, and no flag changes where mappings go");
        272 unshare(Hex) => Zero, OwnThread;
        308 setns(Fd, FLAGS) => Zero, OwnThread;
        24 sched_yield() => Zero, OwnThread [];
        140 getpriority(Int, Int) => Between(1, 40), OwnThread [ESRCH];
        141 setpriority(Int, Int, Int) => Zero, OwnThread [ESRCH];
        142 sched_setparam(Int, In(&INT)) => Zero, OwnThread [EBUSY ESRCH];
        143 sched_getparam(Int, Out(&NATURAL)) => Zero, OwnThread [ESRCH];
        144 sched_setscheduler(Int, Int, In(&INT)) => Zero, OwnThread [EBUSY ESRCH];
        145 sched_getscheduler(Int) => NUMBER, OwnThread [ESRCH];
        146 sched_get_priority_max(Int) => Between(0, 99), Anywhere [EINVAL];
        147 sched_get_priority_min(Int) => Between(0, 99), Anywhere [EINVAL];
        148 sched_rr_get_interval(Int, Out(&TIMESPEC)) => Zero, OwnThread [ESRCH];
        203 sched_setaffinity(Int, Uint, array(ToHost, 1, 1, Clamp(1024), Content::Plain))
            => Zero, OwnThread [EBUSY ESRCH];
        204 sched_getaffinity(Int, Uint, receives(1)) => Count, OwnThread [ESRCH];
        314 sched_setattr(Int, In(&SCHED_ATTR), FLAGS) => Zero, OwnThread
            [E2BIG EBUSY EOPNOTSUPP ESRCH].note("sizes other than 48 and 56 get EINVAL");
        315 sched_getattr(Int, array(FromHost, 2, 1, Reject(4096), Content::Whole), Uint, FLAGS)
            => Zero, OwnThread [E2BIG ESRCH];
        309 getcpu(Out(&NATURAL), Out(&NATURAL)) => Zero, OwnThread [EINVAL];
        251 ioprio_set(Int, Int, Int) => Zero, OwnThread [ESRCH];
        252 ioprio_get(Int, Int) => NUMBER, OwnThread [ESRCH];
        324 membarrier(Int, FLAGS, Int) => NUMBER, AddressSpace [EINVAL];

        // Message queues, semaphores and shared memory
        29 shmget(Int, Size, Mode) => NUMBER, OwnThread.note(PRIVATE_NOTE);
        31 shmctl(Int, Int) => NUMBER, OwnThread.shaped_by(variants::shmctl);
        68 msgget(Int, Mode) => NUMBER, OwnThread.note(IPC_NOTE);
        69 msgsnd(Int, array(ToHost, 2, 1, Reject(i32::MAX as u32), Content::Queued), Size, FLAGS)
            => Zero, OwnThread;
        70 msgrcv(Int, Buffer(FromHost, shape::Buffer::bytes(2, Content::Queued)), Long, Long,
            FLAGS) => Count, OwnThread;
        71 msgctl(Int, Int) => NUMBER, OwnThread.shaped_by(variants::msgctl);
        64 semget(Int, Int, Mode) => NUMBER, OwnThread.note(IPC_NOTE);
        65 semop(Int, SEM_OPS, Uint) => Zero, OwnThread;
        220 semtimedop(Int, SEM_OPS, Uint, In(&TIMESPEC)) => Zero, OwnThread;
        240 mq_open(PATH_TEXT, Named(&OPEN), Mode, In(&MQ_LIMITS)) => FreshFd, OwnThread
            .shaped_by(variants::mq_open)
            .note(IPC_NOTE);
        241 mq_unlink(PATH_TEXT) => Zero, OwnThread;
        242 mq_timedsend(Fd, sends(2, 1 << 24), Size, Uint, In(&TIMESPEC)) => Zero, OwnThread;
        243 mq_timedreceive(Fd, receives(2), Size, Out(&NATURAL), In(&TIMESPEC))
            => Count, OwnThread;
        244 mq_notify(Fd, SignalEvent) => Zero, OwnThread.note("with `host_ipc`, SIGEV_THREAD gets EINVAL");
        245 mq_getsetattr(Fd, In(&MQ_FLAGS), Out(&MQ_FLAGS)) => Zero, Anywhere [EBADF];

        // Keys
        248 add_key(Text(32), Text(4096), sends(3, (1 << 20) - 1), Size, Int) => NUMBER, OwnThread
            .note(KEY_NOTE);
        249 request_key(Text(32), Text(4096), Unused, Int) => NUMBER, OwnThread
            .shaped_by(variants::request_key)
            .note("a request with information for the kernel's helper gets ENOKEY");
        250 keyctl(Int) => Zero, OwnThread.shaped_by(variants::keyctl)
            .note("the commands that manage and read keys; others get EOPNOTSUPP. The thread's \
                and the process's keyrings outlast execve");

        // The machine
        99 sysinfo(Out(&SYSINFO)) => Zero, Anywhere [EINVAL];
        136 ustat(Uint, Out(&USTAT)) => Zero, OwnThread;
        103 syslog(Int, Unused, Int) => NUMBER, OwnThread.shaped_by(variants::syslog);
        170 sethostname(sends(1, 64), Int) => Zero, OwnThread [EINVAL];
        171 setdomainname(sends(1, 64), Int) => Zero, OwnThread [EINVAL];
        161 chroot(Path) => Zero, OwnThread;
        155 pivot_root(Path, Path) => Zero, OwnThread;
        165 mount(PATH_TEXT, Path, PATH_TEXT, Hex, PATH_TEXT) => Zero, OwnThread
            .note("the options must be a string");
        166 umount2(Path, FLAGS) => Zero, OwnThread;
        457 statmount(In(&MOUNT_REQUEST), array(FromHost, 2, 1, Clamp(1 << 20), Content::Mount),
            Size, FLAGS) => Zero, OwnThread.note("a request that holds a descriptor gets EINVAL");
        458 listmount(In(&MOUNT_REQUEST), array(FromHost, 2, 8, Reject(1_000_000), Content::Plain),
            Size, FLAGS) => Count, OwnThread;
        167 swapon(Path, FLAGS) => Zero, OwnThread;
        168 swapoff(Path) => Zero, OwnThread;
        163 acct(Path) => Zero, OwnThread;
        153 vhangup() => Zero, OwnThread [EPERM];
    }

    emulated {
        // Memory
        9 mmap(Hex, Size, Named(&PROT), Named(&MAP), Int, Hex) => Address, AddressSpace
            .note("there are no huge pages; code cannot replace a public mapping, nor can private \
                memory in a signed image");
        11 munmap(Hex, Size) => Zero, AddressSpace;
        10 mprotect(Hex, Size, Named(&PROT)) => Zero, AddressSpace;
        25 mremap(Hex, Size, Size, Named(&REMAP), Hex) => Address, AddressSpace
            .note("only public memory and, on SGX2, files in memory can be shared at two addresses; otherwise that gets EINVAL");
        12 brk(Hex) => Address, AddressSpace;
        28 madvise(Hex, Size, Named(&ADVICE)) => Zero, AddressSpace
            .note("MADV_COLLAPSE and the guard advice get EINVAL");
        26 msync(Hex, Size, Named(&SYNC)) => Zero, AddressSpace;
        27 mincore(Hex, Size, Hex) => Zero, AddressSpace;
        149 mlock(Hex, Size) => Zero, AddressSpace;
        325 mlock2(Hex, Size, FLAGS) => Zero, AddressSpace;
        150 munlock(Hex, Size) => Zero, AddressSpace;
        151 mlockall(FLAGS) => Zero, AddressSpace
            .note("pages still come in on first touch; SGX never swaps them out in the clear");
        152 munlockall() => Zero, AddressSpace;
        462 mseal(Hex, Size, FLAGS) => Zero, AddressSpace;
        237 mbind(Hex, Size, Int, Hex, Size, FLAGS) => Zero, AddressSpace.note(ONE_NODE);
        238 set_mempolicy(Int, Hex, Size) => Zero, AddressSpace
            .note("there is one node, and all threads have one policy");
        239 get_mempolicy(Hex, Hex, Size, Hex, FLAGS) => Zero, AddressSpace.note(ONE_NODE);
        279 move_pages(Int, Size, Hex, Hex, Hex, FLAGS) => Zero, AddressSpace.note(OWN_PROCESS);
        30 shmat(Int, Hex, FLAGS) => Address, AddressSpace
            .note("the segment is never executable");
        67 shmdt(Hex) => Zero, AddressSpace;
        310 process_vm_readv(Int, Vector(FromHost, 2), Size, Hex, Size, Hex) => Count, AddressSpace
            .note(OWN_RUN);
        311 process_vm_writev(Int, Vector(ToHost, 2), Size, Hex, Size, Hex) => Count, AddressSpace
            .note(OWN_RUN);
        440 process_madvise(Int, Hex, Size, Named(&ADVICE), FLAGS) => Count, AddressSpace
            .note(OWN_PROCESS);

        // Input and output
        278 vmsplice(Fd, Vector(ToHost, 2), Size, FLAGS) => Count, OwnThread.assisted()
            .note("the pipe gets a copy of the pages. One that is neither a standard stream nor \
                from the program's own call of pipe gets ENOSYS");
        206 io_setup(Uint, InOut(&LONG)) => Zero, AddressSpace;
        207 io_destroy(Hex) => Zero, AddressSpace;
        209 io_submit(Hex, Long, Hex) => Count, OwnThread
            .note("each request is done before the call returns; IOCB_CMD_POLL gets EINVAL");
        210 io_cancel(Hex, Hex, Hex) => Zero, Anywhere
            .note("no request is ever pending, so it gets EINVAL");
        208 io_getevents(Hex, Long, Long, Hex, In(&TIMESPEC)) => Count, OwnThread;
        333 io_pgetevents(Hex, Long, Long, Hex, In(&TIMESPEC), WaitMaskPair) => Count, OwnThread;
        438 pidfd_getfd(Fd, Int, FLAGS) => FreshFd, OwnThread.note(OWN_PROCESS);
        66 semctl(Int, Int, Int) => NUMBER, OwnThread.shaped_by(variants::semctl).assisted()
            .note("on the host's sets, GETALL and SETALL get EINVAL unless the program gave semget the size of the \
                set, and need the right to read it");

        // Signals
        13 rt_sigaction(SIG, In(&SIGACTION), Out(&SIGACTION), Size) => Zero, OwnThread;
        14 rt_sigprocmask(Named(&MASK_CHANGE), In(&SIGSET), Out(&SIGSET), Size) => Zero, OwnThread;
        15 rt_sigreturn() => Raw, OwnThread;
        127 rt_sigpending(array(FromHost, 1, 1, Reject(8), Content::Whole), Size)
            => Zero, OwnThread;
        128 rt_sigtimedwait(In(&SIGSET), Out(&SIGINFO), In(&TIMESPEC), Size) => NUMBER, OwnThread;
        130 rt_sigsuspend(In(&SIGSET), Size) => Zero, OwnThread;
        34 pause() => Zero, OwnThread;
        131 sigaltstack(In(&SIGNAL_STACK), Out(&SIGNAL_STACK)) => Zero, OwnThread;
        282 signalfd(Int, In(&SIGSET), Size) => FreshFd, OwnThread
            .shaped_by(variants::signalfd).assisted();
        289 signalfd4(Int, In(&SIGSET), Size, Named(&FD_FLAGS)) => FreshFd, OwnThread
            .shaped_by(variants::signalfd).assisted();
        62 kill(Int, SIG) => Zero, OwnThread [ESRCH].assisted();
        200 tkill(Int, SIG) => Zero, OwnThread [EAGAIN ESRCH].assisted();
        234 tgkill(Int, Int, SIG) => Zero, OwnThread [EAGAIN ESRCH].assisted();
        129 rt_sigqueueinfo(Int, SIG, In(&SIGINFO)) => Zero, OwnThread [EAGAIN ESRCH].assisted();
        297 rt_tgsigqueueinfo(Int, Int, SIG, In(&SIGINFO)) => Zero, OwnThread [EAGAIN ESRCH]
            .assisted();

        // The thread and its process
        56 clone(Hex, Hex, Hex, Hex, Hex) => PID, OwnThread
            .note("a child process cannot share descriptors or handlers, and shares memory only as \
                after vfork. A signed image cannot make a PID namespace");
        435 clone3(Hex, Size) => PID, OwnThread
            .note("as clone; it cannot choose the child's id, cgroup or time namespace");
        57 fork() => PID, OwnThread;
        58 vfork() => PID, OwnThread
            .note("until it execs, the child can neither map a file nor start a thread or child");
        59 execve(Path, Hex, Hex) => Zero, OwnThread.note(EXEC_NOTE);
        322 execveat(DirFd, Path, Hex, Hex, Named(&AT)) => Zero, OwnThread.note(EXEC_NOTE);
        202 futex(Hex, Named(&FUTEX), Uint) => NUMBER, OwnThread.shaped_by(variants::futex)
            .note("outside public memory, no priority is raised");
        454 futex_wake(Hex, Hex, Int, FLAGS) => NUMBER, OwnThread;
        455 futex_wait(Hex, Size, Hex, FLAGS, In(&TIMESPEC), Named(&CLOCK)) => Zero, OwnThread;
        456 futex_requeue(Hex, FLAGS, Int, Int) => NUMBER, OwnThread;
        449 futex_waitv(Hex, Uint, FLAGS, In(&TIMESPEC), Named(&CLOCK)) => NUMBER, OwnThread
            .note("a mixture of shared and private words gets ENOSYS");
        218 set_tid_address(Hex) => PID, OwnThread;
        273 set_robust_list(Hex, Size) => Zero, OwnThread;
        274 get_robust_list(Int, Out(&LONG), Out(&LONG)) => Zero, OwnThread;
        39 getpid() => PID, Anywhere;
        186 gettid() => PID, Anywhere;
        158 arch_prctl(Named(&ARCH), Hex) => Zero, OwnThread.shaped_by(variants::arch_prctl)
            .note("the FS and GS bases, and the permission to use AMX; other codes get EINVAL");
        60 exit(Int) => Zero, OwnThread;
        231 exit_group(Int) => Zero, OwnThread;
        318 getrandom(Buffer(FromHost, shape::Buffer::bytes(1, Content::Packet)), Size,
            Named(&RANDOM)) => Count, Anywhere.note("the bytes come from RDRAND");
        97 getrlimit(Named(&RESOURCE), Out(&RLIMIT)) => Zero, OwnThread;
        160 setrlimit(Named(&RESOURCE), In(&RLIMIT)) => Zero, OwnThread
            .note("the hard RLIMIT_NOFILE cannot rise above what it was at the start");
        302 prlimit64(Int, Named(&RESOURCE), In(&RLIMIT), Out(&RLIMIT)) => Zero, OwnThread [ESRCH]
            .assisted();
        317 seccomp(Uint, FLAGS, Hex) => NUMBER, OwnThread
            .note("a filter cannot have a listener, and one that kills a thread kills its process");
        139 sysfs(Int, Hex, Hex) => NUMBER, Anywhere;
        436 close_range(Uint, Uint, FLAGS) => ClosedRange, OwnThread [EMFILE].assisted()
            .note("after CLOSE_RANGE_UNSHARE, a number is free only once no thread has it open");
    }

    refused {
        334 rseq(Hex, Uint, FLAGS, FLAGS) => ENOSYS("only the host knows when a thread changes its \
            CPU, and a false answer would corrupt the program's data").routine();
        219 restart_syscall() => ENOSYS("only the kernel itself makes this call");
        335 uretprobe() => ENOSYS("only the kernel's probe trampoline makes this call");

        425 io_uring_setup() => ENOSYS(RING);
        426 io_uring_enter() => ENOSYS(RING);
        427 io_uring_register() => ENOSYS(RING);

        101 ptrace() => EPERM("a tracer cannot see or control a program inside an enclave");
        323 userfaultfd() => ENOSYS(OTHER_MEMORY);
        216 remap_file_pages() => ENOSYS(OTHER_MEMORY);
        447 memfd_secret() => ENOSYS("its pages would lie outside the enclave");
        453 map_shadow_stack() => ENOSYS("translated code does not use the shadow stack");
        329 pkey_mprotect() => ENOSYS(KEYS);
        330 pkey_alloc() => ENOSPC(KEYS);
        331 pkey_free() => EINVAL(KEYS);
        256 migrate_pages() => ENOSYS(NUMA);
        450 set_mempolicy_home_node() => ENOSYS(NUMA);
        154 modify_ldt() => ENOSYS(SEGMENTS);
        205 set_thread_area() => ENOSYS(SEGMENTS);
        211 get_thread_area() => ENOSYS(SEGMENTS);
        172 iopl() => EPERM(PORTS);
        173 ioperm() => EPERM(PORTS);

        444 landlock_create_ruleset() => ENOSYS(LANDLOCK);
        445 landlock_add_rule() => ENOSYS(LANDLOCK);
        446 landlock_restrict_self() => ENOSYS(LANDLOCK);
        321 bpf() => ENOSYS("its requests are full of pointers, and its programs run unchecked");
        298 perf_event_open() => ENOSYS("the counters do not see inside an enclave");
        300 fanotify_init() => ENOSYS(FANOTIFY);
        301 fanotify_mark() => ENOSYS(FANOTIFY);
        304 open_by_handle_at() => EPERM("a file handle would bypass the checks on paths");
        179 quotactl() => ENOSYS(QUOTA);
        443 quotactl_fd() => ENOSYS(QUOTA);
        428 open_tree() => ENOSYS(MOUNT_API);
        429 move_mount() => ENOSYS(MOUNT_API);
        430 fsopen() => ENOSYS(MOUNT_API);
        431 fsconfig() => ENOSYS(MOUNT_API);
        432 fsmount() => ENOSYS(MOUNT_API);
        433 fspick() => ENOSYS(MOUNT_API);
        442 mount_setattr() => ENOSYS(MOUNT_API);
        467 open_tree_attr() => ENOSYS(MOUNT_API);
        459 lsm_get_self_attr() => ENOSYS(LSM);
        460 lsm_set_self_attr() => ENOSYS(LSM);
        461 lsm_list_modules() => ENOSYS(LSM);

        169 reboot() => EPERM(KERNEL);
        175 init_module() => EPERM(KERNEL);
        176 delete_module() => EPERM(KERNEL);
        313 finit_module() => EPERM(KERNEL);
        246 kexec_load() => EPERM(KERNEL);
        320 kexec_file_load() => EPERM(KERNEL);

        212 lookup_dcookie() => ENOSYS(OBSOLETE);
        134 uselib() => ENOSYS(ABSENT);
        156 _sysctl() => ENOSYS(ABSENT);
        174 create_module() => ENOSYS(ABSENT);
        177 get_kernel_syms() => ENOSYS(ABSENT);
        178 query_module() => ENOSYS(ABSENT);
        180 nfsservctl() => ENOSYS(ABSENT);
        181 getpmsg() => ENOSYS(ABSENT);
        182 putpmsg() => ENOSYS(ABSENT);
        183 afs_syscall() => ENOSYS(ABSENT);
        184 tuxcall() => ENOSYS(ABSENT);
        185 security() => ENOSYS(ABSENT);
        214 epoll_ctl_old() => ENOSYS(ABSENT);
        215 epoll_wait_old() => ENOSYS(ABSENT);
        236 vserver() => ENOSYS(ABSENT);
    }
}
