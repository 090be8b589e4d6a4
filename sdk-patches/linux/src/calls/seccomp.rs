//! `seccomp`, and what the program's filters do to its calls.

use super::capabilities;
use crate::policy;
use alloc::vec;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_GET_NO_NEW_PRIVS, PR_GET_SECCOMP, PR_SET_SECCOMP};
use linux_raw_sys::ptrace::*;
use ratel_mm::map::{Backing, Label};
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_task::seccomp::bpf::{Filter, Instruction};
use ratel_task::signals::{self, SigInfo, Signal};
use ratel_task::{Task, seccomp};
use zerocopy::{IntoBytes, transmute};

/// Of all of a thread's filters. Each counts for four more than it has.
const MOST_INSTRUCTIONS: usize = 1 << 15;
const LARGEST_ERRNO: u32 = 4095;
const FLAGS: u32 = SECCOMP_FILTER_FLAG_TSYNC
    | SECCOMP_FILTER_FLAG_LOG
    | SECCOMP_FILTER_FLAG_SPEC_ALLOW
    | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
const ACTIONS: [u32; 7] = [
    SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD,
    SECCOMP_RET_TRAP,
    SECCOMP_RET_ERRNO,
    SECCOMP_RET_TRACE,
    SECCOMP_RET_LOG,
    SECCOMP_RET_ALLOW,
];

pub fn seccomp(task: Task, operation: u32, flags: u32, address: u64) -> SysResult {
    match (operation, flags) {
        (SECCOMP_SET_MODE_STRICT, 0)
            if address == 0 && mode(task) != SECCOMP_MODE_FILTER.into() =>
        {
            seccomp::change(task, false, |own| own.is_strict = true).expect("it is for one thread");
            Ok(0)
        }
        (SECCOMP_SET_MODE_FILTER, _) if flags & !FLAGS == 0 => add_filter(task, flags, address),
        (SECCOMP_SET_MODE_FILTER, _) if flags & SECCOMP_FILTER_FLAG_NEW_LISTENER != 0 => {
            Err(Failure::unsupported(Errno::EINVAL, "a seccomp filter with a listener"))
        }
        (SECCOMP_GET_ACTION_AVAIL, 0) => {
            let is_known = ACTIONS.contains(&task.memory().read_value(address)?);
            if is_known { Ok(0) } else { Err(Errno::EOPNOTSUPP.into()) }
        }
        _ => Err(Errno::EINVAL.into()),
    }
}

/// `None` for another option.
pub fn prctl(task: Task, call: &Call) -> Option<SysResult> {
    let [option, wanted, address, ..] = call.args;
    Some(match (option as u32, u32::try_from(wanted)) {
        (PR_GET_SECCOMP, _) => Ok(Some(mode(task)).filter(|mode| *mode != 0)?),
        (PR_SET_SECCOMP, Ok(SECCOMP_MODE_STRICT)) => seccomp(task, SECCOMP_SET_MODE_STRICT, 0, 0),
        (PR_SET_SECCOMP, Ok(SECCOMP_MODE_FILTER)) => add_filter(task, 0, address),
        (PR_SET_SECCOMP, _) => Err(Errno::EINVAL.into()),
        _ => return None,
    })
}

fn mode(task: Task) -> u64 {
    seccomp::of(task, task.thread, |own| own.mode())
}

fn add_filter(task: Task, flags: u32, address: u64) -> SysResult {
    let [length, start]: [u64; 2] = task.memory().read_value(address)?;
    let mut code = vec![Instruction::default(); length as u16 as usize];
    if code.is_empty() || code.len() > BPF_MAXINSNS as usize {
        return Err(Errno::EINVAL.into());
    }
    let is_unprivileged = syscall!(task.host, __NR_prctl, PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == Ok(1);
    if !is_unprivileged && !capabilities::has(task, CAP_SYS_ADMIN) {
        return Err(Errno::EACCES.into());
    }
    let read = if start == 0 {
        Err(Errno::EINVAL)
    } else {
        task.memory().read(start, code.as_mut_bytes())
    };
    let filter = read.and(Filter::new(code).ok_or(Errno::EINVAL))?;
    let used: usize =
        seccomp::of(task, task.thread, |own| own.filters.iter().map(|it| it.length() + 4).sum());
    if used + filter.length() > MOST_INSTRUCTIONS {
        return Err(Errno::ENOMEM.into());
    }
    let is_for_all = flags & SECCOMP_FILTER_FLAG_TSYNC != 0;
    match seccomp::change(task, is_for_all, |own| own.filters.push(filter)) {
        Err(_) if flags & SECCOMP_FILTER_FLAG_TSYNC_ESRCH != 0 => Err(Errno::ESRCH.into()),
        outcome => Ok(outcome.err().unwrap_or(0) as u64),
    }
}

/// The result, if the call is not to be made.
#[inline]
pub fn filter(task: Task, call: &Call, next_pc: u64) -> Option<i64> {
    seccomp::is_in_use(task).then(|| judge(task, call, next_pc)).flatten()
}

fn judge(task: Task, call: &Call, next_pc: u64) -> Option<i64> {
    // Linux's own vDSO makes no call where the runtime's must.
    let vdso = Backing::Zeros(Some(Label::Vdso));
    if task.kernel.space.lock().region(next_pc).is_some_and(|(_, it)| it.backing == vdso) {
        return None;
    }
    let (number, [a, b, c, d, e, f]) =
        (call.number | u64::from(AUDIT_ARCH_X86_64) << 32, call.args);
    let input = transmute!([number, next_pc, a, b, c, d, e, f]);
    let (is_strict, verdict) = seccomp::of(task, task.thread, |own| {
        let verdicts = own.filters.iter().rev().map(|filter| filter.run(&input));
        (own.is_strict, verdicts.min_by_key(|it| (it & SECCOMP_RET_ACTION_FULL) as i32))
    });
    if is_strict
        && !matches!(call.number as u32, __NR_read | __NR_write | __NR_exit | __NR_rt_sigreturn)
    {
        signals::kill_process(task);
        return Some(Errno::ENOSYS.to_result());
    }
    let data = verdict? & SECCOMP_RET_DATA;
    let mut info = SigInfo::fault(Signal::SYS, SYS_SECCOMP, next_pc);
    (info.errno, info.fields[1]) = (data as i32, number);
    match verdict? & SECCOMP_RET_ACTION_FULL {
        SECCOMP_RET_ALLOW | SECCOMP_RET_LOG => None,
        SECCOMP_RET_ERRNO => Some(-i64::from(data.min(LARGEST_ERRNO))),
        SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Some(Errno::ENOSYS.to_result()),
        SECCOMP_RET_TRAP if signals::send::force(task, info) => Some(call.number as i64),
        _ => Some(policy::stop_after_call(task).to_result()),
    }
}
