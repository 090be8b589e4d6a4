//! The host's System V segments, which lie in the public window.

use crate::map::*;
use crate::{AddressSpace, UserMemory, view};
use alloc::format;
use linux_raw_sys::general::__NR_shmctl;
use ratel_abi::ocall::AttachPublic;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Errno, Failure};
use zerocopy::IntoBytes;

const IPC_STAT: u64 = 2;
pub const SHM_RDONLY: u64 = 0o10000;
pub const SHM_RND: u64 = 0o20000;
pub const SHM_REMAP: u64 = 0o40000;
pub const SHM_EXEC: u64 = 0o100000;

/// How Linux's maps file names a segment, before its key.
pub const NAME: &str = "/SYSV";

/// `shmat`
pub fn attach(space: &AddressSpace, segment: u64, address: u64, options: u64) -> SysResult {
    let host = space.host;
    let (segment, has) = (segment & 0xffff_ffff, |option| options & option != 0);
    let start = page_floor(address);
    if start != address && !has(SHM_RND) || start == 0 && has(SHM_REMAP) {
        return Err(Errno::EINVAL.into());
    }
    // `struct shmid_ds` starts with the key, and has the size in its seventh word.
    let mut status = [0u64; 14];
    syscall!(host, __NR_shmctl, segment, IPC_STAT, status.as_mut_bytes())?;
    let size = page_ceil(status[6]).filter(|size| *size != 0).ok_or(Errno::EINVAL)?;
    if has(SHM_EXEC) {
        return Err(Failure::unsupported(Errno::EACCES, "shmat of executable memory"));
    }
    let placement = match start {
        0 => Placement::Near(0),
        _ if !host.is_public(start) => {
            return Err(Failure::unsupported(
                Errno::EINVAL,
                "shmat at an address inside the enclave",
            ));
        }
        _ if has(SHM_REMAP) => Placement::Replacing(start),
        _ => Placement::Exactly(start),
    };

    let mut memory = space.lock();
    let range = match memory.place(Request { zone: Zone::Public, placement, size }) {
        Err(Errno::EEXIST) => Err(Errno::EINVAL),
        outcome => outcome,
    }?;
    host.call(AttachPublic { start: range.start, size, segment, flags: options & SHM_RDONLY })?;
    let path = format!("{NAME}{:08x} (deleted)", status[0] as u32).into();
    let identity = FileIdentity { device: 1, inode: segment, path, writable: !has(SHM_RDONLY) };
    let prot = if identity.writable { Prot::READ_WRITE } else { Prot::READ };
    let file = FileRef::new(view::public(host, identity), 0, range.start);
    memory.map(range.clone(), Region::new(prot, Backing::Public(Some(file))));
    Ok(range.start)
}

/// `shmdt`, for the run's own segments too.
pub fn detach(caller: UserMemory, address: u64) -> Result<u64, Errno> {
    let mut memory = caller.space.lock();
    let segment = memory.region(address).and_then(|(_, region)| region.backing.file().cloned());
    let is_one = |it: &FileRef| it.file.identity().path.starts_with(NAME.as_bytes());
    let segment = segment.filter(|it| is_one(it) && it.offset_of(address) == 0);
    let (segment, mut end) = (segment.ok_or(Errno::EINVAL)?, address);
    while let Some((range, region)) = memory.region(end)
        && region.backing.file() == Some(&segment)
    {
        end = range.end;
    }
    memory.unmap(caller.zone_at(address), address..end);
    Ok(0)
}
