//! What `stat` and `statx` say of a file that exists only inside the enclave.

use alloc::{vec, vec::Vec};
use core::mem::offset_of;
use linux_raw_sys::general::{STATX_BASIC_STATS, stat, statx};
use zerocopy::IntoBytes;

const BLOCK_SIZE: u32 = 4096;

/// It is root's, on device 0, and dates from 1970.
pub struct Status {
    pub inode: u64,
    pub mode: u32,
    pub size: u64,
}

impl Status {
    pub fn as_stat(&self) -> Vec<u8> {
        structure::<stat>(&[
            (offset_of!(stat, st_ino), self.inode.as_bytes()),
            (offset_of!(stat, st_nlink), &[1]),
            (offset_of!(stat, st_mode), self.mode.as_bytes()),
            (offset_of!(stat, st_size), self.size.as_bytes()),
            (offset_of!(stat, st_blksize), BLOCK_SIZE.as_bytes()),
        ])
    }

    pub fn as_statx(&self) -> Vec<u8> {
        structure::<statx>(&[
            (offset_of!(statx, stx_mask), STATX_BASIC_STATS.as_bytes()),
            (offset_of!(statx, stx_ino), self.inode.as_bytes()),
            (offset_of!(statx, stx_nlink), &[1]),
            (offset_of!(statx, stx_mode), (self.mode as u16).as_bytes()),
            (offset_of!(statx, stx_size), self.size.as_bytes()),
            (offset_of!(statx, stx_blksize), BLOCK_SIZE.as_bytes()),
        ])
    }
}

fn structure<T>(fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; size_of::<T>()];
    for (offset, value) in fields {
        bytes[*offset..][..value.len()].copy_from_slice(value);
    }
    bytes
}
