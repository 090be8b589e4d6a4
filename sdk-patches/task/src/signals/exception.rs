//! The signal that Linux sends for each exception other than a page fault.

use super::frame::Trap;
use super::{SigInfo, Signal};
use crate::Task;
use linux_raw_sys::general::*;
use ratel_sgx_arch::{page_fault, vector};
use ratel_x86::context::Context;

pub fn signal_for(vector: u8, context: &Context) -> SigInfo {
    let (pc, state) = (context.registers.rip, &context.extended);
    let floating_point = |unmasked| SigInfo::fault(Signal::FPE, floating_point_code(unmasked), pc);
    match vector {
        vector::DE => SigInfo::fault(Signal::FPE, FPE_INTDIV, pc),
        vector::DB => SigInfo::fault(Signal::TRAP, TRAP_BRKPT, pc),
        vector::BP => SigInfo::fault(Signal::TRAP, SI_KERNEL, 0),
        vector::UD => illegal_instruction(pc),
        vector::SS => SigInfo::fault(Signal::BUS, SI_KERNEL, 0),
        vector::MF => floating_point((state.fsw & !state.fcw).into()),
        vector::AC => SigInfo::fault(Signal::BUS, BUS_ADRALN, 0),
        vector::XM => floating_point(state.mxcsr & !(state.mxcsr >> 7)),
        _ => SigInfo::fault(Signal::SEGV, SI_KERNEL, 0),
    }
}

pub fn illegal_instruction(pc: u64) -> SigInfo {
    SigInfo::fault(Signal::ILL, ILL_ILLOPN, pc)
}

/// The same signal, for an instruction that is at `pc` rather than in the code cache.
pub fn at_pc(info: SigInfo, pc: u64) -> SigInfo {
    let names_the_pc = match info.signal() {
        Signal::ILL | Signal::FPE => true,
        Signal::TRAP => info.code != SI_KERNEL as i32,
        _ => false,
    };
    if names_the_pc { SigInfo::fault(info.signal(), info.code as u32, pc) } else { info }
}

/// From the flags that x87 and SSE share: invalid, denormal, divide, overflow, underflow, inexact.
fn floating_point_code(unmasked: u32) -> u32 {
    let codes = [(0x01, FPE_FLTINV), (0x04, FPE_FLTDIV), (0x08, FPE_FLTOVF), (0x12, FPE_FLTUND)];
    codes.iter().find(|(flags, _)| unmasked & flags != 0).map_or(FPE_FLTRES, |(_, code)| *code)
}

/// Completes a fault that the translator has traced to the program's instruction at `pc`.
pub(super) fn as_the_program_sees_it(
    task: Task,
    info: SigInfo,
    trap: Trap,
    pc: u64,
) -> (SigInfo, Trap) {
    let raised_by_the_cpu = trap.vector != 0 || info.signal() == Signal::FPE;
    if raised_by_the_cpu {
        return (at_pc(info, pc), trap);
    }
    // The translator found that it could not fetch or decode the instruction.
    if info.signal() == Signal::ILL {
        return (illegal_instruction(pc), Trap { vector: vector::UD, ..Trap::default() });
    }
    let address = info.fields[0];
    let is_mapped = address < task.host.config.program.end || task.host.is_public(address);
    let is_mapped = is_mapped && task.kernel.space.lock().region(address).is_some();
    let code = if is_mapped { SEGV_ACCERR } else { SEGV_MAPERR };
    let error_code = page_fault::USER | page_fault::FETCH | u32::from(is_mapped);
    (SigInfo::fault(Signal::SEGV, code, address), Trap { vector: vector::PF, error_code, address })
}
