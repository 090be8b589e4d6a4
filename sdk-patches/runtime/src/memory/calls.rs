//! The memory calls, for the program and for the translator.

use super::{GuestMemory, lock, view};
use crate::namespace::{self, Protected};
use crate::{enclave, host, process};
use alloc::{format, string::String, sync::Arc, vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_abi::config::flags;
use ratel_abi::ocall::{Op, area};
use ratel_core::memory::{
    Access, Area, Backing, Destination, File, FileRef, Marks, Placement, Prot, Region, Request,
    intersect, page_ceil, page_floor, size,
};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

const END_OF_USER_SPACE: u64 = 0x7fff_ffff_f000;

/// What the descriptor of an `mmap` stands for.
pub enum Mapped {
    Nothing,
    HostFile(i32),
    Measured(Arc<dyn File>),
    /// Its mappings are never public.
    Protected {
        fd: i32,
        file: Arc<Protected>,
        is_writable: bool,
    },
}

pub(super) fn unsupported(errno: Errno, what: impl Into<String>) -> Failure {
    Failure::Unsupported { errno, what: what.into() }
}

/// The pages that an address and a length name. `too_long` is for a range past user space.
pub fn pages(address: u64, length: u64, too_long: Errno) -> Result<Range<u64>, Errno> {
    if !address.is_multiple_of(PAGE_SIZE) {
        return Err(Errno::EINVAL);
    }
    let end = page_ceil(length).and_then(|size| address.checked_add(size));
    Ok(address..end.filter(|end| *end <= END_OF_USER_SPACE).ok_or(too_long)?)
}

/// ENOMEM unless all of `range` is mapped, and the caller's.
fn check_mapped(caller: GuestMemory, range: &Range<u64>) -> Result<(), Errno> {
    let memory = lock();
    let is_own = memory.area_of(range) == Some(caller.area_at(range.start));
    if range.is_empty() || is_own && memory.is_mapped(range) { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// Whether a range reaches into the translator or the runtime.
pub fn touches_system(address: u64, length: u64) -> bool {
    let config = enclave::config();
    address < config.enclave_size && address.saturating_add(length) > config.program.end
}

/// `anywhere` is the area for a mapping that names no address in one of the caller's.
pub fn mmap(
    caller: GuestMemory,
    anywhere: Area,
    mapped: Mapped,
    args: [u64; 6],
) -> Result<u64, Failure> {
    let [address, length, prot, flags, _, offset] = args;
    let (prot, flags) = (Prot::from_bits_truncate(prot), flags as u32);
    let fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0;
    let shared = match flags & MAP_TYPE {
        MAP_PRIVATE => false,
        MAP_SHARED | MAP_SHARED_VALIDATE => true,
        _ => return Err(Errno::EINVAL.into()),
    };
    if length == 0
        || !offset.is_multiple_of(PAGE_SIZE)
        || fixed && !address.is_multiple_of(PAGE_SIZE)
    {
        return Err(Errno::EINVAL.into());
    }
    let size = size(&pages(0, length, Errno::ENOMEM)?);
    let offset = if matches!(mapped, Mapped::Nothing) { 0 } else { offset };
    if offset.checked_add(size).is_none_or(|end| end > i64::MAX as u64) {
        return Err(Errno::EOVERFLOW.into());
    }
    let is_charged = prot.contains(Prot::WRITE) && !shared && flags & MAP_NORESERVE == 0;
    // There are no huge pages to be had, as on a machine that has reserved none.
    if flags & MAP_HUGETLB != 0 || is_charged && size > process::settings().commit_limit {
        return Err(Errno::ENOMEM.into());
    }
    if fixed && address < enclave::config().program.start {
        return Err(Errno::EPERM.into());
    }

    let public = shared
        && match mapped {
            Mapped::Protected { .. } => false,
            _ if enclave::has(flags::PUBLIC_SHARED_MEMORY) => true,
            // A copy would lose what the host's own processes write there.
            Mapped::HostFile(_) => {
                enclave::has(flags::PUBLIC_PLAIN_FILES) && !prot.contains(Prot::EXEC)
            }
            _ => false,
        };
    let named_area = caller.area_at(address);
    if fixed && public != (named_area == Area::Public) {
        let what = "mmap at a fixed address, across the edge of public memory";
        return Err(unsupported(Errno::ENOMEM, what));
    }
    if public && prot.contains(Prot::EXEC) {
        return Err(unsupported(Errno::EPERM, "mmap of executable public memory"));
    }
    let area = match named_area {
        _ if public => Area::Public,
        Area::Public => anywhere,
        named if address != 0 => named,
        _ => anywhere,
    };
    let mut memory = lock();
    let placement = match flags {
        _ if flags & MAP_FIXED_NOREPLACE != 0 => Placement::Exactly(address),
        _ if fixed => Placement::Replacing(address),
        _ if flags & MAP_32BIT != 0 => Placement::Below(1 << 31),
        _ => Placement::Near(page_floor(address)),
    };
    let range = memory.place(Request { area, placement, size })?;
    let at_offset = |file| FileRef::new(file, offset, range.start);

    let backing = match mapped {
        Mapped::Nothing if public => {
            map_public(&range, prot, -1, 0).map(|()| Backing::Public(None))?
        }
        Mapped::HostFile(fd) if public => {
            map_public(&range, prot, fd, offset)?;
            Backing::Public(Some(at_offset(view::just_mapped_in_public())))
        }
        Mapped::Measured(_) if shared => return Err(Errno::EACCES.into()),
        Mapped::Measured(file) => Backing::PrivateCopy(at_offset(file)),
        Mapped::Nothing if shared => Backing::SharedCopy(None),
        Mapped::Nothing => Backing::Zeros(None),
        file => match open(file, offset..offset + size, prot, shared)? {
            None if shared => Backing::SharedCopy(None),
            None => Backing::Zeros(None),
            Some(file) => {
                let (key, writable) = (file.identity().key(), file.identity().writable);
                if shared && memory.would_alias(key, offset..offset + size, writable, &range) {
                    let what =
                        "a second shared mapping of the same bytes (try --shared-memory public)";
                    return Err(unsupported(Errno::EBUSY, what));
                }
                if memory.may_have_shared_copies() {
                    memory.write_back_file(Some(key));
                }
                let file = at_offset(file);
                if shared { Backing::SharedCopy(Some(file)) } else { Backing::PrivateCopy(file) }
            }
        },
    };
    let region = Region::new(prot, backing);
    memory.check_data_limit(&range, &region)?;
    memory.map(range.clone(), region);
    if flags & MAP_POPULATE != 0 {
        // As on Linux, what cannot be brought in is left to fault.
        let _ = memory.prepare(range.clone(), Access::Read);
    }
    Ok(range.start)
}

fn open(
    mapped: Mapped,
    offsets: Range<u64>,
    prot: Prot,
    shared: bool,
) -> Result<Option<Arc<dyn File>>, Failure> {
    match mapped {
        Mapped::HostFile(fd) => view::open(fd, offsets.start, size(&offsets), prot, shared),
        Mapped::Protected { is_writable: false, .. } if shared && prot.contains(Prot::WRITE) => {
            Err(Errno::EACCES.into())
        }
        Mapped::Protected { fd, file, is_writable } => {
            namespace::map(fd, file, shared.then_some(offsets), is_writable).map(Some)
        }
        Mapped::Nothing | Mapped::Measured(_) => Ok(None),
    }
}

fn map_public(range: &Range<u64>, prot: Prot, fd: i32, offset: u64) -> Result<(), Errno> {
    let args = [range.start, size(range), prot.bits(), fd as u64, offset];
    host::try_request(Op::MapPublic, &args).map(drop)
}

pub fn munmap(caller: GuestMemory, address: u64, length: u64) -> Result<u64, Failure> {
    let range = pages(address, length, Errno::EINVAL)?;
    if range.is_empty() {
        return Err(Errno::EINVAL.into());
    }
    lock().unmap(caller.area_at(address), range);
    Ok(0)
}

pub fn mprotect(caller: GuestMemory, address: u64, length: u64, prot: u64) -> Result<u64, Failure> {
    let mut range = pages(address, length, Errno::ENOMEM)?;
    let grows_down = prot & u64::from(PROT_GROWSDOWN) != 0;
    let prot = prot & !u64::from(PROT_GROWSDOWN | PROT_SEM);
    let prot = Prot::from_bits(prot).ok_or(Errno::EINVAL)?;
    let mut memory = lock();
    if range.is_empty() {
        return Ok(0);
    }
    if grows_down {
        range.start = memory.region(address).ok_or(Errno::ENOMEM)?.0.start;
    }
    if memory.area_of(&range) != Some(caller.area_at(address)) {
        return Err(Errno::ENOMEM.into());
    }
    memory.protect(range, prot)?;
    Ok(0)
}

pub fn mremap(caller: GuestMemory, args: [u64; 6]) -> Result<u64, Failure> {
    let [address, old_length, new_length, flags, new_address, _] = args;
    let old = pages(address, old_length, Errno::EINVAL)?;
    let new_size = size(&pages(0, new_length, Errno::EINVAL)?);
    let keeps_old = flags as u32 & MREMAP_DONTUNMAP != 0;
    if keeps_old && (flags as u32 & MREMAP_MAYMOVE == 0 || size(&old) != new_size) {
        return Err(Errno::EINVAL.into());
    }
    let destination = match flags as u32 & !MREMAP_DONTUNMAP {
        0 => Destination::InPlace,
        MREMAP_MAYMOVE => Destination::Anywhere,
        flags if flags == MREMAP_MAYMOVE | MREMAP_FIXED => {
            Destination::At(pages(new_address, new_length, Errno::EINVAL)?.start)
        }
        _ => return Err(Errno::EINVAL.into()),
    };
    if new_size == 0 {
        return Err(Errno::EINVAL.into());
    }
    let mut memory = lock();
    if memory.area_of(&old) != Some(caller.area_at(address)) {
        return Err(Errno::EFAULT.into());
    }
    if !keeps_old && !old.is_empty() {
        return Ok(memory.remap(old, new_size, destination)?);
    }
    if memory.region(address).is_some_and(|(_, it)| matches!(it.backing, Backing::SharedCopy(_))) {
        let what = "mremap that duplicates shared memory (try --shared-memory public)";
        return Err(unsupported(Errno::EINVAL, what));
    }
    Ok(memory.remap_keeping(old, new_size, destination)?)
}

pub fn madvise(
    caller: GuestMemory,
    address: u64,
    length: u64,
    advice: u64,
) -> Result<u64, Failure> {
    let range = pages(address, length, Errno::EINVAL)?;
    let populate = |access| lock().prepare(range.clone(), access).map_err(|_| Errno::EFAULT);
    let mapped = check_mapped(caller, &range);
    let mark = |mark, on| mapped.and_then(|()| lock().mark(range.clone(), mark, on));
    match advice as u32 {
        MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE if !touches_system(address, length) => {
            lock().discard(range);
        }
        MADV_POPULATE_READ => mapped.and_then(|()| populate(Access::Read))?,
        MADV_POPULATE_WRITE => mapped.and_then(|()| populate(Access::Write))?,
        // Linux, too, may ignore these.
        MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_COLD | MADV_PAGEOUT => {}
        MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_MERGEABLE | MADV_UNMERGEABLE => {}
        // An enclave is never dumped.
        MADV_DONTDUMP | MADV_DODUMP => {}
        MADV_DONTFORK => mark(Marks::DONT_FORK, true)?,
        MADV_DOFORK => mark(Marks::DONT_FORK, false)?,
        MADV_WIPEONFORK => mark(Marks::WIPE_ON_FORK, true)?,
        MADV_KEEPONFORK => mark(Marks::WIPE_ON_FORK, false)?,
        MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => return Err(Errno::ENOMEM.into()),
        MADV_REMOVE => mapped.and_then(|()| punch(range))?,
        MADV_COLLAPSE | MADV_GUARD_INSTALL | MADV_GUARD_REMOVE => {
            return Err(unsupported(Errno::EINVAL, format!("madvise advice {advice}")));
        }
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(mapped.map(|()| 0)?)
}

/// MADV_REMOVE: a hole in what is behind a shared mapping.
fn punch(mut range: Range<u64>) -> Result<(), Errno> {
    let mut memory = lock();
    while !range.is_empty() {
        let (mapped, region) = memory.region(range.start).ok_or(Errno::ENOMEM)?;
        let piece = intersect(mapped, &range);
        range.start = piece.end;
        match region.backing.clone() {
            Backing::Zeros(_) => return Err(Errno::EINVAL),
            Backing::PrivateCopy(_) | Backing::Withheld => return Err(Errno::EACCES),
            Backing::Public(_) => {
                host::try_request(Op::PunchPublic, &[piece.start, size(&piece)])?;
            }
            Backing::SharedCopy(None) => memory.erase(piece),
            Backing::SharedCopy(Some(source)) => {
                let handle = source.file.handle().ok_or(Errno::EACCES)?;
                let offset = source.offset_of(piece.start);
                memory.sync(piece.clone(), false, false)?;
                host::try_request(Op::PunchView, &[handle, offset, size(&piece)])?;
                memory.discard(piece);
            }
        }
    }
    Ok(())
}

pub fn msync(caller: GuestMemory, address: u64, length: u64, flags: u64) -> Result<u64, Failure> {
    let flags = flags as u32;
    let waits = flags & MS_SYNC != 0;
    if flags & !(MS_SYNC | MS_ASYNC | MS_INVALIDATE) != 0 || waits && flags & MS_ASYNC != 0 {
        return Err(Errno::EINVAL.into());
    }
    let range = pages(address, length, Errno::ENOMEM)?;
    check_mapped(caller, &range)?;
    lock().sync(range, waits, flags & MS_INVALIDATE != 0)?;
    Ok(0)
}

pub fn mincore(caller: GuestMemory, address: u64, length: u64, out: u64) -> Result<u64, Failure> {
    let range = pages(address, length, Errno::ENOMEM)?;
    check_mapped(caller, &range)?;
    let mut next = range.start;
    while next < range.end {
        let resident = residency(next..range.end.min(next + PAGE_SIZE * PAGE_SIZE))?;
        caller.write(out.wrapping_add((next - address) / PAGE_SIZE), &resident)?;
        next += resident.len() as u64 * PAGE_SIZE;
    }
    Ok(0)
}

/// For each page of the first mapping in `range`, whether the enclave or the host has it in memory.
fn residency(range: Range<u64>) -> Result<Vec<u8>, Errno> {
    let memory = lock();
    let (mapped, region) = memory.region(range.start).ok_or(Errno::ENOMEM)?;
    let (start, len) = (range.start, size(&intersect(mapped, &range)));
    let view = region.backing.file().and_then(|it| Some((it.file.handle()?, it.offset_of(start))));
    let probe = match (&region.backing, view) {
        (Backing::Public(_), _) => Some((Op::ProbePublic, [start, len, 0])),
        (_, view) => view.map(|(handle, offset)| (Op::ProbeView, [handle, offset, len])),
    };
    let mut resident = vec![0; (len / PAGE_SIZE) as usize];
    if let Some((op, args)) = probe {
        host::try_request(op, &args).map_err(|_| Errno::EAGAIN)?;
        host::Area::current().get(area::SERVICE, &mut resident);
    }
    for (is_in, page) in resident.iter_mut().zip(range.step_by(PAGE_SIZE as usize)) {
        *is_in = *is_in & 1 | u8::from(memory.is_current(page));
    }
    Ok(resident)
}

/// The enclave's pages are never swapped out in the clear, so to lock them is to bring them in.
pub fn mlock(
    caller: GuestMemory,
    address: u64,
    length: u64,
    bring_in: bool,
) -> Result<u64, Failure> {
    let range =
        pages(page_floor(address), length.saturating_add(address % PAGE_SIZE), Errno::ENOMEM)?;
    check_mapped(caller, &range)?;
    if bring_in {
        lock().prepare(range, Access::Read).map_err(|_| Errno::ENOMEM)?;
    }
    Ok(0)
}
