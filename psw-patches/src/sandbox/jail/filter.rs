//! The system calls that a jail may make. Any other kills it.

use crate::os::death_watch::{FD_SOCKET, PASSED};
use libc::*;
use ratel_abi::config::{Config, flags};
use seccompiler::SeccompAction::{self, Allow, Errno, KillProcess};
use seccompiler::{BpfProgram, SeccompCondition, SeccompFilter, SeccompRule, TargetArch};
use seccompiler::{SeccompCmpArgLen::Dword, SeccompCmpOp::Eq};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;

const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
const ARCH_SET_CPUID: i32 = 0x1012;

/// What the C library passes for a new thread.
const THREAD: i32 = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_CLEARTID;

/// These act only on the jail's own memory, threads, signals and timers.
const FREE: &[i64] = &[
    SYS_futex,
    SYS_mmap,
    SYS_mprotect,
    SYS_pkey_mprotect,
    SYS_munmap,
    SYS_mremap,
    SYS_madvise,
    SYS_brk,
    SYS_membarrier,
    SYS_rt_sigreturn,
    SYS_rt_sigprocmask,
    SYS_rt_sigaction,
    SYS_sigaltstack,
    SYS_restart_syscall,
    SYS_set_robust_list,
    SYS_rseq,
    SYS_exit,
    SYS_exit_group,
    SYS_getpid,
    SYS_gettid,
    SYS_getrandom,
    SYS_sched_yield,
    SYS_getcpu,
    SYS_clock_gettime,
    SYS_gettimeofday,
    SYS_time,
    SYS_getrusage,
    SYS_setitimer,
    SYS_getitimer,
    SYS_timer_create,
    SYS_timer_settime,
    SYS_timer_delete,
    // These only read how the broker's thread is scheduled.
    SYS_sched_getaffinity,
    SYS_sched_getattr,
    // The second filter answers this.
    SYS_clone3,
];

pub fn apply(config: &Config, device: RawFd) -> io::Result<()> {
    let own = std::process::id() as i32;
    // Each with the values of its first arguments.
    let narrow: &[(i64, &[i32])] = &[
        (SYS_clone, &[THREAD]),
        (SYS_tgkill, &[own]),
        (SYS_rt_tgsigqueueinfo, &[own]),
        (SYS_sched_setaffinity, &[0]),
        (SYS_sched_setattr, &[0]),
        (SYS_prlimit64, &[0, RLIMIT_CPU as i32]),
        // A final message, for the broker to print.
        (SYS_write, &[FD_SOCKET]),
        // Before it dies of a signal.
        (SYS_prctl, &[PR_SET_DUMPABLE]),
        // The simulator's checks.
        (SYS_prctl, &[PR_SET_SYSCALL_USER_DISPATCH]),
        (SYS_prctl, &[PR_SET_TSC]),
        (SYS_arch_prctl, &[ARCH_SET_CPUID]),
    ];
    // A file to map is closed at once. A segment has no descriptor to pass.
    let for_public_memory: &[(i64, &[i32])] = match config.flags & flags::ANY_PUBLIC_MEMORY {
        0 => &[],
        flags::PUBLIC_PLAIN_FILES => &[(SYS_recvmsg, &[FD_SOCKET]), (SYS_close, &[PASSED])],
        _ => &[(SYS_recvmsg, &[FD_SOCKET]), (SYS_close, &[PASSED]), (SYS_shmat, &[])],
    };
    let device = [(SYS_ioctl, std::slice::from_ref(&device))];
    let free = FREE.iter().map(|number| (*number, &[][..]));
    let allowed = free.chain(narrow.iter().chain(for_public_memory).copied()).chain(device);

    // A filter cannot see the flags of `clone3`. The C library falls back on `clone`.
    install([(SYS_clone3, &[][..])], Errno(ENOSYS as u32), Allow)
        .and_then(|()| install(allowed, Allow, KillProcess))
        .map_err(io::Error::other)
}

fn install<'a>(
    calls: impl IntoIterator<Item = (i64, &'a [i32])>,
    listed: SeccompAction,
    others: SeccompAction,
) -> Result<(), seccompiler::Error> {
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for (number, values) in calls {
        let equals = |(at, value): (u8, &i32)| SeccompCondition::new(at, Dword, Eq, *value as u64);
        let conditions: Vec<_> = (0..).zip(values).map(equals).collect::<Result<_, _>>()?;
        let alternatives = rules.entry(number).or_default();
        if !conditions.is_empty() {
            alternatives.push(SeccompRule::new(conditions)?);
        }
    }
    let filter = SeccompFilter::new(rules, others, listed, TargetArch::x86_64)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
