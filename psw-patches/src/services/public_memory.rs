//! Shared mappings, which lie in host memory: the public window.

use super::{Context, Host, views};
use crate::os::call::{self, Outcome};
use ratel_abi::ocall::{AttachPublic, DiscardPublic, MapPublic, MovePublic, ProbePublic, Protect};
use ratel_abi::ocall::{PublicFutex, PublicFutexes, PunchPublic, SyncPublic, UnmapPublic};
use ratel_sgx_arch::PAGE_SIZE;
use std::io;
use std::os::fd::RawFd;

pub fn map(cx: &mut Context, request: MapPublic) -> io::Result<()> {
    map_with(cx, request, |map| map(request.fd))
}

/// `choose` is given a function that maps a descriptor, and calls it with the one to use.
pub fn map_with(
    cx: &mut Context,
    MapPublic { start, size, prot, fd, offset }: MapPublic,
    choose: impl FnOnce(&dyn Fn(RawFd) -> io::Result<()>) -> io::Result<()>,
) -> io::Result<()> {
    if fd >= 0 {
        charge(cx.host, fd, size)?;
    }
    choose(&|fd| cx.host.window.map(start, size, prot, fd, offset))?;
    if fd >= 0 { views::describe(cx, fd) } else { Ok(()) }
}

pub fn protect(cx: &mut Context, Protect { start, size, prot }: Protect) -> io::Result<()> {
    cx.host.window.protect(start, size, prot)
}

pub fn unmap(cx: &mut Context, UnmapPublic { start, size }: UnmapPublic) -> io::Result<()> {
    cx.host.window.unmap(start, size)
}

pub fn remap(cx: &mut Context, request: MovePublic) -> io::Result<()> {
    cx.host.window.remap(request.start, request.size, request.new_start, request.new_size)
}

pub fn sync(cx: &mut Context, SyncPublic { start, size, flags }: SyncPublic) -> io::Result<()> {
    cx.host.window.sync(start, size, flags)
}

pub fn attach(cx: &mut Context, request: AttachPublic) -> io::Result<()> {
    cx.host.window.attach(request, cx.host.is_jail())
}

pub fn futex(cx: &mut Context, request: PublicFutex) -> io::Result<Outcome> {
    Ok(cx.host.window.futex(request, cx.buffer.work_pending()))
}

pub fn wait_on_all(cx: &mut Context, request: PublicFutexes) -> io::Result<Outcome> {
    let list = cx.buffer.read_service(request.count.saturating_mul(24))?;
    let list = list.as_chunks::<24>().0.iter().map(|entry| zerocopy::transmute!(*entry));
    cx.host.window.wait_on_all(&Vec::from_iter(list), request, cx.buffer.work_pending())
}

pub fn punch(cx: &mut Context, PunchPublic { start, size }: PunchPublic) -> io::Result<()> {
    cx.host.window.punch(start, size, false)
}

pub fn discard(cx: &mut Context, DiscardPublic { start, size }: DiscardPublic) -> io::Result<()> {
    cx.host.window.punch(start, size, true)
}

pub fn probe(cx: &mut Context, ProbePublic { start, size }: ProbePublic) -> io::Result<()> {
    cx.host.window.probe(start, cx.buffer.service(size / PAGE_SIZE)?)
}

/// A shared mapping of a file that is open for writing counts as written whole.
fn charge(host: &Host, fd: RawFd, size: u64) -> io::Result<()> {
    let is_limited =
        host.shared_usage.is_some_and(|shared_usage| shared_usage.limits.written.is_some());
    if is_limited && call::identify(fd)?.2 { host.charge(size) } else { Ok(()) }
}
