//! The requests that Linux's file systems have in common: an inode's flags, and where its data lie.

use super::{VolumeFile, examine};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::*;
use ratel_coordinator::files::{Location, contents::NextExtent, names::SetAttribute};
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_vfs::{Caller, path_calls::read_extensible};
use ratel_volume::{Attribute, BLOCK};

/// Each flag as FS_IOC_GETFLAGS has it, and as FS_IOC_FSGETXATTR does.
const SPELLINGS: [(u32, u32); 4] = [
    (FS_IMMUTABLE_FL, FS_XFLAG_IMMUTABLE),
    (FS_APPEND_FL, FS_XFLAG_APPEND),
    (FS_NOATIME_FL, FS_XFLAG_NOATIME),
    (FS_NODUMP_FL, FS_XFLAG_NODUMP),
];

const FIEMAP_FLAG_SYNC: u32 = 1;
const FIEMAP_EXTENT_LAST: u64 = 1;
/// FIEMAP_EXTENT_UNKNOWN, FIEMAP_EXTENT_ENCODED and FIEMAP_EXTENT_DATA_ENCRYPTED
const NOT_ON_A_DEVICE: u64 = 0x8a;

pub fn serve(cx: &Caller, file: &VolumeFile, command: u32, address: u64) -> Result<(), Errno> {
    let (memory, at) = (cx.memory, file.location());
    match command {
        FS_IOC_GETFLAGS => memory.write_value(address, &examine(cx, at, 0)?.inode.flags),
        FS_IOC_SETFLAGS => set_flags(cx, at, memory.read_value(address)?),
        FS_IOC_FSGETXATTR => memory.write_value(address, &[xflags(cx, at)?, 0, 0, 0, 0, 0, 0]),
        FS_IOC_FSSETXATTR => {
            let [xflags, extent_size, _, project, ..] = memory.read_value::<[u32; 7]>(address)?;
            set_xflags(cx, at, xflags.into(), extent_size | project)
        }
        FS_IOC_FIEMAP => map_extents(cx, file, address),
        FS_IOC_GETFSLABEL => memory.write_value(address, &0u8),
        // No two files share a block.
        FICLONE => cx.descriptor(address as i32).and(Err(Errno::EOPNOTSUPP)),
        FICLONERANGE => cx.descriptor(memory.read_value(address)?).and(Err(Errno::EOPNOTSUPP)),
        FIDEDUPERANGE => match memory.read_value::<u16>(address.wrapping_add(16))? {
            ..=127 => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::ENOMEM),
        },
        _ => Err(Errno::ENOTTY),
    }
}

/// `file_getattr` or `file_setattr`
pub fn file_attributes(
    cx: &Caller,
    at: Location,
    sets: bool,
    address: u64,
    size: u64,
) -> Result<(), Errno> {
    if sets {
        let [xflags, extents, project] = read_extensible(&cx.memory, address, size)?;
        return set_xflags(cx, at, xflags, extents as u32 | project as u32);
    }
    let mut bytes = match size {
        ..24 => Err(Errno::EINVAL),
        4097.. => Err(Errno::E2BIG),
        _ => Ok(alloc::vec![0; size as usize]),
    }?;
    bytes[..4].copy_from_slice(&xflags(cx, at)?.to_ne_bytes());
    cx.memory.write(address, &bytes)
}

fn xflags(cx: &Caller, at: Location) -> Result<u32, Errno> {
    let flags = examine(cx, at, 0)?.inode.flags;
    Ok(SPELLINGS.iter().filter(|it| flags & it.0 != 0).map(|it| it.1).sum())
}

/// `others` is 0 unless the caller wants a project or a size of extents.
fn set_xflags(cx: &Caller, at: Location, xflags: u64, others: u32) -> Result<(), Errno> {
    let chosen = || SPELLINGS.iter().filter(|it| xflags & u64::from(it.1) != 0);
    match others == 0 && xflags == chosen().map(|it| u64::from(it.1)).sum() {
        true => set_flags(cx, at, chosen().map(|it| it.0).sum()),
        false => Err(Errno::EOPNOTSUPP),
    }
}

fn set_flags(cx: &Caller, at: Location, flags: u32) -> Result<(), Errno> {
    cx.link().ask(SetAttribute { at, actor: cx.actor(), new: Attribute::Flags(flags) }).map(drop)
}

fn map_extents(cx: &Caller, file: &VolumeFile, address: u64) -> Result<(), Errno> {
    let [start, length, flags, room]: [u64; 4] = cx.memory.read_value(address)?;
    let (flags, room, mut count) = (flags as u32, room as u32, 0u32);
    if length == 0 {
        return Err(Errno::EINVAL);
    } else if flags & !FIEMAP_FLAG_SYNC != 0 {
        cx.memory.write_value(address + 16, &[flags & !FIEMAP_FLAG_SYNC, 0])?;
        return Err(Errno::EBADR);
    }
    let after = |offset| match cx.link().ask(NextExtent(file.inode, offset)) {
        Err(Errno::ENXIO) => Ok(None),
        found => found.map(Some),
    };
    let mut next = after(start - start % BLOCK as u64)?;
    while let Some(bytes) = next.take().filter(|it| it.start < start.saturating_add(length))
        && (room == 0 || count < room)
    {
        next = after(bytes.end)?;
        let size = bytes.end.next_multiple_of(BLOCK as u64) - bytes.start;
        let flags = NOT_ON_A_DEVICE | if next.is_none() { FIEMAP_EXTENT_LAST } else { 0 };
        if room != 0 {
            let extent = [bytes.start, 0, size, 0, 0, flags, 0];
            cx.memory.write_value(address + 32 + 56 * u64::from(count), &extent)?;
        }
        count += 1;
    }
    cx.memory.write_value(address + 20, &count)
}
