//! The gates: where the translator's own calls and the program's arrive, and are told apart.

use crate::arch::entry::save_whole_context;
use crate::{current, linux, translator};
use core::mem::replace;
use ratel_linux::calls::{self, SyscallContext};
use ratel_syscalls::Call;
use ratel_task::{ThreadState, code_changes, signals};
use ratel_x86::context::Registers;

fn call_in(registers: &Registers) -> Call {
    let args =
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9];
    // Linux reads only the low half of the number.
    Call { number: registers.rax & 0xffff_ffff, args }
}

pub extern "C" fn on_call(local: &mut ThreadState) {
    let (task, call) = (current(), call_in(&local.context.registers));
    // The program's calls come from generated code.
    if translator::holds_code_at(local.context.registers.rip) {
        let result = translator::call(task, local, &call);
        local.context.registers.rax = result.unwrap_or_else(|errno| errno.to_result() as u64);
    } else {
        save_whole_context(&mut local.context);
        calls::make(&mut SyscallContext { linux: linux(), task, local }, &call);
        code_changes::announce(task, local);
    }
    signals::handle_pending(task, local);
}

/// See [`ratel_abi::gate::short`].
pub extern "C" fn on_short_call(local: &mut ThreadState, pc: u64) {
    let (task, registers) = (current(), &mut local.context.registers);
    let (call, made) = (call_in(registers), replace(&mut registers.rip, pc));
    registers.rcx = pc;
    let back = calls::short::make(&mut SyscallContext { linux: linux(), task, local }, &call);
    local.context.registers.rip = made - back;
    signals::handle_pending(task, local);
}

/// For a new thread, and for work that came up on the way back to the program.
pub extern "C" fn on_pending_work(local: &mut ThreadState) {
    local.lease_faults.end_step(current(), &mut local.context.registers.rip);
    crate::faults::finish_interrupt(current(), local);
}
