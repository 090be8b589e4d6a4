//! The calls that the host would make. Each goes to the file or the file system that it names, and
//! only what names nothing of the enclave's reaches the host as it is.

use super::{
    SyscallContext, capabilities, host_ipc, host_names, process_state, seccomp, semaphores,
    socket_options,
};
use crate::procfs::listing;
use linux_raw_sys::general::*;

use ratel_catalog::Mount;
use ratel_coordinator::files::contents::WriteBack;
use ratel_fs::ipc::{self, posix_queues};
use ratel_fs::memory::{memfd_create, segments};
use ratel_fs::{inotify, socket};
use ratel_platform::SysResult;
use ratel_syscalls::files::{FileCall, FileOp};
use ratel_syscalls::{Call, Errno, Row};
use ratel_task::{children, signals::outward};
use ratel_vfs::batch::{self, Unbatched};
use ratel_vfs::path_calls::{self, Resolved};
use ratel_vfs::{HostCall, Target, coherence, descriptor_calls, io};

pub fn call(cx: &SyscallContext, host_call: &mut HostCall, row: &Row, call: &Call) -> SysResult {
    let policy = cx.linux.policy;
    host_call.screen = Some(cx.linux);
    policy.check_forwarded_call(host_call, call, cx.local.is_repeat)?;
    let caller = host_call.cx;
    if call.number == __NR_recvfrom.into()
        && posix_queues::awaits_cookie(&caller, call)
        && caller.run().is_signed()
    {
        let _unbatched = Unbatched::begin(&caller, call);
        return posix_queues::take_cookie(&caller, call.args);
    }
    if policy.ignores(call)
        && let Some(outcome) = batch::answer(&caller, call)
    {
        return outcome.inspect(|result| policy.usage.note(&caller, call, *result));
    }
    let _unbatched = Unbatched::begin(&caller, call);
    let _in_use = host_call.cx.use_descriptors(call, || row.descriptors(call));
    let result = match FileCall::of(call) {
        Some(file) => {
            // A rule on paths must see where a link leads before the call is made.
            let mut resolved = Resolved::new(host_call, call, file, policy.is_empty())?;
            let mut outcome = policy.at_allowed_paths(host_call, call, &resolved);
            if resolved.is_unchecked() && outcome == Err(Errno::ELOOP.into()) {
                resolved = Resolved::new(host_call, call, file, false)?;
                outcome = policy.at_allowed_paths(host_call, call, &resolved);
            }
            let result = outcome?;
            match (resolved.op(), &resolved.subject) {
                (FileOp::Watch, Target::Path(path))
                    if !path.mount().is_some_and(Mount::is_encrypted) =>
                {
                    inotify::adopt_watch(&host_call.cx, call, result)?
                }
                _ => result,
            }
        }
        None => on_descriptors(cx, host_call, row, call).map_err(|failure| {
            match call.number as u32 {
                __NR_getsockopt => socket_options::refine(cx.task.host, call, failure),
                _ => failure,
            }
        })?,
    };
    policy.usage.note(&host_call.cx, call, result);
    Ok(result)
}

fn on_descriptors(
    cx: &SyscallContext,
    host_call: &mut HostCall,
    row: &Row,
    call: &Call,
) -> SysResult {
    if call.number == __NR_dup3.into() && call.args[0] as i32 == call.args[1] as i32 {
        return Err(Errno::EINVAL.into());
    }
    if let Some(outcome) = socket::serve(host_call, call) {
        return outcome;
    }
    match row.descriptors(call).find_map(|fd| host_call.cx.table().inside(fd)) {
        Some(fd) => descriptor_calls::serve(host_call, &fd, call),
        None => on_host(cx, host_call, call),
    }
}

fn on_host(cx: &SyscallContext, host_call: &mut HostCall, call: &Call) -> SysResult {
    let (task, caller, [first, second, third, ..]) = (cx.task, &host_call.cx.clone(), call.args);
    let run = task.kernel.run;
    if run.is_coordinated()
        && let Some(outcome) = process_state::change(task, host_call, call)
    {
        return outcome;
    }
    match call.number as u32 {
        __NR_poll | __NR_ppoll | __NR_select | __NR_pselect6 => {
            host_call.forward_on_placeholders(call)
        }
        __NR_getdents | __NR_getdents64 => listing::list(task, host_call, call),
        __NR_fcntl if second as u32 == F_GETFL => {
            let fd = caller.descriptor(first as i32)?;
            Ok(io::merge_flags(&fd, host_call.forward(call)? as u32).into())
        }
        __NR_getcwd if !caller.vfs.has_host_root() => {
            Ok(path_calls::working_directory(caller, first, second)?)
        }
        __NR_uname if run.is_signed() => host_names::uname(task, first),
        __NR_sethostname | __NR_setdomainname if run.is_signed() => {
            host_names::set(task, host_call, call)
        }
        __NR_inotify_init | __NR_inotify_init1 if run.is_signed() => inotify::open(host_call, call),
        __NR_sync if run.is_signed() => {
            task.kernel.space.lock().write_back_file(None);
            // `sync` cannot fail.
            let _ = task.link().ask(WriteBack { inode: None, syncs: true });
            coherence::forward(host_call, call)
        }
        __NR_memfd_create if run.has_private_memory() => memfd_create(host_call, call),
        __NR_shmget if run.has_private_memory() => {
            Ok(segments::get(caller, first as i32, second, third as u32)?)
        }
        __NR_shmctl if run.has_private_memory() => {
            segments::control(caller, first, second as u32, third)
        }
        __NR_wait4 if run.is_signed() => children::wait4(task, host_call, *call),
        __NR_waitid if run.is_signed() => children::waitid(task, host_call, *call),
        __NR_pidfd_send_signal => outward::send_by_descriptor(task, host_call, call),
        __NR_capget | __NR_capset if let Some(outcome) = capabilities::in_version_1(task, call) => {
            outcome
        }
        __NR_setuid | __NR_setreuid | __NR_setresuid => {
            host_call.forward(call).inspect(|_| task.forget_real_uid())
        }
        __NR_prctl if let Some(outcome) = seccomp::prctl(task, call) => outcome,
        __NR_prctl if let Some(outcome) = ratel_task::names::prctl(task, call) => outcome,
        _ if host_ipc::is_private(task, call) => ipc::serve(host_call, call),
        __NR_semget => {
            host_call.forward(call).inspect(|id| semaphores::note_size(task, *id, second))
        }
        _ => coherence::forward(host_call, call),
    }
}
