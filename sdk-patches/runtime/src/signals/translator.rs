//! The translator's own signals, and how it hands the program's state to the runtime.
//!
//! While the program runs in the code cache, only the translator can say what its registers would
//! be. So the runtime sends it a fault or a summons. The translator works the state out and shows
//! it at the gate, and the runtime redirects the program to a call, which brings every register.

use super::calls::{exchange_action, exchange_mask, exchange_stack};
use super::send::Sending;
use super::{Boundary, State, set_mask};
use crate::arch::{entry::whole_context, lock::Guard};
use crate::memory::GuestMemory;
use crate::threads::lifecycle::exit_by_signal;
use crate::threads::{self, Local as Thread};
use crate::{enclave, faults, host, process};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::{SA_NODEFER, SI_KERNEL, SIGVTALRM};
use ratel_abi::gate;
use ratel_core::context::Registers;
use ratel_core::memory::Prot;
use ratel_core::plain;
use ratel_core::signal::{DefaultAction, PendingSignals, SigAction, SigInfo, Signal};
use ratel_core::signal_frame::{self, AlternateStack, Delivery, Trap, UserContext};
use ratel_syscalls::{Emulated, Errno, ProgramMemory};
use serde::{Deserialize, Serialize};

const MEMORY: GuestMemory = GuestMemory::Translator;

/// The address of code that the program is redirected to: it makes [`gate::TAKE_SIGNALS`]. A
/// program that jumps there itself goes on to the UD2, where the exit-target monitor stops it.
static DETOUR: AtomicU64 = AtomicU64::new(0);
const DETOUR_CODE: [u8; 9] = {
    let [a, b, c, d] = (gate::TAKE_SIGNALS as u32).to_le_bytes();
    [0xb8, a, b, c, d, 0x0f, 0x05, 0x0f, 0x0b]
};

#[derive(Default)]
pub(super) struct Local {
    mask: u64,
    stack: AlternateStack,
    /// See [`gate::THREAD_READY`]. 0 until then.
    pc_address: u64,
    /// A summons has been sent and not answered.
    summoned: bool,
    /// While the program is on its detour: the state that it left, and its fault if any.
    detour: Option<(Registers, Boundary)>,
}

impl Local {
    pub fn for_new_thread(&self) -> Self {
        Self { mask: self.mask, ..Self::default() }
    }
}

/// What a forked child's translator keeps.
#[derive(Serialize, Deserialize)]
pub(super) struct Heritage {
    mask: u64,
    #[serde(with = "plain")]
    stack: AlternateStack,
    pc_address: u64,
    #[serde(with = "plain")]
    actions: [SigAction; 64],
    detour: u64,
}

impl Heritage {
    pub fn of(&Local { mask, stack, pc_address, .. }: &Local) -> Self {
        let (actions, detour) = (state().translator_actions, DETOUR.load(Relaxed));
        Self { mask, stack, pc_address, actions, detour }
    }

    pub fn take_over(self) -> Local {
        state().translator_actions = self.actions;
        DETOUR.store(self.detour, Relaxed);
        Local {
            mask: self.mask,
            stack: self.stack,
            pc_address: self.pc_address,
            ..Local::default()
        }
    }
}

/// The translator knows nothing of `vfork` children.
fn state() -> Guard<'static, State> {
    process::own().signals.lock()
}

/// For `execve`.
pub fn forget() {
    let mut state = state();
    state.translator_actions = [SigAction::DEFAULT; 64];
    state.me().translator_pending = PendingSignals::new();
}

pub fn map_detour() {
    DETOUR.store(crate::translator::image::share(&DETOUR_CODE, Prot::READ | Prot::EXEC), Relaxed);
}

fn signal(number: u64) -> Signal {
    Signal::new(number).expect("a constant signal number")
}

fn post_to_self(signal: Signal) {
    state().me().translator_pending.push(SigInfo::sent(
        signal,
        SI_KERNEL as i32,
        process::own().pid(),
        0,
    ));
    threads::current().attention.store(true, SeqCst);
}

pub(super) fn profile_tick() {
    let tick = signal(SIGVTALRM.into());
    if crate::translator::is_profiling() && state().me().takes_signals {
        post_to_self(tick);
    }
}

pub fn summon(thread: &mut Thread) {
    let local = &mut thread.signals.translator;
    if local.pc_address != 0 && !local.summoned && local.detour.is_none() {
        local.summoned = true;
        post_to_self(signal(gate::SUMMONS));
    }
}

/// Says whether a summons was out. If the translator still answers it, nothing will be due.
pub(super) fn end_summons(thread: &mut Thread) -> bool {
    core::mem::take(&mut thread.signals.translator.summoned)
}

/// A call of the program's must not wait while the signal behind a summons is undelivered.
pub fn recall_summons(thread: &mut Thread) {
    if end_summons(thread) {
        threads::current().attention.store(true, SeqCst);
    }
}

pub fn is_due(thread: &Thread) -> bool {
    state().me().translator_pending.set() & !thread.signals.translator.mask != 0
}

pub(super) fn deliver_due(thread: &mut Thread) {
    loop {
        let due = state().me().translator_pending.take(!thread.signals.translator.mask);
        let Some(info) = due else { return };
        deliver(thread, &info, Trap::default());
    }
}

pub fn deliver_fault(thread: &mut Thread, info: &SigInfo, trap: Trap) {
    if thread.signals.translator.mask & info.signal().bit() != 0 {
        host::abort(format_args!("DynamoRIO crashed while it was handling a signal"));
    }
    deliver(thread, info, trap);
}

fn deliver(thread: &mut Thread, info: &SigInfo, trap: Trap) {
    whole_context(thread);
    let (signal, local) = (info.signal(), &mut thread.signals.translator);
    let action = state().translator_actions[signal.index()];
    match action.without_handler(signal) {
        Some(DefaultAction::Terminate) => exit_by_signal(signal),
        Some(_) => return,
        None => {}
    }
    // In the code cache, the stack pointer is the program's to choose.
    let may_nest = crate::translator::holds_code_at(thread.context.registers.rip);
    let delivery =
        Delivery { info, trap, action: &action, mask: local.mask, xfrm: enclave::xfrm(), may_nest };
    if signal_frame::push(&MEMORY, &mut thread.context, &mut local.stack, &delivery).is_err() {
        host::abort(format_args!(
            "DynamoRIO ran out of stack for a signal\nhelp: raise -signal_stack_size"
        ));
    }
    local.mask |= action.mask | if action.has(SA_NODEFER) { 0 } else { signal.bit() };
}

pub fn thread_ready(thread: &mut Thread, pc_address: u64) {
    thread.signals.translator.pc_address = pc_address;
    // Signals may have been waiting for this.
    set_mask(threads::current().mask());
}

pub fn is_ready(thread: &Thread) -> bool {
    thread.signals.translator.pc_address != 0
}

/// Where the program goes on after its current call, if the runtime may change that.
pub fn program_pc(thread: &Thread) -> Option<u64> {
    MEMORY.read_value(thread.signals.translator.pc_address).ok().filter(|pc| *pc != 0)
}

/// See [`gate::CHANGED_MEMORY`].
pub fn flag_address(thread: &Thread) -> u64 {
    thread.signals.translator.pc_address + 8
}

pub fn set_program_pc(thread: &Thread, pc: u64) {
    let address = thread.signals.translator.pc_address;
    MEMORY.write_value(address, &pc).expect("the word was read a moment ago");
}

/// [`gate::PROGRAM_STATE`]
pub fn take_program_state(thread: &mut Thread, context: u64, info: u64) -> Result<u64, Errno> {
    let mut frame: UserContext = MEMORY.read_value(context)?;
    let (registers, info) = (frame.registers(), MEMORY.read_value::<SigInfo>(info)?);
    let boundary = if u64::from(info.number) != gate::SUMMONS {
        let (info, trap) = faults::as_the_program_sees_it(info, frame.trap(), registers.rip);
        Boundary::Fault(info, trap)
    } else if end_summons(thread) && thread.signals.translator.detour.is_none() {
        Boundary::Clean
    } else {
        return Ok(0);
    };
    thread.signals.translator.detour = Some((registers, boundary));
    frame.set_registers(Registers { rip: DETOUR.load(Relaxed), ..registers });
    MEMORY.write_value(context, &frame)?;
    Ok(1)
}

/// Has the caller of the short gate bring the program's context back through the translator.
pub fn divert(thread: &mut Thread) {
    thread.signals.translator.detour = Some((thread.context.registers, Boundary::Clean));
}

pub fn detour_address() -> u64 {
    DETOUR.load(Relaxed)
}

/// Whether the program is on its way to the runtime through the translator.
pub fn is_expected(thread: &Thread) -> bool {
    thread.signals.translator.summoned || is_on_detour(thread)
}

pub fn is_on_detour(thread: &Thread) -> bool {
    thread.signals.translator.detour.is_some()
}

/// Whether the runtime has sent the program to this address.
pub fn is_detour_at(thread: &Thread, pc: u64) -> bool {
    is_on_detour(thread) && pc.wrapping_sub(DETOUR.load(Relaxed)) < DETOUR_CODE.len() as u64
}

/// Makes the translator drop what it is doing, and come back with a fault of the program's.
pub fn abandon_program() {
    post_to_self(Signal::SYS);
}

/// Puts back the registers that the detour changed.
pub fn end_detour(thread: &mut Thread) -> Option<Boundary> {
    let (registers, boundary) = thread.signals.translator.detour.take()?;
    thread.context.registers = registers;
    threads::current().attention.store(true, SeqCst);
    Some(boundary)
}

/// The translator's signal calls.
pub fn call(thread: &mut Thread, kind: Emulated, args: [u64; 6]) -> Result<u64, Errno> {
    let (local, registers) = (&mut thread.signals.translator, thread.context.registers);
    let old_mask = local.mask;
    let result = match kind {
        Emulated::rt_sigaction => exchange_action(MEMORY, args, |signal, new| {
            let action = &mut state().translator_actions[signal.index()];
            core::mem::replace(action, new.unwrap_or(*action))
        }),
        Emulated::rt_sigprocmask => exchange_mask(MEMORY, args, old_mask, |mask| local.mask = mask),
        Emulated::sigaltstack => exchange_stack(MEMORY, args, &mut local.stack, registers.rsp),
        Emulated::rt_sigreturn => {
            let popped =
                signal_frame::pop(&MEMORY, &mut thread.context, &mut local.stack, enclave::xfrm());
            local.mask = popped.unwrap_or_else(|_| {
                host::abort(format_args!("DynamoRIO returned through a bad signal frame"))
            });
            Ok(thread.context.registers.rax)
        }
        _ => send(Sending::decode(kind, args)),
    };
    if thread.signals.translator.mask != old_mask && is_due(thread) {
        threads::current().attention.store(true, SeqCst);
    }
    result
}

fn send(sending: Sending) -> Result<u64, Errno> {
    let signal = Signal::new(sending.number);
    if signal.is_none() && sending.number as u32 != 0 {
        return Err(Errno::EINVAL);
    }
    let info = signal.map(|signal| sending.describe(signal, MEMORY, 0)).transpose()?;
    let tid = sending.tid.unwrap_or(threads::current().tid());
    let mut state = state();
    let member = state.threads.get_mut(&tid).ok_or(Errno::ESRCH)?;
    let (target, queued) =
        (member.thread, info.is_some_and(|info| member.translator_pending.push(info)));
    drop(state);
    if queued {
        target.interrupt();
    }
    Ok(0)
}
