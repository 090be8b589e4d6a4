//! Host files that Ratel opens for itself, above the program's descriptors.

use super::descriptor_limit;
use crate::calls::link::{OWN, own_call};
use crate::host::{self, Area};
use alloc::{format, vec, vec::Vec};
use core::mem::offset_of;
use linux_raw_sys::general::{
    __NR_close, __NR_fstat, __NR_pread64, __NR_readlinkat, PATH_MAX, stat,
};
use ratel_abi::ocall::{Op, area};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

/// The parts of a `struct stat` that the runtime looks at.
pub struct Status {
    pub device: u64,
    pub inode: u64,
    pub mode: u32,
    pub size: u64,
}

pub fn status(fd: i32) -> Result<Status, Errno> {
    let mut words = [0u64; size_of::<stat>() / 8];
    own_call(__NR_fstat, &[fd as u64, OWN], words.as_mut_bytes())?;
    Ok(Status {
        device: words[offset_of!(stat, st_dev) / 8],
        inode: words[offset_of!(stat, st_ino) / 8],
        mode: words[offset_of!(stat, st_mode) / 8] as u32,
        size: words[offset_of!(stat, st_size) / 8],
    })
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
pub struct HiddenFile(i32);

impl HiddenFile {
    pub fn open(path: &[u8], flags: u32, mode: u64) -> Result<Self, Errno> {
        Area::current().put(area::SERVICE, path);
        let fd = host::try_request(Op::OpenHidden, &[path.len() as u64, flags.into(), mode])?;
        let fd = i32::try_from(fd).ok().filter(|fd| *fd >= descriptor_limit());
        Ok(Self(fd.unwrap_or_else(|| host::lied("a hidden descriptor among the program's"))))
    }

    pub fn descriptor(&self) -> i32 {
        self.0
    }

    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        let args = [self.0 as u64, OWN, into.len() as u64, offset];
        own_call(__NR_pread64, &args, into).map(|count| count as usize)
    }
}

impl Drop for HiddenFile {
    fn drop(&mut self) {
        let _ = own_call(__NR_close, &[self.0 as u64], &mut []);
    }
}
