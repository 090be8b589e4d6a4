//! Sends the program's system calls from the code cache straight to the runtime, through
//! [`ratel_abi::gate::short`].
//!
//! A call that the runtime declines jumps to its own SYSCALL. That then starts a block, and such a
//! block is left as it is, to go through DynamoRIO.
#![forbid(unsafe_code)]

use crate::dr::{Block, Edit, Instruction, Operand, Register, api};
use crate::gate;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::gate::short;

const PAGE_SIZE: u64 = 4096;
const LONGEST_INSTRUCTION: u64 = 15;

static SIGNAL_TRAMPOLINE: AtomicU64 = AtomicU64::new(0);

pub fn begin() {
    SIGNAL_TRAMPOLINE.store(gate::trampoline(), Relaxed);
}

pub fn is_trampoline(address: u64) -> bool {
    address == SIGNAL_TRAMPOLINE.load(Relaxed)
}

/// `start` is the address of the block.
pub fn block(block: Block, start: u64) {
    let Some(call) = block.last().filter(|it| it.opcode() == api::OP_syscall) else { return };
    let trampoline = SIGNAL_TRAMPOLINE.load(Relaxed);
    // DynamoRIO may decode the instruction that follows, so that must be mapped too.
    let is_near_an_edge =
        (next_pc(call) + LONGEST_INSTRUCTION) / PAGE_SIZE != call.pc() / PAGE_SIZE;
    if trampoline != 0 && start != trampoline && start != call.pc() && !is_near_an_edge {
        block.replace(call, |call, out| enter_gate(call, out, trampoline));
    }
}

fn next_pc(call: Instruction) -> u64 {
    call.pc() + call.bytes().len() as u64
}

fn enter_gate(call: Instruction, out: &Edit, trampoline: u64) {
    let [made, diverted, declined] = [(); 3].map(|()| out.label());
    let none = Register::NONE;
    // Self-modifying code goes on from here after a store.
    out.bare(api::OP_nop);
    out.meta(api::OP_mov_imm, Register::R11.into(), Operand::wide_immediate(next_pc(call)));
    out.meta(api::OP_lea, Register::RCX.into(), Operand::address_of(made));
    out.jump_through(Operand::indexed(Register::FS, none, (none, 0), short::OFFSET as i32));
    out.jump(api::OP_jmp_short, diverted);
    out.jump(api::OP_jmp_short, declined);
    for (label, target) in [(made, next_pc(call)), (diverted, trampoline), (declined, call.pc())] {
        out.add_meta(label);
        out.leave_for(target);
    }
}
