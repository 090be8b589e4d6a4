//! A read or a write, in one form: whichever call asks for it, and wherever its buffers are.

use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_mm::UserMemory;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use zerocopy::IntoBytes;

/// Linux's MAX_RW_COUNT.
pub const MAX_TRANSFER: u64 = 0x7fff_f000;

/// Linux rejects a buffer that ends above this before it looks at any page.
const USER_END: u64 = 1 << 47;

enum Buffer {
    /// Addresses and lengths, the last first.
    User(UserMemory, Vec<[u64; 2]>),
    /// What has been read so far, or all that is to be written.
    Kernel(Vec<u8>),
}

pub struct Transfer {
    /// `None` for the file's position.
    pub offset: Option<u64>,
    /// `RWF_*`
    pub flags: u32,
    /// `MSG_*`, for a stream.
    pub message_flags: u32,
    /// Whether a signal may keep a call on a file of the host's from being made.
    pub is_interruptible: bool,
    buffer: Buffer,
    remaining: usize,
}

impl Transfer {
    /// For the ten calls that read or write a file. True stands for a write.
    pub fn of(memory: UserMemory, call: &Call) -> Option<(bool, Result<Self, Errno>)> {
        let ([_, address, count, at, _, flags], number) = (call.args, call.number as u32);
        let (offset, flags) = match number {
            __NR_read | __NR_write | __NR_readv | __NR_writev => (None, 0),
            __NR_pread64 | __NR_pwrite64 | __NR_preadv | __NR_pwritev => (Some(at), 0),
            __NR_preadv2 | __NR_pwritev2 => (Some(at).filter(|at| *at != u64::MAX), flags as u32),
            _ => return None,
        };
        let writes = matches!(number, __NR_write | __NR_pwrite64)
            || matches!(number, __NR_writev | __NR_pwritev | __NR_pwritev2);
        let transfer = match number {
            _ if offset.is_some_and(|offset| (offset as i64) < 0) => Err(Errno::EINVAL),
            __NR_read | __NR_write | __NR_pread64 | __NR_pwrite64 => {
                Self::single(memory, address, count)
            }
            _ => Self::vector(memory, address, count),
        };
        let fits = |it: &Self| offset.is_none_or(|at| at + it.remaining as u64 <= i64::MAX as u64);
        let transfer = transfer.and_then(|it| Some(it).filter(fits).ok_or(Errno::EINVAL));
        Some((writes, transfer.map(|transfer| Self { offset, flags, ..transfer })))
    }

    pub fn single(memory: UserMemory, address: u64, length: u64) -> Result<Self, Errno> {
        if address.saturating_add(length) > USER_END {
            return Err(Errno::EFAULT);
        }
        Self::pieces(memory, vec![[address, length]])
    }

    /// For an array of `struct iovec`.
    pub fn vector(memory: UserMemory, address: u64, count: u64) -> Result<Self, Errno> {
        if count > UIO_MAXIOV.into() {
            return Err(Errno::EINVAL);
        }
        let mut pieces = vec![[0u64; 2]; count as usize];
        memory.read(address, pieces.as_mut_bytes())?;
        if pieces.iter().any(|[_, length]| (*length as i64) < 0) {
            return Err(Errno::EINVAL);
        }
        Self::pieces(memory, pieces)
    }

    fn pieces(memory: UserMemory, mut pieces: Vec<[u64; 2]>) -> Result<Self, Errno> {
        let mut total = 0;
        for [address, length] in &mut pieces {
            *length = (MAX_TRANSFER - total).min(*length);
            total += *length;
            if address.saturating_add(*length) > USER_END {
                return Err(Errno::EFAULT);
            }
        }
        pieces.retain(|[_, length]| *length != 0);
        pieces.reverse();
        Ok(Self::new(Buffer::User(memory, pieces), total as usize))
    }

    /// A read of up to so many bytes, which [`Self::into_bytes`] then gives.
    pub fn to_kernel(length: usize) -> Self {
        Self::new(Buffer::Kernel(Vec::new()), length)
    }

    pub fn from_kernel(bytes: Vec<u8>) -> Self {
        let length = bytes.len();
        Self::new(Buffer::Kernel(bytes), length)
    }

    fn new(buffer: Buffer, remaining: usize) -> Self {
        Self { offset: None, flags: 0, message_flags: 0, is_interruptible: true, buffer, remaining }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        if let Buffer::Kernel(bytes) = self.buffer { bytes } else { Vec::new() }
    }

    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// How many of the next bytes, up to `most`, come before a page that the caller cannot use.
    fn usable(&self, most: usize, is_filled: bool) -> Result<usize, Errno> {
        let most = most.min(self.remaining);
        let Buffer::User(memory, pieces) = &self.buffer else { return Ok(most) };
        let mut total = 0;
        for &[address, length] in pieces.iter().rev() {
            let wanted = length.min((most - total) as u64);
            let usable = match is_filled {
                true => memory.writable(address, wanted),
                false => memory.readable(address, wanted),
            };
            total += usable as usize;
            if usable < length || total == most {
                break;
            }
        }
        if total == 0 && most != 0 { Err(Errno::EFAULT) } else { Ok(total) }
    }

    /// For a read: how many bytes, up to `most`, [`Self::fill`] can take.
    pub fn room(&self, most: usize) -> Result<usize, Errno> {
        self.usable(most, true)
    }

    /// Takes up to `most` bytes off the front of the caller's buffers.
    fn next(pieces: &mut Vec<[u64; 2]>, most: usize) -> (u64, usize) {
        let [address, length] = pieces.pop().expect("bytes remain");
        if length > most as u64 {
            pieces.push([address + most as u64, length - most as u64]);
        }
        (address, most.min(length as usize))
    }

    /// For a read: gives the caller its next bytes.
    pub fn fill(&mut self, mut bytes: &[u8]) -> Result<(), Errno> {
        self.remaining -= bytes.len();
        match &mut self.buffer {
            Buffer::Kernel(all) => all.extend_from_slice(bytes),
            Buffer::User(memory, pieces) => {
                while !bytes.is_empty() {
                    let (address, length) = Self::next(pieces, bytes.len());
                    memory.write(address, bytes.split_off(..length).expect("it is no longer"))?;
                }
            }
        }
        Ok(())
    }

    /// For a write: the caller's next bytes, up to `most` or to a page that it cannot read.
    pub fn take(&mut self, most: usize) -> Result<Vec<u8>, Errno> {
        let (length, remaining) = (self.usable(most, false)?, self.remaining);
        self.remaining -= length;
        match &mut self.buffer {
            Buffer::Kernel(all) if length == all.len() => Ok(core::mem::take(all)),
            Buffer::Kernel(all) => Ok(all[all.len() - remaining..][..length].into()),
            Buffer::User(memory, pieces) => {
                let mut bytes = vec![0; length];
                let mut rest = &mut bytes[..];
                while !rest.is_empty() {
                    let (address, length) = Self::next(pieces, rest.len());
                    memory.read(address, rest.split_off_mut(..length).expect("it is no longer"))?;
                }
                Ok(bytes)
            }
        }
    }
}
