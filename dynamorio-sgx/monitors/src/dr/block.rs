//! Reading and editing a basic block.
//!
//! DynamoRIO knows two kinds of instruction. The program's carry the pc at which a fault is shown,
//! and have their FS, GS and RIP-relative operands adjusted. Meta instructions are emitted as is.

use super::{Opcode, Operand, Register, Slot, Thread, api, sys};
use core::ffi::c_void;
use core::ptr::NonNull;
use core::{iter, slice};

/// `instr_t *`, valid during the block event until it is replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Instruction(NonNull<c_void>);

/// A mark that an instruction keeps when its block becomes part of a trace. The values lie outside
/// those that DynamoRIO and its extensions hand out.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Note {
    /// It is part of a check, which a trace can do better.
    Check = 0x5241_5445_4c00,
    /// Its checks stay as they are.
    Guarded,
    /// It starts a trace, and jumps over code that seldom runs. A patch moves that to the end.
    Detours,
}

impl Instruction {
    pub fn has(self, note: Note) -> bool {
        sys::instr_get_note(self) == note as usize
    }

    pub fn mark(self, note: Note) {
        sys::instr_set_note(self, note as usize);
    }

    pub fn opcode(self) -> Opcode {
        sys::instr_get_opcode(self)
    }

    /// As opposed to a meta instruction.
    pub fn is_programs(self) -> bool {
        sys::instr_is_app(self)
    }

    pub fn is_branch(self) -> bool {
        sys::instr_is_cti(self)
    }

    pub fn pc(self) -> u64 {
        sys::instr_get_app_pc(self) as u64
    }

    pub fn set_source(self, index: u32, operand: Operand) {
        sys::instr_set_src(self, index, operand);
    }

    pub fn source(self, index: u32) -> Operand {
        sys::instr_get_src(self, index)
    }

    pub fn destination(self, index: u32) -> Operand {
        sys::instr_get_dst(self, index)
    }

    /// The memory that it reads, or else that it writes.
    pub fn memory(self, is_written: bool) -> impl Iterator<Item = Operand> {
        let count = match is_written {
            true if sys::instr_writes_memory(self) => sys::instr_num_dsts(self),
            false if sys::instr_reads_memory(self) => sys::instr_num_srcs(self),
            _ => 0,
        };
        let operand = move |at| if is_written { self.destination(at) } else { self.source(at) };
        (0..count).map(operand).filter(|it| sys::opnd_is_memory_reference(*it))
    }

    /// Than its operands in memory.
    pub fn may_reach_further(self) -> bool {
        let on_bits = [api::OP_bt, api::OP_btc, api::OP_btr, api::OP_bts];
        sys::instr_is_rep_string_op(self) || on_bits.contains(&self.opcode())
    }

    pub fn bytes(&self) -> &[u8] {
        let start = sys::instr_get_app_pc(*self);
        // SAFETY: DynamoRIO has just decoded this instruction from `start`, so it is readable.
        unsafe {
            let end = sys::decode_next_pc(Thread::current(), start);
            slice::from_raw_parts(start, end.addr() - start.addr())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Block {
    pub(super) thread: Thread,
    list: sys::List,
}

impl Block {
    pub(super) fn new(thread: Thread, list: sys::List) -> Self {
        Self { thread, list }
    }

    /// Looks one ahead, so the instruction just returned may be replaced.
    pub fn instructions(self) -> impl Iterator<Item = Instruction> {
        iter::successors(sys::instrlist_first(self.list), |&current| sys::instr_get_next(current))
    }

    pub fn last(self) -> Option<Instruction> {
        sys::instrlist_last(self.list)
    }

    pub fn before(self, old: Instruction) -> Edit {
        Edit { thread: self.thread, list: self.list, old, next: Some(old), note: None }
    }

    pub fn after(self, old: Instruction) -> Edit {
        Edit { next: sys::instr_get_next(old), ..self.before(old) }
    }

    /// `build` must add one of the program's instructions at least, since DynamoRIO derives the
    /// block's fall-through from the last one's pc.
    pub fn replace(self, old: Instruction, build: impl FnOnce(Instruction, &Edit)) {
        build(old, &self.before(old));
        self.remove(old);
    }

    pub fn remove(self, old: Instruction) {
        sys::instrlist_remove(self.list, old);
        // SAFETY: `old` is in no list now, and `instructions` has moved past it.
        unsafe { sys::instr_destroy(self.thread, old) };
    }
}

/// Adds instructions beside an old one. Those that are the program's get its pc.
#[derive(Clone, Copy)]
pub struct Edit {
    pub(super) thread: Thread,
    list: sys::List,
    old: Instruction,
    /// What they precede, unless they end the block.
    next: Option<Instruction>,
    note: Option<Note>,
}

impl Edit {
    /// Marks each meta instruction that it adds.
    pub fn marking(self, note: Note) -> Self {
        Self { note: Some(note), ..self }
    }

    /// The same for another place.
    pub fn moved_before(self, next: Instruction) -> Self {
        Self { next: Some(next), ..self }
    }

    /// A target for jumps, which [`Self::add_meta`] must put in place.
    pub fn label(&self) -> Instruction {
        sys::instr_create_0dst_0src(self.thread, api::OP_LABEL)
    }

    pub fn jump(&self, opcode: Opcode, target: Instruction) {
        let target = sys::opnd_create_instr(target);
        self.add_meta(match opcode {
            api::OP_jecxz => {
                sys::instr_create_0dst_2src(self.thread, opcode, target, Register::RCX.into())
            }
            _ => sys::instr_create_0dst_1src(self.thread, opcode, target),
        });
    }

    pub fn jump_through(&self, word: Operand) {
        self.add_meta(sys::instr_create_0dst_1src(self.thread, api::OP_jmp_ind, word.resized(8)));
    }

    /// An exit from the block. A thread that is stopped at it is shown at `pc` already.
    pub fn leave_for(&self, pc: u64) {
        let jump = sys::instr_create_0dst_1src(self.thread, api::OP_jmp, sys::opnd_create_pc(pc));
        sys::instrlist_preinsert(self.list, self.next, sys::instr_set_translation(jump, pc as _));
    }

    pub fn save_flags_in_rax(&self) {
        sys::dr_save_arith_flags_to_xax(self.thread, self.list, self.next);
    }

    pub fn restore_flags_from_rax(&self) {
        sys::dr_restore_arith_flags_from_xax(self.thread, self.list, self.next);
    }

    pub fn meta_compare(&self, opcode: Opcode, one: Operand, other: Operand) {
        self.add_meta(sys::instr_create_0dst_2src(self.thread, opcode, one, other));
    }

    pub fn meta_binary(&self, opcode: Opcode, destination: Operand, one: Operand, other: Operand) {
        self.add_meta(sys::instr_create_1dst_2src(self.thread, opcode, destination, one, other));
    }

    /// A UD1, which the program sees at the old instruction's pc.
    pub fn meta_trap(&self, register: Register, memory: Operand) {
        let (register, memory) = (register.resized(4).into(), memory.resized(4));
        self.add_faulting(sys::instr_create_0dst_2src(self.thread, api::OP_ud1, register, memory));
    }

    pub(super) fn add_faulting(&self, new: Instruction) {
        self.add_meta(sys::instr_set_translation(new, sys::instr_get_app_pc(self.old)));
    }

    pub fn bare(&self, opcode: Opcode) {
        self.add(sys::instr_create_0dst_0src(self.thread, opcode));
    }

    pub fn unary(&self, opcode: Opcode, destination: Operand, source: Operand) {
        self.add(sys::instr_create_1dst_1src(self.thread, opcode, destination, source));
    }

    /// A faulting instruction, which the program sees at the pc that follows the old one.
    pub fn trap(&self, opcode: Opcode) {
        self.bare(api::OP_nop);
        self.at_next_pc(opcode);
    }

    /// INT3 stops at what follows it, which could otherwise be a check that has no pc.
    pub fn breakpoint(&self) {
        self.bare(api::OP_int3);
        self.at_next_pc(api::OP_nop);
    }

    fn at_next_pc(&self, opcode: Opcode) {
        let new = sys::instr_create_0dst_0src(self.thread, opcode);
        self.add_meta(sys::instr_set_translation(new, self.old.bytes().as_ptr_range().end));
    }

    pub fn load_base(&self, target: Register, segment: Register) {
        self.bare(api::OP_nop);
        let whole = target.resized(8);
        self.meta_load_base(whole, segment);
        if target != whole {
            self.meta(api::OP_mov_ld, target.into(), target.into());
        }
    }

    pub fn meta_load_base(&self, target: Register, segment: Register) {
        // DynamoRIO adds it unmarked, so it goes between two labels.
        let (start, end) = (self.label(), self.label());
        self.add_meta(start);
        self.add_meta(end);
        assert!(sys::dr_insert_get_seg_base(self.thread, self.list, Some(end), segment, target));
        let added = iter::successors(Some(start), |&current| sys::instr_get_next(current));
        if let Some(note) = self.note {
            added.take_while(|it| *it != end).for_each(|it| it.mark(note));
        }
    }

    /// Calls `callee` with the old instruction's pc.
    pub fn call_with_pc(&self, callee: extern "C" fn(u64)) {
        let Self { thread, list, old, next, .. } = *self;
        let pc = Operand::wide_immediate(old.pc());
        // SAFETY: the callee takes one word, and one operand follows the count.
        unsafe { sys::dr_insert_clean_call(thread, list, next, callee as _, false, 1, pc) };
    }

    pub fn emulate(&self, callee: extern "C" fn()) {
        // Before the call: a thread that is stopped here will run the old instruction again.
        self.bare(api::OP_nop);
        // SAFETY: the callee takes no argument, and none is passed.
        unsafe {
            sys::dr_insert_clean_call(self.thread, self.list, self.next, callee as _, false, 0)
        }
    }

    /// Lends RCX, loaded from `value`, to `callee`. Unless that leaves 0 there, the program gets a
    /// general-protection fault.
    pub fn emulate_or_fault(
        &self,
        value: Operand,
        callee: extern "C" fn(Register),
        segment: Register,
    ) {
        let Self { thread, list, next, .. } = *self;
        let rcx = Operand::from(Register::RCX);
        let slot = Slot::Rcx.into();
        let accepted = self.label();

        self.meta(api::OP_mov_st, slot, rcx);
        self.unary(api::OP_mov_ld, rcx.resized(value.size()), value);
        let argument = Operand::immediate(segment.0.into(), 4);
        // SAFETY: the callee takes one register's number, and one operand follows the count.
        unsafe { sys::dr_insert_clean_call(thread, list, next, callee as _, false, 1, argument) };
        self.jump(api::OP_jecxz, accepted);
        self.meta(api::OP_mov_ld, rcx, slot);
        self.bare(api::OP_hlt);
        self.add_meta(accepted);
        self.meta(api::OP_mov_ld, rcx, slot);
    }

    fn add(&self, new: Instruction) {
        let pc = sys::instr_get_app_pc(self.old);
        sys::instrlist_preinsert(self.list, self.next, sys::instr_set_translation(new, pc));
    }

    pub fn add_meta(&self, new: Instruction) {
        if let Some(note) = self.note {
            new.mark(note);
        }
        sys::instrlist_meta_preinsert(self.list, self.next, new);
    }

    pub fn meta(&self, opcode: Opcode, destination: Operand, source: Operand) {
        self.add_meta(sys::instr_create_1dst_1src(self.thread, opcode, destination, source));
    }
}
