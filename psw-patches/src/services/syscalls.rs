//! Makes the system calls that the enclave forwards.

use super::watch::{self, PendingUses};
use super::{Context, running_programs};
use crate::os::call::{self, Outcome};
use crate::os::{errno, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Ocall, Op, Syscall, area};
use ratel_syscalls::{Call, Errno, host::Resolved};
use std::io;

use std::sync::atomic::AtomicU64;

impl Context<'_> {
    /// For [`Op::Syscall`] and [`Op::WholeSyscall`].
    pub fn syscall(&self) -> Call {
        let Syscall { number, a, b, c, d, e, f } = Syscall::from_words(self.args);
        Call { number, args: [a, b, c, d, e, f] }
    }
}

/// The word that cuts a forwarded call short, if a signal may do that.
pub fn interruption(op: Op, buffer: &OcallBuffer) -> Option<&AtomicU64> {
    (op == Op::Syscall).then(|| buffer.work_pending())
}

/// Whether the process, or a child, might not be let open the device afterwards.
fn needs_device_opener(call: &Call) -> bool {
    use libc::*;
    use rustix::process::{getegid, geteuid};
    // `posix_spawn` often sets the ids that a process has.
    let changes = |count: usize, own: u32| {
        call.args[..count].iter().any(|id| ![own, u32::MAX].contains(&(*id as u32)))
    };
    #[allow(non_upper_case_globals)]
    match call.number as i64 {
        SYS_setuid | SYS_setfsuid => changes(1, geteuid().as_raw()),
        SYS_setreuid => changes(2, geteuid().as_raw()),
        SYS_setresuid => changes(3, geteuid().as_raw()),
        SYS_setgid | SYS_setfsgid => changes(1, getegid().as_raw()),
        SYS_setregid => changes(2, getegid().as_raw()),
        SYS_setresgid => changes(3, getegid().as_raw()),
        SYS_setgroups | SYS_capset | SYS_landlock_restrict_self => true,
        // A subreaper would inherit, and wait for, a helper that one of its descendants had started.
        SYS_prctl => matches!(call.args[0] as i32, PR_CAPBSET_DROP | PR_SET_CHILD_SUBREAPER),
        SYS_chroot | SYS_pivot_root | SYS_unshare | SYS_setns => true,
        SYS_mount | SYS_umount2 | SYS_move_mount => true,
        _ => false,
    }
}

/// `check` is given the call once its pointers are the host's, and a function that makes it.
pub fn serve(
    cx: &mut Context,
    mut request: Call,
    check: impl FnOnce(
        &OcallBuffer,
        &mut Resolved,
        &dyn Fn(&Resolved) -> Outcome,
    ) -> io::Result<Outcome>,
) -> io::Result<Outcome> {
    let Context { host, thread, ref mut buffer, op, .. } = *cx;
    host.clone_children.adjust_wait(&host.executed, &mut request)?;
    host.executed.check(&request)?;
    let mut resolved = ratel_syscalls::host::resolve(&request, buffer.call_buffer())
        .or_else(|Errno(code)| errno(code.into()))?;
    let extent = resolved.extent();
    let intended_uses =
        host.is_watched().then(|| watch::intended_uses(&request, buffer.call_buffer()));
    let for_init =
        host.watcher.as_ref().filter(|watcher| watcher.is_for_init).zip(intended_uses.as_ref());
    let pending = for_init
        .map(|(it, intended_uses)| PendingUses::of(host, it, &request, intended_uses))
        .transpose()?;
    buffer.shrink_towards(extent);
    if needs_device_opener(&request) {
        host.keep_access_to_device();
    }

    let written_path = running_programs::path_to_be_written(&request, buffer.call_buffer());
    let work_pending = interruption(op, buffer);
    let make = |resolved: &Resolved| {
        #[cfg(feature = "test-hooks")]
        if let Some(outcome) = super::hostile::delays_call(buffer, &request) {
            return outcome;
        }
        if written_path.is_some_and(|path| running_programs::is_busy(host.hidden, resolved, path)) {
            return Outcome::of(errno(libc::ETXTBSY));
        }
        call::make_resolved(resolved, work_pending)
    };
    let outcome = check(buffer, &mut resolved, &make)?;

    if let Some(pending) = pending {
        host.record_uses(thread, pending.after(&outcome));
    }
    if let Some(intended_uses) = intended_uses {
        host.record_uses(thread, watch::after_call(intended_uses, &outcome));
    }
    if let Some(watcher) = host.watcher.as_ref().filter(|it| it.is_for_init)
        && let Some((kind, name)) = watch::communication(&resolved)
    {
        watcher.send(kind, name);
    }
    if host.recording.rings.is_some() {
        buffer.set(area::COPIED, resolved.bytes_copied(&request, outcome.result));
    }
    resolved.finish(buffer.call_buffer());
    if request.number == libc::SYS_vmsplice as u64 && outcome.result > 0 {
        // The pipe holds these very pages, which the next call must not write.
        buffer.give_up(0..extent);
    }
    Ok(outcome)
}
