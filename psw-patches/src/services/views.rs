//! The files behind the enclave's mappings.

use super::Context;
use crate::os::descriptors::HiddenFds;
use crate::os::{call, death_watch, lock, view::View};
use ratel_abi::ocall::{
    CloseView, FileInfo, OpenView, ProbeView, PunchView, ReadView, SyncView, WriteView,
};
use ratel_sgx_arch::PAGE_SIZE;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use zerocopy::IntoBytes;

#[derive(Default)]
pub struct Table {
    open: Mutex<HashMap<u64, View>>,
    next_handle: AtomicU64,
}

impl Table {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<u64, View>> {
        lock(&self.open)
    }

    fn add(&self, view: View) -> u64 {
        let handle = self.next_handle.fetch_add(1, Relaxed);
        self.lock().insert(handle, view);
        handle
    }

    fn with(
        &self,
        handle: u64,
        action: impl FnOnce(&mut View) -> io::Result<u64>,
    ) -> io::Result<u64> {
        action(
            self.lock()
                .get_mut(&handle)
                .ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))?,
        )
    }
}

pub fn open(cx: &mut Context, request: OpenView) -> io::Result<u64> {
    let OpenView { fd, offset, size, prot, is_shared } = request;
    let view = View::open(fd, offset, size, prot as i32, is_shared)?;
    // The search is slow, and a compiler makes a mapping for each of its writes.
    if is_shared && !cx.host.views.lock().values().any(|older| older.covers(&view)) {
        check_unshared(cx.host.hidden, fd, offset..offset.saturating_add(size))?;
    }
    describe(cx, fd)?;
    Ok(cx.host.views.add(view))
}

pub fn read(cx: &mut Context, ReadView { view, offset, size }: ReadView) -> io::Result<u64> {
    cx.host.views.with(view, |view| view.read(offset, cx.buffer.service(size)?))
}

pub fn write(cx: &mut Context, WriteView { view, offset, size }: WriteView) -> io::Result<u64> {
    cx.host.charge(size)?;
    cx.host.views.with(view, |view| view.write(offset, cx.buffer.service(size)?))
}

pub fn sync(cx: &mut Context, SyncView { view }: SyncView) -> io::Result<u64> {
    cx.host.views.with(view, View::sync)
}

pub fn close(cx: &mut Context, CloseView { view }: CloseView) -> io::Result<()> {
    cx.host.views.lock().remove(&view);
    Ok(())
}

pub fn punch(cx: &mut Context, PunchView { view, offset, size }: PunchView) -> io::Result<u64> {
    cx.host.views.with(view, |view| view.punch(offset, size))
}

pub fn probe(cx: &mut Context, ProbeView { view, offset, size }: ProbeView) -> io::Result<u64> {
    let pages = cx.buffer.service(size / PAGE_SIZE)?;
    cx.host.views.with(view, |view| view.probe(offset, pages))
}

/// EBUSY if another process has a shared mapping of these bytes, and one of the two can write. A
/// copy inside an enclave could not agree with it. Processes of other users cannot be seen.
fn check_unshared(hidden: &HiddenFds, fd: RawFd, offsets: Range<u64>) -> io::Result<()> {
    let (device, inode, writable) = call::identify(fd)?;
    let file = format!("{:02x}:{:02x} {inode} ", libc::major(device), libc::minor(device));
    let conflicts = |line: &str| {
        let mut fields = line.splitn(4, ' ');
        let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
        let [start, end, offset] =
            [start, end, fields.next()?].map(|n| u64::from_str_radix(n, 16).ok());
        let overlaps = offset? < offsets.end && offsets.start < offset? + (end? - start?);
        let may_write = writable || rights.contains('w');
        Some(fields.next()?.starts_with(&file) && rights.ends_with('s') && may_write && overlaps)
    };
    let others = hidden.with_limit_raised(|| {
        let names = fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut pids = names.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        Ok(pids.any(|pid| {
            let maps = File::open(format!("/proc/{pid}/maps")).into_iter().map(BufReader::new);
            let mut lines = maps.flat_map(|maps| maps.split(b'\n').map_while(Result::ok));
            pid != std::process::id()
                && !death_watch::is_own_jail(pid)
                && lines.any(|line| conflicts(&String::from_utf8_lossy(&line)) == Some(true))
        }))
    })?;
    if others { Err(io::Error::from_raw_os_error(libc::EBUSY)) } else { Ok(()) }
}

/// Leaves what the enclave's map records about a file.
pub fn describe(cx: &mut Context, fd: RawFd) -> io::Result<()> {
    let (device, inode, writable) = call::identify(fd)?;
    let path = fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
    let path = path.as_os_str().as_bytes();
    let info =
        FileInfo { device, inode, is_writable: writable.into(), path_length: path.len() as u64 };
    cx.buffer.leave(&[info.as_bytes(), path].concat());
    Ok(())
}
