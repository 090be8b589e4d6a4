//! The calls on a signed image's own message queues and semaphores, which the coordinator keeps.

pub mod messages;
pub mod posix_queues;
pub mod semaphores;

use linux_raw_sys::general::*;
use ratel_coordinator::ipc::messages::{LONGEST, USUAL_CAPACITY};
use ratel_coordinator::ipc::{semaphores::LARGEST, system_v::*};
use ratel_platform::SysResult;
use ratel_platform::link::{Deadline, NEVER};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::{Caller, HostCall};
use zerocopy::IntoBytes;

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
const IPC_STAT: u32 = 2;
const IPC_INFO: u32 = 3;
/// Those whose names end in _STAT, _INFO and _STAT_ANY.
const MSG_LISTING: [u32; 3] = [11, 12, 13];
const SEM_LISTING: [u32; 3] = [18, 19, 20];

/// For any of their calls that names no descriptor, but for `semctl`.
pub fn serve(host_call: &mut HostCall, call: &Call) -> SysResult {
    let (cx, args @ [first, second, third, ..]) = (&host_call.cx.clone(), call.args);
    let get = |kind, flags: u64, count| {
        let (key, flags) = (first as i32, flags as u32);
        Ok(cx.link().ask(GetIpc { kind, key, flags, count, actor: cx.actor() })? as u64)
    };
    match call.number as u32 {
        __NR_msgget => get(Kind::Queue, second, 0),
        __NR_msgsnd => messages::send(cx, args),
        __NR_msgrcv => messages::receive(cx, args),
        __NR_msgctl => control(cx, Kind::Queue, first, second as u32, third),
        __NR_semget => get(Kind::Set, third, semaphores::count(second)?),
        __NR_semop => semaphores::operate(cx, [first, second, third, 0]),
        __NR_semtimedop => semaphores::operate(cx, [first, second, third, args[3]]),
        __NR_mq_open => posix_queues::open(host_call, args),
        __NR_mq_unlink => posix_queues::unlink(cx, first),
        _ => Err(Errno::EBADF.into()),
    }
}

fn access(cx: &Caller, id: u64) -> Access {
    Access { id: id as i32, actor: cx.actor(), pid: cx.task.pid(), has_found: false }
}

/// Reads a `timespec` on one of [`ratel_abi::ocall::timeout`]'s clocks.
fn deadline(cx: &Caller, address: u64, clock: u64) -> Result<Deadline, Errno> {
    const SECOND: i64 = 1_000_000_000;
    match (address != 0).then(|| cx.memory.read_value::<[i64; 2]>(address)).transpose()? {
        None => Ok(NEVER),
        Some([seconds @ (0..), rest @ 0..SECOND]) => {
            Ok((clock, seconds.saturating_mul(SECOND).saturating_add(rest)))
        }
        Some(_) => Err(Errno::EINVAL),
    }
}

/// The commands that `msgctl` and `semctl` have in common.
fn control(cx: &Caller, kind: Kind, id: u64, command: u32, address: u64) -> SysResult {
    /// In `struct msqid64_ds`, in halves of words.
    const CAPACITY: usize = 22;
    // The others take an index in place of an id, and here the two are the same.
    let [by_index, info, any_by_index] =
        if kind == Kind::Queue { MSG_LISTING } else { SEM_LISTING };
    let is_by_index = command == by_index || command == any_by_index;
    let command = if is_by_index { IPC_STAT } else { command };
    let control = match command {
        _ if (id as i32) < 0 => return Err(Errno::EINVAL.into()),
        IPC_RMID => Control::Remove,
        IPC_STAT => Control::Examine,
        IPC_SET => {
            let fields: [u32; CAPACITY + 2] = cx.memory.read_value(address)?;
            let capacity = u64::from(fields[CAPACITY + 1]) << 32 | u64::from(fields[CAPACITY]);
            Control::Set([fields[1], fields[2]], fields[5], capacity)
        }
        IPC_INFO => return summarize(cx, kind, false, address),
        _ if command == info => return summarize(cx, kind, true, address),
        _ => return Err(Errno::EINVAL.into()),
    };
    let (Rights { key, owner, creator, mode }, rest) =
        cx.link().ask(ControlIpc { by: access(cx, id), kind, control })?;
    if command == IPC_STAT {
        let rights =
            [key as u32, owner[0], owner[1], creator[0], creator[1], mode, 0, 0, 0, 0, 0, 0];
        cx.memory.write(address, &[rights.as_bytes(), rest.as_bytes()].concat())?;
    }
    Ok(if is_by_index { u64::from(id as u32) } else { 0 })
}

/// Fills a `struct msginfo` or a `struct seminfo`. With `counts`, some of its limits give way to those.
fn summarize(cx: &Caller, kind: Kind, counts: bool, address: u64) -> SysResult {
    let (highest, [objects, items, bytes]) = cx.link().get(CountIpc(kind));
    let (or, most) = (|count, limit| if counts { count } else { limit }, MOST as u32);
    let (longest, capacity, all) = (LONGEST as u32, USUAL_CAPACITY as u32, most * most);
    let steps = semaphores::MOST_STEPS;
    let fields: &[u32] = match kind {
        Kind::Queue => &[
            or(objects, 512000),
            or(items, capacity),
            longest,
            capacity,
            most,
            16,
            or(bytes, capacity),
            0xffff,
        ],
        Kind::Set => &[
            all,
            most,
            all,
            all,
            most,
            steps,
            steps,
            or(objects, 20),
            LARGEST as u32,
            or(items, LARGEST as u32),
        ],
    };
    Ok(cx.memory.write(address, fields.as_bytes()).map(|()| highest as u64)?)
}
