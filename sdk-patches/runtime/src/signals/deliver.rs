//! What happens on the way back to the guest: signals are taken, and interrupted calls restarted.

use super::{mailbox, set_mask, state, translator};
use crate::arch::entry::whole_context;
use crate::memory::GuestMemory;
use crate::process::{vfork, world};
use crate::threads::lifecycle::exit_by_signal;
use crate::threads::{self, Local};
use crate::translator::clients;
use crate::{enclave, host, monitors, profile, report, stack};
use core::mem::take;
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SA_RESTORER, SI_KERNEL};
use ratel_abi::ocall::Op;
use ratel_core::signal::{DefaultAction, SigAction, SigInfo, Signal};
use ratel_core::signal_frame::{self, Delivery, Trap};
use ratel_syscalls::Errno;

pub(super) const SYSCALL_LENGTH: u64 = 2;

/// How the program came to a point where all its registers are known.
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

/// Does what needs no help from the translator. Says whether a handler of the program's is due.
fn poll() -> bool {
    world::end_if_told();
    let thread = threads::current();
    if thread.must_yield.swap(false, SeqCst) {
        host::request(Op::Yield, &[]);
    }
    if thread.host_mask.load(SeqCst) & !thread.mask() != 0 {
        thread.publish_mask();
        host::request(Op::SyncSignals, &[]);
    }
    mailbox::empty();
    mailbox::hand_back_for_descriptors();
    loop {
        let mut state = state();
        let due = (state.me().pending.set() | state.shared.set()) & !thread.mask();
        let defaults =
            Signal::all().filter(|signal| signal.bit() & due != 0).filter_map(|signal| {
                Some((signal, state.actions[signal.index()].without_handler(signal)?))
            });
        let Some((signal, action)) = { defaults }.next() else { return due != 0 };
        let needs_registers =
            vfork::is_child() || clients::are_present() || stack::is_shown_at(signal);
        if action == DefaultAction::Terminate && needs_registers {
            // The parent, the translator or a backtrace can go on only where those are at hand.
            return true;
        }
        let info =
            state.me().pending.take(signal.bit()).or_else(|| state.shared.take(signal.bit()));
        drop(state);
        match (action, info) {
            (DefaultAction::Terminate, _) => exit_by_signal(signal),
            (DefaultAction::Stop, Some(info)) => mailbox::raise(&info, true),
            _ => {}
        }
    }
}

/// Whether a wait by this caller must end for a signal to be delivered.
pub fn ends_wait(local: &Local, caller: GuestMemory) -> bool {
    let handler_is_due = poll();
    handler_is_due && caller == GuestMemory::Program || translator::is_due(local)
}

/// The way back to the guest when the program's state is not at hand.
pub extern "C" fn attend(local: &mut Local) {
    while threads::current().take_attention() {
        let pc = local.context.registers.rip;
        if translator::is_ready(local) && !crate::translator::holds_code_at(pc) {
            world::go_on(local);
        }
        if poll() {
            translator::summon(local);
        }
        translator::deliver_due(local);
    }
}

/// The way back when `local.context` is exactly the program's state.
pub fn return_to_program(local: &mut Local, mut boundary: Boundary) {
    let thread = threads::current();
    profile::sample_if_wanted(local);
    match boundary {
        Boundary::Fault(..) if take(&mut local.monitors.is_stopped) => die(local, Signal::SYS),
        Boundary::Fault(info, trap) => force(local, info, trap),
        // Only a wait that a signal has ended lets that signal in under its own mask.
        Boundary::Clean => restore_mask(local),
        Boundary::Interrupted { .. } => {}
    }
    let was_called = thread.take_attention() | translator::end_summons(local);
    while was_called && poll() {
        let mut state = state();
        let open = !thread.mask();
        let info = state.me().pending.take(open).or_else(|| state.shared.take(open));
        let Some(info) = info else { continue };
        let action = state.actions[info.signal().index()];
        if action.without_handler(info.signal()) == Some(DefaultAction::Terminate) {
            drop(state);
            die(local, info.signal());
            boundary = Boundary::Clean;
            continue;
        }
        if action.without_handler(info.signal()).is_some() {
            // Another thread has just changed the action.
            state.me().pending.push(info);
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
        if run_handler(local, &info, Trap::default(), &action).is_err() {
            force_segmentation_fault(local);
        }
    }
    if let Boundary::Interrupted { number, .. } = boundary {
        rewind(local, number);
        local.is_rewound = true;
    }
    restore_mask(local);
    if was_called && translator::is_due(local) {
        thread.attention.store(true, SeqCst);
    }
}

fn restore_mask(local: &mut Local) {
    if let Some(mask) = local.signals.saved_mask.take() {
        set_mask(mask);
    }
}

fn rewind(local: &mut Local, number: u64) {
    let registers = &mut local.context.registers;
    (registers.rax, registers.rip) = (number, registers.rip.wrapping_sub(SYSCALL_LENGTH));
}

/// Returns only in the parent of a `vfork` child, or for the clients' exit events.
fn die(local: &mut Local, signal: Signal) {
    if stack::is_shown_at(signal) {
        stack::show(signal, &local.context.registers);
    }
    if vfork::is_child() {
        let is_stopped =
            crate::process::current().is_stopped.load(core::sync::atomic::Ordering::Relaxed);
        vfork::exit(local, if is_stopped { Signal::SYS } else { signal }.number().into());
    } else if clients::are_present() {
        clients::after_exit_events(move |_| exit_by_signal(signal));
    } else {
        exit_by_signal(signal);
    }
}

/// A fault cannot wait: it kills the program unless a handler can run now.
fn force(local: &mut Local, info: SigInfo, trap: Trap) {
    let signal = info.signal();
    let action = state().actions[signal.index()];
    if action.without_handler(signal).is_some() || threads::current().mask() & signal.bit() != 0 {
        report::trace_signal(&info);
        return die(local, signal);
    }
    match run_handler(local, &info, trap, &action) {
        Ok(()) => {}
        Err(_) if signal == Signal::SEGV => die(local, signal),
        Err(_) => force_segmentation_fault(local),
    }
}

/// For a frame that cannot be written or read back.
pub(super) fn force_segmentation_fault(local: &mut Local) {
    force(local, SigInfo::fault(Signal::SEGV, SI_KERNEL, 0), Trap::default());
}

fn run_handler(
    local: &mut Local,
    info: &SigInfo,
    trap: Trap,
    action: &SigAction,
) -> Result<(), Errno> {
    let (signal, mask) = (info.signal(), threads::current().mask());
    report::trace_signal(info);
    if action.has(SA_RESETHAND) {
        state().set_action(signal, SigAction { handler: SigAction::DEFAULT.handler, ..*action });
    }
    if !action.has(SA_RESTORER) {
        return Err(Errno::EFAULT);
    }
    let saved_mask = local.signals.saved_mask.take().unwrap_or(mask);
    let delivery =
        Delivery { info, trap, action, mask: saved_mask, xfrm: enclave::xfrm(), may_nest: true };
    let (interrupted, stack) = (whole_context(local).registers.rip, &mut local.signals.stack);
    signal_frame::push(&GuestMemory::Program, &mut local.context, stack, &delivery)?;
    monitors::note_transfer(local, "a signal's delivery", interrupted);
    set_mask(mask | action.mask | if action.has(SA_NODEFER) { 0 } else { signal.bit() });
    Ok(())
}
