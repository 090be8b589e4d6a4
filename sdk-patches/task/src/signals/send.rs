//! `kill` and its relatives. A signal for this process never leaves the enclave.

use super::{DefaultAction, SigInfo, Signal, admission, is_own_id, outward, state};
use crate::Task;
use linux_raw_sys::general::{SI_TKILL, SI_USER, SIGCONT};
use ratel_mm::UserMemory;
use ratel_platform::SysResult;
use ratel_syscalls::{Call, Emulated, Errno, ProgramMemory};
use ratel_vfs::HostCall;

/// Makes a signal pending for a thread or for the process, and calls a thread that can take it.
pub(super) fn post(task: Task, info: SigInfo, tid: Option<i32>) -> Result<(), Errno> {
    let (signal, mut state) = (info.signal(), state(task));
    let ignored =
        state.actions[signal.index()].without_handler(signal) == Some(DefaultAction::Ignore);
    let for_descriptor = state.read_by_descriptor & signal.bit() != 0;
    let (queued, taker) = match tid {
        Some(tid) => {
            let member = state.threads.get_mut(&tid).ok_or(Errno::ESRCH)?;
            let blocked = member.thread.mask() & signal.bit() != 0;
            // A blocked signal is kept, since the action may have changed when it is unblocked.
            if ignored && !blocked {
                return Ok(());
            }
            let is_wanted = !blocked || member.waiting_for & signal.bit() != 0 || for_descriptor;
            (member.pending.push(info), is_wanted.then_some(member.thread))
        }
        None if ignored && task.thread.mask() & signal.bit() == 0 => return Ok(()),
        None => {
            let taker = state.taker_of(task, signal.bit());
            (state.shared.push(info), taker.or(for_descriptor.then_some(task.thread)))
        }
    };
    drop(state);
    taker.inspect(|taker| taker.interrupt(task));
    if queued { Ok(()) } else { Err(Errno::EAGAIN) }
}

pub fn kill_process(task: Task) {
    // A standard signal needs no room in a queue.
    let _ = post(task, SigInfo::sent(Signal::KILL, SI_USER as i32, 0, 0), None);
}

pub(crate) fn raise(task: Task, signal: Signal) {
    let info = SigInfo::sent(signal, SI_USER as i32, task.pid(), task.real_uid());
    let _ = post(task, info, Some(task.thread.tid()));
}

/// For a signal that kills the process unless a handler can run now. False if none can.
pub fn force(task: Task, info: SigInfo) -> bool {
    let signal = info.signal();
    let is_handled = state(task).actions[signal.index()].without_handler(signal).is_none();
    is_handled
        && task.thread.mask() & signal.bit() == 0
        && post(task, info, Some(task.thread.tid())).is_ok()
}

/// [`kill_process`], when the host has brought that about.
pub fn kill_for_host(task: Task) {
    admission::blame_host(task, Signal::KILL, true);
    kill_process(task);
}

/// The arguments of a call that sends a signal.
pub(super) struct Sending {
    /// `None` for the process as a whole.
    pub tid: Option<i32>,
    pub is_for_this_process: bool,
    pub number: u64,
    /// The address of the `siginfo_t`, if the caller supplies one.
    pub info: Option<u64>,
}

impl Sending {
    pub fn decode(
        task: Task,
        kind: Emulated,
        [first, second, third, fourth, ..]: [u64; 6],
    ) -> Self {
        let (id, tid) = (first as i32, second as i32);
        let (tid, is_for_this_process, number, info) = match kind {
            Emulated::kill => (None, is_own_id(task, id), second, None),
            Emulated::rt_sigqueueinfo => (None, is_own_id(task, id), second, Some(third)),
            Emulated::tkill => (Some(id), is_own_id(task, id), second, None),
            Emulated::tgkill => (Some(tid), id == task.pid(), third, None),
            _ => (Some(tid), id == task.pid(), third, Some(fourth)),
        };
        Self { tid, is_for_this_process, number, info }
    }

    pub fn describe(
        &self,
        task: Task,
        signal: Signal,
        memory: UserMemory,
        uid: u32,
    ) -> Result<SigInfo, Errno> {
        let code = if self.tid.is_some() { SI_TKILL } else { SI_USER as i32 };
        match self.info {
            Some(address) => Ok(SigInfo { number: signal.number(), ..memory.read_value(address)? }),
            None => Ok(SigInfo::sent(signal, code, task.pid(), uid)),
        }
    }
}

fn poses_as_kernel(info: SigInfo) -> bool {
    info.code >= 0 || info.code == SI_TKILL
}

pub fn send(task: Task, kind: Emulated, call: &Call) -> SysResult {
    let sending = Sending::decode(task, kind, call.args);
    let forward = || {
        let target = call.args[0] as i32;
        // Only `kill` takes a group, and the host refuses the others.
        let target = (target > 0 || kind == Emulated::kill).then_some(target);
        outward::send(task, &mut HostCall::new(task.caller()), call, target, &sending)
    };
    if task.host.is_vfork_child() {
        // Its host process has just the one thread, and the id that the program knows.
        return forward();
    }
    if sending.is_for_this_process
        && sending.tid.is_some_and(|tid| tid > 0 && !is_own_id(task, tid))
    {
        let info = sending.info.map(|it| task.memory().read_value::<SigInfo>(it)).transpose()?;
        return Err(
            if info.is_some_and(poses_as_kernel) { Errno::EPERM } else { Errno::ESRCH }.into()
        );
    }
    // Only the kernel can stop and continue a process, and it knows the errors too.
    let stays_inside = |signal: &Signal| {
        sending.is_for_this_process
            && sending.tid.is_none_or(|tid| tid > 0)
            && signal.default_action() != DefaultAction::Stop
            && signal.number() != SIGCONT
    };
    let Some(signal) = Signal::new(sending.number).filter(stays_inside) else {
        return forward();
    };
    let info = sending.describe(task, signal, task.memory(), task.real_uid())?;
    if sending.info.is_some()
        && poses_as_kernel(info)
        && sending.tid.unwrap_or(call.args[0] as i32) != task.thread.tid()
    {
        return Err(Errno::EPERM.into());
    }
    match post(task, info, sending.tid) {
        // Linux lets `kill` succeed with a full queue.
        Err(Errno::EAGAIN) if kind == Emulated::kill => Ok(0),
        outcome => Ok(outcome.map(|()| 0)?),
    }
}
