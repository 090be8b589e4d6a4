//! `vmsplice`, which reads or writes according to the end of the pipe that it is given. The host
//! must not choose which, so the program's own calls have to have shown it.

use super::{SyscallContext, dispatch};
use core::iter::once;
use linux_raw_sys::general::*;
use ratel_platform::{SysResult, call_of, syscall};
use ratel_syscalls::{Errno, Failure};
use ratel_vfs::{Class, HostCall, PipeEnd, SPLICE_FLAGS, Transfer, io, room_in_pipe};
use zerocopy::IntoBytes;

pub fn vmsplice(cx: &mut SyscallContext, args: [u64; 6]) -> SysResult {
    let (host, caller, [fd, pieces, count, flags, ..]) = (cx.task.host, cx.task.caller(), args);
    if flags as u32 & !SPLICE_FLAGS != 0 {
        return Err(Errno::EINVAL.into());
    }
    caller.descriptor(fd as i32)?;
    if Transfer::vector(caller.memory, pieces, count)?.remaining() == 0 {
        return Ok(0);
    }
    // EBADF for anything but a pipe.
    syscall!(host, __NR_fcntl, fd, F_GETPIPE_SZ)?;
    let reads = syscall!(host, __NR_fcntl, fd, F_GETFL)? as u32 & O_ACCMODE == O_RDONLY;
    let end = if reads { PipeEnd::Reading } else { PipeEnd::Writing };
    if caller.table().pipe_end(fd as i32) != Some(end) {
        let what = "vmsplice on a pipe whose direction only the host knows";
        return Err(Failure::unsupported(Errno::ENOSYS, what));
    }
    let (call, usage) = (call_of(__NR_vmsplice, &args), &cx.linux.policy.usage);
    let note = |count: &u64| usage.note(&caller, &call, *count);
    let _in_use = (!reads).then(|| caller.use_descriptors(&call, || once(fd as i32)));
    let pipe = caller.descriptor(fd as i32)?;
    if !reads && pipe.class() == Class::Host {
        return HostCall::new(caller).forward(&call).inspect(note);
    }
    let mut entry = [fd as u32, if reads { POLLIN } else { POLLOUT }];
    if flags as u32 & SPLICE_F_NONBLOCK != 0
        && count != 0
        && syscall!(host, __NR_poll, entry.as_mut_bytes(), 1, 0)? == 0
    {
        return Err(Errno::EAGAIN.into());
    }
    if reads {
        return dispatch(cx, &call_of(__NR_readv, &[fd, pieces, count]));
    }
    let bytes = Transfer::vector(caller.memory, pieces, count)?
        .take(room_in_pipe(&caller, pipe.number)?)?;
    io::write(&caller, &pipe, &mut Transfer::from_kernel(bytes)).inspect(note)
}
