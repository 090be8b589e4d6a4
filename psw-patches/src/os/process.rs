//! The host's own `fork`, and the parts of `execve` that the kernel would have done.

use super::check;
use rustix::process::{self, DumpableBehavior, Pid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use std::io;
use std::os::fd::RawFd;

/// `None` in the child. The caller holds every lock that the child is going to use.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the C library keeps its allocator usable, and the caller sees to Ratel's own locks.
    check(unsafe { libc::fork() }).map(|pid| Pid::from_raw(pid as i32))
}

/// Closes the program's descriptors, which are below `limit`, except those in a rising list.
pub fn close_all_but(kept: &[RawFd], limit: RawFd) {
    let mut first = 0;
    for next in kept.iter().copied().filter(|fd| (0..limit).contains(fd)).chain([limit]) {
        if first < next {
            // SAFETY: no value in Ratel owns a descriptor below the limit.
            unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) };
        }
        first = first.max(next + 1);
    }
}

/// Says whether it closed the descriptor.
pub fn close_on_exec(fd: RawFd, limit: RawFd) -> bool {
    // SAFETY: as above, and F_GETFD takes no pointer.
    unsafe {
        let closes = fd < limit && libc::fcntl(fd, libc::F_GETFD) & libc::FD_CLOEXEC != 0;
        if closes {
            libc::close(fd);
        }
        closes
    }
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
pub fn settle_credentials() -> io::Result<()> {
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
