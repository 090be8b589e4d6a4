//! The locks of `fcntl` and `flock`, on files that are not the host's.
//!
//! The host's lock keeps other runs out. The coordinator's keeps the run's own processes apart,
//! even if the host grants one lock to two of them.

use crate::{Caller, Descriptor, HostCall, io};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_coordinator::locks::{Conflict, Convert, Family, Held, Lock, Locking};
use ratel_platform::SysResult;
use ratel_platform::link::NEVER;
use ratel_syscalls::{Call, Errno, Failure, Interruption, ProgramMemory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const WHOLE: Range<u64> = 0..1 << 63;

#[derive(Clone, Copy)]
pub struct LockKey {
    pub id: u128,
    /// Whether the host's descriptor is the file, and so takes a lock too.
    pub is_on_host: bool,
}

impl LockKey {
    pub fn of_path(path: &[u8]) -> Self {
        let hash = ratel_catalog::hash(path);
        Self {
            id: u128::from_ne_bytes(*hash.first_chunk().expect("it is longer")),
            is_on_host: true,
        }
    }
}

/// `struct flock`
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    pub kind: u16,
    pub whence: u16,
    pub padding: u32,
    pub start: i64,
    pub length: i64,
    pub owner: [i32; 2],
}

impl Record {
    fn bytes(&self, cx: &Caller, fd: &Descriptor) -> Result<Range<u64>, Errno> {
        let origin = io::origin(cx, fd, self.whence.into())? as i64;
        let at = i128::from(origin.checked_add(self.start).ok_or(Errno::EOVERFLOW)?);
        let other = if self.length == 0 { WHOLE.end.into() } else { at + i128::from(self.length) };
        match (at.min(other), at.max(other)) {
            (..0, _) => Err(Errno::EINVAL),
            (_, end) if end > WHOLE.end.into() => Err(Errno::EOVERFLOW),
            (start, end) => Ok(start as u64..end as u64),
        }
    }

    fn of(Held { pid, bytes, is_exclusive, .. }: Held) -> Self {
        let kind = if is_exclusive { F_WRLCK } else { F_RDLCK } as u16;
        let length = if bytes.end == WHOLE.end { 0 } else { (bytes.end - bytes.start) as i64 };
        Self { kind, start: bytes.start as i64, length, owner: [pid, 0], ..Self::default() }
    }
}

fn key_of(cx: &Caller, fd: &Descriptor) -> Option<LockKey> {
    let is_checked = || cx.run().is_signed() && cx.host.defends(defence::LOCKS);
    fd.file().lock_key(cx, fd).filter(|key| !key.is_on_host || is_checked())
}

fn of_process(cx: &Caller, bytes: Range<u64>, is_exclusive: bool) -> Held {
    Held { owner: cx.task.member(), pid: cx.task.pid(), bytes, is_exclusive }
}

fn of_open_file(cx: &Caller, fd: &Descriptor, bytes: Range<u64>, is_exclusive: bool) -> Held {
    Held { owner: fd.open.position.lock(cx.host).id(cx.link()), pid: -1, bytes, is_exclusive }
}

fn change(cx: &Caller, request: Lock) -> SysResult {
    let outcome = match request.how {
        Locking::Waits => cx.link().begin(request).wait(NEVER),
        Locking::Unlocks => {
            cx.link().tell(request);
            Ok(())
        }
        Locking::Tries | Locking::FollowsHost => cx.link().ask(request),
    };
    outcome.map(|()| 0).map_err(|errno| match errno {
        Errno::EINTR => Interruption::Restartable.into(),
        errno => Failure::from(errno),
    })
}

fn locking(key: LockKey, unlocks: bool, waits: bool) -> Locking {
    match () {
        _ if unlocks => Locking::Unlocks,
        _ if key.is_on_host => Locking::FollowsHost,
        _ if waits => Locking::Waits,
        _ => Locking::Tries,
    }
}

pub(crate) fn flock(host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
    let (cx, operation) = (&host_call.cx.clone(), call.args[1] as u32);
    let Some(key) = key_of(cx, fd) else { return host_call.forward_on_placeholders(call) };
    let kind = operation & !LOCK_NB;
    if !matches!(kind, LOCK_SH | LOCK_EX | LOCK_UN) {
        return Err(Errno::EINVAL.into());
    }
    let (file, lock) = ((key.id, Family::Flock), of_open_file(cx, fd, WHOLE, kind == LOCK_EX));
    cx.link().tell(Convert { file, lock: lock.clone() });
    if key.is_on_host {
        host_call.forward_on_placeholders(call)?;
    }
    change(cx, Lock { file, lock, how: locking(key, kind == LOCK_UN, operation & LOCK_NB == 0) })
}

pub(crate) fn lock_records(host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
    let (cx, [_, command, address, ..]) = (&host_call.cx.clone(), call.args);
    let Some(key) = key_of(cx, fd) else { return fd.file().lock(host_call, fd, call) };
    let (given, command): (Record, _) = (cx.memory.read_value(address)?, command as u32);
    let (kind, bytes) = (u32::from(given.kind), given.bytes(cx, fd)?);
    let (only_asks, is_of_process) =
        (matches!(command, F_GETLK | F_OFD_GETLK), command <= F_SETLKW);
    match kind {
        _ if !is_of_process && given.owner[0] != 0 => return Err(Errno::EINVAL.into()),
        F_RDLCK | F_WRLCK if !only_asks && !fd.allows(kind == F_WRLCK) => {
            return Err(Errno::EBADF.into());
        }
        F_RDLCK | F_WRLCK => {}
        F_UNLCK if !only_asks => {}
        _ => return Err(Errno::EINVAL.into()),
    }
    let lock = match is_of_process {
        true => of_process(cx, bytes, kind == F_WRLCK),
        false => of_open_file(cx, fd, bytes, kind == F_WRLCK),
    };
    let file = (key.id, Family::Records);
    if only_asks {
        let answer = match cx.link().get(Conflict { file, lock }) {
            Some(held) => Record::of(held),
            None if key.is_on_host => return fd.file().lock(host_call, fd, call),
            None => Record { kind: F_UNLCK as u16, ..given },
        };
        return Ok(cx.memory.write_value(address, &answer).map(|()| 0)?);
    }
    if key.is_on_host {
        fd.file().lock(host_call, fd, call)?;
    }
    if is_of_process {
        cx.files.locked.lock(cx.host).insert(key.id);
    }
    let waits = matches!(command, F_SETLKW | F_OFD_SETLKW);
    change(cx, Lock { file, lock, how: locking(key, kind == F_UNLCK, waits) })
}

/// Closing any descriptor of a file ends the process's record locks on it. This gives the request
/// for that, if it may have some.
pub(crate) fn on_close(cx: &Caller, fd: &Descriptor) -> Option<Lock> {
    cx.files.locked.lock(cx.host).first()?;
    let key = key_of(cx, fd)?;
    let (file, lock) = ((key.id, Family::Records), of_process(cx, WHOLE, false));
    cx.files.locked.lock(cx.host).contains(&key.id).then_some(Lock {
        file,
        lock,
        how: Locking::Unlocks,
    })
}
