//! The owners, rights and times of files in memory.

use crate::attribute_calls;
use linux_raw_sys::general::*;
use ratel_coordinator::inodes::{Attributes, Change};
use ratel_mm::memory_file::{DEVICE, MemoryInode};
use ratel_platform::{Stat, SysResult, link};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_vfs::{Caller, Request, read_only};
use ratel_volume::{Actor, Attribute};

const BLOCK_SIZE: u64 = 4096;

pub fn new(cx: &Caller, mode: u32) -> Attributes {
    let Actor { user, now, .. } = cx.actor();
    Attributes { mode, owner: [user.id, user.group], times: [now; 3], ..Attributes::default() }
}

pub fn stat_of(it: &Attributes) -> Stat {
    let (links, [user, group]) = (it.links + u64::from(it.kind() == S_IFDIR), it.owner);
    let blocks = it.pages * BLOCK_SIZE / 512;
    Stat {
        device: DEVICE,
        links,
        user,
        group,
        blocks,
        times: it.times,
        ..Stat::inside(it.id, it.mode, it.size)
    }
}

/// `wanted` is as for `access`.
pub fn check(cx: &Caller, it: &Attributes, wanted: u32) -> Result<(), Errno> {
    cx.user().check(it.mode, it.owner, wanted)
}

pub fn check_open(cx: &Caller, it: &Attributes, flags: u32) -> Result<(), Errno> {
    let reads = if flags & O_ACCMODE == O_WRONLY || flags & O_PATH != 0 { 0 } else { R_OK };
    check(cx, it, reads | if (FileOp::Open { flags, mode: 0 }).writes() { W_OK } else { 0 })
}

pub fn check_owner(cx: &Caller, it: &Attributes) -> Result<(), Errno> {
    if [0, it.owner[0]].contains(&cx.user().id) { Ok(()) } else { Err(Errno::EPERM) }
}

/// For a call that names a file which is there.
pub fn apply(request: &mut Request, inode: &MemoryInode, it: &Attributes) -> SysResult {
    let (cx, now) = (&request.cx(), request.cx().task.now());
    let mut change = Change { id: it.id, ..Change::default() };
    match request.op {
        FileOp::ReadLink { .. } if it.kind() == S_IFLNK => {
            return request.give_target(&it.extra);
        }
        FileOp::Access(wanted) => return Ok(check(cx, it, wanted).map(|()| 0)?),
        FileOp::StatFs(address) => {
            return Ok(cx.memory.write_value(address, &file_system(cx)).map(|()| 0)?);
        }
        FileOp::Truncate { .. } if it.kind() == S_IFDIR => return Err(Errno::EISDIR.into()),
        FileOp::Truncate { length } if it.kind() == S_IFREG => {
            return Ok(super::file::resize(cx, inode, length, false).map(|()| 0)?);
        }
        FileOp::SetMode(_) | FileOp::SetOwnerOrTimes => {
            match attribute_calls::new_attribute(request, now)? {
                Attribute::Mode(mode) => change.rights = Some(mode),
                Attribute::Owner([Some(user), _])
                    if user != it.owner[0] && !cx.user().is_root() =>
                {
                    return Err(Errno::EPERM.into());
                }
                Attribute::Owner(owner) => change.owner = owner,
                Attribute::Times(times) => [change.times[0], change.times[1]] = times,
                Attribute::PresentTimes => change.times = [Some(now); 3],
                Attribute::Flags(_) => return Err(Errno::EOPNOTSUPP.into()),
            }
        }
        _ => return read_only::answer(request, &stat_of(it)),
    }
    check_owner(cx, it)?;
    change.times[2] = Some(now);
    Ok(cx.link().ask(change).map(|()| 0)?)
}

/// `struct statfs`, with the room that the run's shared memory has in all.
fn file_system(cx: &Caller) -> [u64; size_of::<statfs>() / 8] {
    let blocks = link::most_pages(cx.host, cx.run().settings.commit_limit) as u64;
    let known = [
        TMPFS_MAGIC.into(),
        BLOCK_SIZE,
        blocks,
        blocks,
        blocks,
        blocks,
        blocks,
        0,
        NAME_MAX.into(),
        BLOCK_SIZE,
    ];
    core::array::from_fn(|at| known.get(at).copied().unwrap_or(0))
}
