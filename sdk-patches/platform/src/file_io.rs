//! Several reads and writes of one file of the host's, in one OCALL. They use the service
//! buffer, so a page can be brought in while a call is being staged.

use crate::Host;
use alloc::vec::Vec;
use ratel_abi::ocall::{FileSteps, area, step};
use ratel_syscalls::Errno;
use ratel_volume::FileIo;
use zerocopy::IntoBytes;

fn length(io: &FileIo) -> u64 {
    match io {
        FileIo::Read(_, bytes) => bytes.len() as u64,
        FileIo::Write(_, bytes) => bytes.len() as u64,
        _ => 0,
    }
}

fn words(io: &FileIo) -> [u64; 3] {
    match *io {
        FileIo::Read(offset, _) => [step::READ, offset, length(io)],
        FileIo::Write(offset, _) => [step::WRITE, offset, length(io)],
        FileIo::Truncate(size) => [step::TRUNCATE, size, 0],
        FileIo::Allocate(offset, length) => [step::ALLOCATE, offset, length],
        FileIo::Punch(offset, length) => [step::PUNCH, offset, length],
        FileIo::Flush => [step::FLUSH, 0, 0],
    }
}

impl Host {
    /// Does them in order, up to the first that fails.
    pub fn io_batch(&self, fd: i32, mut all: &mut [FileIo]) -> Result<(), Errno> {
        let area = self.area();
        while !all.is_empty() {
            let starts = all.iter().take(step::MOST).scan(step::BYTES as u64, |next, io| {
                let start = core::mem::replace(next, *next + length(io));
                (*next <= area::SERVICE_SIZE).then_some(area::SERVICE + start)
            });
            let starts = Vec::from_iter(starts);
            assert!(!starts.is_empty(), "a step fits the buffer");
            let batch = all.split_off_mut(..starts.len()).expect("it has that many");
            let heads = Vec::from_iter(batch.iter().map(words));
            area.put(area::SERVICE, heads.as_bytes());
            for (io, start) in batch.iter().zip(&starts) {
                if let FileIo::Write(_, bytes) = io {
                    area.put(*start, bytes);
                }
            }
            let is_short = batch.iter().all(|io| length(io) != 0)
                && batch.iter().map(length).sum::<u64>() <= step::LARGEST_OFFER;
            if !(is_short && self.offer_steps(fd, batch.len())) {
                self.call(FileSteps { fd, count: batch.len() })?;
            }
            for (io, start) in batch.iter_mut().zip(starts) {
                if let FileIo::Read(_, into) = io {
                    area.get(start, into);
                }
            }
        }
        Ok(())
    }
}
