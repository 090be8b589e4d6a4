//! `unshare` and `close_range` for a thread that wants descriptors of its own, and each later call
//! of its process. See [`ratel_vfs::Sharers`].

use super::SyscallContext;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::*;
use ratel_platform::SysResult;
use ratel_syscalls::{Call, Errno, Failure, row};
use ratel_task::{Task, lifecycle, signals};
use ratel_vfs::HostCall;

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;

#[inline]
pub fn is_concerned(task: Task, call: &Call) -> bool {
    matches!(call.number as u32, __NR_unshare | __NR_close_range)
        || task.process().files.is_unshared.load(Relaxed)
}

fn give_own_table(task: Task) -> Result<(), Errno> {
    if !lifecycle::has_siblings(task) || task.is_vfork_child() {
        return Ok(());
    }
    let (caller, in_use) = (task.caller(), || signals::tables_in_use(task));
    caller.copy_table(|number| task.thread.table_number.store(number, SeqCst))?;
    caller.keep_only_tables(in_use);
    Ok(())
}

/// `act` makes a call as if all threads had one table. The host's always do.
pub fn serve(
    cx: &mut SyscallContext,
    call: &Call,
    act: fn(&mut SyscallContext, &Call) -> SysResult,
) -> SysResult {
    let (task, caller, mut call) = (cx.task, cx.task.caller(), *call);
    let [first, second, third, ..] = call.args.map(|it| it as u32);
    let descriptors = || row(call.number).into_iter().flat_map(|row| row.descriptors(&call));
    let is_target = |fd| matches!(call.number as u32, __NR_dup2 | __NR_dup3) && fd != first as i32;
    if descriptors().any(|fd| !is_target(fd) && caller.is_closed_here(fd)) {
        return Err(Errno::EBADF.into());
    } else if descriptors().any(|fd| is_target(fd) && caller.is_open_elsewhere(fd)) {
        let what = "dup2 to a number that another thread has kept after CLONE_FILES was undone";
        return Err(Failure::unsupported(Errno::EBUSY, what));
    }
    let is_one_of_several = || lifecycle::has_siblings(task) && !task.is_vfork_child();
    match call.number as u32 {
        __NR_mmap
            if call.args[3] as u32 & MAP_ANONYMOUS == 0
                && caller.is_closed_here(call.args[4] as i32) =>
        {
            Err(Errno::EBADF.into())
        }
        __NR_unshare
            if first & (CLONE_FS | CLONE_NEWNS) != 0
                && !caller.vfs.has_host_root()
                && is_one_of_several() =>
        {
            let what = "a working directory for one of several threads in a signed image";
            Err(Failure::unsupported(Errno::EINVAL, what))
        }
        __NR_close_range
            if third == CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC && is_one_of_several() =>
        {
            let what = "close-on-exec flags for one of several threads";
            Err(Failure::unsupported(Errno::EINVAL, what))
        }
        __NR_unshare => {
            call.args[0] &= !u64::from(CLONE_FILES);
            let result = act(cx, &call)?;
            if first & (CLONE_FS | CLONE_NEWNS | CLONE_NEWUSER) != 0 {
                caller.unshare_directory();
            }
            super::host_names::note_namespace(task, first);
            if first & CLONE_FILES != 0 {
                give_own_table(task)?;
            }
            Ok(result)
        }
        __NR_close if caller.is_open_elsewhere(first as i32) => {
            let host_call = HostCall::new(caller);
            cx.linux.policy.check_call(&host_call, &call, false)?;
            caller.close_here(first as i32..=first as i32);
            Ok(0)
        }
        __NR_close_range
            if first <= second && third & !(CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC) == 0 =>
        {
            if third & CLOSE_RANGE_UNSHARE != 0 {
                give_own_table(task)?;
            }
            if third & CLOSE_RANGE_CLOEXEC == 0 && caller.files.is_unshared.load(SeqCst) {
                let [first, last] = [first, second].map(|fd| fd.min(i32::MAX as u32) as i32);
                caller.close_here(first..=last);
                return Ok(0);
            }
            call.args[2] = (third & CLOSE_RANGE_CLOEXEC).into();
            act(cx, &call)
        }
        _ => act(cx, &call),
    }
}
