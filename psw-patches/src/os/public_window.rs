//! The public window: the addresses just above the enclave, where shared mappings go. The host
//! keeps it reserved, so nothing of its own is ever there.

use super::call::{self, Outcome};
use super::{check, mmap};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};
use ratel_abi::ocall::{AttachPublic, MapPublic, PublicFutex};
use ratel_abi::ocall::{PublicFutexes, timeout};
use ratel_driver::Confinement;
use ratel_sgx_arch::PAGE_SIZE;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;

const RESERVED: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

#[derive(Clone)]
pub struct PublicWindow(Range<u64>, Option<Confinement>);

impl PublicWindow {
    pub fn reserve(enclave_size: u64, confinement: Option<Confinement>) -> io::Result<Self> {
        let flags = RESERVED | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: this replaces nothing.
        unsafe { mmap(enclave_size, enclave_size, PROT_NONE, flags, -1, 0) }?;
        Ok(Self(enclave_size..2 * enclave_size, confinement))
    }

    fn holds(&self, start: u64, size: u64) -> io::Result<()> {
        let is_inside = self.0.contains(&start) && size <= self.0.end - start;
        if is_inside { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EINVAL)) }
    }

    /// Public memory is never executable.
    fn rights(prot: u64) -> i32 {
        prot as i32 & (libc::PROT_READ | libc::PROT_WRITE)
    }

    /// Moves a new mapping into the window. It is opened to confined threads first, since one may
    /// be using the pages that it replaces.
    ///
    /// # Safety
    /// The caller gives up the mapping, and has checked that the window holds the target.
    unsafe fn move_in(&self, from: u64, to: u64, size: u64, prot: i32) -> io::Result<()> {
        let (length, fixed) = (size as usize, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            (self.1.map_or(Ok(()), |confinement| confinement.publish(from..from + size, prot)))
                .and_then(|()| check(libc::mremap(from as _, length, length, fixed, to) as i64))
                .inspect_err(|_| _ = libc::munmap(from as _, length))
                .map(drop)
        }
    }

    /// Anonymous if `fd` is negative.
    pub fn map(&self, start: u64, size: u64, prot: u64, fd: RawFd, offset: u64) -> io::Result<()> {
        self.holds(start, size)?;
        let kind = if prot & MapPublic::PRIVATE == 0 { MAP_SHARED } else { MAP_PRIVATE };
        let (flags, prot) = (kind | if fd < 0 { MAP_ANONYMOUS } else { 0 }, Self::rights(prot));
        // SAFETY: the kernel picks the first address, and the second is in the window.
        unsafe { self.move_in(mmap(0, size, prot, flags, fd, offset)?, start, size, prot) }
    }

    /// EINVAL unless `size` is the segment's. A jail, which may not ask, trusts its broker.
    pub fn attach(&self, request: AttachPublic, is_jail: bool) -> io::Result<()> {
        let AttachPublic { start, size, segment, flags } = request;
        self.holds(start, size)?;
        let (segment, read_only) = (segment as i32, flags as i32 & libc::SHM_RDONLY);
        // SAFETY: the kernel picks the first address, and only the segment moves into the window:
        // while it is attached, its id stands for no other.
        unsafe {
            let at = check(libc::shmat(segment, std::ptr::null(), read_only) as i64)?;
            let mut status: libc::shmid_ds = std::mem::zeroed();
            let fits = is_jail
                || libc::shmctl(segment, libc::IPC_STAT, &mut status) == 0
                    && (status.shm_segsz as u64).next_multiple_of(PAGE_SIZE) == size;
            if !fits {
                libc::shmdt(at as _);
                return Err(io::Error::from_raw_os_error(libc::EINVAL));
            }
            let write = if read_only == 0 { libc::PROT_WRITE } else { 0 };
            self.move_in(at, start, size, libc::PROT_READ | write)
        }
    }

    pub fn futex(&self, request: PublicFutex, work_pending: &AtomicU64) -> Outcome {
        let PublicFutex { address: word, operation, value, fourth, other, last, is_timed } =
            request;
        let checked =
            self.holds(word, 4).and(if other == 0 { Ok(()) } else { self.holds(other, 4) });
        if let Err(error) = checked {
            return Outcome::of(Err(error));
        }
        let limit = call::timespec(fourth as i64);
        // A count has 32 bits, so taken as a pointer it is in the enclave or the window.
        let fourth = if is_timed { &raw const limit as u64 } else { u64::from(fourth as u32) };
        let may_wait = operation != libc::FUTEX_WAKE as u32;
        let args = [word, operation.into(), value.into(), fourth, other, last.into()];
        // SAFETY: the call changes only words in the window, and `limit` outlives it.
        unsafe { call::make(libc::SYS_futex, args, Some(work_pending).filter(|_| may_wait)) }
    }

    /// Each entry is a `struct futex_waitv`.
    pub fn wait_on_all(
        &self,
        list: &[[u64; 3]],
        request: PublicFutexes,
        work_pending: &AtomicU64,
    ) -> io::Result<Outcome> {
        list.iter().try_for_each(|[_, word, _]| self.holds(*word, 4))?;
        let limit = call::timespec(request.nanoseconds);
        let (limit, clock) = match request.clock {
            timeout::NONE => (0, 0),
            timeout::REALTIME => (&raw const limit as u64, libc::CLOCK_REALTIME),
            _ => (&raw const limit as u64, libc::CLOCK_MONOTONIC),
        };
        let args = [list.as_ptr() as u64, list.len() as u64, 0, limit, clock as u64, 0];
        // SAFETY: the call only reads the list, the limit and words in the window.
        Ok(unsafe { call::make(libc::SYS_futex_waitv, args, Some(work_pending)) })
    }

    pub fn clear(&self) -> io::Result<()> {
        self.unmap(self.0.start, self.0.end - self.0.start)
    }

    pub fn unmap(&self, start: u64, size: u64) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        unsafe { mmap(start, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0) }.map(drop)
    }

    pub fn protect(&self, start: u64, size: u64, prot: u64) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        check(unsafe { libc::mprotect(start as _, size as usize, Self::rights(prot)) }).map(drop)
    }

    /// Maps the shared object at `start` again at `new_start`, which may be the same place.
    pub fn remap(&self, start: u64, size: u64, new_start: u64, new_size: u64) -> io::Result<()> {
        self.holds(start, size).and(self.holds(new_start, new_size))?;
        let (new_size, anywhere) = (new_size as usize, libc::MREMAP_MAYMOVE);
        // SAFETY: an old size of 0 makes a second mapping where the kernel likes, and that is then
        // moved into the window.
        unsafe {
            let copy = check(libc::mremap(start as _, 0, new_size, anywhere) as i64)?;
            let fixed = anywhere | libc::MREMAP_FIXED;
            let moved = check(libc::mremap(copy as _, new_size, new_size, fixed, new_start) as i64);
            moved.inspect_err(|_| _ = libc::munmap(copy as _, new_size)).map(drop)
        }
    }

    pub fn punch(&self, start: u64, size: u64, is_private: bool) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        let advise = |advice| check(unsafe { libc::madvise(start as _, size as usize, advice) });
        advise(if is_private { libc::MADV_DONTNEED } else { libc::MADV_REMOVE }).map(drop)
    }

    /// Gives a byte for each page from `start` on, which says whether it is in memory.
    pub fn probe(&self, start: u64, pages: &mut [u8]) -> io::Result<()> {
        let size = pages.len() * PAGE_SIZE as usize;
        self.holds(start, size as u64)?;
        // SAFETY: `pages` has a byte for each page of the range.
        check(unsafe { libc::mincore(start as _, size, pages.as_mut_ptr()) }).map(drop)
    }

    pub fn sync(&self, start: u64, size: u64, flags: u32) -> io::Result<()> {
        self.holds(start, size)?;
        // SAFETY: the range is in the window.
        check(unsafe { libc::msync(start as _, size as usize, flags as i32) }).map(drop)
    }
}
