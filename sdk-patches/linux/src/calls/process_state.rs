//! The host's state of a process that the runtime follows, since signals and files in memory
//! depend on it.

use crate::fork::transfer::start_coordinator;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_GET_PDEATHSIG, PR_SET_PDEATHSIG};
use ratel_coordinator::{members::SetGroup, signals::SetDependent};
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno};
use ratel_task::{Task, refuse_pid_namespace, service, signals::admission};
use ratel_vfs::HostCall;
use zerocopy::IntoBytes;

/// In the first process.
pub fn begin(task: Task) {
    let umask = syscall!(task.host, __NR_umask, 0o77).unwrap_or(0o77);
    let _ = syscall!(task.host, __NR_umask, umask);
    task.caller().set_umask(umask as u32);
    let group = syscall!(task.host, __NR_getpgid, 0).unwrap_or(0) as i32;
    task.link().tell(SetGroup { pid: task.pid(), group });
    if task.caller().size_limit() < ratel_volume::LARGEST_HOST_FILE {
        // If this fails, the volumes only seem full sooner.
        let _ = keep_size_limit_from_volumes(task);
    }
}

/// `None` for a call that changes none of it.
pub fn change(task: Task, host_call: &mut HostCall, call: &Call) -> Option<SysResult> {
    let [first, second, ..] = call.args.map(|it| it as u32);
    let or = |id: u32, usual: i32| if id == 0 { usual } else { id as i32 };
    let set_group = |pid, group| task.link().tell(SetGroup { pid, group });
    let mut forward = || host_call.go_to_the_end().forward(call);
    let outcome = match call.number as u32 {
        __NR_setuid | __NR_setreuid | __NR_setresuid | __NR_setfsuid | __NR_capset
            if let Err(errno) = keep_rights_to_volumes(task, call) =>
        {
            Err(errno.into())
        }
        __NR_prctl if first == PR_SET_PDEATHSIG => {
            admission::note(task, call);
            forward()
        }
        __NR_umask => forward().inspect(|_| task.caller().set_umask(first)),
        __NR_setsid => forward().inspect(|_| set_group(task.pid(), task.pid())),
        __NR_setpgid => {
            let pid = or(first, task.pid());
            forward().inspect(|_| set_group(pid, or(second, pid)))
        }
        __NR_unshare if let Err(failure) = refuse_pid_namespace(task, first) => Err(failure),
        __NR_setuid | __NR_setreuid | __NR_setresuid => {
            let change = || task.caller().changing_ids(call, forward);
            service::without(task, change).inspect(|_| task.forget_real_uid())
        }
        __NR_setgid | __NR_setregid | __NR_setresgid | __NR_setgroups | __NR_unshare
        | __NR_setns => service::without(task, || task.caller().changing_ids(call, forward)),
        _ => return None,
    };
    task.caller().forget_identity();
    if admission::has_asked_to_die_with_parent(task) {
        follow_death_signal(task);
    }
    Some(outcome)
}

/// The volumes' files on the host must stay in reach of whoever keeps them. So before root becomes
/// another user, they go to the coordinator, which stays as it is.
fn keep_rights_to_volumes(task: Task, call: &Call) -> Result<(), Errno> {
    let count = match call.number as u32 {
        __NR_setresuid => 3,
        __NR_setreuid => 2,
        _ => 1,
    };
    let changes = call.args[..count].iter().any(|id| !matches!(*id as u32, 0 | u32::MAX));
    match changes && task.link().has_own_volumes() && task.caller().user().is_root() {
        true => start_coordinator(task),
        false => Ok(()),
    }
}

/// The same for RLIMIT_FSIZE, which is meant for the plaintext.
pub fn keep_size_limit_from_volumes(task: Task) -> Result<(), Errno> {
    if task.kernel.run.is_signed() { start_coordinator(task) } else { Ok(()) }
}

/// A change of credentials may clear it.
fn follow_death_signal(task: Task) {
    let mut signal = 0u32;
    let _ = syscall!(task.host, __NR_prctl, PR_GET_PDEATHSIG, signal.as_mut_bytes());
    task.link().tell(SetDependent { pid: task.pid(), is_on: signal == SIGKILL });
}
