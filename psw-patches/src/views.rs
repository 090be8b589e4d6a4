//! The files behind the enclave's mappings.

use crate::os::{call, view::View};
use std::collections::HashMap;
use std::io;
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
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, View>> {
        self.open.lock().expect("a panic ends the process")
    }

    pub fn add(&self, view: View) -> u64 {
        let handle = self.next_handle.fetch_add(1, Relaxed);
        self.lock().insert(handle, view);
        handle
    }

    pub fn with(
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

    pub fn close(&self, handle: u64) {
        self.lock().remove(&handle);
    }
}

/// Leaves what the enclave's map records about a file.
pub fn describe(fd: RawFd, into: &mut [u8]) -> io::Result<()> {
    let (device, inode, writable) = call::identify(fd)?;
    let path = std::fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
    let path = path.as_os_str().as_bytes();
    let record = [[device, inode, writable.into(), path.len() as u64].as_bytes(), path].concat();
    into[..record.len()].copy_from_slice(&record);
    Ok(())
}
