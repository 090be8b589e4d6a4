//! Ties the lives of a broker and its jail together.
//!
//! Each holds one end of a socket, and the kernel signals it when the other end closes. Unlike
//! `kill` and PR_SET_PDEATHSIG, that works after the broker has changed its user.

use super::{call, check, passing, process, relay};
use ratel_abi::exit_status::RATEL_FAILED;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Pid;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

const F_SETSIG: i32 = 10;

/// In a jail: the number that a descriptor from the broker gets, and the socket that brings it.
/// That is also the jail's stderr, which the broker reads once the jail has ended.
pub const PASSED: RawFd = 1;
pub const FD_SOCKET: RawFd = libc::STDERR_FILENO;
const JAILS_END: RawFd = 0;

/// In a broker. The first is 0 if there is no jail, or a thread is seeing to its end.
static JAIL: AtomicI32 = AtomicI32::new(0);
static WATCH_SOCKET: AtomicI32 = AtomicI32::new(-1);
static BROKERS_FD_SOCKET: AtomicI32 = AtomicI32::new(-1);
static MESSAGES: OnceLock<Box<WriteMessage>> = OnceLock::new();

pub fn is_own_jail(pid: u32) -> bool {
    JAIL.load(SeqCst) == pid as i32
}

/// Writes a message. A signal handler may call it.
type WriteMessage = dyn Fn(&[u8]) + Send + Sync;

/// A hang-up makes it readable too.
pub(super) fn signal_when_readable(fd: RawFd, signal: i32) -> io::Result<()> {
    // SAFETY: these commands take no pointers.
    unsafe {
        check(libc::fcntl(fd, F_SETSIG, signal))?;
        check(libc::fcntl(fd, libc::F_SETOWN, libc::getpid()))?;
        check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)).map(drop)
    }
}

fn has_hung_up(fd: RawFd) -> bool {
    let flags = libc::MSG_DONTWAIT | libc::MSG_PEEK;
    // SAFETY: the pointer is to one live byte.
    unsafe { libc::recv(fd, [0u8].as_mut_ptr().cast(), 1, flags) == 0 }
}

/// Makes these three the new jail's only descriptors. It must never drop a value that owns another.
pub fn attach_jail(watch_socket: OwnedFd, fd_socket: OwnedFd, device: RawFd) -> io::Result<()> {
    for (socket, number) in [(watch_socket, JAILS_END), (fd_socket, FD_SOCKET)] {
        process::copy_descriptor(socket.as_raw_fd(), number)?;
    }
    process::close_all_but(&[JAILS_END, FD_SOCKET, device], 0..RawFd::MAX);
    // The broker reads nothing while the jail lives.
    // SAFETY: the command takes no pointer.
    check(unsafe { libc::fcntl(FD_SOCKET, libc::F_SETFL, libc::O_NONBLOCK) })?;
    signal_when_readable(JAILS_END, libc::SIGKILL)?;
    if has_hung_up(JAILS_END) {
        call::exit(RATEL_FAILED);
    }
    Ok(())
}

/// In the broker, once its signal handlers are there.
pub fn watch(
    jail: Pid,
    watch_socket: OwnedFd,
    fd_socket: OwnedFd,
    messages: Box<WriteMessage>,
) -> io::Result<()> {
    WATCH_SOCKET.store(watch_socket.into_raw_fd(), SeqCst);
    BROKERS_FD_SOCKET.store(fd_socket.into_raw_fd(), SeqCst);
    MESSAGES.get_or_init(|| messages);
    JAIL.store(jail.as_raw_pid(), SeqCst);
    signal_when_readable(WATCH_SOCKET.load(SeqCst), relay::OWN_SIGNAL)?;
    follow_if_ended();
    Ok(())
}

/// It never waits, since the jail need not read.
pub fn send_to_jail(fd: RawFd) -> io::Result<()> {
    // SAFETY: the socket stays open in a broker, and the caller holds `fd`.
    let [fd_socket, fd] =
        [BROKERS_FD_SOCKET.load(SeqCst), fd].map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    passing::send(fd_socket, Some(fd), SendFlags::DONTWAIT)
}

pub fn receive_from_broker() -> io::Result<OwnedFd> {
    // SAFETY: the socket stays open in a jail.
    let fd_socket = unsafe { BorrowedFd::borrow_raw(FD_SOCKET) };
    let file = passing::receive(fd_socket, RecvFlags::DONTWAIT)?;
    file.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOMEM))
}

/// In a broker's forked child.
pub fn leave_to_parent() {
    JAIL.store(0, SeqCst);
    for socket in [&WATCH_SOCKET, &BROKERS_FD_SOCKET] {
        // It fails if there was no jail.
        let _ = process::close(socket.swap(-1, SeqCst));
    }
}

/// Ends the jail, if there is one, and gives its wait status. Its CPU time then counts as ours.
pub fn end_jail() -> Option<i32> {
    let (jail, mut status) = (Some(JAIL.swap(0, SeqCst)).filter(|jail| *jail != 0)?, 0);
    // SAFETY: the only pointer is to a local.
    unsafe {
        libc::shutdown(WATCH_SOCKET.load(SeqCst), libc::SHUT_RDWR);
        while libc::waitpid(jail, &mut status, libc::__WCLONE) == -1
            && *libc::__errno_location() == libc::EINTR
        {}
    }
    Some(status)
}

/// Ends the broker if its jail has ended. A signal handler may call this.
pub(super) fn follow_if_ended() {
    if JAIL.load(SeqCst) == 0 || !has_hung_up(WATCH_SOCKET.load(SeqCst)) {
        return;
    }
    let Some(status) = end_jail() else { return };
    let mut message_bytes = [0u8; 4096];
    // SAFETY: the pointer and the length are the array's.
    let length = unsafe {
        libc::recv(
            BROKERS_FD_SOCKET.load(SeqCst),
            message_bytes.as_mut_ptr().cast(),
            4096,
            libc::MSG_DONTWAIT,
        )
    };
    let signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status));
    let message: &[u8] = match signal {
        _ if length > 0 => &message_bytes[..length as usize],
        Some(libc::SIGSYS) => b"ratel: the jail stopped the enclave at a forbidden system call\n",
        // By the kernel for its memory or CPU time, or by a user: that is the program's end.
        Some(libc::SIGKILL) => b"",
        _ => b"ratel: the enclave's process crashed\n",
    };
    MESSAGES.get().inspect(|write| write(message));
    if let Some(signal @ (libc::SIGSYS | libc::SIGKILL)) = signal {
        super::core_flag::die_as(signal);
        call::exit(128 + signal as u8);
    }
    call::exit(RATEL_FAILED)
}
