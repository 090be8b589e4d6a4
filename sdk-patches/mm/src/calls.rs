//! The calls that change a mapping, for the program and for the translator.

use crate::UserMemory;
use crate::map::*;
use alloc::{format, vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_abi::ocall::{ProbePublic, ProbeView, PunchPublic, PunchView};
use ratel_coordinator::files::contents::WriteBack;
use ratel_coordinator::inodes::{Punch, Residency};
use ratel_platform::{Host, SysResult};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

pub const END_OF_USER_SPACE: u64 = 0x7fff_ffff_f000;

/// `None` if it would overflow.
pub fn end_of_pages(address: u64, length: u64) -> Option<u64> {
    page_ceil(length).and_then(|size| address.checked_add(size))
}

/// The pages that an address and a length name. `too_long` is for a range past user space.
pub fn pages(address: u64, length: u64, too_long: Errno) -> Result<Range<u64>, Errno> {
    if !address.is_multiple_of(PAGE_SIZE) {
        return Err(Errno::EINVAL);
    }
    Ok(address
        ..end_of_pages(address, length).filter(|end| *end <= END_OF_USER_SPACE).ok_or(too_long)?)
}

/// ENOMEM unless all of `range` is mapped, and the caller's.
pub fn check_mapped(caller: UserMemory, range: &Range<u64>) -> Result<(), Errno> {
    let memory = caller.space.lock();
    let is_own = memory.zone_of(range) == Some(caller.zone_at(range.start));
    if range.is_empty() || is_own && memory.is_mapped(range) { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// Whether a range reaches into the translator or the runtime.
pub fn touches_system(host: &Host, address: u64, length: u64) -> bool {
    let config = host.config;
    address < config.enclave_size && address.saturating_add(length) > config.program.end
}

pub fn munmap(caller: UserMemory, address: u64, length: u64) -> SysResult {
    let range = pages(address, length, Errno::EINVAL)?;
    if range.is_empty() {
        return Err(Errno::EINVAL.into());
    }
    caller.space.lock().unmap(caller.zone_at(address), range);
    Ok(0)
}

pub fn mprotect(caller: UserMemory, address: u64, length: u64, prot: u64) -> SysResult {
    let mut range = pages(address, length, Errno::ENOMEM)?;
    let grows_down = prot & u64::from(PROT_GROWSDOWN) != 0;
    let prot = prot & !u64::from(PROT_GROWSDOWN | PROT_SEM);
    let prot = Prot::from_bits(prot).ok_or(Errno::EINVAL)?;
    let mut memory = caller.space.lock();
    if range.is_empty() {
        return Ok(0);
    }
    if grows_down {
        let (whole, region) = memory.region(address).ok_or(Errno::ENOMEM)?;
        range.start = is_stack(region).then_some(whole.start).ok_or(Errno::EINVAL)?;
    }
    if memory.zone_of(&range) != Some(caller.zone_at(address)) {
        return Err(Errno::ENOMEM.into());
    }
    memory.protect(range, prot)?;
    Ok(0)
}

pub fn mremap(caller: UserMemory, args: [u64; 6]) -> SysResult {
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
    let mut memory = caller.space.lock();
    if memory.zone_of(&old) != Some(caller.zone_at(address)) {
        return Err(Errno::EFAULT.into());
    }
    if !keeps_old && !old.is_empty() {
        return Ok(memory.remap(old, new_size, destination)?);
    }
    if memory.region(address).is_some_and(|(_, it)| matches!(it.backing, Backing::SharedCopy(_))) {
        let what = "mremap that duplicates a shared copy of a file, or shared memory on SGX1";
        return Err(Failure::unsupported(Errno::EINVAL, what));
    }
    Ok(memory.remap_keeping(old, new_size, destination)?)
}

/// As on Linux, the advice is taken wherever the range is mapped.
pub fn madvise(caller: UserMemory, address: u64, length: u64, advice: u64) -> SysResult {
    let end = end_of_pages(address, length);
    let whole = address..end.filter(|_| address.is_multiple_of(PAGE_SIZE)).ok_or(Errno::EINVAL)?;
    let mapped = check_mapped(caller, &whole);
    let range = intersect(&whole, &caller.space.lock().bounds(caller.zone_at(address)));
    let populate = |access| {
        caller.space.lock().populate(range.clone(), access).map_err(|violation| match violation {
            Violation::Unmapped => Errno::ENOMEM,
            Violation::Forbidden => Errno::EINVAL,
            _ => Errno::EFAULT,
        })
    };
    let mark = |mark, on| caller.space.lock().mark(range.clone(), mark, on);
    let is_unalterable = || {
        let memory = caller.space.lock();
        memory.has_mark(&range, Marks::SEALED)
            && memory.is_anonymous(&range)
            && memory.accessible(&range, Access::Write) < size(&range)
    };
    let is_locked = || caller.space.lock().has_mark(&range, Marks::LOCKED);
    match advice as u32 {
        MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_DONTFORK | MADV_WIPEONFORK
            if is_unalterable() =>
        {
            return Err(Errno::EPERM.into());
        }
        MADV_DONTNEED | MADV_FREE | MADV_REMOVE | MADV_COLD | MADV_PAGEOUT if is_locked() => {
            return Err(Errno::EINVAL.into());
        }
        MADV_FREE if !caller.space.lock().is_anonymous(&range) => return Err(Errno::EINVAL.into()),
        MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => caller.space.lock().discard(range),
        MADV_POPULATE_READ => populate(Access::Read)?,
        MADV_POPULATE_WRITE => populate(Access::Write)?,
        // Linux, too, may ignore these.
        MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_COLD | MADV_PAGEOUT => {}
        MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_MERGEABLE | MADV_UNMERGEABLE => {}
        MADV_DONTDUMP => mark(Marks::DONT_DUMP, true)?,
        MADV_DODUMP => mark(Marks::DONT_DUMP, false)?,
        MADV_DONTFORK => mark(Marks::DONT_FORK, true)?,
        MADV_DOFORK => mark(Marks::DONT_FORK, false)?,
        MADV_WIPEONFORK => mark(Marks::WIPE_ON_FORK, true)?,
        MADV_KEEPONFORK => mark(Marks::WIPE_ON_FORK, false)?,
        MADV_REMOVE => punch(caller, range)?,
        MADV_COLLAPSE | MADV_GUARD_INSTALL | MADV_GUARD_REMOVE => {
            return Err(Failure::unsupported(Errno::EINVAL, format!("madvise advice {advice}")));
        }
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(mapped.map(|()| 0)?)
}

/// MADV_REMOVE: a hole in what is behind a shared mapping.
fn punch(caller: UserMemory, mut range: Range<u64>) -> Result<(), Errno> {
    let mut memory = caller.space.lock();
    while let Some((start, _)) = memory.first_region(range.clone()).filter(|_| !range.is_empty()) {
        let (mapped, region) = memory.region(start).expect("it has just been found");
        let piece = intersect(mapped, &range);
        range.start = piece.end;
        match region.backing.clone() {
            Backing::Zeros(_) => return Err(Errno::EINVAL),
            Backing::PrivateCopy(_) | Backing::Withheld => return Err(Errno::EACCES),
            Backing::Public(_) => {
                memory.reopen_public(&piece);
                caller.host().call(PunchPublic { start: piece.start, size: size(&piece) })?;
            }
            Backing::SharedCopy(None) => memory.erase(piece),
            Backing::Leased(file) if !file.file.identity().writable => return Err(Errno::EACCES),
            Backing::Leased(file) => {
                let (id, bytes) = (
                    file.leased().expect("its backing says so").inode.0.id,
                    file.offset_of(piece.start)..file.offset_of(piece.end),
                );
                drop(memory);
                caller.space.link.ask(Punch { id, bytes })?;
                memory = caller.space.lock();
            }
            Backing::SharedCopy(Some(source)) => {
                let (offset, size) = (source.offset_of(piece.start), size(&piece));
                let file = Some(source.file.identity().key());
                memory.write_back_file(file);
                match source.in_memory().filter(|_| source.file.identity().writable) {
                    // This is SGX1, so no lease needs the map's lock.
                    Some(file) => caller
                        .space
                        .link
                        .ask(Punch { id: file.inode.0.id, bytes: offset..offset + size })?,
                    None => {
                        let view = source.file.view().ok_or(Errno::EACCES)?;
                        caller.host().call(PunchView { view, offset, size })?;
                    }
                }
                memory.reload_file(file, offset..offset + size);
            }
        }
    }
    Ok(())
}

pub fn msync(caller: UserMemory, address: u64, length: u64, flags: u64) -> SysResult {
    let flags = flags as u32;
    let waits = flags & MS_SYNC != 0;
    if flags & !(MS_SYNC | MS_ASYNC | MS_INVALIDATE) != 0 || waits && flags & MS_ASYNC != 0 {
        return Err(Errno::EINVAL.into());
    }
    // Linux lets the length wrap around.
    if address.is_multiple_of(PAGE_SIZE) && page_ceil(length).unwrap_or(0) == 0 {
        return Ok(0);
    }
    let range = pages(address, length, Errno::ENOMEM)?;
    check_mapped(caller, &range)?;
    if flags & MS_INVALIDATE != 0 && caller.space.lock().has_mark(&range, Marks::LOCKED) {
        return Err(Errno::EBUSY.into());
    }
    caller.space.lock().sync(range.clone(), waits, flags & MS_INVALIDATE != 0)?;
    let durable = caller.space.lock().durable_mappings(&range);
    for (_, inode) in durable.into_iter().filter(|_| waits) {
        caller.space.link.ask(WriteBack { inode: Some(inode.0.id), syncs: true })?;
    }
    Ok(0)
}

pub fn mincore(caller: UserMemory, address: u64, length: u64, out: u64) -> SysResult {
    let range = pages(address, length, Errno::ENOMEM)?;
    if out > END_OF_USER_SPACE {
        return Err(Errno::EFAULT.into());
    }
    let mut next = range.start;
    while next < range.end {
        check_mapped(caller, &(next..next + PAGE_SIZE))?;
        let resident = residency(caller, next..range.end.min(next + PAGE_SIZE * PAGE_SIZE))?;
        caller.write(out.wrapping_add((next - address) / PAGE_SIZE), &resident)?;
        next += resident.len() as u64 * PAGE_SIZE;
    }
    Ok(0)
}

/// For each page of the first mapping in `range`, whether the enclave or the host has it in memory.
fn residency(caller: UserMemory, range: Range<u64>) -> Result<Vec<u8>, Errno> {
    let memory = caller.space.lock();
    let (mapped, region) = memory.region(range.start).ok_or(Errno::ENOMEM)?;
    let (start, len) = (range.start, size(&intersect(mapped, &range)));
    let view = region.backing.file().and_then(|it| Some((it.file.view()?, it.offset_of(start))));
    let host = caller.host();
    let probe = match (&region.backing, view) {
        (Backing::Public(_), _) => Some(host.call(ProbePublic { start, size: len })),
        (_, view) => view.map(|(view, offset)| host.call(ProbeView { view, offset, size: len })),
    };
    let in_memory =
        region.backing.file().and_then(|it| Some((it.in_memory()?, it.offset_of(start))));
    let mut resident = match in_memory {
        Some((file, offset)) => {
            let pages = offset / PAGE_SIZE..(offset + len) / PAGE_SIZE;
            caller.space.link.ask(Residency { id: file.inode.0.id, pages })?
        }
        None => vec![0; (len / PAGE_SIZE) as usize],
    };
    if let Some(probed) = probe {
        probed.map_err(|_| Errno::EAGAIN)?;
        host.get(&mut resident);
    }
    for (is_in, page) in resident.iter_mut().zip(range.step_by(PAGE_SIZE as usize)) {
        *is_in = *is_in & 1 | u8::from(memory.is_current(page));
    }
    Ok(resident)
}

/// Whether `mseal` forbids a change to any of these pages.
pub fn is_sealed(caller: UserMemory, address: u64, length: u64) -> bool {
    let range = pages(address, length, Errno::EINVAL);
    range.is_ok_and(|range| caller.space.lock().has_mark(&range, Marks::SEALED))
}

pub fn mseal(caller: UserMemory, address: u64, length: u64, flags: u64) -> SysResult {
    if flags != 0 || end_of_pages(address, length).is_none() {
        return Err(Errno::EINVAL.into());
    }
    let range = pages(address, length, Errno::ENOMEM)?;
    check_mapped(caller, &range)?;
    Ok(caller.space.lock().mark(range, Marks::SEALED, true).map(|()| 0)?)
}

/// Pages still come in at their first touch.
pub fn mlockall(caller: UserMemory, flags: u32) -> SysResult {
    if flags & !MCL_ONFAULT == 0 || flags & !(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let mut memory = caller.space.lock();
    memory.locks_future = flags & MCL_FUTURE != 0;
    if flags & MCL_CURRENT != 0 {
        memory.set_locked(0..u64::MAX, true);
    }
    Ok(0)
}

pub fn munlockall(caller: UserMemory) {
    let mut memory = caller.space.lock();
    memory.locks_future = false;
    memory.set_locked(0..u64::MAX, false);
}

/// What a call does to the lock on its pages.
#[derive(Clone, Copy, PartialEq)]
pub enum Locking {
    Lock,
    LockOnFault,
    Unlock,
}

/// The enclave's pages are never swapped out in the clear, so to lock them is to bring them in.
pub fn mlock(caller: UserMemory, address: u64, length: u64, locking: Locking) -> SysResult {
    // Linux lets the length wrap around.
    let (start, size) = (page_floor(address), page_ceil(length.wrapping_add(address % PAGE_SIZE)));
    let range = start..start.checked_add(size.unwrap_or(0)).ok_or(Errno::EINVAL)?;
    check_mapped(caller, &range)?;
    caller.space.lock().set_locked(range.clone(), locking != Locking::Unlock);
    if locking == Locking::Lock {
        caller.space.lock().populate(range, Access::Read).map_err(|_| Errno::ENOMEM)?;
    }
    Ok(0)
}
