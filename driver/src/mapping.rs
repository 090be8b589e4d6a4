//! Owned ranges of address space: buffers, stacks and ELRANGE.

use std::ops::Range;
use std::{io, process, slice};

use ratel_sgx_arch::PAGE_SIZE;

use crate::confine::keys::{self, Key};
use crate::device::{check, errno};

/// Nothing is mapped below this address, the usual `vm.mmap_min_addr`.
const LOWEST_ADDRESS: u64 = 0x10000;

/// Private anonymous memory, unmapped on drop.
pub struct Mapping {
    range: Range<u64>,
}

impl Mapping {
    pub fn new(size: u64, prot: i32) -> io::Result<Self> {
        Self::map(0, size, prot, 0)
    }

    fn map(address: u64, size: u64, prot: i32, flags: i32) -> io::Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: no caller passes MAP_FIXED, so no existing memory is replaced.
        let start = unsafe { libc::mmap(address as _, size as usize, prot, flags, -1, 0) };
        check(start as i64)?;
        Ok(Self { range: start as u64..start as u64 + size })
    }

    pub fn start(&self) -> u64 {
        self.range.start
    }

    pub fn end(&self) -> u64 {
        self.range.end
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and borrows of it have ended.
        unsafe { libc::munmap(self.start() as _, (self.end() - self.start()) as usize) };
    }
}

/// Page-aligned bytes.
pub struct Buffer(Mapping);

impl Buffer {
    pub fn new(size: u64) -> io::Result<Self> {
        Mapping::new(size, libc::PROT_READ | libc::PROT_WRITE).map(Self)
    }

    /// For one that is about to be filled.
    pub fn populated(size: u64) -> io::Result<Self> {
        Mapping::map(0, size, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_POPULATE).map(Self)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let size = (self.0.end() - self.0.start()) as usize;
        // SAFETY: `new` mapped these bytes readable and writable, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.0.start() as *mut u8, size) }
    }
}

/// A stack with a guard page below it.
pub struct Stack(Mapping);

impl Stack {
    pub fn new(size: u64) -> io::Result<Self> {
        let stack = Self(Mapping::new(PAGE_SIZE + size, libc::PROT_NONE)?);
        let prot = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the range lies in the mapping just made.
        check(unsafe { libc::mprotect(stack.bottom() as _, size as usize, prot) })?;
        Ok(stack)
    }

    pub fn bottom(&self) -> u64 {
        self.0.start() + PAGE_SIZE
    }

    pub fn top(&self) -> u64 {
        self.0.end()
    }
}

/// The reserved addresses of an enclave. Rust holds no references into them, so changing their
/// mappings is safe.
pub struct Elrange {
    /// Absent if the whole enclave lies below [`LOWEST_ADDRESS`].
    reserved: Option<Mapping>,
    range: Range<u64>,
    process: u32,
}

impl Elrange {
    pub fn reserve(base: u64, size: u64) -> io::Result<Self> {
        let Some(end) = base.checked_add(size) else { return errno(libc::EINVAL) };
        let start = base.max(LOWEST_ADDRESS);
        let reserve =
            || Mapping::map(start, end - start, libc::PROT_NONE, libc::MAP_FIXED_NOREPLACE);
        let reserved = (start < end).then(reserve).transpose().map_err(|error| {
            let help = match error.raw_os_error() {
                Some(libc::EEXIST) => "something is mapped there; the host program must be PIE",
                Some(libc::EPERM | libc::EACCES) => "run `sudo sysctl vm.mmap_min_addr=65536`",
                _ => "lift the limit with `ulimit -v unlimited`, or choose a smaller enclave",
            };
            let what = format!("cannot reserve the enclave's addresses {start:#x}-{end:#x}");
            io::Error::new(error.kind(), format!("{what}: {error}; {help}"))
        })?;
        let elrange = Self { reserved, range: base..end, process: process::id() };
        elrange.keep_private(&elrange.mappable())?;
        Ok(elrange)
    }

    pub fn range(&self) -> &Range<u64> {
        &self.range
    }

    pub fn mappable(&self) -> Range<u64> {
        self.reserved.as_ref().map_or(self.range.end..self.range.end, |it| it.range.clone())
    }

    /// The process that has the enclave: a forked child has only a copy of this value.
    pub fn process(&self) -> u32 {
        self.process
    }

    /// Checks a range as `mmap` of the device does.
    pub fn admit(&self, range: &Range<u64>) -> io::Result<()> {
        if range.is_empty() || !(range.start | range.end).is_multiple_of(PAGE_SIZE) {
            errno(libc::EINVAL)
        } else if range.start < self.range.start || range.end > self.range.end {
            errno(libc::EACCES)
        } else if range.start < LOWEST_ADDRESS {
            errno(libc::EPERM)
        } else {
            Ok(())
        }
    }

    pub fn protect(&self, range: &Range<u64>, prot: i32) -> io::Result<()> {
        self.protect_under(None, range, prot)
    }

    /// Without a `key`, the range keeps the one that it has.
    pub fn protect_under(&self, key: Option<Key>, range: &Range<u64>, prot: i32) -> io::Result<()> {
        self.admit(range)?;
        // SAFETY: `admit` proved the range part of the reservation.
        unsafe { keys::assign(key, range, prot) }
    }

    pub fn advise(&self, range: &Range<u64>, advice: i32) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        self.admit(range)?;
        // SAFETY: `admit` proved the range part of the reservation.
        check(unsafe { libc::madvise(range.start as _, length(range), advice) })
    }

    /// Keeps a range from forked children and core dumps.
    pub fn keep_private(&self, range: &Range<u64>) -> io::Result<()> {
        self.advise(range, libc::MADV_DONTFORK)?;
        self.advise(range, libc::MADV_DONTDUMP)
    }

    pub fn map_device(&self, range: &Range<u64>, prot: i32, device: i32) -> io::Result<()> {
        self.admit(range)?;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: `admit` proved the range part of the reservation.
        let start = unsafe { libc::mmap(range.start as _, length(range), prot, flags, device, 0) };
        check(start as i64)?;
        self.keep_private(range)
    }

    /// Puts a shared, inaccessible mapping of a file in the place of `range`, under `key`.
    pub fn map_file(
        &self,
        range: &Range<u64>,
        file: i32,
        offset: u64,
        key: Option<Key>,
    ) -> io::Result<()> {
        self.admit(range)?;
        // The enclave is about to use the pages, and a fault for each would take longer.
        let (flags, prot) =
            (libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE, libc::PROT_READ);
        // SAFETY: `admit` proved the range part of the reservation.
        let start = unsafe {
            libc::mmap(range.start as _, length(range), prot, flags, file, offset as i64)
        };
        check(start as i64)?;
        self.protect_under(key, range, libc::PROT_NONE).and_then(|()| self.keep_private(range))
    }

    /// Puts `pages` in the place of `range` in one step, inaccessible and under `key`.
    pub fn replace(&self, range: &Range<u64>, pages: Buffer, key: Option<Key>) -> io::Result<()> {
        self.admit(range)?;
        let (from, size) = (pages.0.start(), length(range));
        assert_eq!(length(&pages.0.range), size);
        // SAFETY: `pages` is owned and not borrowed, and `admit` proved the target ours.
        unsafe {
            keys::assign(key, &pages.0.range, libc::PROT_NONE)?;
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            check(libc::mremap(from as _, size, size, flags, range.start) as i64)?;
        }
        std::mem::forget(pages);
        self.keep_private(range)
    }
}

impl Drop for Elrange {
    fn drop(&mut self) {
        // A forked child never had the mapping, and may have built its own enclave there.
        if self.process != process::id() {
            std::mem::forget(self.reserved.take());
        }
    }
}

pub fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}
