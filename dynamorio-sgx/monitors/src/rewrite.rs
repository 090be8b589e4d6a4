//! Replaces the instructions that an enclave forbids, or that would reach the real FS and GS.
//!
//! DynamoRIO builds a block again for a trace and to translate a fault, so the output depends on
//! the block's bytes alone. In each replacement, whatever can fault comes before any change to the
//! program's state.
#![forbid(unsafe_code)]

use crate::dr::{Block, Edit, Instruction, Operand, Register, op};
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
        op::CPUID => |_, out| out.emulate(emulate::cpuid),
        op::RDTSC | op::RDTSCP if crate::has_timestamp() => return None,
        op::RDTSC => |_, out| out.emulate(emulate::rdtsc),
        op::RDTSCP => |_, out| out.emulate(emulate::rdtscp),

        op::RDFSBASE => |old, out| read_base(old, out, Register::FS),
        op::RDGSBASE => |old, out| read_base(old, out, Register::GS),
        op::WRFSBASE => |old, out| write_base(old, out, Register::FS),
        op::WRGSBASE => |old, out| write_base(old, out, Register::GS),

        op::MOV_SEG if loads_segment() => move_to_segment,
        op::POP if loads_segment() => pop_segment,
        op::LSS | op::LFS | op::LGS => load_far_pointer,

        op::SGDT => |old, out| store_table_register(old, out, GDT_BASE),
        op::SIDT => |old, out| store_table_register(old, out, IDT_BASE),
        op::SLDT => |old, out| store_system_word(old, out, LDT_SELECTOR),
        op::STR => |old, out| store_system_word(old, out, TSS_SELECTOR),
        op::SMSW => |old, out| store_system_word(old, out, CR0),

        op::INT => interrupt,
        op::INT1 => |_, out| out.bare(op::INT3),

        // HLT is a general-protection fault, inside an enclave as outside.
        op::IN | op::INS | op::REP_INS | op::OUT | op::OUTS | op::REP_OUTS => protection_fault,
        op::RDPMC | op::SYSRET | op::SYSEXIT => protection_fault,

        op::ENCLS | op::ENCLV | op::GETSEC | op::SYSENTER => undefined,
        op::VMCALL | op::VMMCALL | op::VMFUNC => undefined,
        // An abort would go to its target untranslated, so the runtime's CPUID hides RTM.
        op::XBEGIN => undefined,
        // The runtime's CPUID hides protection keys.
        op::RDPKRU if Mode::of_wrpkru(crate::flags()) == Mode::Stop => undefined,

        _ => return None,
    })
}

fn protection_fault(_: Instruction, out: &Edit) {
    out.bare(op::HLT);
}

fn undefined(_: Instruction, out: &Edit) {
    out.bare(op::UD2);
}

fn interrupt(old: Instruction, out: &Edit) {
    match old.bytes().last() {
        Some(3) => out.bare(op::INT3),
        // Linux opens the overflow vector to user code: SIGSEGV, but after the instruction.
        Some(4) => out.trap(op::HLT),
        Some(0x80) => out.emulate(emulate::int_0x80),
        _ => out.bare(op::HLT),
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
    out.unary(op::LEA, Register::RSP.into(), Operand::memory(Register::RSP, popped, 0));
}

fn load_far_pointer(old: Instruction, out: &Edit) {
    let (offset, pointer) = (old.destination(0), old.source(0));
    let size = offset.size();
    load_selector(out, old.destination(1), pointer.displaced(size.into()).resized(2));
    out.unary(op::MOV_LOAD, offset, pointer.resized(size));
}

fn load_selector(out: &Edit, segment: Operand, selector: Operand) {
    out.emulate_or_fault(selector, emulate::load_selector, register(segment));
}

fn store_table_register(old: Instruction, out: &Edit, base: u64) {
    let limit = 0;
    for (offset, size, value) in [(0, 2, limit), (2, 4, base as u32), (6, 4, (base >> 32) as u32)] {
        let field = old.destination(0).displaced(offset).resized(size);
        out.unary(op::MOV_STORE, field, Operand::immediate(value, size));
    }
}

fn store_system_word(old: Instruction, out: &Edit, value: u32) {
    // DynamoRIO decodes a register as 16 bits wide whatever the prefixes say.
    let target = old.destination(0);
    let size = if target.register().is_some() { operand_size(old).min(4) } else { 2 };
    out.unary(op::MOV_STORE, target.resized(size), Operand::immediate(value, size));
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
