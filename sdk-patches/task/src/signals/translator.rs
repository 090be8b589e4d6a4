//! The translator's own signals, and how it hands the program's state to the runtime.
//!
//! While the program runs in the code cache, only the translator can say what its registers would
//! be. So the runtime sends it a fault or a stop request. The translator works the state out and
//! shows it at the gate, and the runtime redirects the program to a trampoline: a few instructions
//! that make a call, which brings every register.

use super::calls::{exchange_action, exchange_mask, exchange_stack};
use super::frame::{self, AlternateStack, Delivery, Trap, UserContext};
use super::send::Sending;
use super::{Boundary, DefaultAction, PendingSignals, SigAction, SigInfo, Signal, State};
use super::{exception, set_mask};
use crate::lifecycle::exit_by_signal;
use crate::{Image, Task, ThreadState};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::{SA_NODEFER, SI_KERNEL, SIGVTALRM};
use ratel_abi::gate;
use ratel_mm::TranslatorAddress;
use ratel_mm::map::Prot;
use ratel_platform::Guard;
use ratel_syscalls::{Emulated, Errno, ProgramMemory};
use ratel_x86::{as_bytes, context::Registers};
use serde::{Deserialize, Serialize};

/// It makes [`gate::TAKE_SIGNALS`]. A program that jumps there itself goes on to the UD2, where the
/// exit-target monitor stops it.
const TRAMPOLINE: [u8; 9] = {
    let [a, b, c, d] = (gate::TAKE_SIGNALS as u32).to_le_bytes();
    [0xb8, a, b, c, d, 0x0f, 0x05, 0x0f, 0x0b]
};

/// How far the runtime has got in stopping the program.
#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "a thread has one, and a box would slow each signal")]
enum Stop {
    #[default]
    Running,
    /// The translator has been asked, and has not answered.
    Requested,
    /// The program is on its way to the trampoline. This is the state that it left.
    Redirected(Registers, Boundary),
}

/// A thread's own part.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TranslatorSignals {
    #[serde(with = "as_bytes")]
    stack: AlternateStack,
    /// See [`gate::THREAD_READY`].
    pc_address: Option<TranslatorAddress>,
    /// Where the program's FS and GS bases are.
    pub base_addresses: [TranslatorAddress; 2],
    #[serde(skip)]
    stop: Stop,
}

impl TranslatorSignals {
    pub fn for_child(&self) -> Self {
        Self { stop: Stop::Running, ..*self }
    }
}

/// The translator knows nothing of `vfork` children.
fn state(task: Task) -> Guard<'static, State> {
    task.kernel.process.signals.lock(task.host)
}

fn image(task: Task) -> Guard<'static, Image> {
    task.kernel.process.image.lock(task.host)
}

fn mask(task: Task) -> u64 {
    task.thread.translator_mask.load(Relaxed)
}

fn action_for(task: Task, signal: Signal) -> SigAction {
    image(task).translator_actions.get(&signal.number()).copied().unwrap_or(SigAction::DEFAULT)
}

/// For a new image.
pub fn begin(task: Task) {
    state(task).me(task).translator_pending = PendingSignals::new();
    task.thread.translator_mask.store(0, Relaxed);
    let trampoline = task.translator_memory().share(&TRAMPOLINE, Prot::READ | Prot::EXEC);
    image(task).signal_trampoline = trampoline;
}

fn signal(number: u64) -> Signal {
    Signal::new(number).expect("a constant signal number")
}

fn post_to_self(task: Task, signal: Signal) {
    let info = SigInfo::sent(signal, SI_KERNEL as i32, task.kernel.process.pid(), 0);
    state(task).me(task).translator_pending.push(info);
    task.thread.host.note_work();
}

pub(super) fn profile_tick(task: Task) {
    if task.kernel.translator.is_profiling()
        && !task.thread.is_service()
        && state(task).me(task).takes_signals
    {
        post_to_self(task, signal(SIGVTALRM.into()));
    }
}

pub fn request_stop(task: Task, local: &mut ThreadState) {
    if is_ready(local) && !is_expected(local) {
        local.translator.stop = Stop::Requested;
        post_to_self(task, signal(gate::STOP_REQUEST));
    }
}

/// Says whether a request was out. If the translator still answers it, nothing will be due.
#[inline]
pub(super) fn withdraw_stop(local: &mut ThreadState) -> bool {
    let was_requested = matches!(local.translator.stop, Stop::Requested);
    if was_requested {
        local.translator.stop = Stop::Running;
    }
    was_requested
}

/// A call of the program's must not wait while the signal behind a request is undelivered.
#[inline]
pub fn recall_stop(task: Task, local: &mut ThreadState) {
    if withdraw_stop(local) {
        task.thread.host.note_work();
    }
}

pub(crate) fn is_due(task: Task) -> bool {
    state(task).me(task).translator_pending.set() & !mask(task) != 0
}

pub(super) fn deliver_due(task: Task, local: &mut ThreadState) {
    loop {
        let due = state(task).me(task).translator_pending.take(!mask(task));
        let Some(info) = due else { return };
        deliver(task, local, &info, Trap::default());
    }
}

pub fn deliver_fault(task: Task, local: &mut ThreadState, info: &SigInfo, trap: Trap) {
    if mask(task) & info.signal().bit() != 0 {
        task.host.abort(format_args!("DynamoRIO crashed while it was handling a signal"));
    }
    deliver(task, local, info, trap);
}

fn deliver(task: Task, local: &mut ThreadState, info: &SigInfo, trap: Trap) {
    task.kernel.cpu.save_whole_context(&mut local.context);
    let (signal, action) = (info.signal(), action_for(task, info.signal()));
    match action.without_handler(signal) {
        Some(DefaultAction::Terminate) => exit_by_signal(task, signal),
        Some(_) => return,
        None => {}
    }
    // In the code cache, the stack pointer is the program's to choose.
    let may_nest = task.kernel.translator.holds_code_at(local.context.registers.rip);
    let delivery = Delivery {
        info,
        trap,
        action: &action,
        mask: mask(task),
        xfrm: task.host.xfrm(),
        tiles: None,
        may_nest,
    };
    let (memory, stack) = (task.translator_memory(), &mut local.translator.stack);
    if frame::push(&memory, &mut local.context, stack, &delivery).is_err() {
        task.host.abort(format_args!(
            "DynamoRIO ran out of stack for a signal\nhelp: raise -signal_stack_size"
        ));
    }
    let blocked = action.mask | if action.has(SA_NODEFER) { 0 } else { signal.bit() };
    task.thread.translator_mask.fetch_or(blocked, Relaxed);
}

pub fn thread_ready(task: Task, local: &mut ThreadState, addresses: [u64; 3]) {
    let [pc_address, base_addresses @ ..] = addresses.map(TranslatorAddress);
    local.translator.base_addresses = base_addresses;
    local.translator.pc_address = Some(pc_address).filter(|address| address.0 != 0);
    // Signals may have been waiting for this.
    set_mask(task, task.thread.mask());
}

pub fn is_ready(local: &ThreadState) -> bool {
    local.translator.pc_address.is_some()
}

/// Where the program goes on after its current call, if the runtime may change that.
pub fn program_pc(task: Task, local: &ThreadState) -> Option<u64> {
    task.memory().load(local.translator.pc_address?).ok().filter(|pc| *pc != 0)
}

pub fn set_program_pc(task: Task, local: &ThreadState, pc: u64) {
    let address = local.translator.pc_address.expect("the program has a pc");
    task.memory().store(address, &pc).expect("the word was read a moment ago");
}

/// See [`gate::CHANGED_MEMORY`].
pub(crate) fn flag_address(local: &ThreadState) -> Option<TranslatorAddress> {
    local.translator.pc_address.map(|address| TranslatorAddress(address.0 + 8))
}

/// [`gate::PROGRAM_STATE`]
pub fn take_program_state(
    task: Task,
    local: &mut ThreadState,
    context: u64,
    info: u64,
) -> Result<u64, Errno> {
    let memory = task.translator_memory();
    let mut frame: UserContext = memory.read_value(context)?;
    let (registers, info) = (frame.registers(), memory.read_value::<SigInfo>(info)?);
    let boundary = if u64::from(info.number) != gate::STOP_REQUEST {
        let (info, trap) =
            exception::as_the_program_sees_it(task, info, frame.trap(), registers.rip);
        Boundary::Fault(info, trap)
    } else if withdraw_stop(local) {
        Boundary::Clean
    } else {
        return Ok(0);
    };
    local.translator.stop = Stop::Redirected(registers, boundary);
    frame.set_registers(Registers { rip: trampoline_address(task), ..registers });
    memory.write_value(context, &frame).map(|()| 1)
}

/// Has the caller of the short gate bring the program's context back through the translator.
pub fn divert(local: &mut ThreadState) {
    redirect(local, local.context.registers);
}

/// The program has these registers, and the translator is to send it to the trampoline.
pub(crate) fn redirect(local: &mut ThreadState, registers: Registers) {
    local.translator.stop = Stop::Redirected(registers, Boundary::Clean);
}

/// Whether the translator is to make [`gate::NEXT_INSTRUCTION`].
pub(crate) fn set_asking(task: Task, local: &ThreadState, asks: bool) {
    if let Some(address) = local.translator.pc_address {
        let _ = task.memory().store(TranslatorAddress(address.0 + 9), &asks);
    }
}

pub fn trampoline_address(task: Task) -> u64 {
    image(task).signal_trampoline.0
}

/// Whether the program is on its way to the runtime through the translator.
#[inline]
pub fn is_expected(local: &ThreadState) -> bool {
    !matches!(local.translator.stop, Stop::Running)
}

pub fn is_redirected(local: &ThreadState) -> bool {
    matches!(local.translator.stop, Stop::Redirected(..))
}

/// Whether the runtime has sent the program to this address.
pub fn is_trampoline_at(task: Task, local: &ThreadState, pc: u64) -> bool {
    is_redirected(local) && pc.wrapping_sub(trampoline_address(task)) < TRAMPOLINE.len() as u64
}

/// Makes the translator drop what it is doing, and come back with a fault of the program's.
pub fn abandon_program(task: Task) {
    post_to_self(task, Signal::SYS);
}

/// Puts back the registers that the trampoline changed.
pub fn end_redirection(task: Task, local: &mut ThreadState) -> Option<Boundary> {
    let stop = is_redirected(local).then(|| core::mem::take(&mut local.translator.stop));
    let Stop::Redirected(registers, boundary) = stop? else { return None };
    local.context.registers = registers;
    task.thread.host.note_work();
    Some(boundary)
}

/// The translator's signal calls.
pub fn call(
    task: Task,
    local: &mut ThreadState,
    kind: Emulated,
    args: [u64; 6],
) -> Result<u64, Errno> {
    let (memory, stack, old_mask) =
        (task.translator_memory(), &mut local.translator.stack, mask(task));
    let set_mask = |mask| task.thread.translator_mask.store(mask, Relaxed);
    let result = match kind {
        Emulated::rt_sigaction => exchange_action(memory, args, |signal, new| {
            let old = action_for(task, signal);
            image(task).translator_actions.extend(new.map(|new| (signal.number(), new)));
            old
        }),
        Emulated::rt_sigprocmask => exchange_mask(memory, args, old_mask, set_mask),
        Emulated::sigaltstack => {
            exchange_stack(memory, args, stack, local.context.registers.rsp, 0)
        }
        Emulated::rt_sigreturn => {
            let popped = frame::pop(&memory, &mut local.context, stack, task.host.xfrm());
            set_mask(popped.map(|(mask, _)| mask).unwrap_or_else(|_| {
                task.host.abort(format_args!("DynamoRIO returned through a bad signal frame"))
            }));
            Ok(local.context.registers.rax)
        }
        _ => send(task, Sending::decode(task, kind, args)),
    };
    if mask(task) != old_mask && is_due(task) {
        task.thread.host.note_work();
    }
    result
}

fn send(task: Task, sending: Sending) -> Result<u64, Errno> {
    let signal = Signal::new(sending.number);
    if signal.is_none() && sending.number as u32 != 0 {
        return Err(Errno::EINVAL);
    }
    let describe = |signal| sending.describe(task, signal, task.translator_memory(), 0);
    let info = signal.map(describe).transpose()?;
    let mut state = state(task);
    let member = state.threads.get_mut(&sending.tid.unwrap_or(task.thread.tid()));
    let member = member.ok_or(Errno::ESRCH)?;
    let (target, queued) =
        (member.thread, info.is_some_and(|info| member.translator_pending.push(info)));
    drop(state);
    if queued {
        target.interrupt(task);
    }
    Ok(0)
}
