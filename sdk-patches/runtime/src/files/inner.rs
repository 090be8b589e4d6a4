//! Files whose contents come from inside the enclave.

use super::own_text::OwnText;
use super::transfer::{MAX_TRANSFER, Transfer};
use super::{attestation, directories};
use crate::memory::GuestMemory;
use linux_raw_sys::general::*;
use ratel_core::snapshot::Snapshot;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

#[derive(Serialize, Deserialize)]
pub enum InnerFile {
    Bytes(Snapshot),
    Random,
    Own(OwnText),
    /// The directory `/proc/self/map_files`.
    MappedFiles,
    Attestation(attestation::File),
}

impl InnerFile {
    /// The host must not choose the program's random numbers.
    pub fn device(path: &[u8]) -> Option<Self> {
        path.strip_prefix(b"/dev/").is_some_and(Self::is_device_name).then_some(Self::Random)
    }

    pub fn is_device_name(name: &[u8]) -> bool {
        matches!(name, b"urandom" | b"random")
    }

    /// `None` if the host's is right.
    pub fn position(&self) -> Option<u64> {
        match self {
            Self::Bytes(bytes) => Some(bytes.position()),
            Self::Own(text) => Some(text.position()),
            Self::Attestation(file) => Some(file.contents.position()),
            Self::Random | Self::MappedFiles => None,
        }
    }

    /// `None` for a call that does not involve the contents.
    pub fn call(&self, memory: GuestMemory, call: &Call) -> Option<Result<u64, Errno>> {
        let [first, second, third, ..] = call.args;
        let fd = first as i32;
        if let Self::Attestation(file) = self
            && let Some(outcome) = file.call(call)
        {
            return Some(outcome);
        }
        if let Some(transfer) = Transfer::of(memory, call)
            && !transfer.as_ref().is_ok_and(|transfer| transfer.writes)
        {
            let read = |address, count, offset| self.read(memory, fd, address, count, offset);
            return Some(transfer.and_then(|transfer| transfer.scatter(MAX_TRANSFER, read)));
        }
        Some(match (call.number as u32, self) {
            (__NR_lseek, Self::Bytes(bytes)) => bytes.seek(second, third),
            (__NR_lseek, Self::Attestation(file)) => file.contents.seek(second, third),
            (__NR_lseek, Self::Own(text)) => text.seek(second, third),
            (__NR_getdents | __NR_getdents64, Self::MappedFiles) => {
                directories::list_mapped_files(call)
            }
            // Programs fall back to `read`.
            (__NR_sendfile | __NR_splice | __NR_copy_file_range, _) => Err(Errno::EINVAL),
            _ => return None,
        })
    }

    fn read(
        &self,
        memory: GuestMemory,
        fd: i32,
        address: u64,
        count: u64,
        offset: Option<u64>,
    ) -> Result<u64, Errno> {
        match self {
            Self::Bytes(bytes) => bytes.read(&memory, address, count, offset),
            Self::Attestation(file) => file.contents.read(&memory, address, count, offset),
            Self::Random => fill_with_random(memory, address, count),
            Self::Own(text) => text.read(fd, address, count, offset),
            Self::MappedFiles => Err(Errno::EISDIR),
        }
    }
}

pub fn fill_with_random(memory: GuestMemory, address: u64, count: u64) -> Result<u64, Errno> {
    let length = memory.writable(address, count.min(MAX_TRANSFER));
    if length == 0 && count != 0 {
        return Err(Errno::EFAULT);
    }
    let mut words = [0u64; 64];
    for done in (0..length).step_by(size_of_val(&words)) {
        let part = size_of_val(&words).min((length - done) as usize);
        crate::random::fill(&mut words[..part.div_ceil(8)]);
        memory.write(address + done, &words.as_bytes()[..part])?;
    }
    Ok(length)
}
