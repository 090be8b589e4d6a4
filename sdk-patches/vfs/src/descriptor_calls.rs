//! The calls on a descriptor whose file is not the host's. What is not listed here goes to the
//! file's [`crate::File::control`], and never to the host, so no call takes bytes past a check or a
//! cipher.

use crate::{Caller, Class, Closing, Descriptor, HostCall, Transfer, coherence, copy, io, locks};
use alloc::boxed::Box;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOCLEX, FIONBIO, FIONCLEX, FIONREAD};
use ratel_platform::{SysResult, call_of};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};

/// `fd` is the first such descriptor among the call's arguments.
pub fn serve(host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
    let (cx, file, [_, second, third, ..]) = (&host_call.cx.clone(), fd.file(), call.args);
    if let Some((writes, transfer)) = Transfer::of(cx.memory, call) {
        let transfer = &mut if fd.allows(writes) { transfer? } else { Err(Errno::EBADF)? };
        if !writes {
            return io::read(cx, fd, transfer);
        }
        let count = io::write(cx, fd, transfer)?;
        if transfer.flags & (RWF_SYNC | RWF_DSYNC) != 0 && fd.class() == Class::Seekable {
            file.sync(host_call.go_to_the_end(), fd, &call_of(__NR_fsync, &[fd.number as u64]))?;
        }
        return Ok(count);
    }
    let command = (call.number as u32, second as u32);
    match command {
        // These concern the descriptor rather than the file.
        (__NR_close, _) => close(host_call, fd, call),
        (__NR_dup2 | __NR_dup3, target) => {
            let is_another = |old: &Descriptor| old.number != call.args[0] as i32;
            let replaced = cx.table().inside(target as i32).filter(is_another);
            match replaced {
                Some(_) if !cx.is_open(call.args[0] as i32) => Err(Errno::EBADF.into()),
                Some(old) => close(host_call, &old, call),
                None => host_call.forward_on_placeholders(call),
            }
        }
        (__NR_dup | __NR_kcmp, _) | (__NR_fcntl, F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD) => {
            host_call.forward_on_placeholders(call)
        }
        (__NR_fcntl, F_GETFL) => Ok(io::status_flags(cx, fd)?.into()),
        _ if fd.is_path_only() => Err(Errno::EBADF.into()),
        (__NR_ioctl, FIOCLEX | FIONCLEX) | (__NR_epoll_ctl, _) => {
            host_call.forward_on_placeholders(call)
        }

        (__NR_lseek, _) => Ok(io::seek(cx, fd, second as i64, third as u32)?),
        (__NR_getdents | __NR_getdents64, _) => Ok(io::list(cx, fd, call)?),
        (__NR_sendfile | __NR_splice | __NR_tee | __NR_copy_file_range, _) => {
            coherence::around(cx, call, || copy::copy(cx, call))
        }
        (__NR_fsync | __NR_fdatasync, _) => file.sync(host_call, fd, call),
        (__NR_fcntl, F_GETLK..=F_SETLKW | F_OFD_GETLK..=F_OFD_SETLKW) => {
            locks::lock_records(host_call, fd, call)
        }
        (__NR_flock, _) => locks::flock(host_call, fd, call),
        (__NR_syncfs, _) if fd.open.whereabouts(cx).is_some_and(|it| it.anchor.is_some()) => {
            file.sync(host_call, fd, call)
        }
        (__NR_sync_file_range | __NR_readahead, _)
            if fd.has_own_status() && fd.class() == Class::Seekable =>
        {
            Ok(check_advice(cx, fd, call).map(|()| 0)?)
        }
        (__NR_syncfs | __NR_sync_file_range | __NR_fadvise64 | __NR_readahead, _) => {
            host_call.forward_on_placeholders(call)
        }
        (__NR_fcntl, F_SETFL) if fd.has_own_status() => {
            fd.open.set_flags(O_APPEND | O_NONBLOCK | O_DIRECT | O_NOATIME, third as u32);
            Ok(0)
        }
        (__NR_ioctl, FIONBIO) if fd.has_own_status() => {
            let is_on = cx.memory.read_value::<u32>(third)? != 0;
            fd.open.set_flags(O_NONBLOCK, if is_on { O_NONBLOCK } else { 0 });
            Ok(0)
        }
        (__NR_ioctl, FIONREAD)
            if fd.class() == Class::Seekable
                && let stat = fd.stat(cx)?
                && stat.kind() == S_IFREG =>
        {
            let left = stat.size.wrapping_sub(fd.open.position(cx.host));
            Ok(cx.memory.write_value(third, &(left as u32)).map(|()| 0)?)
        }
        _ => file.control(host_call, fd, call),
    }
}

/// For `readahead` and `sync_file_range`, neither of which promises anything.
fn check_advice(cx: &Caller, fd: &Descriptor, call: &Call) -> Result<(), Errno> {
    const SYNC_FILE_RANGE_FLAGS: u32 = 7;
    let [_, offset, length, flags, ..] = call.args;
    let is_valid = match call.number as u32 {
        __NR_readahead if !fd.allows(false) => return Err(Errno::EBADF),
        __NR_readahead => fd.stat(cx)?.kind() == S_IFREG,
        _ => {
            flags as u32 <= SYNC_FILE_RANGE_FLAGS
                && offset.checked_add(length).is_some_and(|end| end <= i64::MAX as u64)
        }
    };
    if is_valid { Ok(()) } else { Err(Errno::EINVAL) }
}

/// What Linux says to a call that is meant for another kind of file.
pub fn refusal(call: &Call) -> Failure {
    Failure::Errno(match call.number as u32 {
        __NR_ioctl => Errno::ENOTTY,
        // The C library then writes zeros itself.
        __NR_fallocate | __NR_cachestat => Errno::EOPNOTSUPP,
        __NR_connect..=__NR_getsockopt | __NR_accept4 | __NR_sendmmsg | __NR_recvmmsg => {
            Errno::ENOTSOCK
        }
        __NR_fcntl if matches!(call.args[1] as u32, F_GETPIPE_SZ | F_SETPIPE_SZ) => Errno::EBADF,
        __NR_fcntl | __NR_setns | __NR_inotify_rm_watch => Errno::EINVAL,
        __NR_timerfd_gettime | __NR_timerfd_settime => Errno::EINVAL,
        __NR_epoll_wait | __NR_epoll_pwait | __NR_epoll_pwait2 => Errno::EINVAL,
        __NR_mq_timedsend..=__NR_mq_getsetattr | __NR_waitid => Errno::EBADF,
        __NR_pidfd_send_signal | __NR_process_mrelease => Errno::EBADF,
        _ => return Failure::unsupported(Errno::EBADF, "this call on a protected file"),
    })
}

/// [`crate::File::prepare_close`], with the end of the process's record locks.
pub(crate) fn prepare_close<'a>(
    cx: &'a Caller,
    fd: &'a Descriptor,
    is_exec: bool,
) -> Option<Closing<'a>> {
    let unlock = locks::on_close(cx, fd);
    let closing = fd.file().prepare_close(cx, fd, is_exec);
    let Some(unlock) = unlock else { return closing };
    Some(Box::new(move || {
        closing.into_iter().for_each(|closed| closed());
        cx.files.locked.lock(cx.host).remove(&unlock.file.0);
        cx.link().tell(unlock);
    }))
}

/// For a call that closes `fd` if it succeeds.
fn close(host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
    let cx = host_call.cx;
    let Some(closed) = prepare_close(&cx, fd, false) else {
        if call.number == __NR_close.into() && cx.close_unopened(fd.number) {
            return Ok(0);
        }
        return host_call.forward_on_placeholders(call);
    };
    host_call.go_to_the_end().forward_on_placeholders(call).inspect(|_| closed())
}

/// As `close` does, for a descriptor of any class.
pub(crate) fn close_any(host_call: &mut HostCall, number: i32) {
    let (cx, call) = (host_call.cx, call_of(__NR_close, &[number as u64]));
    let _unbatched = crate::batch::Unbatched::begin(&cx, &call);
    let _in_use = cx.use_descriptors(&call, core::iter::empty);
    let _ = cx.descriptor(number).map(|fd| close(host_call, &fd, &call));
}

pub fn close_range(host_call: &mut HostCall, call: &Call) -> SysResult {
    let [first, last, flags] = [0, 1, 2].map(|index| call.args[index] as u32);
    let _in_use = host_call.cx.use_descriptors(call, core::iter::empty);
    if flags == 0 && first <= last {
        let [first, last] = [first, last].map(|fd| fd.min(i32::MAX as u32) as i32);
        let inside = host_call.cx.table().all_inside(first..=last);
        for fd in inside {
            let _ = close(host_call, &fd, &call_of(__NR_close, &[fd.number as u64]));
        }
    }
    host_call.forward(call)
}
