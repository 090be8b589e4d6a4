//! The calls that come straight from the code cache, and return to it, unseen by the translator.

use super::{SyscallContext, begin, make_interruptible};
use crate::Policy;
use linux_raw_sys::general::*;
use ratel_abi::gate::short::{DECLINED, DIVERTED, MADE};
use ratel_syscalls::{Action, Call, Emulated, row};
use ratel_task::signals::{self, translator};
use ratel_task::{Task, code_changes, futex, lifecycle, stop_the_world};

/// Takes the program's context, and says where the caller is to go on.
pub fn make(cx: &mut SyscallContext, call: &Call) -> u64 {
    let task = cx.task;
    if !needs_no_translator(cx.linux.policy, call)
        || translator::is_expected(cx.local)
        || task.host.is_vfork_child()
        || ratel_task::seccomp::is_in_use(task)
        // The translator can free no discarded code while a thread may return to it.
        || lifecycle::has_siblings(task) && will_sleep(task, call)
    {
        return DECLINED;
    }
    let pc = cx.local.context.registers.rip;
    begin(cx, call);
    stop_the_world::enter_safepoint(task);
    let boundary = make_interruptible(cx, call);
    signals::return_to_program(task, cx.local, boundary);
    stop_the_world::leave_safepoint(task);
    if cx.local.context.registers.rip == pc && !code_changes::are_noted(task) {
        return MADE;
    }
    translator::divert(cx.local);
    DIVERTED
}

/// The others change the map, the threads, the segment bases or the whole context.
fn needs_no_translator(policy: &Policy, call: &Call) -> bool {
    use Emulated::*;
    match row(call.number).map(|row| row.action) {
        Some(Action::Forward) => true,
        Some(Action::Emulate(_)) if !policy.ignores(call) => false,
        Some(Action::Emulate(kind)) => {
            matches!(kind, getpid | gettid | getrandom | futex | futex_wake | set_robust_list)
                || matches!(kind, rt_sigprocmask | rt_sigaction | sigaltstack | rt_sigpending)
                || matches!(kind, kill | tkill | tgkill | getrlimit | prlimit64)
        }
        _ => false,
    }
}

/// As far as can be told beforehand.
fn will_sleep(task: Task, call: &Call) -> bool {
    match call.number as u32 {
        __NR_futex => futex::would_wait(task, call.args),
        __NR_poll => call.args[2] as i32 != 0,
        __NR_epoll_wait | __NR_epoll_pwait => call.args[3] as i32 != 0,
        __NR_select | __NR_pselect6 | __NR_ppoll | __NR_epoll_pwait2 => true,
        __NR_nanosleep | __NR_clock_nanosleep | __NR_wait4 | __NR_waitid => true,
        __NR_accept | __NR_accept4 => true,
        _ => false,
    }
}
