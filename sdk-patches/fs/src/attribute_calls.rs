//! Reads the arguments of the calls that make a file or change its attributes.

use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::{Caller, Request};
use ratel_volume::{Attribute, Time};

pub fn masked(cx: &Caller, mode: u32) -> u32 {
    if mode & S_IFMT == S_IFLNK { mode } else { mode & !cx.umask() }
}

/// For `mkdir`, `symlink` and `mknod`: the new file's mode before the umask, and a link's target.
pub fn new_node(request: &Request) -> Result<(u32, Vec<u8>), Errno> {
    let Call { number, args } = request.call;
    let mode = match request.op {
        FileOp::MakeSymlink(address) => {
            let target = request.cx().memory.read_c_string(address, PATH_MAX as usize - 1)?;
            return if target.is_empty() {
                Err(Errno::ENOENT)
            } else {
                Ok((S_IFLNK | 0o777, target))
            };
        }
        FileOp::MakeNode(mode) => match mode & S_IFMT {
            0 => S_IFREG | mode & 0o7777,
            kind @ (S_IFREG | S_IFIFO | S_IFSOCK) => kind | mode & 0o7777,
            S_IFDIR | S_IFCHR | S_IFBLK => return Err(Errno::EPERM),
            _ => return Err(Errno::EINVAL),
        },
        _ => S_IFDIR | args[if number == __NR_mkdir.into() { 1 } else { 2 }] as u32 & 0o1777,
    };
    Ok((mode, Vec::new()))
}

/// For [`FileOp::SetMode`] and [`FileOp::SetOwnerOrTimes`].
pub fn new_attribute(request: &Request, now: Time) -> Result<Attribute, Errno> {
    let (Call { number, args }, memory) = (request.call, request.cx().memory);
    let address = args[if matches!(number as u32, __NR_utime | __NR_utimes) { 1 } else { 2 }];
    let times: [Time; 2] = match (request.op, number as u32) {
        (FileOp::SetMode(mode), _) => return Ok(Attribute::Mode(mode)),
        (_, __NR_chown | __NR_lchown | __NR_fchown | __NR_fchownat) => {
            let ids = &args[if number == __NR_fchownat.into() { 2 } else { 1 }..];
            return Ok(Attribute::Owner(
                [ids[0] as u32, ids[1] as u32].map(|id| (id != u32::MAX).then_some(id)),
            ));
        }
        _ if address == 0 => return Ok(Attribute::PresentTimes),
        (_, __NR_utime) => memory.read_value::<[u64; 2]>(address)?.map(|seconds| [seconds, 0]),
        (_, __NR_utimensat) => memory.read_value(address)?,
        _ => memory
            .read_value::<[Time; 2]>(address)?
            .map(|[seconds, rest]| [seconds, rest.saturating_mul(1000)]),
    };
    let meant = |time: Time| match time[1] {
        ..1_000_000_000 => Ok(Some(time)),
        rest if rest == UTIME_NOW.into() => Ok(Some(now)),
        rest if rest == UTIME_OMIT.into() => Ok(None),
        _ => Err(Errno::EINVAL),
    };
    match times.map(|[_, rest]| rest == UTIME_NOW.into()) {
        [true, true] => Ok(Attribute::PresentTimes),
        _ => Ok(Attribute::Times([meant(times[0])?, meant(times[1])?])),
    }
}

/// The bytes that a `fallocate` is for.
pub fn allocated_bytes(call: &Call) -> Result<core::ops::Range<u64>, Errno> {
    match call.args.map(|it| it as i64) {
        [_, _, offset @ (0..), length @ (1..), ..] => {
            Ok(offset as u64..offset.checked_add(length).ok_or(Errno::EFBIG)? as u64)
        }
        _ => Err(Errno::EINVAL),
    }
}
