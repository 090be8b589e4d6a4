//! Shared mappings, which lie in host memory: the public window.

use super::{Host, Ocall, views};
use crate::os::call::{self, Outcome};
use crate::os::errno;
use ratel_abi::ocall::{Op, area};
use ratel_sgx_arch::PAGE_SIZE;
use std::io;
use std::os::fd::RawFd;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, op, args: [first, second, third, fourth, ..], .. } = *ocall;
    match op {
        Op::MapPublic => map(ocall, |fd, _, map| map(fd))?,
        Op::Protect => host.window.protect(first, second, third)?,
        Op::UnmapPublic => host.window.unmap(first, second)?,
        Op::MovePublic => host.window.remap(first, second, third, fourth)?,
        Op::SyncPublic => host.window.sync(first, second, third)?,
        Op::PunchPublic => host.window.punch(first, second)?,
        Op::ProbePublic => host.window.probe(first, ocall.buffer.service(second / PAGE_SIZE)?)?,
        Op::AttachPublic => host.window.attach([first, second, third, fourth], host.is_jail())?,
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

/// `place` is given the descriptor or -1, the size, and a function that maps a descriptor.
pub fn map(
    ocall: &mut Ocall,
    place: impl FnOnce(RawFd, u64, &dyn Fn(RawFd) -> io::Result<()>) -> io::Result<()>,
) -> io::Result<()> {
    let Ocall { host, args: [start, size, prot, fd, offset, ..], .. } = *ocall;
    let fd = fd as RawFd;
    if fd >= 0 {
        charge(host, fd, size)?;
    }
    place(fd, size, &|fd| host.window.map(start, size, prot, fd, offset))?;
    if fd >= 0 {
        views::describe(fd, ocall.buffer.service(area::SERVICE_SIZE)?)?;
    }
    Ok(())
}

pub fn futex(ocall: &Ocall) -> Outcome {
    ocall.host.window.futex(ocall.args, ocall.buffer.work_pending())
}

/// A shared mapping of a file that is open for writing counts as written whole.
fn charge(host: &Host, fd: RawFd, size: u64) -> io::Result<()> {
    let is_limited =
        host.shared_usage.is_some_and(|shared_usage| shared_usage.limits.written.is_some());
    if is_limited && call::identify(fd)?.2 { host.charge(size) } else { Ok(()) }
}
