//! The files behind the enclave's mappings.

use super::Ocall;
use crate::os::descriptors::HiddenFds;
use crate::os::{call, errno, lock, view::View};
use ratel_abi::ocall::{Op, area};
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

    fn close(&self, handle: u64) {
        self.lock().remove(&handle);
    }
}

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, ref mut buffer, op, args: [first, second, third, fourth, fifth, ..], .. } =
        *ocall;
    match op {
        Op::OpenView => {
            let view = View::open(first as RawFd, second, third, fourth as i32, fifth != 0)?;
            if fifth != 0 {
                check_unshared(host.hidden, first as RawFd, second..second.saturating_add(third))?;
            }
            describe(first as RawFd, buffer.service(area::SERVICE_SIZE)?)?;
            Ok(host.views.add(view))
        }
        Op::ReadView => host.views.with(first, |view| view.read(second, buffer.service(third)?)),
        Op::WriteView => {
            host.charge(third)?;
            host.views.with(first, |view| view.write(second, buffer.service(third)?))
        }
        Op::SyncView => host.views.with(first, View::sync),
        Op::PunchView => host.views.with(first, |view| view.punch(second, third)),
        Op::ProbeView => {
            let pages = buffer.service(third / PAGE_SIZE)?;
            host.views.with(first, |view| view.probe(second, pages))
        }
        Op::CloseView => {
            host.views.close(first);
            Ok(0)
        }
        _ => errno(libc::EINVAL),
    }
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
                && lines.any(|line| conflicts(&String::from_utf8_lossy(&line)) == Some(true))
        }))
    })?;
    if others { Err(io::Error::from_raw_os_error(libc::EBUSY)) } else { Ok(()) }
}

/// Leaves what the enclave's map records about a file.
pub fn describe(fd: RawFd, into: &mut [u8]) -> io::Result<()> {
    let (device, inode, writable) = call::identify(fd)?;
    let path = fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
    let path = path.as_os_str().as_bytes();
    let record = [[device, inode, writable.into(), path.len() as u64].as_bytes(), path].concat();
    into[..record.len()].copy_from_slice(&record);
    Ok(())
}
