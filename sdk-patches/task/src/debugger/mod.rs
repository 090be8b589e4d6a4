//! Stops threads for a debugger, which only a debug enclave can have.
//!
//! A thread stops where all its registers are known, on its way back to the program. It reports
//! that, and serves the debugger's requests until it is resumed. The host sees to the rest: which
//! threads run, and gdb's protocol.

pub mod points;
pub(crate) mod registers;
mod requests;

use crate::signals::{self, Boundary, SYSCALL_LENGTH, SigInfo, Signal, translator};
use crate::{Task, ThreadState, core_dump, stop_the_world};
use alloc::{boxed::Box, collections::VecDeque};
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::SI_USER;
use ratel_abi::debugger::{Reason, Registers, Reply, Resumption, Stop};
use ratel_abi::gate;
use ratel_x86::context;
use zerocopy::transmute;

/// A thread's own part.
#[derive(Default)]
pub(crate) struct Tracee {
    /// Why it is to stop. It may be stopped for the first already.
    reasons: VecDeque<Reason>,
    /// The id of that stop, once it has been reported.
    stop: Option<u64>,
    /// How it had come to the runtime, while it is away for the translator's sake.
    boundary: Option<Boundary>,
    step: Option<Step>,
    /// The signals that it has been resumed with, and that have yet to be delivered.
    passed: u64,
}

struct Step {
    from: u64,
    /// The registers before the instruction, if that may touch a watchpoint.
    hit: Option<context::Registers>,
}

/// Only RCX afterwards tells how far a string instruction has gone.
fn finish_step(task: Task, local: &mut ThreadState, rcx: u64) {
    if let Some(Step { hit, .. }) = local.tracee.step.take() {
        let touched = hit.and_then(|before| points::touched(task, local, &before, rcx));
        local.tracee.reasons.push_front(touched.map_or(Reason::Stepped, Reason::Watchpoint));
    }
}

impl Tracee {
    fn is_held(&self) -> bool {
        !self.reasons.is_empty() || self.boundary.is_some()
    }
}

fn is_traced(task: Task) -> bool {
    task.kernel.run.settings.is_debugged && !task.process().kept.lock(task.host).is_detached
}

/// Has the thread stop before the program's next instruction.
pub fn note(task: Task, local: &mut ThreadState, reason: Reason) {
    if is_traced(task) {
        // Until it hears of an `execve`, the debugger waits for the threads that this has ended.
        let at = if reason == Reason::Executed { 0 } else { local.tracee.reasons.len() };
        local.tracee.reasons.insert(at, reason);
        translator::set_asking(task, local, true);
    }
}

/// The context is still the parent's.
pub(crate) fn note_vfork(task: Task, local: &mut ThreadState, child: i32) {
    if is_traced(task) {
        let mut parent = registers::get(task, local, Boundary::Clean);
        parent.general[0] = child as u64;
        note(task, local, Reason::Vforked(Box::new(parent)));
    }
}

pub(crate) fn note_tick(task: Task) {
    if task.kernel.run.settings.is_debugged {
        stop_the_world::ask_to_stop(task);
    }
}

/// Whether a signal may be delivered. Otherwise the thread must [`come_back`] and stop for it.
pub(crate) fn lets_through(local: &mut ThreadState, info: &SigInfo) -> bool {
    let (tracee, signal) = (&mut local.tracee, info.signal());
    let may_pass = tracee.passed & signal.bit() != 0 || signal == Signal::KILL;
    tracee.passed &= !signal.bit();
    tracee.reasons.extend((!may_pass).then(|| Reason::Signal(transmute!(*info))));
    may_pass
}

/// Lets the thread pass through the translator, which sends it back before the program runs.
pub(crate) fn come_back(task: Task, local: &mut ThreadState, boundary: Boundary) {
    local.tracee.boundary = Some(boundary);
    translator::set_asking(task, local, true);
}

/// [`gate::NEXT_INSTRUCTION`]
pub fn next_instruction(
    task: Task,
    local: &mut ThreadState,
    registers: context::Registers,
    has_stepped: bool,
) -> u64 {
    if translator::is_redirected(local) {
        return 0;
    }
    if local.tracee.step.as_ref().is_some_and(|step| has_stepped || step.from != registers.rip) {
        finish_step(task, local, registers.rcx);
    }
    if local.tracee.is_held() {
        translator::redirect(local, registers);
        translator::trampoline_address(task)
    } else if local.tracee.step.is_some() {
        let hit = points::touched(task, local, &registers, 0).map(|_| registers);
        local.tracee.step = Some(Step { from: registers.rip, hit });
        gate::STEP
    } else {
        translator::set_asking(task, local, false);
        0
    }
}

/// The context is exactly the program's. False if the thread must [`come_back`] first.
pub(crate) fn stop_if_due(task: Task, local: &mut ThreadState, boundary: &mut Boundary) -> bool {
    // After `execve`, the registers are the translator's until it has loaded the program.
    if !translator::is_ready(local) {
        return true;
    }
    let (tracee, context::Registers { rip, rcx, .. }) =
        (&mut local.tracee, local.context.registers);
    match (tracee.boundary.take(), *boundary) {
        (Some(earlier), _) => *boundary = earlier,
        (_, Boundary::Fault(info, _)) if !local.is_stopped => {
            tracee.reasons.push_back(Reason::Signal(transmute!(info)))
        }
        (_, Boundary::Clean) if !tracee.is_held() => {
            let has_moved = tracee.step.as_ref().is_some_and(|it| it.from != rip);
            has_moved.then(|| finish_step(task, local, rcx));
        }
        _ => {}
    }
    if local.tracee.reasons.is_empty()
        && !core_dump::is_under_way(task)
        && task.thread.must_stop.load(SeqCst)
    {
        local.tracee.reasons.push_back(Reason::Interrupted);
    }
    while let Some(reason) = local.tracee.reasons.front().cloned() {
        let info = if let Reason::Signal(info) = reason { Some(transmute!(info)) } else { None };
        let Some((registers, signal, how)) = wait(task, local, *boundary, reason) else {
            come_back(task, local, *boundary);
            return false;
        };
        local.tracee.reasons.pop_front();
        registers.inspect(|new| registers::set(task, local, new, boundary));
        pass_signal(task, local, boundary, info, signal);
        let pc = local.context.registers.rip;
        let is_rewound = matches!(boundary, Boundary::Interrupted { .. });
        let from = if is_rewound { pc.wrapping_sub(SYSCALL_LENGTH) } else { pc };
        local.tracee.step = (how == Resumption::Step).then_some(Step { from, hit: None });
        local.tracee.stop = None;
        translator::set_asking(task, local, true);
        task.thread.must_stop.store(core_dump::is_under_way(task), SeqCst);
        task.thread.host.note_work();
    }
    true
}

/// `None` if the translator needs the thread. Without a debugger, it goes on at once, with its signal.
fn wait(
    task: Task,
    local: &mut ThreadState,
    boundary: Boundary,
    reason: Reason,
) -> Option<(Option<Box<Registers>>, Option<Signal>, Resumption)> {
    let own = if let Reason::Signal(info) = reason { Signal::new(info[0]) } else { None };
    if !is_traced(task) {
        return Some((None, own, Resumption::Detach));
    }
    task.thread.must_stop.store(true, SeqCst);
    let report = local.tracee.stop.is_none().then(|| {
        let (pid, tid, runs_on) = (task.pid(), task.tid(), task.thread.tid());
        let registers = registers::get(task, local, boundary);
        Reply::Stop(Box::new(Stop { pid, tid, runs_on, reason, registers }))
    });
    let stop = *local.tracee.stop.get_or_insert_with(|| task.host.random_id());
    let (registers, signal, how) = requests::serve(task, stop, report, own)?;
    if how == Resumption::Detach {
        task.process().kept.lock(task.host).is_detached = true;
        (!task.is_vfork_child()).then(|| points::set(task, Default::default()));
    }
    Some((registers, signal, how))
}

/// The thread has stopped for `info`, if for any signal, and is to get `signal`.
fn pass_signal(
    task: Task,
    local: &mut ThreadState,
    boundary: &mut Boundary,
    info: Option<SigInfo>,
    signal: Option<Signal>,
) {
    let same = info.filter(|info| Some(info.signal()) == signal);
    if matches!(boundary, Boundary::Fault(fault, _) if Some(*fault) == info) {
        match same {
            Some(_) => return,
            None => *boundary = Boundary::Clean,
        }
    }
    if let Some(signal) = signal {
        local.tracee.passed |= signal.bit();
        let sent = || SigInfo::sent(signal, SI_USER as i32, 0, task.real_uid());
        signals::put_back(task, same.unwrap_or_else(sent));
    }
}
