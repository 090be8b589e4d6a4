//! Counts the program's instructions for its receipts.
//!
//! Each stretch up to a branch adds its length to a word of the TCS, in one instruction, since the
//! thread may be moved to another TCS at any point. A SYSCALL is left out: the host could make it
//! start over.
#![forbid(unsafe_code)]

use crate::dr::{Block, Instruction, Operand, Register, Slot, op};
use ratel_abi::gate::INSTRUCTIONS_OFFSET;

/// These set all the arithmetic flags, and read none.
const SETTERS: [i32; 7] = [op::ADD, op::OR, op::AND, op::SUB, op::XOR, op::CMP, op::TEST];

pub fn block(block: Block) {
    let (mut first, mut setter, mut length) = (None, None, 0);
    let last = block.instructions().filter(|it| it.is_programs()).last();
    for instruction in block.instructions().filter(|it| it.is_programs()) {
        let opcode = instruction.opcode();
        first = first.or(Some(instruction));
        setter = setter.or(SETTERS.contains(&opcode).then_some(instruction));
        length += u32::from(opcode != op::SYSCALL && opcode != op::LABEL);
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
        out.meta(op::MOV_STORE, Slot::Rax.into(), rax);
        out.save_flags_in_rax();
    }
    out.meta_binary(op::ADD, counter, Operand::immediate(length, 4), counter);
    if keeps_flags {
        out.restore_flags_from_rax();
        out.meta(op::MOV_LOAD, rax, Slot::Rax.into());
    }
}
