//! The file of a program or of its interpreter.

use super::hidden::{self, HiddenFile};
use crate::calls::link::{OWN, own_call};
use crate::memory::calls::Mapped;
use crate::namespace::Protected;
use alloc::sync::Arc;
use linux_raw_sys::general::__NR_pread64;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub file: HiddenFile,
    pub protection: Option<Arc<Protected>>,
}

impl Source {
    pub fn descriptor(&self) -> i32 {
        self.file.descriptor()
    }

    pub fn size(&self) -> Result<u64, Errno> {
        match &self.protection {
            Some(protected) => protected.size(self.descriptor()),
            None => hidden::status(self.descriptor()).map(|status| status.size),
        }
    }

    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        if let Some(protected) = &self.protection {
            return Ok(protected.read_into(self.descriptor(), offset, into));
        }
        let args = [self.descriptor() as u64, OWN, into.len() as u64, offset];
        own_call(__NR_pread64, &args, into).map(|count| count as usize)
    }

    pub fn mappable(&self) -> Mapped {
        match self.protection.clone() {
            Some(file) => Mapped::Protected { fd: self.descriptor(), file, is_writable: false },
            None => Mapped::HostFile(self.descriptor()),
        }
    }
}
