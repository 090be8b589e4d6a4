//! Signals that the host's kernel carries. The run's processes hear of each first, so that they
//! believe it, and so that one which is killed or stopped keeps no page of shared memory.

use super::send::Sending;
use super::{DefaultAction, SigInfo, Signal, admission, is_own_id};
use crate::{Task, lifecycle};
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::timeout;
use ratel_coordinator::signals::{Dependents, Group, Kill, Pause, Signalled};
use ratel_platform::link::Deadline;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure};
use ratel_vfs::HostCall;

/// A process that was stopped from outside cannot give its pages up.
const PATIENCE: Deadline = (timeout::RELATIVE, 5_000_000_000);

/// `pidfd_send_signal`
pub fn send_by_descriptor(task: Task, host_call: &mut HostCall, call: &Call) -> SysResult {
    let [fd, number, info, ..] = call.args;
    let sending = Sending {
        tid: None,
        is_for_this_process: false,
        number,
        info: (info != 0).then_some(info),
    };
    let target = task.caller().table().process(fd as i32);
    send(task, host_call, call, target, &sending)
}

/// `target` selects as the first argument of `kill` does.
pub(super) fn send(
    task: Task,
    host_call: &mut HostCall,
    call: &Call,
    target: Option<i32>,
    sending: &Sending,
) -> SysResult {
    let link = task.link();
    if link.coordinator().is_some_and(|it| target.map(i32::unsigned_abs) == Some(it as u32)) {
        return Err(Errno::ESRCH.into());
    }
    let signal = Signal::new(sending.number).filter(|_| task.kernel.run.is_coordinated());
    let (Some(target), Some(signal)) = (target, signal) else { return host_call.forward(call) };
    let info = sending.describe(task, signal, task.memory(), task.real_uid())?;
    let kill = |pid: i32, number: u32| syscall!(task.host, __NR_kill, pid, number);
    let members = if target > 0 {
        vec![target]
    } else {
        link.get(Group { selector: target, sender: task.pid() })
    };
    // A `vfork` child's thread has its parent's id.
    let is_own = |pid: &i32| *pid == task.pid() || !task.is_vfork_child() && is_own_id(task, *pid);
    let (own, others): (Vec<_>, _) = members.into_iter().partition(is_own);
    // Whether one of these stops its target is up to the target.
    let may_stop =
        signal != Signal::STOP && signal.default_action() == DefaultAction::Stop && target > 0;
    if may_stop {
        pause(task, target, signal);
    }
    let mut has_reached_one = false;
    for pid in others {
        if !matches!(signal, Signal::KILL | Signal::STOP) {
            admission::announce(task, pid, &info);
            has_reached_one |= target == -1 && kill(pid, signal.number()).is_ok();
        } else if kill(pid, 0).is_ok() {
            kill_or_stop(task, pid, signal);
            has_reached_one = true;
        }
    }
    // It would reach the coordinator too.
    if target == -1 {
        return if has_reached_one { Ok(0) } else { Err(Errno::ESRCH.into()) };
    }
    let mut forward = || host_call.go_to_the_end().forward(call);
    let outcome = match signal.number() {
        // A second SIGSTOP could come after another process's SIGCONT.
        SIGKILL | SIGSTOP if has_reached_one && target > 0 => Ok(0),
        _ if own.is_empty() => forward(),
        SIGKILL if task.is_vfork_child() => {
            link.tell(Kill(task.pid()));
            forward()
        }
        SIGSTOP if task.is_vfork_child() => forward(),
        SIGKILL => lifecycle::exit_process(task, SIGKILL.into(), || _ = forward()),
        SIGSTOP => {
            pause(task, task.pid(), signal);
            let outcome = forward();
            link.tell(Signalled(task.pid()));
            outcome
        }
        _ => {
            admission::announce(task, task.pid(), &info);
            forward()
        }
    };
    if may_stop {
        link.tell(Signalled(target));
    }
    match outcome {
        // They have died by themselves, and have been reaped already.
        Err(Failure::Errno(Errno::ESRCH)) if has_reached_one => Ok(0),
        outcome => outcome,
    }
}

/// As Linux tells the holder of a lease that it is to end. `number` is 0 unless F_SETSIG has set it.
pub(crate) fn tell_of_lease(task: Task, pid: i32, number: u32, fd: i32) {
    const BAND: u64 = (POLLIN | POLLRDNORM | POLLMSG) as u64;
    let Some(signal) = Signal::new(if number == 0 { SIGIO } else { number }.into()) else { return };
    let mut info =
        SigInfo::sent(signal, if number == 0 { SI_KERNEL } else { POLL_MSG } as i32, 0, 0);
    if number != 0 {
        info.fields[..2].copy_from_slice(&[BAND, fd as u64]);
    }
    send_for_kernel(task, pid, &info);
}

/// As Linux tells of a message in a queue that was empty.
pub(crate) fn tell_of_message(task: Task, pid: i32, number: u32, value: u64) {
    let Some(signal) = Signal::new(number.into()) else { return };
    let mut info = SigInfo::sent(signal, SI_MESGQ, task.pid(), task.real_uid());
    info.fields[1] = value;
    send_for_kernel(task, pid, &info);
}

fn send_for_kernel(task: Task, pid: i32, info: &SigInfo) {
    admission::announce(task, pid, info);
    let _ = syscall!(task.host, __NR_kill, pid, info.number);
}

fn kill_or_stop(task: Task, pid: i32, signal: Signal) {
    pause(task, pid, signal);
    if signal == Signal::KILL {
        task.link().tell(Kill(pid));
        kill_dependents(task, pid);
    }
    let _ = syscall!(task.host, __NR_kill, pid, signal.number());
    task.link().tell(Signalled(pid));
}

/// PR_SET_PDEATHSIG would have Linux kill them without a word to the run.
pub(crate) fn kill_dependents(task: Task, parent: i32) {
    if task.link().coordinator().is_some() {
        for pid in task.link().get(Dependents(parent)) {
            kill_or_stop(task, pid, Signal::KILL);
        }
    }
}

fn pause(task: Task, target: i32, signal: Signal) {
    // On SGX1 no page is leased, and no thread listens.
    if task.host.is_sgx2() {
        let request = Pause { target, kills: signal == Signal::KILL, has_begun: false };
        let _ = task.link().begin(request).wait_through_signals(PATIENCE);
    }
}
