//! The run's own System V segments. Each is a file in memory, whose id is the segment's, and whose
//! name no path can lead to.

use super::attributes;
use alloc::{boxed::Box, format, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_coordinator::inodes::{Attributes, Change, Find, Key, Remove};
use ratel_coordinator::wire::{decode, encode};
use ratel_mm::MapSource;
use ratel_mm::map::{Zone, page_floor};
use ratel_mm::memory_file::{MemoryInode, MemoryMapping};
use ratel_mm::public_segments::{NAME, SHM_EXEC, SHM_RDONLY, SHM_REMAP, SHM_RND};
use ratel_platform::{Handle, SysResult, link};
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use ratel_vfs::Caller;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const IPC_CREAT: u32 = 0o1000;
const IPC_EXCL: u32 = 0o2000;
const SHM_HUGETLB: u32 = 0o4000;
/// In the mode of a segment that goes with its last attachment.
const SHM_DEST: u32 = 0o1000;
const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
const IPC_STAT: u32 = 2;
const SHM_LOCK: u32 = 11;
const SHM_UNLOCK: u32 = 12;

/// In [`Attributes::extra`].
#[derive(Serialize, Deserialize)]
struct Segment {
    key: i32,
    /// Its user and group, and its process.
    creator: ([u32; 2], i32),
    last_attached_by: i32,
}

/// `struct shmid_ds`
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Status {
    key: i32,
    owner: [u32; 2],
    creator: [u32; 2],
    mode: u32,
    unused: [u64; 3],
    size: u64,
    /// Of the last attachment, detachment and change.
    times: [u64; 3],
    processes: [i32; 2],
    attachments: u64,
    more_unused: [u64; 2],
}

/// One that has no key is named after its id, so that it lasts until it is removed.
fn name(key: i32, id: u64) -> Vec<u8> {
    if key == 0 { format!("\0id {id}") } else { format!("\0key {key}") }.into()
}

/// `shmget`
pub fn get(cx: &Caller, key: i32, size: u64, flags: u32) -> Result<u64, Errno> {
    loop {
        let found =
            (key != 0).then(|| cx.link().ask(Find { key: Key::Path(name(key, 0)), holds: false }));
        match found {
            Some(Ok(_)) if flags & (IPC_CREAT | IPC_EXCL) == IPC_CREAT | IPC_EXCL => {
                return Err(Errno::EEXIST);
            }
            Some(Ok(it)) if size > it.size => return Err(Errno::EINVAL),
            Some(Ok(it)) => {
                return attributes::check(cx, &it, (flags >> 6 | flags >> 3 | flags) & 6)
                    .map(|()| it.id);
            }
            Some(Err(errno)) if flags & IPC_CREAT == 0 => return Err(errno),
            _ if size == 0 || size > i64::MAX as u64 => return Err(Errno::EINVAL),
            _ => {}
        }
        let room = link::most_pages(cx.host, cx.run().settings.commit_limit) as u64 * 4096;
        if size > room || flags & SHM_HUGETLB != 0 {
            return Err(Errno::ENOMEM);
        }
        let (new, id) =
            (attributes::new(cx, S_IFREG | flags & 0o777), cx.host.random_word() >> 33 | 1);
        let extra =
            encode(&Segment { key, creator: (new.owner, cx.task.pid()), last_attached_by: 0 })
                .into();
        let new = Attributes { id, size, extra, times: [[0; 2], [0; 2], new.times[2]], ..new };
        match MemoryInode::create(cx.link(), Some(name(key, id)), new) {
            Err(Errno::EEXIST) => {}
            created => return created.map(|_| id),
        }
    }
}

fn find(cx: &Caller, id: u64) -> Result<(Attributes, Segment, Arc<MemoryInode>), Errno> {
    let found = cx
        .link()
        .ask(Find { key: Key::Id(u64::from(id as u32)), holds: true })
        .or(Err(Errno::EINVAL))?;
    let (segment, handle) = (decode(&found.extra), Handle { link: cx.link(), id: found.id });
    Ok((found, segment, Arc::new(MemoryInode(handle))))
}

/// `shmat`
pub fn attach(cx: &Caller, id: u64, address: u64, options: u64) -> SysResult {
    let (has, start) = (|option| options & option != 0, page_floor(address));
    if start != address && !has(SHM_RND) || start == 0 && has(SHM_REMAP) {
        return Err(Errno::EINVAL.into());
    }
    let ((found, segment, inode), is_writable) = (find(cx, id)?, !has(SHM_RDONLY));
    attributes::check(cx, &found, if is_writable { R_OK | W_OK } else { R_OK })?;
    let prot = PROT_READ
        | if is_writable { PROT_WRITE } else { 0 }
        | if has(SHM_EXEC) { PROT_EXEC } else { 0 };
    let placement = match start {
        0 => 0,
        _ if has(SHM_REMAP) => MAP_FIXED,
        _ => MAP_FIXED_NOREPLACE,
    };
    let path = format!("{NAME}{:08x} (deleted)", segment.key).into();
    let source = MapSource::Memory(Box::new(|request| {
        MemoryMapping::open(inode.clone(), path, is_writable, request)
    }));
    let args = [start, found.size, prot.into(), (MAP_SHARED | placement).into(), 0, 0];
    let address = match ratel_mm::mmap(cx.memory, Zone::Program, source, args) {
        Err(Failure::Errno(Errno::EEXIST)) => Err(Errno::EINVAL.into()),
        outcome => outcome,
    }?;
    let extra = Some(encode(&Segment { last_attached_by: cx.task.pid(), ..segment }).into());
    cx.link().tell(Change {
        id: found.id,
        times: [Some(cx.task.now()), None, None],
        extra,
        ..Change::default()
    });
    Ok(address)
}

/// `shmctl`
pub fn control(cx: &Caller, id: u64, command: u32, address: u64) -> SysResult {
    if !matches!(command, IPC_RMID | IPC_SET | IPC_STAT | SHM_LOCK | SHM_UNLOCK) {
        return Err(Failure::unsupported(
            Errno::EINVAL,
            "shmctl on the list of all private segments",
        ));
    }
    let (found, Segment { key, creator, last_attached_by }, _inode) = find(cx, id)?;
    if command == IPC_STAT {
        attributes::check(cx, &found, R_OK)?;
        let is_removed = found.links == 0;
        let status = Status {
            key: if is_removed { 0 } else { key },
            owner: found.owner,
            creator: creator.0,
            mode: found.mode & 0o777 | if is_removed { SHM_DEST } else { 0 },
            size: found.size,
            times: found.times.map(|[seconds, _]| seconds),
            processes: [creator.1, last_attached_by],
            attachments: found.mappings,
            ..Status::default()
        };
        return Ok(cx.memory.write_value(address, &status).map(|()| 0)?);
    }
    attributes::check_owner(cx, &found)?;
    match command {
        // Its key may be another segment's by now.
        IPC_RMID if found.links != 0 => {
            cx.link().tell(Remove { path: name(key, found.id), is_directory: false })
        }
        IPC_SET => {
            let Status { owner, mode, .. } = cx.memory.read_value(address)?;
            let (rights, times) = (Some(mode & 0o777), [None, None, Some(cx.task.now())]);
            cx.link().tell(Change {
                id: found.id,
                rights,
                owner: owner.map(Some),
                times,
                ..Change::default()
            });
        }
        // An enclave's pages are never swapped out in the clear.
        _ => {}
    }
    Ok(0)
}
