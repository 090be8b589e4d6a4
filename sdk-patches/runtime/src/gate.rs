//! The gate: where the translator's own calls and the program's arrive, and are told apart.

use crate::threads::Local;
use crate::{calls, signals, translator};
use ratel_syscalls::Call;

pub extern "C" fn on_call(local: &mut Local) {
    let registers = &local.context.registers;
    let args =
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9];
    // Linux reads only the low half of the number.
    let call = Call { number: registers.rax & 0xffff_ffff, args };
    // The program's calls come from generated code.
    if translator::holds_code_at(registers.rip) {
        let result = translator::call(local, &call);
        local.context.registers.rax = result.unwrap_or_else(|errno| errno.to_result() as u64);
    } else {
        calls::make(local, &call);
        translator::changes::announce(local);
    }
    signals::attend(local);
}
