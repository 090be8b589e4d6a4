//! Whole reads, writes and locks of one of the enclave's files.

use super::check;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

/// Linux can take a thread's wait for one that would deadlock its whole process.
const BEFORE_RETRY: Duration = Duration::from_micros(200);

fn to_the_end(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        match check(call() as i64) {
            Err(error) if error.raw_os_error() == Some(libc::EINTR) => {}
            Err(error) if error.raw_os_error() == Some(libc::EDEADLK) => {
                std::thread::sleep(BEFORE_RETRY);
            }
            outcome => return outcome.map(|count| count as usize),
        }
    }
}

/// Zeros stand for what lies past the end.
pub fn read(fd: RawFd, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
    while !into.is_empty() {
        let (start, length) = (into.as_mut_ptr().cast(), into.len());
        // SAFETY: Linux writes only to the slice.
        let count = to_the_end(|| unsafe { libc::pread(fd, start, length, offset as i64) })?;
        if count == 0 {
            into.fill(0);
            break;
        }
        (offset, into) = (offset + count as u64, &mut into[count..]);
    }
    Ok(())
}

pub fn write(fd: RawFd, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let (start, length) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: Linux only reads the slice.
        let count = to_the_end(|| unsafe { libc::pwrite(fd, start, length, offset as i64) })?;
        if count == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        (offset, bytes) = (offset + count as u64, &bytes[count..]);
    }
    Ok(())
}

pub fn truncate(fd: RawFd, size: u64) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    to_the_end(|| unsafe { libc::ftruncate(fd, size as i64) } as isize).map(drop)
}

/// It does nothing on a file system that does not know the mode.
fn fallocate(fd: RawFd, mode: i32, offset: u64, length: u64) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    match to_the_end(|| unsafe { libc::fallocate(fd, mode, offset as i64, length as i64) } as isize)
    {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
        outcome => outcome.map(drop),
    }
}

pub fn allocate(fd: RawFd, offset: u64, length: u64) -> io::Result<()> {
    fallocate(fd, 0, offset, length)
}

pub fn punch(fd: RawFd, offset: u64, length: u64) -> io::Result<()> {
    fallocate(fd, libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, offset, length)
}

/// Some file systems have nothing to flush for a directory, and say EINVAL.
pub fn flush(fd: RawFd) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    match to_the_end(|| unsafe { libc::fdatasync(fd) } as isize) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome.map(drop),
    }
}

pub fn lock(fd: RawFd, kind: i32, offset: u64, length: u64) -> io::Result<()> {
    let (l_type, l_start, l_len) = (kind as i16, offset as i64, length as i64);
    let range = libc::flock { l_type, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
    // SAFETY: this command only reads the structure.
    to_the_end(|| unsafe { libc::fcntl(fd, libc::F_SETLKW, &range) } as isize).map(drop)
}
