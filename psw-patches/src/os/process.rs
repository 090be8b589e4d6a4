//! The host's own `fork`, and the parts of `execve` that the kernel would have done.

use super::check;
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;

/// `None` in the child. The caller holds every lock that the child is going to use.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the C library keeps its allocator usable, and the caller sees to Ratel's own locks.
    check(unsafe { libc::fork() }).map(|pid| Pid::from_raw(pid as i32))
}

/// As [`fork`], with any flags that share neither memory nor descriptors.
pub fn clone(flags: u32) -> io::Result<Option<Pid>> {
    assert_eq!(flags as i32 & (libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS), 0);
    let clone = || {
        // SAFETY: no thread is in the heap, and the caller sees to Ratel's own locks. The C
        // library's record of the thread keeps the parent's id, as after `fork_hidden`.
        check(unsafe {
            libc::syscall(libc::SYS_clone, u64::from(flags), 0usize, 0usize, 0usize, 0usize)
        })
    };
    super::heap::with_others_out(clone).map(|pid| Pid::from_raw(pid as i32))
}

/// Whether this process could wait for that one, whatever its signal.
pub fn is_child(pid: i32) -> bool {
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: the only pointers are null.
    unsafe { libc::syscall(libc::SYS_waitid, libc::P_PID, pid, 0usize, options, 0usize) == 0 }
}

/// Reads the words at the same address in another process, as far as a debugger could.
pub fn peek<const N: usize>(pid: i32, place: &[AtomicU64; N]) -> io::Result<[u64; N]> {
    let (mut words, iov_len) = ([0; N], size_of_val(place));
    let local = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len };
    let remote = libc::iovec { iov_base: place.as_ptr().cast_mut().cast(), iov_len };
    // SAFETY: only `words` is written, and no more than its size.
    check(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } as i64).map(|_| words)
}

/// As [`fork`], but the child sends no signal when it ends, and `wait` sees it only with `__WCLONE`.
/// If this process has other threads, the child may make nothing but system calls.
pub fn fork_hidden() -> io::Result<Option<Pid>> {
    // SAFETY: the child needs no lock that another thread holds. The C library's record of the child's first thread
    // keeps the parent's id, which matters only to robust and owner-checking locks.
    let child = unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) };
    check(child).map(|pid| Pid::from_raw(pid as i32))
}

/// As [`fork`], but the child is an orphan from the start, and no signal tells of it.
///
/// A hidden child makes it and exits. That one shares this memory, so that the C library's `fork`
/// can take its locks, and runs on this very stack while the caller is suspended, as after `vfork`.
pub fn fork_orphan() -> io::Result<Option<Pid>> {
    extern "C" fn in_between(outcome: &mut io::Result<Option<Pid>>) -> usize {
        *outcome = fork();
        usize::from(matches!(outcome, Ok(None)))
    }
    let was_subreaper = process::child_subreaper()?;
    process::set_child_subreaper(None)?;
    let mut outcome = Err(io::Error::from_raw_os_error(libc::EAGAIN));
    let helper: i64;
    // SAFETY: the hidden child writes only `outcome` and the stack below the caller's, which waits
    // until it has exited. Only the orphan, which has a copy of all memory, goes on past this block.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {in_between}",
            "test rax, rax",
            "jnz 2f",
            "xor edi, edi",
            "mov eax, {exit}",
            "syscall",
            "2:",
            in_between = sym in_between,
            exit = const libc::SYS_exit,
            inout("rax") libc::SYS_clone => helper,
            in("rdi") libc::CLONE_VM | libc::CLONE_VFORK,
            in("rsi") 0,
            in("r12") &raw mut outcome,
            clobber_abi("C"),
        );
    }
    if !matches!(outcome, Ok(None)) {
        Pid::from_raw(helper.max(0) as i32).into_iter().for_each(wait_for_hidden);
        process::set_child_subreaper(was_subreaper)?;
    }
    outcome
}

/// As far as the hard limit.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let limits = process::getrlimit(Resource::Nofile);
    Ok(process::setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits })?)
}

/// Closes the descriptors in a range, except those in a rising list. No value may own one.
pub fn close_all_but(kept: &[RawFd], range: Range<RawFd>) {
    let mut first = range.start;
    for next in kept.iter().copied().filter(|fd| range.contains(fd)).chain([range.end]) {
        if first < next {
            // SAFETY: the call takes no pointers.
            unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) };
        }
        first = first.max(next.saturating_add(1));
    }
}

/// For one of the enclave's descriptors.
pub fn close(fd: RawFd) -> io::Result<()> {
    // SAFETY: no value in Ratel owns it.
    check(unsafe { libc::close(fd) }).map(drop)
}

pub fn closes_on_exec(fd: RawFd) -> bool {
    // SAFETY: F_GETFD takes no pointer and changes nothing.
    unsafe { libc::fcntl(fd, libc::F_GETFD) & libc::FD_CLOEXEC != 0 }
}

/// Whether offsets in the file are addresses, as in `/proc/PID/mem`. Linux lets only those be
/// negative.
pub fn reaches_memory(fd: RawFd) -> bool {
    // SAFETY: the call takes no pointers, and any other file refuses it or ignores the offset.
    unsafe { libc::lseek(fd, i64::MIN, libc::SEEK_SET) == i64::MIN }
}

/// EINVAL if the process has other threads.
pub fn check_alone() -> io::Result<()> {
    // SAFETY: with this flag the call changes nothing.
    check(unsafe { libc::unshare(libc::CLONE_THREAD) }).map(drop)
}

/// For its other heaps, the C library opens files at moments of its own choosing.
pub fn keep_to_one_heap() {
    // SAFETY: this only sets a limit.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Whether `execve` would refuse the file because someone has it open for writing. Linux looks at
/// the file before the arguments only since 6.8; before that, this never says so.
pub fn is_being_written(fd: RawFd) -> bool {
    let unreadable = usize::MAX;
    // SAFETY: with these arguments the call can only fail.
    let outcome = check(unsafe {
        libc::syscall(libc::SYS_execveat, fd, c"".as_ptr(), unreadable, 0usize, libc::AT_EMPTY_PATH)
    });
    outcome.is_err_and(|error| error.raw_os_error() == Some(libc::ETXTBSY))
}

/// Linux numbers a process's timers in turn, so a new one tells how many there have been.
pub fn delete_timers() {
    let mut newest = -1;
    // SAFETY: the only pointer is to a local. A timer that is never set sends no signal.
    unsafe {
        libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, 0usize, &raw mut newest);
        (0..=newest).for_each(|timer: i32| _ = libc::syscall(libc::SYS_timer_delete, timer));
    }
}

/// Gives this thread the credentials that it would have after running an ordinary file. Unlike
/// Linux, it cannot give back a capability that has been dropped.
pub fn apply_exec_credentials() -> io::Result<()> {
    let (user, group) = (process::geteuid(), process::getegid());
    // These fail only for an id that the user namespace does not map, which cannot be used anyway.
    let _ = thread::set_thread_res_gid(None, group, group);
    let _ = thread::set_thread_res_uid(None, user, user);
    // This is refused if the setting is locked.
    let _ = thread::set_keep_capabilities(false);

    let old = thread::capabilities(None)?;
    let those = |holds: fn(CapabilitySet) -> rustix::io::Result<bool>, of: CapabilitySet| {
        of.iter().filter(|one| holds(*one) == Ok(true)).collect::<CapabilitySet>()
    };
    let ambient = those(thread::capability_is_in_ambient_set, old.permitted & old.inheritable);
    let permitted = match user.is_root() || process::getuid().is_root() {
        true => those(thread::capability_is_in_bounding_set, old.permitted) | old.inheritable,
        false => ambient,
    } & old.permitted;
    let effective = if user.is_root() { permitted } else { ambient };
    thread::set_capabilities(None, CapabilitySets { effective, permitted, ..old })?;

    if user == process::getuid() && group == process::getgid() {
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    }
    Ok(())
}

/// Makes `target`, which the caller has set aside for this, a copy of `fd`.
pub fn copy_descriptor(fd: RawFd, target: RawFd) -> io::Result<()> {
    // SAFETY: the call takes no pointers, and no value in Ratel owns `target`.
    check(unsafe { libc::dup3(fd, target, libc::O_CLOEXEC) }).map(drop)
}

/// For any signal's number, and for 0.
pub fn kill(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::kill(pid, signal) }).map(drop)
}

/// Whether a process or a thread has this id, even one that has ended but not been waited for.
pub fn exists(id: i32) -> bool {
    id > 0 && !kill(id, 0).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

/// For a child of [`fork_hidden`], or any other.
pub fn wait_for_hidden(child: Pid) {
    // SAFETY: the only pointer is null.
    unsafe { libc::waitpid(child.as_raw_pid(), std::ptr::null_mut(), libc::__WALL) };
}

/// In nanoseconds: 0 if there is no such process.
pub fn cpu_time(pid: i32) -> u64 {
    const SCHEDULED: i32 = 2;
    let [seconds, nanoseconds] = super::cpu_time::read_clock(!pid << 3 | SCHEDULED);
    (seconds * 1_000_000_000 + nanoseconds) as u64
}
