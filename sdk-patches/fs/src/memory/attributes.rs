//! The owners, rights and times of files in memory.

use linux_raw_sys::general::*;
use ratel_coordinator::inodes::{Attributes, Change, Time};
use ratel_mm::memory_file::{DEVICE, MemoryInode};
use ratel_platform::{Stat, SysResult, link, syscall};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::{Caller, Request, read_only};
use zerocopy::IntoBytes;

const BLOCK_SIZE: u64 = 4096;

pub fn now(cx: &Caller) -> Result<Time, Errno> {
    let mut time = Time::default();
    syscall!(cx.host, __NR_clock_gettime, CLOCK_REALTIME_COARSE, time.as_mut_bytes()).map(|_| time)
}

fn effective(cx: &Caller, number: u32) -> Result<u32, Errno> {
    syscall!(cx.host, number).map(|id| id as u32)
}

pub fn new(cx: &Caller, mode: u32) -> Result<Attributes, Errno> {
    let owner = [effective(cx, __NR_geteuid)?, effective(cx, __NR_getegid)?];
    Ok(Attributes { mode, owner, times: [now(cx)?; 3], ..Attributes::default() })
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

/// `wanted` is as for `access`. Supplementary groups do not count.
pub fn check(cx: &Caller, it: &Attributes, wanted: u32) -> Result<(), Errno> {
    let rights = match effective(cx, __NR_geteuid)? {
        0 if it.mode & 0o111 != 0 => R_OK | W_OK | X_OK,
        0 => R_OK | W_OK,
        user if user == it.owner[0] => it.mode >> 6,
        _ if effective(cx, __NR_getegid)? == it.owner[1] => it.mode >> 3,
        _ => it.mode,
    };
    if wanted & !rights == 0 { Ok(()) } else { Err(Errno::EACCES) }
}

pub fn check_open(cx: &Caller, it: &Attributes, flags: u32) -> Result<(), Errno> {
    let reads = if flags & O_ACCMODE == O_WRONLY || flags & O_PATH != 0 { 0 } else { R_OK };
    check(cx, it, reads | if (FileOp::Open { flags, mode: 0 }).writes() { W_OK } else { 0 })
}

pub fn check_owner(cx: &Caller, it: &Attributes) -> Result<(), Errno> {
    if [0, it.owner[0]].contains(&effective(cx, __NR_geteuid)?) {
        Ok(())
    } else {
        Err(Errno::EPERM)
    }
}

/// The times of access and modification that a call sets.
fn times_in(cx: &Caller, call: &Call, now: Time) -> Result<[Option<Time>; 2], Errno> {
    let number = call.number as u32;
    let address = call.args[if matches!(number, __NR_utime | __NR_utimes) { 1 } else { 2 }];
    let [first, second]: [Time; 2] = match number {
        _ if address == 0 => [now; 2],
        __NR_utime => cx.memory.read_value::<[u64; 2]>(address)?.map(|seconds| [seconds, 0]),
        __NR_utimensat => cx.memory.read_value(address)?,
        _ => cx
            .memory
            .read_value::<[Time; 2]>(address)?
            .map(|[seconds, rest]| [seconds, rest.saturating_mul(1000)]),
    };
    let meant = |time: Time| match time[1] {
        ..1_000_000_000 => Ok(Some(time)),
        rest if rest == UTIME_NOW.into() => Ok(Some(now)),
        rest if rest == UTIME_OMIT.into() => Ok(None),
        _ => Err(Errno::EINVAL),
    };
    Ok([meant(first)?, meant(second)?])
}

/// For a call that names a file which is there.
pub fn apply(request: &mut Request, inode: &MemoryInode, it: &Attributes) -> SysResult {
    let (cx, call) = (&request.cx(), &request.call);
    let mut change = Change { id: it.id, ..Change::default() };
    match (request.op, call.number as u32) {
        (FileOp::ReadLink { .. }, _) if it.kind() == S_IFLNK => {
            return request.give_target(&it.extra);
        }
        (FileOp::Access(wanted), _) => return Ok(check(cx, it, wanted).map(|()| 0)?),
        (FileOp::StatFs(address), _) => {
            return Ok(cx.memory.write_value(address, &file_system(cx)).map(|()| 0)?);
        }
        (FileOp::Truncate { .. }, _) if it.kind() == S_IFDIR => return Err(Errno::EISDIR.into()),
        (FileOp::Truncate { length }, _) if it.kind() == S_IFREG => {
            return Ok(super::file::resize(cx, inode, length, false).map(|()| 0)?);
        }
        (FileOp::SetMode(mode), _) => change.rights = Some(mode),
        (FileOp::SetOwnerOrTimes, __NR_chown | __NR_lchown | __NR_fchown | __NR_fchownat) => {
            let ids = &call.args[if call.number == __NR_fchownat.into() { 2 } else { 1 }..];
            change.owner = [ids[0] as u32, ids[1] as u32].map(|id| (id != u32::MAX).then_some(id));
            if change.owner[0].is_some_and(|user| user != it.owner[0])
                && effective(cx, __NR_geteuid)? != 0
            {
                return Err(Errno::EPERM.into());
            }
        }
        (FileOp::SetOwnerOrTimes, _) => {
            [change.times[0], change.times[1]] = times_in(cx, call, now(cx)?)?
        }
        _ => return read_only::answer(request, &stat_of(it)),
    }
    check_owner(cx, it)?;
    change.times[2] = Some(now(cx)?);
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
