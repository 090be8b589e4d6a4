//! Host files that Ratel opens for itself, above the program's descriptors.

use super::descriptor_limit;
use crate::calls::call_of;
use crate::calls::link::{OWN, own_call};
use crate::host::{self, Area};
use crate::process;
use alloc::{format, vec, vec::Vec};
use linux_raw_sys::general::{__NR_close, __NR_fstat, __NR_pread64, __NR_readlinkat, PATH_MAX};
use ratel_abi::ocall::{Op, area};
use ratel_core::status::Status;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

pub fn status(fd: i32) -> Result<Status, Errno> {
    let mut status = Status::default();
    own_call(__NR_fstat, &[fd as u64, OWN], status.as_mut_bytes()).map(|_| status)
}

/// A call whose first argument is a path, and whose second gets a `T`.
pub fn ask_about<T: FromBytes + IntoBytes>(number: u32, path: &[u8]) -> Result<T, Errno> {
    let mut buffer = [&vec![0; size_of::<T>()], path, b"\0"].concat();
    own_call(number, &[OWN + size_of::<T>() as u64, OWN], &mut buffer)?;
    Ok(T::read_from_prefix(&buffer).expect("it has room for one").0)
}

/// A path that leads to an open file, even a deleted one.
pub fn link_to(fd: i32) -> Vec<u8> {
    format!("/proc/thread-self/fd/{fd}").into()
}

pub fn link_target(directory: i32, path: &[u8]) -> Result<Vec<u8>, Errno> {
    let (mut buffer, answer) = (Vec::from(path), path.len() + 1);
    buffer.resize(answer + PATH_MAX as usize, 0);
    let args = [directory as u64, OWN, OWN + answer as u64, PATH_MAX.into()];
    let length = own_call(__NR_readlinkat, &args, &mut buffer)?;
    Ok(buffer[answer..][..length as usize].into())
}

/// All of a file under `/proc` that Linux writes in one piece.
pub fn read_text(fd: i32) -> Result<Vec<u8>, Errno> {
    // The longest is a `status` with 65,536 groups.
    for size in [4 << 10, 64 << 10, 1 << 20] {
        let mut text = vec![0; size as usize];
        let length = own_call(__NR_pread64, &[fd as u64, OWN, size, 0], &mut text)?;
        if length < size {
            text.truncate(length as usize);
            return Ok(text);
        }
    }
    Err(Errno::ENOMEM)
}

#[derive(Serialize, Deserialize)]
pub struct HiddenFile {
    fd: i32,
    /// The `vfork` child that opened it. In its parent, the number is another file's.
    #[serde(skip)]
    borrower: Option<i32>,
}

fn borrower() -> Option<i32> {
    process::vfork::is_child().then(process::pid)
}

impl HiddenFile {
    pub fn open(path: &[u8], flags: u32, mode: u64) -> Result<Self, Errno> {
        if path.is_empty() { Err(Errno::ENOENT) } else { Self::beneath(b"", path, flags, mode) }
    }

    pub fn in_memory() -> Result<Self, Errno> {
        Self::beneath(b"", b"", 0, 0)
    }

    /// An honest host follows no link in `path`, which is empty or starts with a slash.
    pub fn beneath(root: &[u8], path: &[u8], flags: u32, mode: u64) -> Result<Self, Errno> {
        let (whole, root_length) =
            ([root, path].concat(), if path.is_empty() { 0 } else { root.len() });
        Area::current().put(area::SERVICE, &whole);
        let args = [whole.len() as u64, flags.into(), mode, root_length as u64];
        let fd = i32::try_from(host::try_request(Op::OpenHidden, &args)?).ok();
        let fd = fd.filter(|fd| *fd >= descriptor_limit());
        let fd = fd.unwrap_or_else(|| host::lied("a hidden descriptor among the program's"));
        Ok(Self { fd, borrower: borrower() })
    }

    pub fn descriptor(&self) -> i32 {
        self.fd
    }
}

impl Drop for HiddenFile {
    fn drop(&mut self) {
        if self.borrower.is_none() || self.borrower == borrower() {
            // The table of descriptors may be locked, and `own_call` would look at it.
            host::whole_system_call(&call_of(__NR_close, &[self.fd as u64]));
        }
    }
}
