//! `semop` and `semctl`.

use super::{access, deadline};
use alloc::{vec, vec::Vec};
use ratel_abi::ocall::timeout;
use ratel_coordinator::ipc::semaphores::{Command, ControlSemaphores, LARGEST, Operate};
use ratel_coordinator::ipc::system_v::{Kind, MOST};
use ratel_platform::SysResult;
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_vfs::Caller;
use zerocopy::IntoBytes;

/// SEMOPM
pub const MOST_STEPS: u32 = 500;

const GETPID: u32 = 11;
const GETVAL: u32 = 12;
const GETALL: u32 = 13;
const GETNCNT: u32 = 14;
const GETZCNT: u32 = 15;
const SETVAL: u32 = 16;
const SETALL: u32 = 17;

/// The second argument of `semget`.
pub fn count(argument: u64) -> Result<usize, Errno> {
    Some(argument as u32 as usize).filter(|count| *count <= MOST).ok_or(Errno::EINVAL)
}

pub fn operate(cx: &Caller, [id, address, count, limit]: [u64; 4]) -> SysResult {
    let until = deadline(cx, limit, timeout::RELATIVE)?;
    let mut steps = match count as u32 {
        0 => Err(Errno::EINVAL),
        count @ ..=MOST_STEPS => Ok(vec![[0u16; 3]; count as usize]),
        _ => Err(Errno::E2BIG),
    }?;
    cx.memory.read(address, steps.as_mut_bytes())?;
    let request = Operate { by: access(cx, id), member: cx.task.member(), steps, blocked: None };
    match cx.link().begin(request).wait(until) {
        Err(Errno::ETIMEDOUT) => Err(Errno::EAGAIN.into()),
        outcome => Ok(outcome.map(|()| 0)?),
    }
}

pub fn control(cx: &Caller, [id, at, command, argument, ..]: [u64; 6]) -> SysResult {
    let ask = |command| cx.link().ask(ControlSemaphores { by: access(cx, id), command });
    let at = at as u32 as usize;
    let field = |index: usize| Ok(ask(Command::Examine(at))?[index].into());
    match command as u32 {
        GETVAL => return field(0),
        GETPID => return field(1),
        GETNCNT => return field(2),
        GETZCNT => return field(3),
        GETALL => {
            let values = Vec::from_iter(ask(Command::GetAll)?.into_iter().map(|it| it as u16));
            cx.memory.write(argument, values.as_bytes())?
        }
        SETVAL if !(0..=LARGEST).contains(&(argument as i32)) => Err(Errno::ERANGE)?,
        SETVAL => _ = ask(Command::Set(at, vec![argument as u16]))?,
        SETALL => {
            let mut values = vec![0u16; ask(Command::Count)?[0] as usize];
            cx.memory.read(argument, values.as_mut_bytes())?;
            if values.iter().any(|value| i32::from(*value) > LARGEST) {
                return Err(Errno::ERANGE.into());
            }
            ask(Command::Set(0, values))?;
        }
        other => return super::control(cx, Kind::Set, id, other, argument),
    }
    Ok(0)
}
