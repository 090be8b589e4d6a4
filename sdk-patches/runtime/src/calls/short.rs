//! The calls that come straight from the code cache, and return to it, unseen by the translator.

use super::{count, make_interruptible};
use crate::process::{vfork, world};
use crate::signals::{self, translator as handover};
use crate::threads::{Local, futex, lifecycle};
use crate::{policy, translator::changes};
use linux_raw_sys::general::*;
use ratel_abi::gate::short::{DECLINED, DIVERTED, MADE};
use ratel_syscalls::{Action, Call, Emulated, row};

/// Takes the program's context, and says where the caller is to go on.
pub fn make(local: &mut Local, call: &Call) -> u64 {
    if !needs_no_translator(call)
        || handover::is_expected(local)
        || vfork::is_child()
        // The translator can free no discarded code while a thread may return to it.
        || lifecycle::has_siblings() && will_sleep(call)
    {
        return DECLINED;
    }
    let pc = local.context.registers.rip;
    count(local, call);
    world::rest();
    let boundary = make_interruptible(local, call);
    signals::return_to_program(local, boundary);
    world::go_on(local);
    if local.context.registers.rip == pc && !changes::are_noted() {
        return MADE;
    }
    handover::divert(local);
    DIVERTED
}

/// The others change the map, the threads, the segment bases or the whole context.
fn needs_no_translator(call: &Call) -> bool {
    use Emulated::*;
    match row(call.number).map(|row| row.action) {
        Some(Action::Forward) => true,
        Some(Action::Emulate(_)) if !policy::ignores(call) => false,
        Some(Action::Emulate(kind)) => {
            matches!(kind, getpid | gettid | getrandom | futex | futex_wake | set_robust_list)
                || matches!(kind, rt_sigprocmask | rt_sigaction | sigaltstack | rt_sigpending)
                || matches!(kind, kill | tkill | tgkill | getrlimit | prlimit64)
        }
        _ => false,
    }
}

/// As far as can be told beforehand.
fn will_sleep(call: &Call) -> bool {
    match call.number as u32 {
        __NR_futex => futex::would_wait(call.args),
        __NR_poll => call.args[2] as i32 != 0,
        __NR_epoll_wait | __NR_epoll_pwait => call.args[3] as i32 != 0,
        __NR_select | __NR_pselect6 | __NR_ppoll | __NR_epoll_pwait2 => true,
        __NR_nanosleep | __NR_clock_nanosleep | __NR_wait4 | __NR_waitid => true,
        __NR_accept | __NR_accept4 => true,
        _ => false,
    }
}
