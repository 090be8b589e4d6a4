//! A read-only file whose bytes are inside the enclave.

use alloc::{borrow::Cow, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use linux_raw_sys::general::{SEEK_CUR, SEEK_END, SEEK_SET};
use ratel_syscalls::{Errno, ProgramMemory};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    bytes: Cow<'static, [u8]>,
    #[serde(with = "Position")]
    position: AtomicU64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "AtomicU64")]
struct Position(#[serde(getter = "load")] u64);

fn load(position: &AtomicU64) -> u64 {
    position.load(Relaxed)
}

impl From<Position> for AtomicU64 {
    fn from(position: Position) -> Self {
        Self::new(position.0)
    }
}

impl Snapshot {
    pub fn new(bytes: impl Into<Cow<'static, [u8]>>) -> Self {
        Self { bytes: bytes.into(), position: AtomicU64::new(0) }
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub fn position(&self) -> u64 {
        self.position.load(Relaxed)
    }

    /// Other bytes, at the same position.
    pub fn renewed(&self, bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), position: self.position().into() }
    }

    /// `pread`, or `read` without an offset.
    pub fn read(
        &self,
        memory: &impl ProgramMemory,
        address: u64,
        count: u64,
        offset: Option<u64>,
    ) -> Result<u64, Errno> {
        let start = offset.unwrap_or_else(|| self.position.load(Relaxed));
        i64::try_from(start).map_err(|_| Errno::EINVAL)?;
        let rest = self.bytes.get(start as usize..).unwrap_or_default();
        let part = &rest[..rest.len().min(count as usize)];
        memory.write(address, part)?;
        if offset.is_none() {
            self.position.store(start + part.len() as u64, Relaxed);
        }
        Ok(part.len() as u64)
    }

    pub fn seek(&self, offset: u64, whence: u64) -> Result<u64, Errno> {
        let base = match whence as u32 {
            SEEK_SET => 0,
            SEEK_CUR => self.position.load(Relaxed),
            SEEK_END => self.size(),
            _ => return Err(Errno::EINVAL),
        };
        let position = (base as i64).checked_add(offset as i64).filter(|position| *position >= 0);
        self.position.store(position.ok_or(Errno::EINVAL)? as u64, Relaxed);
        Ok(self.position.load(Relaxed))
    }
}

/// Copies as much as `bytes` has at `offset`, and says how much that was.
pub fn read_at(bytes: &[u8], offset: u64, into: &mut [u8]) -> usize {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    let length = rest.len().min(into.len());
    into[..length].copy_from_slice(&rest[..length]);
    length
}
