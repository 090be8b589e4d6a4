//! The gates: where the translator's own calls and the program's arrive, and are told apart.

use crate::arch::entry::whole_context;
use crate::threads::Local;
use crate::{calls, signals, translator};
use core::mem::replace;
use ratel_core::context::Registers;
use ratel_syscalls::Call;

fn call_in(registers: &Registers) -> Call {
    let args =
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9];
    // Linux reads only the low half of the number.
    Call { number: registers.rax & 0xffff_ffff, args }
}

pub extern "C" fn on_call(local: &mut Local) {
    let call = call_in(&local.context.registers);
    // The program's calls come from generated code.
    if translator::holds_code_at(local.context.registers.rip) {
        let result = translator::call(local, &call);
        local.context.registers.rax = result.unwrap_or_else(|errno| errno.to_result() as u64);
    } else {
        whole_context(local);
        calls::make(local, &call);
        translator::changes::announce(local);
    }
    signals::attend(local);
}

/// See [`ratel_abi::gate::short`].
pub extern "C" fn on_short_call(local: &mut Local, pc: u64) {
    let registers = &mut local.context.registers;
    let (call, made) = (call_in(registers), replace(&mut registers.rip, pc));
    registers.rcx = pc;
    local.context.registers.rip = made - calls::short::make(local, &call);
    signals::attend(local);
}
