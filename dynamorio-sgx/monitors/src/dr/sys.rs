//! The functions of DynamoRIO 11.90 on x86-64, with the exports that the patches add.
//!
//! A function is `safe` if it takes only values and the handles that DynamoRIO gave to the
//! running event. `bindgen` can tell neither that nor one handle from another, so only the constants
//! are generated.

use super::{Instruction, Opcode, Operand, Register, Thread};
use core::ffi::{c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::NonNull;

/// `instrlist_t *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct List(NonNull<c_void>);

/// `dr_mcontext_t`.
#[repr(C)]
pub struct MachineContext {
    pub size: usize,
    pub flags: u32,
    pub registers: Registers,
    pub rest: MaybeUninit<[u8; 2160]>,
}

#[derive(Default)]
#[repr(C)]
pub struct Registers {
    rdi_rsi_rbp_rsp: [u64; 4],
    pub rbx: u64,
    pub rdx: u64,
    pub rcx: u64,
    pub rax: u64,
    r8_to_r15: [u64; 8],
    rflags: u64,
    pub rip: u64,
}

/// The start of `dr_restore_state_info_t`.
#[repr(C)]
pub struct RestoreState {
    pub program: *mut MachineContext,
    pub stopped_in_cache: bool,
    pub raw: *const MachineContext,
}

unsafe extern "C" {
    pub safe fn dr_register_filter_syscall_event(event: extern "C" fn(Thread, c_int) -> bool);
    pub safe fn dr_register_pre_syscall_event(event: extern "C" fn(Thread, c_int) -> bool);
    pub safe fn dr_register_post_syscall_event(event: extern "C" fn(Thread, c_int));
    pub safe fn dr_register_bb_event(event: extern "C" fn(Thread, usize, List, bool, bool) -> u32);
    pub safe fn dr_register_restore_state_ex_event(
        event: extern "C" fn(Thread, bool, &mut RestoreState) -> bool,
    );
    pub safe fn dr_reserve_run_cache() -> Option<&'static ratel_runs::Setup>;
    pub safe fn dr_is_debug_build() -> bool;
    pub safe fn dr_register_runs(calls: &super::runs::Calls);
    pub fn dr_safe_read(from: u64, size: usize, into: *mut u8, read: Option<&mut usize>) -> bool;
    pub safe fn dr_register_thread_init_event(event: extern "C" fn(Thread));
    pub safe fn dr_register_trace_event(event: extern "C" fn(Thread, usize, List, bool) -> u32);
    pub safe fn dr_abort_with_code(status: c_int) -> !;
    pub fn dr_write_file(file: c_int, bytes: *const c_char, count: usize) -> isize;

    pub safe fn dr_get_current_drcontext() -> Thread;
    pub safe fn dr_thread_alloc(thread: Thread, size: usize) -> NonNull<c_void>;
    pub fn dr_thread_free(thread: Thread, memory: NonNull<c_void>, size: usize);
    pub safe fn dr_get_raw_tls_base(thread: Thread) -> *mut u64;
    pub safe fn dr_syscall_get_param(thread: Thread, index: c_int) -> u64;
    pub safe fn dr_syscall_get_result(thread: Thread) -> i64;
    pub safe fn dr_syscall_set_result(thread: Thread, result: i64);
    pub fn dr_get_mcontext(thread: Thread, context: &mut MachineContext) -> bool;
    pub fn dr_set_mcontext(thread: Thread, context: &mut MachineContext) -> bool;
    pub fn dr_redirect_execution(context: &mut MachineContext) -> bool;
    pub fn dr_safe_write(to: u64, size: usize, from: &u64, written: Option<&mut usize>) -> bool;
    pub safe fn dr_get_app_seg_base(thread: Thread, segment: Register) -> u64;
    pub safe fn dr_set_app_seg_base(thread: Thread, segment: Register, base: u64);
    pub safe fn dr_set_app_seg_selector(thread: Thread, segment: Register, selector: u16);

    pub safe fn instrlist_first(list: List) -> Option<Instruction>;
    pub safe fn instrlist_last(list: List) -> Option<Instruction>;
    pub safe fn instrlist_preinsert(list: List, before: Option<Instruction>, new: Instruction);
    pub safe fn instrlist_meta_preinsert(list: List, before: Option<Instruction>, new: Instruction);
    pub safe fn instrlist_remove(list: List, instruction: Instruction);
    pub fn instr_destroy(thread: Thread, instruction: Instruction);
    pub safe fn instr_get_next(instruction: Instruction) -> Option<Instruction>;
    pub safe fn instr_is_app(instruction: Instruction) -> bool;
    pub safe fn dr_save_arith_flags_to_xax(thread: Thread, list: List, before: Option<Instruction>);
    pub safe fn dr_restore_arith_flags_from_xax(
        thread: Thread,
        list: List,
        before: Option<Instruction>,
    );
    pub safe fn instr_set_src(instruction: Instruction, index: u32, operand: Operand);
    pub safe fn instr_get_opcode(instruction: Instruction) -> Opcode;
    pub safe fn instr_get_src(instruction: Instruction, index: u32) -> Operand;
    pub safe fn instr_get_dst(instruction: Instruction, index: u32) -> Operand;
    pub safe fn instr_get_app_pc(instruction: Instruction) -> *const u8;
    pub safe fn instr_set_translation(instruction: Instruction, pc: *const u8) -> Instruction;
    pub fn decode_next_pc(thread: Thread, pc: *const u8) -> *const u8;
    pub safe fn instr_get_note(instruction: Instruction) -> usize;
    pub safe fn instr_set_note(instruction: Instruction, note: usize);
    pub safe fn instr_num_srcs(instruction: Instruction) -> u32;
    pub safe fn instr_num_dsts(instruction: Instruction) -> u32;
    pub safe fn instr_is_cti(instruction: Instruction) -> bool;
    pub safe fn instr_reads_memory(instruction: Instruction) -> bool;
    pub safe fn instr_writes_memory(instruction: Instruction) -> bool;
    pub safe fn instr_is_rep_string_op(instruction: Instruction) -> bool;
    pub safe fn instr_is_syscall(instruction: Instruction) -> bool;
    pub safe fn instr_same(one: Instruction, other: Instruction) -> bool;
    pub safe fn instr_length(thread: Thread, instruction: Instruction) -> u32;
    pub safe fn instr_raw_bits_valid(instruction: Instruction) -> bool;
    pub safe fn instr_set_raw_bits_valid(instruction: Instruction, valid: bool);
    pub safe fn instr_set_operands_valid(instruction: Instruction, valid: bool);
    pub safe fn instr_get_raw_bits(instruction: Instruction) -> *mut u8;
    pub safe fn instr_allocate_raw_bits(thread: Thread, instruction: Instruction, length: u32);
    pub fn instr_encode_to_copy(_: Thread, _: Instruction, to: *mut u8, pc: u64) -> *const u8;
    pub fn decode_from_copy(_: Thread, from: *const u8, pc: u64, _: Instruction) -> *const u8;
    pub safe fn instr_create(thread: Thread) -> Instruction;
    pub safe fn instr_create_0dst_1src(_: Thread, _: Opcode, _: Operand) -> Instruction;
    pub safe fn instr_create_1dst_2src(
        _: Thread,
        _: Opcode,
        _: Operand,
        _: Operand,
        _: Operand,
    ) -> Instruction;
    pub safe fn instr_create_0dst_0src(thread: Thread, opcode: Opcode) -> Instruction;
    pub safe fn instr_create_0dst_2src(_: Thread, _: Opcode, _: Operand, _: Operand)
    -> Instruction;
    pub safe fn instr_create_1dst_1src(_: Thread, _: Opcode, _: Operand, _: Operand)
    -> Instruction;

    pub safe fn dr_raw_tls_calloc(segment: &mut Register, at: &mut u32, n: u32, align: u32)
    -> bool;
    pub safe fn dr_insert_get_seg_base(
        thread: Thread,
        list: List,
        before: Option<Instruction>,
        segment: Register,
        target: Register,
    ) -> bool;
    pub fn dr_insert_clean_call(
        thread: Thread,
        list: List,
        before: Option<Instruction>,
        callee: *const (),
        save_x87: bool,
        count: u32,
        ...
    );

    pub safe fn opnd_create_reg(register: Register) -> Operand;
    pub safe fn opnd_create_instr(target: Instruction) -> Operand;
    pub safe fn opnd_create_pc(target: u64) -> Operand;
    pub safe fn opnd_create_mem_instr(target: Instruction, displacement: i16, size: u8) -> Operand;
    pub safe fn opnd_create_immed_int(value: i64, size: u8) -> Operand;
    pub safe fn opnd_create_far_base_disp(
        segment: Register,
        base: Register,
        index: Register,
        scale: i32,
        displacement: i32,
        size: u8,
    ) -> Operand;
    pub safe fn opnd_create_far_rel_addr(segment: Register, address: u64, size: u8) -> Operand;
    pub safe fn opnd_is_rel_addr(operand: Operand) -> bool;
    pub safe fn opnd_is_memory_reference(operand: Operand) -> bool;
    pub safe fn opnd_get_index(operand: Operand) -> Register;
    pub safe fn reg_is_64bit(register: Register) -> bool;
    pub safe fn opnd_is_instr(operand: Operand) -> bool;
    pub safe fn opnd_is_pc(operand: Operand) -> bool;
    pub safe fn opnd_get_pc(operand: Operand) -> u64;
    pub safe fn opnd_is_reg(operand: Operand) -> bool;
    pub safe fn opnd_is_base_disp(operand: Operand) -> bool;
    pub safe fn opnd_get_reg(operand: Operand) -> Register;
    pub safe fn opnd_get_segment(operand: Operand) -> Register;
    pub safe fn opnd_get_addr(operand: Operand) -> u64;
    pub safe fn opnd_get_disp(operand: Operand) -> i32;
    pub safe fn opnd_set_disp(operand: &mut Operand, displacement: i32);
    pub safe fn opnd_get_size(operand: Operand) -> u8;
    pub safe fn opnd_set_size(operand: &mut Operand, size: u8);
    pub safe fn opnd_size_in_bytes(size: u8) -> u32;
    pub safe fn opnd_size_from_bytes(bytes: u32) -> u8;
    pub safe fn reg_resize_to_opsz(register: Register, size: u8) -> Register;
}
