//! The program's calls: each is forwarded, emulated or refused, as its row says.

mod aio;
mod capabilities;
mod cloning;
mod emulated;
mod forwarded;
mod host_ipc;
pub(crate) mod host_names;
mod numa;
mod own_process;
pub(crate) mod process_state;
mod remainder;
mod restart;
mod screen;
mod seccomp;
mod semaphores;
pub mod short;
mod socket_options;
mod sysfs;
mod unshare;
mod vmsplice;

use crate::Linux;
use alloc::format;
use core::mem::replace;
use linux_raw_sys::general::*;
use ratel_abi::gate;
use ratel_platform::SysResult;
use ratel_syscalls::{Action, Call, Errno, Failure, Interruption, row};
use ratel_task::signals::{self, Boundary, admission, translator};
use ratel_task::{Task, ThreadState, clocks, code_changes, lifecycle, stop_the_world};
use ratel_vfs::{HostCall, batch::Unbatched};

/// A thread that is in one of the program's calls.
pub struct SyscallContext<'a> {
    pub linux: &'static Linux,
    pub task: Task,
    pub local: &'a mut ThreadState,
}

/// The translator shows each call before it acts on it. A result here answers the call, which the
/// translator then never sees.
pub fn announce(cx: &mut SyscallContext, call: &Call) -> Option<i64> {
    let (task, policy) = (cx.task, cx.linux.policy);
    if translator::is_redirected(cx.local) {
        return None;
    }
    if call.number == gate::TAKE_SIGNALS {
        return Some(Errno::ENOSYS.to_result());
    }
    begin(cx, call);
    if let Some(result) = seccomp::filter(task, call, cx.local.announced_at) {
        return Some(result);
    }
    // A forwarded call is judged later, on the copies that it uses, and so is `execve`.
    let is_forwarded = row(call.number).is_some_and(|row| row.action == Action::Forward);
    let is_judged_later = is_forwarded || matches!(call.number as u32, __NR_execve | __NR_execveat);
    if (!policy.ignores(call) && !is_judged_later || policy.refuses(call))
        && let Err(errno) =
            policy.check_call(&HostCall::new(task.caller()), call, cx.local.is_repeat)
    {
        return Some(errno.to_result());
    }
    if matches!(call.number as u32, __NR_exit | __NR_exit_group) {
        cx.local.finish_call(task, None);
        cx.local.changes_threads = !task.is_vfork_child();
        if cx.local.changes_threads {
            task.observe(|observer| observer.on_phase(task, false));
            lifecycle::begin_exit(task, call.number as u32 == __NR_exit, call.args[0]);
        }
    }
    let screened = match call.number as u32 {
        __NR_clone | __NR_clone3 | __NR_fork | __NR_vfork => {
            cloning::prepare(cx, call).map(|()| true)
        }
        _ => screen::screen(task, call),
    };
    match screened {
        Ok(is_needed) => (!is_needed).then_some(0),
        Err(failure) => Some(errno_of(task, failure, call).to_result()),
    }
}

#[inline]
fn begin(&mut SyscallContext { task, ref mut local, .. }: &mut SyscallContext, call: &Call) {
    local.announced = Some(*call);
    local.is_repeat = local.is_rewound && local.last_call == Some(*call);
    task.observe(|observer| observer.on_call(task, call, local.is_repeat));
}

fn refusal(call: &Call) -> Failure {
    match row(call.number).map(|row| (row.name, row.action)) {
        Some((name, Action::Refuse { errno, .. })) => Failure::unsupported(errno, name),
        _ => Failure::unsupported(Errno::ENOSYS, format!("syscall {}", call.number)),
    }
}

fn errno_of(task: Task, failure: Failure, call: &Call) -> Errno {
    if let Failure::Unsupported { what, .. } = &failure {
        task.observe(|observer| observer.on_unsupported(task, what, Some(call)));
    }
    task.host.errno_of(failure)
}

/// For a call that comes through the translator.
pub fn make(cx: &mut SyscallContext, call: &Call) {
    let task = cx.task;
    let Some(pc) = translator::program_pc(task, cx.local) else {
        // The translator has a part in this call, and will look at its result. None of them waits.
        let outcome = observed(cx, cx.local.announced_at, call, |cx| dispatch(cx, call));
        return finish(cx, call, outcome);
    };
    // For the length of the call, the context is exactly the program's.
    cx.local.gate_return = replace(&mut cx.local.context.registers.rip, pc);
    cx.local.context.registers.rcx = pc;
    stop_the_world::enter_safepoint(task);
    let is_redirected = call.number == gate::TAKE_SIGNALS;
    let boundary = is_redirected.then(|| translator::end_redirection(task, cx.local));
    let boundary = boundary.flatten().unwrap_or_else(|| make_interruptible(cx, call));
    signals::return_to_program(task, cx.local, boundary);
    stop_the_world::leave_safepoint(task);
    // After `execve`, the context is that in which the translator starts.
    if cx.local.gate_return != 0 {
        let pc = replace(&mut cx.local.context.registers.rip, cx.local.gate_return);
        translator::set_program_pc(task, cx.local, pc);
    }
}

fn make_interruptible(cx: &mut SyscallContext, call: &Call) -> Boundary {
    translator::recall_stop(cx.task, cx.local);
    let make = |cx: &mut SyscallContext| match restart::with_time_left(cx, call, dispatch) {
        Ok(done @ 1..) if cx.task.thread.host.has_work() => {
            Ok(remainder::transfer(cx, call, done, dispatch))
        }
        outcome => outcome,
    };
    let boundary = match observed(cx, cx.local.context.registers.rip, call, make) {
        Err(Failure::Interrupted(Interruption::NotBegun)) => Boundary::not_begun(call.number),
        Err(Failure::Interrupted(Interruption::Restartable)) => Boundary::restartable(call.number),
        // An interrupted `close` has closed the descriptor all the same.
        Err(Failure::Errno(Errno::EINTR)) if call.number != __NR_close.into() => {
            Boundary::failed_by_a_handler(call.number)
        }
        outcome => {
            finish(cx, call, outcome);
            return Boundary::Clean;
        }
    };
    cx.local.finish_call(cx.task, None);
    boundary
}

/// `make` serves the call, which the program made at `pc`.
#[inline]
fn observed(
    cx: &mut SyscallContext,
    pc: u64,
    call: &Call,
    make: impl FnOnce(&mut SyscallContext) -> SysResult,
) -> SysResult {
    let task = cx.task;
    task.observe(|observer| observer.before_serving(task, &cx.local.context.registers, pc, call));
    let outcome = make(cx);
    task.observe(|observer| observer.after_serving(task, call, &outcome));
    outcome
}

fn is_transfer(call: &Call) -> bool {
    matches!(call.number as u32, __NR_read | __NR_write | __NR_pread64..=__NR_writev | __NR_sendfile | __NR_sendto..=__NR_recvmsg)
}

#[inline]
fn finish(cx: &mut SyscallContext, call: &Call, outcome: SysResult) {
    let result = outcome.map_or_else(|it| errno_of(cx.task, it, call).to_result(), |it| it as i64);
    cx.local.context.registers.rax = result as u64;
    if result > 0 && is_transfer(call) {
        cx.task.kernel.space.note_transfer();
    }
    cx.local.finish_call(cx.task, Some(result));
}

fn dispatch(cx: &mut SyscallContext, call: &Call) -> SysResult {
    let task = cx.task;
    if let Some(time) = clocks::answer(task, call) {
        return time;
    }
    if task.kernel.run.manifest.is_some() {
        admission::note(task, call);
        host_ipc::check(task, call)?;
    }
    if unshare::is_concerned(task, call) {
        return unshare::serve(cx, call, act);
    }
    act(cx, call)
}

#[inline]
fn act(cx: &mut SyscallContext, call: &Call) -> SysResult {
    let task = cx.task;
    let outcome = match row(call.number).map(|row| (row, row.action)) {
        Some((row, Action::Forward)) => {
            forwarded::call(cx, &mut HostCall::new(task.caller()), row, call)
        }
        Some((_, Action::Emulate(kind))) => {
            let caller = task.caller();
            let _unbatched = Unbatched::begin(&caller, call);
            code_changes::around(task, call, || emulated::call(cx, kind, call))
        }
        _ => Err(refusal(call)),
    };
    clocks::note(task, call, &outcome);
    outcome
}
