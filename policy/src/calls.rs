//! What a policy's rules on system calls come to, for each number.

use crate::{Action, Policy};
use linux_raw_sys::general::{__NR_clone, CLONE_THREAD};
use ratel_syscalls::{Call, Errno, rows};

pub const NUMBERS: usize = 512;

/// A `clone` that makes a process is matched under this number, so that a rule on `fork` covers it.
pub const FORKING_CLONE: u64 = NUMBERS as u64 - 1;

#[rustfmt::skip]
pub const GROUPS: [(&str, &str); 9] = [
    ("@io", "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close \
        close_range dup dup2 dup3 fcntl ioctl pipe pipe2 sendfile splice tee vmsplice \
        copy_file_range poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait \
        epoll_pwait epoll_pwait2 eventfd eventfd2 io_setup io_destroy io_submit io_cancel \
        io_getevents io_pgetevents"),
    ("@files", "open openat openat2 creat stat lstat fstat newfstatat statx statfs fstatfs access \
        faccessat faccessat2 readlink readlinkat getdents getdents64 getcwd chdir fchdir mkdir \
        mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat mknod \
        mknodat truncate ftruncate fallocate chmod fchmod fchmodat fchmodat2 chown fchown lchown \
        fchownat utime utimes futimesat utimensat umask flock fsync fdatasync sync syncfs \
        sync_file_range fadvise64 readahead cachestat getxattr lgetxattr fgetxattr getxattrat \
        listxattr llistxattr flistxattr listxattrat setxattr lsetxattr fsetxattr setxattrat \
        removexattr lremovexattr fremovexattr removexattrat file_getattr file_setattr inotify_init \
        inotify_init1 inotify_add_watch inotify_rm_watch memfd_create"),
    ("@network", "socket socketpair connect bind listen accept accept4 sendto sendmsg sendmmsg \
        recvfrom recvmsg recvmmsg shutdown getsockname getpeername getsockopt setsockopt"),
    ("@memory", "brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock \
        mlockall munlockall membarrier process_madvise process_vm_readv process_vm_writev mseal \
        mbind set_mempolicy get_mempolicy move_pages"),
    ("@process", "clone fork vfork execve execveat wait4 waitid setsid setpgid kill tkill tgkill \
        rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open pidfd_getfd pidfd_send_signal kcmp \
        process_mrelease setpriority ioprio_set sched_setaffinity sched_setattr sched_setparam \
        sched_setscheduler setrlimit prctl personality seccomp"),
    ("@basic", "arch_prctl set_tid_address set_robust_list get_robust_list futex futex_wait \
        futex_waitv futex_wake futex_requeue getrandom getrlimit prlimit64 getrusage times sysinfo \
        uname getpid getppid gettid getpgid getpgrp getsid getuid geteuid getresuid getgid getegid \
        getresgid getgroups capget getpriority ioprio_get sched_yield sched_getaffinity \
        sched_getattr sched_getparam sched_getscheduler sched_get_priority_max \
        sched_get_priority_min sched_rr_get_interval"),
    ("@signals", "rt_sigaction rt_sigprocmask rt_sigpending rt_sigsuspend rt_sigtimedwait \
        sigaltstack pause signalfd signalfd4 alarm getitimer setitimer nanosleep clock_nanosleep \
        clock_getres timer_create timer_settime timer_gettime timer_getoverrun timer_delete \
        timerfd_create timerfd_settime timerfd_gettime"),
    ("@ipc", "shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl \
        mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr add_key request_key \
        keyctl"),
    ("@system", "mount umount2 chroot pivot_root unshare setns swapon swapoff acct syslog vhangup \
        sethostname setdomainname settimeofday clock_settime adjtimex clock_adjtime setuid setreuid \
        setresuid setfsuid setgid setregid setresgid setfsgid setgroups capset name_to_handle_at \
        statmount listmount ustat sysfs"),
];

/// A rule that restricts the first of these also holds for the others, which do the same.
#[rustfmt::skip]
const SPELLINGS: [&str; 22] = [
    "open openat openat2 creat", "mkdir mkdirat", "unlink unlinkat", "rename renameat renameat2",
    "link linkat", "symlink symlinkat", "mknod mknodat", "readlink readlinkat",
    "access faccessat faccessat2", "chmod fchmod fchmodat fchmodat2", "chown fchown lchown fchownat",
    "utime utimes futimesat utimensat", "stat lstat newfstatat statx", "truncate ftruncate",
    "execve execveat", "accept accept4", "pipe pipe2", "dup dup2 dup3", "getdents getdents64",
    "sendmsg sendmmsg", "recvmsg recvmmsg", "fork vfork",
];

/// No rule holds for these. Without the first three a program could not end, and the vDSO answers
/// the others unseen.
pub const EXEMPT_CALLS: [&str; 7] =
    ["exit", "exit_group", "rt_sigreturn", "clock_gettime", "gettimeofday", "time", "getcpu"];

/// These would change where a path, an address or the id of a process leads.
const NAMESPACE_CALLS: [&str; 9] =
    ["mount", "umount2", "chroot", "pivot_root", "unshare", "setns", "swapon", "swapoff", "acct"];

pub fn number_of(name: &str) -> Option<usize> {
    rows().iter().find(|row| row.name == name).map(|row| row.number as usize)
}

pub fn rule_number(call: &Call) -> u64 {
    let forks = call.number == __NR_clone.into() && call.args[0] as u32 & CLONE_THREAD == 0;
    if forks { FORKING_CLONE } else { call.number }
}

/// A call's own rule comes first, then that of its older spelling, then its group's. The default
/// leaves a call that Ratel refuses with the errno on which programs fall back.
pub fn actions(policy: &Policy, fixes_names: bool) -> [Action; NUMBERS] {
    let mut actions = [Action::Allow; NUMBERS];
    // The runtime judges a `clone3` as the `clone` that it stands for.
    let working = rows().iter().filter(|row| row.status() != "refused" && row.name != "clone3");
    working.for_each(|row| actions[row.number as usize] = policy.default);
    let mut set = |names: &mut dyn Iterator<Item = &str>, change: &dyn Fn(Action) -> Action| {
        names.filter_map(number_of).for_each(|number| actions[number] = change(actions[number]));
    };
    for (name, action) in &policy.calls {
        let groups = GROUPS.iter().filter(|(group, _)| group == name);
        set(&mut groups.flat_map(|(_, members)| members.split(' ')), &|_| *action);
    }
    for (name, action) in &policy.calls {
        let families = SPELLINGS.iter().filter(|family| family.split(' ').next() == Some(name));
        set(&mut families.flat_map(|family| family.split(' ')), &|old| old.max(*action));
    }
    for (name, action) in &policy.calls {
        set(&mut [name.as_str()].into_iter(), &|_| *action);
    }
    if fixes_names {
        set(&mut NAMESPACE_CALLS.into_iter(), &|old| old.max(Action::Deny(Errno::EPERM.0)));
        // Its flags lie in memory, and programs fall back to `openat`.
        let unknown = Action::Deny(Errno::ENOSYS.0);
        set(&mut ["openat2"].into_iter(), &|old| if old == Action::Kill { old } else { unknown });
    }
    set(&mut EXEMPT_CALLS.into_iter(), &|_| Action::Allow);
    let on_fork = policy.calls.iter().filter(|(name, _)| name == "fork").map(|(_, action)| *action);
    actions[FORKING_CLONE as usize] = on_fork.fold(actions[__NR_clone as usize], Action::max);
    actions
}
