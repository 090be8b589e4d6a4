//! `msgsnd` and `msgrcv`. Like Linux's, neither starts over after a handler.

use super::access;
use alloc::vec;
use ratel_coordinator::ipc::messages::{LONGEST, ReceiveMessage, SendMessage};
use ratel_platform::{SysResult, link::NEVER};
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use ratel_vfs::Caller;
use zerocopy::IntoBytes;

const MSG_COPY: u32 = 0o40000;

pub fn send(cx: &Caller, [id, address, length, flags, ..]: [u64; 6]) -> SysResult {
    let kind: i64 = cx.memory.read_value(address)?;
    if length > LONGEST || kind < 1 {
        return Err(Errno::EINVAL.into());
    }
    let mut text = vec![0; length as usize];
    cx.memory.read(address + 8, &mut text)?;
    let request = SendMessage { by: access(cx, id), kind, text: text.into(), flags: flags as u32 };
    Ok(cx.link().begin(request).wait(NEVER).map(|()| 0)?)
}

pub fn receive(cx: &Caller, [id, address, room, selector, flags, _]: [u64; 6]) -> SysResult {
    let (room, selector, flags) = (room as usize, selector as i64, flags as u32);
    if (room as isize) < 0 {
        return Err(Errno::EINVAL.into());
    } else if flags & MSG_COPY != 0 {
        return Err(Failure::unsupported(Errno::ENOSYS, "MSG_COPY on a private queue"));
    }
    let request = ReceiveMessage { by: access(cx, id), selector, room, flags };
    let (kind, text) = cx.link().begin(request).wait(NEVER)?;
    cx.memory.write(address, &[kind.as_bytes(), &text].concat())?;
    Ok(text.len() as u64)
}
