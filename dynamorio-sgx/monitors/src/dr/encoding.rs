//! The bytes of an instruction, as they will be in the code cache.

use super::{Block, Edit, Instruction, Operand, Thread, sys};
use ratel_abi::isolation::{Step, seen};

const LONGEST_INSTRUCTION: usize = 15;

impl Block {
    /// Settles the instruction's bytes, and gives them. Left alone, DynamoRIO would copy them from
    /// the program's memory later, when another thread may have changed them.
    pub fn pin(self, instruction: Instruction) -> Step {
        let mut step = Step { ip: instruction.pc(), ..Step::default() };
        let mut is_relative = false;
        for operand in operands(instruction) {
            if sys::opnd_is_instr(operand) && sys::instr_is_cti(instruction) {
                // Another client's branch within the block.
                return Step::default();
            } else if sys::opnd_is_pc(operand) {
                step.ip = sys::opnd_get_pc(operand);
            } else if sys::opnd_is_base_disp(operand) && operand.segment().is_some() {
                step.seen |= seen::VIRTUAL_SEGMENT;
            }
            is_relative |= sys::opnd_is_rel_addr(operand);
        }
        if sys::instr_is_cti(instruction) || sys::instr_is_syscall(instruction) {
            step.seen |= seen::BRANCH;
        }
        // DynamoRIO builds those anew from what it has decoded, so that is what must be checked.
        if step.seen != 0 || is_relative || !keep_bytes(self.thread, instruction, &mut step) {
            encode(self.thread, instruction, &mut step);
        }
        step
    }
}

impl Edit {
    /// One round of the string instruction in `step`, as a meta instruction.
    pub fn meta_round(&self, step: &Step) {
        let mut single = Step::default();
        let bytes = step.code.iter().take(step.length.into());
        let kept = bytes.filter(|byte| !matches!(byte, 0xf2 | 0xf3));
        single.code.iter_mut().zip(kept).for_each(|(to, from)| *to = *from);
        let (new, _) = decode(self.thread, &single);
        sys::instr_set_raw_bits_valid(new, false);
        self.add_faulting(new);
    }
}

fn operands(instruction: Instruction) -> impl Iterator<Item = Operand> {
    let sources = (0..sys::instr_num_srcs(instruction)).map(move |at| instruction.source(at));
    let count = sys::instr_num_dsts(instruction);
    sources.chain((0..count).map(move |at| instruction.destination(at)))
}

/// Gives the instruction its own copy of its bytes, if they still mean the same.
fn keep_bytes(thread: Thread, instruction: Instruction, step: &mut Step) -> bool {
    if !sys::instr_raw_bits_valid(instruction) {
        return false;
    }
    let length = sys::instr_length(thread, instruction);
    if length as usize > LONGEST_INSTRUCTION {
        return false;
    }
    sys::instr_allocate_raw_bits(thread, instruction, length);
    sys::instr_set_operands_valid(instruction, true);
    let bytes = sys::instr_get_raw_bits(instruction);
    // SAFETY: DynamoRIO has just allocated and filled `length` bytes there, and `code` is longer.
    unsafe { bytes.copy_to_nonoverlapping(step.code.as_mut_ptr(), length as usize) };

    let (copy, copy_length) = decode(thread, step);
    let is_same = copy_length == length as usize && sys::instr_same(copy, instruction);
    // SAFETY: the copy is in no list.
    unsafe { sys::instr_destroy(thread, copy) };
    step.length = length as u8;
    is_same
}

/// The instruction points to the step's bytes, and has its length unless they are invalid.
fn decode(thread: Thread, step: &Step) -> (Instruction, usize) {
    let (new, start) = (sys::instr_create(thread), step.code.as_ptr());
    // SAFETY: zeros follow the bytes, and end any instruction within `code`.
    let end = unsafe { sys::decode_from_copy(thread, start, step.ip, new) };
    (new, end.addr().wrapping_sub(start.addr()))
}

fn encode(thread: Thread, instruction: Instruction, step: &mut Step) {
    sys::instr_set_raw_bits_valid(instruction, false);
    let start = step.code.as_mut_ptr();
    // SAFETY: DynamoRIO writes at most 17 bytes.
    let end = unsafe { sys::instr_encode_to_copy(thread, instruction, start, step.ip) };
    // No instruction has the greatest length, so the runtime refuses it.
    step.length = if end.is_null() { u8::MAX } else { (end.addr() - start.addr()) as u8 };
}
