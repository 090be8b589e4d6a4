//! Replaces the instructions that an enclave forbids, or that would reach the real FS and GS.
//!
//! DynamoRIO builds a block again for a trace and to translate a fault, so the output depends on
//! the block's bytes alone. In each replacement, whatever can fault comes before any change to the
//! program's state.
#![forbid(unsafe_code)]

use crate::dr::{Block, Edit, Instruction, Operand, Register, api};
use crate::emulate;
use ratel_abi::config::Mode;

// What Linux's emulation stores when UMIP keeps these registers from user code.
const GDT_BASE: u64 = 0xffff_ffff_fffe_0000;
const IDT_BASE: u64 = 0xffff_ffff_ffff_0000;
const LDT_SELECTOR: u32 = 0;
const TSS_SELECTOR: u32 = 0x40;
const CR0: u32 = 0x8005_0033;

type Rule = fn(Instruction, &Edit);

pub fn block(block: Block) {
    for instruction in block.instructions().filter(|it| it.is_programs()) {
        if let Some(rule) = rule_for(instruction) {
            block.replace(instruction, rule);
        }
    }
}

fn rule_for(instruction: Instruction) -> Option<Rule> {
    let loads_segment = || instruction.destination(0).register().is_some_and(Register::is_segment);
    Some(match instruction.opcode() {
        api::OP_cpuid => |_, out| out.emulate(emulate::cpuid),
        api::OP_rdtsc | api::OP_rdtscp if crate::has_timestamp() => return None,
        api::OP_rdtsc => |_, out| out.emulate(emulate::rdtsc),
        api::OP_rdtscp => |_, out| out.emulate(emulate::rdtscp),

        api::OP_rdfsbase => |old, out| read_base(old, out, Register::FS),
        api::OP_rdgsbase => |old, out| read_base(old, out, Register::GS),
        api::OP_wrfsbase => |old, out| write_base(old, out, Register::FS),
        api::OP_wrgsbase => |old, out| write_base(old, out, Register::GS),

        api::OP_mov_seg if loads_segment() => move_to_segment,
        api::OP_pop if loads_segment() => pop_segment,
        api::OP_lss | api::OP_lfs | api::OP_lgs => load_far_pointer,

        api::OP_sgdt => |old, out| store_table_register(old, out, GDT_BASE),
        api::OP_sidt => |old, out| store_table_register(old, out, IDT_BASE),
        api::OP_sldt => |old, out| store_system_word(old, out, LDT_SELECTOR),
        api::OP_str => |old, out| store_system_word(old, out, TSS_SELECTOR),
        api::OP_smsw => |old, out| store_system_word(old, out, CR0),

        api::OP_int => interrupt,
        api::OP_int1 | api::OP_int3 => |_, out| out.breakpoint(),

        // HLT is a general-protection fault, inside an enclave as outside.
        api::OP_in
        | api::OP_ins
        | api::OP_rep_ins
        | api::OP_out
        | api::OP_outs
        | api::OP_rep_outs => protection_fault,
        api::OP_rdpmc | api::OP_sysret | api::OP_sysexit => protection_fault,

        api::OP_encls | api::OP_enclv | api::OP_getsec | api::OP_sysenter => undefined,
        api::OP_vmcall | api::OP_vmmcall | api::OP_vmfunc => undefined,
        // An abort would go to its target untranslated, so the runtime's CPUID hides RTM.
        api::OP_xbegin => undefined,
        // The runtime's CPUID hides protection keys.
        api::OP_rdpkru if Mode::of_wrpkru(crate::flags()) == Mode::Stop => undefined,

        _ => return None,
    })
}

fn protection_fault(_: Instruction, out: &Edit) {
    out.bare(api::OP_hlt);
}

fn undefined(_: Instruction, out: &Edit) {
    out.bare(api::OP_ud2);
}

fn interrupt(old: Instruction, out: &Edit) {
    match old.bytes().last() {
        Some(3) => out.breakpoint(),
        // Linux opens the overflow vector to user code: SIGSEGV, but after the instruction.
        Some(4) => out.trap(api::OP_hlt),
        Some(0x80) => out.emulate(emulate::int_0x80),
        _ => out.bare(api::OP_hlt),
    }
}

fn read_base(old: Instruction, out: &Edit, segment: Register) {
    out.load_base(register(old.destination(0)), segment);
}

fn write_base(old: Instruction, out: &Edit, segment: Register) {
    out.emulate_or_fault(old.source(0), emulate::write_base, segment);
}

fn move_to_segment(old: Instruction, out: &Edit) {
    load_selector(out, old.destination(0), old.source(0).resized(2));
}

fn pop_segment(old: Instruction, out: &Edit) {
    load_selector(out, old.destination(0), Operand::memory(Register::RSP, 0, 2));
    let popped = if operand_size(old) == 2 { 2 } else { 8 };
    out.unary(api::OP_lea, Register::RSP.into(), Operand::memory(Register::RSP, popped, 0));
}

fn load_far_pointer(old: Instruction, out: &Edit) {
    let (offset, pointer) = (old.destination(0), old.source(0));
    let size = offset.size();
    load_selector(out, old.destination(1), pointer.displaced(size.into()).resized(2));
    out.unary(api::OP_mov_ld, offset, pointer.resized(size));
}

fn load_selector(out: &Edit, segment: Operand, selector: Operand) {
    out.emulate_or_fault(selector, emulate::load_selector, register(segment));
}

fn store_table_register(old: Instruction, out: &Edit, base: u64) {
    let limit = 0;
    for (offset, size, value) in [(0, 2, limit), (2, 4, base as u32), (6, 4, (base >> 32) as u32)] {
        let field = old.destination(0).displaced(offset).resized(size);
        out.unary(api::OP_mov_st, field, Operand::immediate(value, size));
    }
}

fn store_system_word(old: Instruction, out: &Edit, value: u32) {
    // DynamoRIO decodes a register as 16 bits wide whatever the prefixes say.
    let target = old.destination(0);
    let size = if target.register().is_some() { operand_size(old).min(4) } else { 2 };
    out.unary(api::OP_mov_st, target.resized(size), Operand::immediate(value, size));
}

/// In bytes, for an instruction whose opcode starts with 0x0F.
fn operand_size(instruction: Instruction) -> u8 {
    let prefixes = instruction.bytes().split(|&byte| byte == 0x0f).next().unwrap_or_default();
    match prefixes.last() {
        Some(0x48..=0x4f) => 8,
        _ if prefixes.contains(&0x66) => 2,
        _ => 4,
    }
}

fn register(operand: Operand) -> Register {
    operand.register().expect("the opcode takes a register here")
}
