//! The monitors' rules on instructions. The runtime has the rule on the targets of jumps.
#![forbid(unsafe_code)]

use crate::dr::{Block, Operand, Register, Registers, Slot, Thread, api};
use crate::{flags, gate};
use ratel_abi::config::Mode;

/// Reports WRPKRU and ENCLU at the moment they would run.
pub fn instructions(block: Block) {
    for instruction in block.instructions().filter(|it| it.is_programs()) {
        let (mode, report): (_, extern "C" fn(u64)) = match instruction.opcode() {
            api::OP_wrpkru => (Mode::of_wrpkru(flags()), report_wrpkru),
            api::OP_enclu => (Mode::of_exit_target(flags()), report_enclu),
            _ => continue,
        };
        if mode != Mode::Off {
            block.before(instruction).call_with_pc(report);
        }
        if mode == Mode::Stop {
            block.replace(instruction, |_, out| out.bare(api::OP_ud2));
        }
    }
}

extern "C" fn report_wrpkru(pc: u64) {
    gate::report_violation(c"wrpkru", c"wrpkru", pc, Mode::of_wrpkru(flags()) == Mode::Stop);
}

extern "C" fn report_enclu(pc: u64) {
    let stops = Mode::of_exit_target(flags()) == Mode::Stop;
    gate::report_violation(c"exit-target", c"enclu", pc, stops);
}

/// Keeps XRSTOR from the components in AH, of which an enclave of ours can have none. XFRM does
/// that on hardware, but the simulator runs under the real XCR0.
pub fn state_loads(block: Block) {
    if Mode::of_wrpkru(flags()) == Mode::Off {
        return;
    }
    let (rax, rcx) = (Register::RAX, Register::RCX);
    let borrowed = [(Slot::Rax, rax), (Slot::Rcx, rcx)];
    for instruction in block.instructions().filter(|it| it.is_programs()) {
        if !matches!(instruction.opcode(), api::OP_xrstor32 | api::OP_xrstor64) {
            continue;
        }
        let (before, image) = (block.before(instruction), instruction.source(0));
        for (slot, register) in borrowed {
            before.meta(api::OP_mov_st, slot.into(), register.into());
        }
        before.meta(api::OP_lea, rcx.into(), image.resized(0));
        if let Some(segment) = image.segment() {
            before.meta_load_base(rax, segment);
            before.meta(
                api::OP_lea,
                rcx.into(),
                Operand::indexed(Register::NONE, rcx, (rax, 1), 0),
            );
            before.meta(api::OP_mov_ld, rax.into(), Slot::Rax.into());
        }
        before.meta(api::OP_movzx, rax.resized(2).into(), rax.resized(1).into());
        instruction.set_source(0, image.moved_to(rcx));
        let after = block.after(instruction);
        for (slot, register) in borrowed {
            after.meta(api::OP_mov_ld, register.into(), slot.into());
        }
    }
}

/// For a thread that has stopped at `code` in the code cache.
pub fn restore_registers(thread: Thread, code: [u8; 4], registers: &mut Registers) {
    let is_xrstor_at_rcx = matches!(code, [0x0f, 0xae, 0x29, _] | [0x48, 0x0f, 0xae, 0x29]);
    if is_xrstor_at_rcx && Mode::of_wrpkru(flags()) != Mode::Off {
        (registers.rax, registers.rcx) = (Slot::Rax.get(thread), Slot::Rcx.get(thread));
    }
}
