//! A process beside a run that does for it what the user has asked: it keeps the user's rights and
//! working directory, whatever the program does to its own, and no policy binds it.

use super::descriptors::HiddenFds;
use super::{call, cmdline, passing, process, relay, requests};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, socketpair};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

/// Gives the socket by which the run's processes [`connect`]. The helper is nobody's child, takes no
/// signals, and has only the other end and the `kept` descriptors.
pub fn start(name: &CStr, kept: &[RawFd], serve: impl FnOnce(OwnedFd)) -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let (first, second) = socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
    // A copy never has the number of a standard stream that is closed.
    let (ours, theirs) = (first.try_clone()?, second.try_clone()?);
    drop((first, second));
    if process::fork_orphan()?.is_some() {
        return Ok(ours);
    }
    relay::pass_all_signals_on();
    let mut kept = [kept, &[theirs.as_raw_fd()]].concat();
    kept.sort();
    process::close_all_but(&kept, 0..RawFd::MAX);
    // It can do its work without any of these.
    let _ = (rustix::process::setsid(), rustix::thread::set_name(name));
    let _ = cmdline::show(name.to_bytes_with_nul().into(), name.count_bytes() as u64 + 1);
    let _ = process::raise_descriptor_limit();
    serve(theirs);
    call::exit(0)
}

/// Gives a connection of this process's own, whose first record is `greeting`.
pub fn connect(hidden: &HiddenFds, helper: BorrowedFd, greeting: &[u8]) -> io::Result<OwnedFd> {
    let [ours, theirs] = requests::pair(hidden)?;
    send(ours.as_fd(), greeting)?;
    // Descriptors in flight count against the limit too.
    hidden.with_limit_raised(|| passing::send(helper, Some(theirs.as_fd()), SendFlags::empty()))?;
    Ok(ours)
}

/// In the helper. `None` once all of the run's processes have ended.
pub fn accept(socket: BorrowedFd) -> Option<OwnedFd> {
    passing::receive(socket, RecvFlags::empty()).ok()?
}

pub fn send(connection: BorrowedFd, record: &[u8]) -> io::Result<()> {
    let send = || rustix::net::send(connection, record, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send).map(drop)?)
}

/// It is empty if the other side has hung up.
pub fn receive(connection: BorrowedFd) -> Vec<u8> {
    let receive = |into: &mut [u8], flags| {
        let outcome =
            rustix::io::retry_on_intr(|| rustix::net::recv(connection, &mut *into, flags));
        outcome.map_or(0, |(_, length)| length)
    };
    let mut record = vec![0; receive(&mut [], RecvFlags::PEEK | RecvFlags::TRUNC)];
    if !record.is_empty() {
        receive(&mut record, RecvFlags::empty());
    }
    record
}
