//! `struct stat`, and the same facts as `statx` gives them.

use alloc::{vec, vec::Vec};
use core::mem::offset_of;
use linux_raw_sys::general::{S_IFDIR, S_IFMT, STATX_BASIC_STATS, stat, statx};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct Stat {
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub padding: u32,
    pub represented_device: u64,
    pub size: u64,
    pub block_size: u64,
    pub blocks: u64,
    /// Of the last access, modification and change.
    pub times: [[u64; 2]; 3],
    pub unused: [u64; 3],
}

const _: () = assert!(size_of::<Stat>() == size_of::<stat>());

impl Stat {
    /// Of a file that exists only inside the enclave. It is root's, and dates from 1970.
    pub fn inside(inode: u64, mode: u32, size: u64) -> Self {
        let blocks = size.div_ceil(512);
        Self { inode, links: 1, mode, size, block_size: 4096, blocks, ..Self::default() }
    }

    /// `S_IFREG` or the like.
    pub fn kind(&self) -> u32 {
        self.mode & S_IFMT
    }

    pub fn check_directory(&self) -> Result<(), Errno> {
        if self.kind() == S_IFDIR { Ok(()) } else { Err(Errno::ENOTDIR) }
    }

    pub fn key(&self) -> (u64, u64) {
        (self.device, self.inode)
    }

    pub fn as_statx(&self) -> Vec<u8> {
        let parts = |device: u64| {
            [(device >> 8) as u32 & 0xfff, (device & 0xff | device >> 12 & !0xff) as u32]
        };
        let mut bytes = vec![0; size_of::<statx>()];
        for (offset, value) in [
            (offset_of!(statx, stx_mask), STATX_BASIC_STATS.as_bytes()),
            (offset_of!(statx, stx_blksize), (self.block_size as u32).as_bytes()),
            (offset_of!(statx, stx_nlink), [self.links as u32, self.user, self.group].as_bytes()),
            (offset_of!(statx, stx_mode), (self.mode as u16).as_bytes()),
            (offset_of!(statx, stx_ino), [self.inode, self.size, self.blocks].as_bytes()),
            (offset_of!(statx, stx_atime), self.times[0].as_bytes()),
            (offset_of!(statx, stx_mtime), self.times[1].as_bytes()),
            (offset_of!(statx, stx_ctime), self.times[2].as_bytes()),
            (offset_of!(statx, stx_rdev_major), parts(self.represented_device).as_bytes()),
            (offset_of!(statx, stx_dev_major), parts(self.device).as_bytes()),
        ] {
            bytes[offset..][..value.len()].copy_from_slice(value);
        }
        bytes
    }
}
