//! What happens on the way back to the program or the translator: signals are taken, and
//! interrupted calls restarted.

use super::frame::{self, Delivery, Trap};
use super::{DefaultAction, SigAction, SigInfo, Signal, mailbox, set_mask, state, translator};
use crate::lifecycle::{CORE_FLAG, exit_by_signal, exit_process};
use crate::{Task, ThreadState, code_changes, core_dump, debugger, exit_events};
use crate::{remote_memory, stop_the_world, vfork};
use core::mem::take;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SA_RESTORER, SI_KERNEL};
use ratel_abi::ocall;
use ratel_mm::{Owner, UserMemory};
use ratel_syscalls::Errno;

pub(crate) const SYSCALL_LENGTH: u64 = 2;

/// How the program came to a point where all its registers are known.
#[derive(Clone, Copy)]
pub enum Boundary {
    /// After a call that is over, or between two instructions.
    Clean,
    Fault(SigInfo, Trap),
    /// Call `number` was cut short. It starts over unless a handler runs whose action `restarts`
    /// does not accept; then it fails with EINTR.
    Interrupted {
        number: u64,
        restarts: fn(&SigAction) -> bool,
    },
}

impl Boundary {
    pub fn not_begun(number: u64) -> Self {
        Self::Interrupted { number, restarts: |_| true }
    }

    pub fn restartable(number: u64) -> Self {
        Self::Interrupted { number, restarts: |action| action.has(SA_RESTART) }
    }

    pub fn failed_by_a_handler(number: u64) -> Self {
        Self::Interrupted { number, restarts: |_| false }
    }
}

/// Does what needs no help from the translator. Says whether a handler of the program's is due,
/// or other work that must wait for the end of a call.
fn poll(task: Task) -> bool {
    stop_the_world::end_if_told(task);
    let thread = task.thread;
    if thread.must_yield.swap(false, SeqCst) {
        task.host.call_unchecked(ocall::Yield {});
    }
    if thread.host.host_mask.load(SeqCst) & !thread.mask() != 0 {
        task.host.publish_mask();
        task.host.call_unchecked(ocall::SyncSignals {});
    }
    mailbox::empty(task);
    mailbox::hand_back_for_descriptors(task);
    loop {
        let mut state = state(task);
        let due = (state.me(task).pending.set() | state.shared.set()) & !thread.mask();
        let defaults =
            Signal::all().filter(|signal| signal.bit() & due != 0).filter_map(|signal| {
                Some((signal, state.actions[signal.index()].without_handler(signal)?))
            });
        let Some((signal, action)) = { defaults }.next() else {
            return due != 0 || remote_memory::is_asked(task) || thread.must_stop.load(SeqCst);
        };
        let needs_registers = task.host.is_vfork_child()
            || task.kernel.translator.has_clients()
            || task.kernel.observers.iter().any(|it| it.wants_fatal_signal(signal))
            || core_dump::is_wanted(task, cause_of_death(task, signal))
            || task.kernel.run.settings.is_debugged && signal != Signal::KILL;
        if action == DefaultAction::Terminate && needs_registers {
            // Each of those can go on only where the registers are at hand.
            return true;
        }
        let info =
            state.me(task).pending.take(signal.bit()).or_else(|| state.shared.take(signal.bit()));
        drop(state);
        match (action, info) {
            (DefaultAction::Terminate, _) => exit_by_signal(task, cause_of_death(task, signal)),
            (DefaultAction::Stop, Some(info)) => mailbox::raise(task, &info, true),
            _ => {}
        }
    }
}

/// Whether a wait by this caller must end for a signal to be delivered.
pub fn ends_wait(task: Task, caller: UserMemory) -> bool {
    let handler_is_due = poll(task);
    handler_is_due && caller.owner == Owner::Program || translator::is_due(task)
}

/// Between two parts of a call: does Ratel's own work, and says whether that was all that is due.
pub fn lets_call_go_on(task: Task) -> bool {
    if poll(task) {
        remote_memory::answer_if_asked(task);
    }
    let mut state = state(task);
    let due = (state.me(task).pending.set() | state.shared.set()) & !task.thread.mask();
    drop(state);
    due == 0 && !translator::is_due(task) && !task.thread.must_stop.load(SeqCst)
}

/// The way back to the program or the translator when the program's state is not at hand.
pub fn handle_pending(task: Task, local: &mut ThreadState) {
    while task.thread.host.take_work() {
        let pc = local.context.registers.rip;
        if translator::is_ready(local) && !task.kernel.translator.holds_code_at(pc) {
            stop_the_world::leave_safepoint(task);
        }
        // The translator discards code only at the end of a call.
        let has_stale_code = code_changes::is_any_stale(task)
            && local.lease_faults.stalled_patch.is_none()
            && !code_changes::is_announced(task, local);
        if poll(task) || has_stale_code {
            translator::request_stop(task, local);
        }
        translator::deliver_due(task, local);
    }
}

/// The way back when `local.context` is exactly the program's state.
pub fn return_to_program(task: Task, local: &mut ThreadState, mut boundary: Boundary) {
    let thread = task.thread;
    let is_debugged = task.kernel.run.settings.is_debugged;
    if is_debugged && !debugger::stop_if_due(task, local, &mut boundary) {
        return;
    }
    task.observe(|observer| observer.on_stop(task, local));
    match boundary {
        Boundary::Fault(..) if take(&mut local.is_stopped) => {
            die(task, local, SigInfo::fault(Signal::SYS, SI_KERNEL, 0), boundary)
        }
        Boundary::Fault(info, trap) => {
            force(task, local, info, trap);
            boundary = Boundary::Clean;
        }
        // Only a wait that a signal has ended lets that signal in under its own mask.
        Boundary::Clean => restore_mask(task),
        Boundary::Interrupted { .. } => {}
    }
    let was_called = thread.host.take_work() | translator::withdraw_stop(local);
    while was_called && poll(task) {
        remote_memory::answer_if_asked(task);
        if thread.must_stop.load(SeqCst) && !core_dump::join(task, local, boundary) {
            return debugger::come_back(task, local, boundary);
        }
        let mut state = state(task);
        let open = !thread.mask();
        let info = state.me(task).pending.take(open).or_else(|| state.shared.take(open));
        let Some(info) = info else { continue };
        if is_debugged && !debugger::lets_through(local, &info) {
            drop(state);
            return debugger::come_back(task, local, boundary);
        }
        let action = state.actions[info.signal().index()];
        if action.without_handler(info.signal()) == Some(DefaultAction::Terminate) {
            drop(state);
            die(task, local, info, boundary);
            boundary = Boundary::Clean;
            continue;
        }
        if action.without_handler(info.signal()).is_some() {
            // Another thread has just changed the action.
            state.me(task).pending.push(info);
            continue;
        }
        drop(state);
        if let Boundary::Interrupted { number, restarts } = boundary {
            if restarts(&action) {
                rewind(local, number);
            } else {
                local.context.registers.rax = Errno::EINTR.to_result() as u64;
            }
            boundary = Boundary::Clean;
        }
        if run_handler(task, local, &info, Trap::default(), &action).is_err() {
            force_segmentation_fault(task, local);
        }
    }
    if let Boundary::Interrupted { number, .. } = boundary {
        rewind(local, number);
        local.is_rewound = true;
    }
    restore_mask(task);
    if was_called && translator::is_due(task) {
        thread.host.note_work();
    }
}

fn restore_mask(task: Task) {
    if let Some(mask) = task.thread.take_saved_mask() {
        set_mask(task, mask);
    }
}

fn rewind(local: &mut ThreadState, number: u64) {
    let registers = &mut local.context.registers;
    (registers.rax, registers.rip) = (number, registers.rip.wrapping_sub(SYSCALL_LENGTH));
}

fn cause_of_death(task: Task, signal: Signal) -> Signal {
    if task.process().fresh.is_stopped.load(Relaxed) { Signal::SYS } else { signal }
}

/// Returns only in the parent of a `vfork` child, or for the clients' exit events.
fn die(task: Task, local: &mut ThreadState, info: SigInfo, boundary: Boundary) {
    let signal = cause_of_death(task, info.signal());
    for observer in task.kernel.observers.iter().filter(|it| it.wants_fatal_signal(signal)) {
        observer.on_fatal_signal(task, signal, &local.context.registers);
    }
    let info = SigInfo { number: signal.number(), ..info };
    let has_core = core_dump::write(task, local, &info, boundary);
    let wait_status = u64::from(signal.number()) | if has_core { CORE_FLAG } else { 0 };
    if task.host.is_vfork_child() {
        vfork::exit(task, local, wait_status);
    } else if task.kernel.translator.has_clients() {
        exit_events::defer(task, move |task, _| exit_process(task, wait_status, || ()));
    } else {
        exit_process(task, wait_status, || ());
    }
}

/// A fault cannot wait: it kills the program unless a handler can run now.
fn force(task: Task, local: &mut ThreadState, info: SigInfo, trap: Trap) {
    let signal = info.signal();
    let action = state(task).actions[signal.index()];
    if action.without_handler(signal).is_some() || task.thread.mask() & signal.bit() != 0 {
        task.observe(|observer| observer.on_signal(task, &info));
        return die(task, local, info, Boundary::Clean);
    }
    match run_handler(task, local, &info, trap, &action) {
        Ok(()) => {}
        Err(_) if signal == Signal::SEGV => die(task, local, info, Boundary::Clean),
        Err(_) => force_segmentation_fault(task, local),
    }
}

/// For a frame that cannot be written or read back.
pub(super) fn force_segmentation_fault(task: Task, local: &mut ThreadState) {
    force(task, local, SigInfo::fault(Signal::SEGV, SI_KERNEL, 0), Trap::default());
}

fn run_handler(
    task: Task,
    local: &mut ThreadState,
    info: &SigInfo,
    trap: Trap,
    action: &SigAction,
) -> Result<(), Errno> {
    let (signal, mask) = (info.signal(), task.thread.mask());
    task.observe(|observer| observer.on_signal(task, info));
    task.process().files.batches.note_news(task.host);
    if action.has(SA_RESETHAND) {
        state(task).set_action(
            task,
            signal,
            SigAction { handler: SigAction::DEFAULT.handler, ..*action },
        );
    }
    if !action.has(SA_RESTORER) {
        return Err(Errno::EFAULT);
    }
    let saved_mask = task.thread.take_saved_mask().unwrap_or(mask);
    let (xfrm, tiles) = (task.host.xfrm(), task.kernel.cpu.tiles());
    let tiles = tiles.as_deref();
    let delivery = Delivery { info, trap, action, mask: saved_mask, xfrm, tiles, may_nest: true };
    task.kernel.cpu.save_whole_context(&mut local.context);
    let (interrupted, stack) = (local.context.registers.rip, &mut local.signal_stack);
    frame::push(&task.memory(), &mut local.context, stack, &delivery)?;
    tiles.inspect(|_| task.kernel.cpu.set_tiles(None));
    local.note_transfer("a signal's delivery", interrupted);
    set_mask(task, mask | action.mask | if action.has(SA_NODEFER) { 0 } else { signal.bit() });
    Ok(())
}
