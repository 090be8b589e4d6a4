//! Counts the program's instructions for its receipts.
//!
//! Each stretch up to a branch adds its length to a word of the TCS, in one instruction, since the
//! thread may be moved to another TCS at any point. A SYSCALL is left out: the host could make it
//! start over.
#![forbid(unsafe_code)]

use crate::dr::{Block, Instruction, Opcode, Operand, Register, Slot, api};
use ratel_abi::gate::INSTRUCTIONS_OFFSET;

/// These set all the arithmetic flags, and read none.
const SETTERS: [Opcode; 7] =
    [api::OP_add, api::OP_or, api::OP_and, api::OP_sub, api::OP_xor, api::OP_cmp, api::OP_test];

pub fn block(block: Block) {
    let (mut first, mut setter, mut length) = (None, None, 0);
    let last = block.instructions().filter(|it| it.is_programs()).last();
    for instruction in block.instructions().filter(|it| it.is_programs()) {
        let opcode = instruction.opcode();
        first = first.or(Some(instruction));
        setter = setter.or(SETTERS.contains(&opcode).then_some(instruction));
        length += u32::from(opcode != api::OP_syscall && opcode != api::OP_LABEL);
        if instruction.is_branch() || Some(instruction) == last {
            if let Some(first) = first.take().filter(|_| length > 0) {
                add(block, setter.unwrap_or(first), length, setter.is_none());
            }
            (setter, length) = (None, 0);
        }
    }
}

fn add(block: Block, before: Instruction, length: u32, keeps_flags: bool) {
    let (out, none, rax) = (block.before(before), Register::NONE, Register::RAX.into());
    let counter =
        Operand::indexed(Register::FS, none, (none, 0), INSTRUCTIONS_OFFSET as i32).resized(8);
    if keeps_flags {
        out.meta(api::OP_mov_st, Slot::Rax.into(), rax);
        out.save_flags_in_rax();
    }
    out.meta_binary(api::OP_add, counter, Operand::immediate(length, 4), counter);
    if keeps_flags {
        out.restore_flags_from_rax();
        out.meta(api::OP_mov_ld, rax, Slot::Rax.into());
    }
}
