//! A blocking transfer ends early only for a signal. Ratel's own signals, such as the one by which
//! another process asks to read this one's memory, must not have that effect.

use super::SyscallContext;
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_PEEK, MSG_WAITALL, SO_TYPE, SOCK_STREAM, SOL_SOCKET};
use ratel_platform::{SysResult, call_of, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_task::{Task, signals};
use zerocopy::IntoBytes;

/// An address and a length.
type Buffer = [u64; 2];

fn read_vector(task: Task, [address, count]: [u64; 2]) -> Option<Vec<Buffer>> {
    let mut buffers = vec![[0; 2]; count.min(UIO_MAXIOV.into()) as usize];
    task.memory().read(address, buffers.as_mut_bytes()).ok().and(Some(buffers))
}

fn waits_for_all(task: Task, fd: u64, flags: u64) -> bool {
    let (mut kind, mut size) = (0u32, 4u32);
    let mut ask = || {
        let (kind, size) = (kind.as_mut_bytes(), size.as_mut_bytes());
        syscall!(task.host, __NR_getsockopt, fd, SOL_SOCKET, SO_TYPE, kind, size).is_ok()
    };
    flags as u32 & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && ask() && kind == SOCK_STREAM
}

/// For a call that goes on until all is moved: the one that moves a single buffer in the same way,
/// its flags, and all the buffers.
fn plan(task: Task, call: &Call) -> Option<(u32, u64, Vec<Buffer>)> {
    let [fd, second, third, fourth, ..] = call.args;
    let of_message = || read_vector(task, task.memory().read_value(second.wrapping_add(16)).ok()?);
    Some(match call.number as u32 {
        __NR_write => (__NR_write, 0, vec![[second, third]]),
        __NR_writev => (__NR_write, 0, read_vector(task, [second, third])?),
        __NR_sendto => (__NR_sendto, fourth, vec![[second, third]]),
        __NR_sendmsg => (__NR_sendto, third, of_message()?),
        __NR_recvfrom if waits_for_all(task, fd, fourth) => {
            (__NR_recvfrom, fourth, vec![[second, third]])
        }
        __NR_recvmsg if waits_for_all(task, fd, third) => (__NR_recvfrom, third, of_message()?),
        _ => return None,
    })
}

/// `call` has moved `done` bytes, and the thread has work pending. Gives the call's result.
#[cold]
pub fn transfer(
    cx: &mut SyscallContext,
    call: &Call,
    mut done: u64,
    make: fn(&mut SyscallContext, &Call) -> SysResult,
) -> u64 {
    let (task, mut end) = (cx.task, 0);
    let Some((number, flags, buffers)) = plan(task, call) else { return done };
    for [address, length] in buffers {
        end += length;
        while done < end {
            if !signals::lets_call_go_on(task) {
                return done;
            }
            let rest = [call.args[0], address + length - (end - done), end - done, flags];
            match make(cx, &call_of(number, &rest)) {
                Ok(count @ 1..) => done += count,
                Err(Failure::Interrupted(_) | Failure::Errno(Errno::EINTR)) => {}
                _ => return done,
            }
        }
    }
    done
}
