//! The ten calls that read or write a file, in one form.

use crate::memory::GuestMemory;
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use zerocopy::IntoBytes;

/// Linux's MAX_RW_COUNT.
pub const MAX_TRANSFER: u64 = 0x7fff_f000;

pub struct Transfer {
    pub writes: bool,
    /// `None` for the file's position.
    pub offset: Option<u64>,
    /// `RWF_*`
    pub flags: u32,
    /// Addresses and lengths, the last first.
    pieces: Vec<[u64; 2]>,
}

impl Transfer {
    pub fn of(memory: GuestMemory, call: &Call) -> Option<Result<Self, Errno>> {
        let ([_, address, count, at, _, flags], number) = (call.args, call.number as u32);
        let (offset, flags) = match number {
            __NR_read | __NR_write | __NR_readv | __NR_writev => (None, 0),
            __NR_pread64 | __NR_pwrite64 | __NR_preadv | __NR_pwritev => (Some(at), 0),
            __NR_preadv2 | __NR_pwritev2 => (Some(at).filter(|at| *at != u64::MAX), flags as u32),
            _ => return None,
        };
        let writes = matches!(number, __NR_write | __NR_pwrite64)
            || matches!(number, __NR_writev | __NR_pwritev | __NR_pwritev2);
        let pieces = match number {
            _ if offset.is_some_and(|offset| (offset as i64) < 0) => Err(Errno::EINVAL),
            __NR_read | __NR_write | __NR_pread64 | __NR_pwrite64 => Ok(vec![[address, count]]),
            _ if count > UIO_MAXIOV.into() => Err(Errno::EINVAL),
            _ => {
                let mut pieces = vec![[0; 2]; count as usize];
                memory.read(address, pieces.as_mut_bytes()).map(|()| pieces)
            }
        };
        let pieces = pieces.map(|all| all.into_iter().rev().filter(|[_, length]| *length != 0));
        Some(pieces.map(|pieces| Self { writes, offset, flags, pieces: pieces.collect() }))
    }

    pub fn length(&self) -> u64 {
        let lengths = self.pieces.iter().map(|[_, length]| *length);
        lengths.fold(0, u64::saturating_add).min(MAX_TRANSFER)
    }

    /// Takes up to `most` bytes off the front.
    fn next(&mut self, most: u64) -> Option<[u64; 2]> {
        let [address, length] = self.pieces.pop()?;
        if length > most {
            self.pieces.push([address.saturating_add(most), length - most]);
        }
        Some([address, length.min(most)])
    }

    /// Calls `read` on each piece of up to `most` bytes, with its offset, until one is short.
    pub fn scatter(
        mut self,
        most: u64,
        mut read: impl FnMut(u64, u64, Option<u64>) -> Result<u64, Errno>,
    ) -> Result<u64, Errno> {
        let mut total = 0;
        while total < MAX_TRANSFER
            && let Some([address, length]) = self.next(most.min(MAX_TRANSFER - total))
        {
            match read(address, length, self.offset.map(|start| start + total)) {
                Ok(done) if done == length => total += done,
                Err(errno) if total == 0 => return Err(errno),
                outcome => return Ok(total + outcome.unwrap_or(0)),
            }
        }
        Ok(total)
    }

    /// Fills the next of the program's buffers.
    pub fn spread(&mut self, mut bytes: &[u8]) -> Result<(), Errno> {
        while !bytes.is_empty()
            && let Some([address, length]) = self.next(bytes.len() as u64)
        {
            let part = bytes.split_off(..length as usize).expect("it is no longer");
            GuestMemory::Program.write(address, part)?;
        }
        Ok(())
    }

    /// The program's next bytes, up to `most`.
    pub fn gather(&mut self, most: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; most.min(self.length() as usize)];
        let mut rest = &mut bytes[..];
        while !rest.is_empty()
            && let Some([address, length]) = self.next(rest.len() as u64)
        {
            let part = rest.split_off_mut(..length as usize).expect("it is no longer");
            GuestMemory::Program.read(address, part)?;
        }
        Ok(bytes)
    }
}
