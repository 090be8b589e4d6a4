//! Several reads, writes and locks of one file of the host's, in one OCALL. They use the service
//! buffer, so a page can be brought in while a call is being staged.

use crate::host::{self, Area};
use alloc::vec::Vec;
use ratel_abi::ocall::{Op, area, step};
use ratel_syscalls::Errno;
use ratel_vault::FileIo;
use zerocopy::IntoBytes;

/// The program's own locks on an encrypted file stay below this offset.
pub const LOCKED_BYTE: u64 = 1 << 62;

fn length(step: &FileIo) -> u64 {
    match step {
        FileIo::Read(_, bytes) => bytes.len() as u64,
        FileIo::Write(_, bytes) => bytes.len() as u64,
        _ => 0,
    }
}

fn words(step: &FileIo) -> [u64; 3] {
    match *step {
        FileIo::Read(offset, _) => [step::READ, offset, length(step)],
        FileIo::Write(offset, _) => [step::WRITE, offset, length(step)],
        FileIo::Truncate(size) => [step::TRUNCATE, size, 0],
        FileIo::Lock { is_exclusive: false } => [step::LOCK_SHARED, LOCKED_BYTE, 1],
        FileIo::Lock { is_exclusive: true } => [step::LOCK_EXCLUSIVE, LOCKED_BYTE, 1],
        FileIo::Unlock => [step::UNLOCK, LOCKED_BYTE, 1],
    }
}

pub fn run(fd: i32, mut steps: &mut [FileIo]) -> Result<(), Errno> {
    let area = Area::current();
    while !steps.is_empty() {
        let starts = steps.iter().take(step::MOST).scan(step::BYTES as u64, |next, step| {
            let start = core::mem::replace(next, *next + length(step));
            (*next <= area::SERVICE_SIZE).then_some(area::SERVICE + start)
        });
        let starts = Vec::from_iter(starts);
        assert!(!starts.is_empty(), "a step fits the buffer");
        let batch = steps.split_off_mut(..starts.len()).expect("it has that many");
        area.put(area::SERVICE, Vec::from_iter(batch.iter().map(words)).as_bytes());
        for (step, start) in batch.iter().zip(&starts) {
            if let FileIo::Write(_, bytes) = step {
                area.put(*start, bytes);
            }
        }
        host::try_request(Op::FileSteps, &[fd as u64, batch.len() as u64])?;
        for (step, start) in batch.iter_mut().zip(starts) {
            if let FileIo::Read(_, into) = step {
                area.get(start, into);
            }
        }
    }
    Ok(())
}
