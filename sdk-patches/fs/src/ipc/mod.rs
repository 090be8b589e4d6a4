//! The calls on a signed image's own message queues and semaphores, which the coordinator keeps.

pub mod messages;
pub mod posix_queues;
pub mod semaphores;

use linux_raw_sys::general::*;
use ratel_coordinator::ipc::system_v::{Access, Control, ControlIpc, GetIpc, Kind, Rights};
use ratel_platform::SysResult;
use ratel_platform::link::{Deadline, NEVER};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::{Caller, HostCall};
use zerocopy::IntoBytes;

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
const IPC_STAT: u32 = 2;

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
    let control = match command {
        _ if (id as i32) < 0 => return Err(Errno::EINVAL.into()),
        IPC_RMID => Control::Remove,
        IPC_STAT => Control::Examine,
        IPC_SET => {
            let fields: [u32; CAPACITY + 2] = cx.memory.read_value(address)?;
            let capacity = u64::from(fields[CAPACITY + 1]) << 32 | u64::from(fields[CAPACITY]);
            Control::Set([fields[1], fields[2]], fields[5], capacity)
        }
        3 | 11..=13 | 18..=20 => {
            let what = "a look at the list of all private queues or semaphores";
            return Err(Failure::unsupported(Errno::EINVAL, what));
        }
        _ => return Err(Errno::EINVAL.into()),
    };
    let (Rights { key, owner, creator, mode }, rest) =
        cx.link().ask(ControlIpc { by: access(cx, id), kind, control })?;
    if command == IPC_STAT {
        let rights =
            [key as u32, owner[0], owner[1], creator[0], creator[1], mode, 0, 0, 0, 0, 0, 0];
        cx.memory.write(address, &[rights.as_bytes(), rest.as_bytes()].concat())?;
    }
    Ok(0)
}
