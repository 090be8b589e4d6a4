//! Works out from an instruction how it can fault, for faults that the SSA does not record: page
//! faults and #GP on SGX1, and #SS everywhere. The host's word only says when to look.

use crate::Access;
use crate::context::Registers;
use alloc::vec::Vec;
use core::ops::Range;
use iced_x86::{
    Decoder, DecoderOptions, EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register, UsedMemory,
};
use ratel_abi::isolation::trap;
use zerocopy::transmute;

/// The size of XSAVE's legacy area and header, which every form of it touches.
const XSAVE_MINIMUM: u64 = 576;

#[derive(Debug, PartialEq, Eq)]
pub enum Diagnosis {
    GeneralProtection,
    StackFault,
    /// It faults if the map forbids one of these.
    Touches(Vec<(Range<u64>, Access)>),
    /// A mask says which parts of this it touches.
    MayTouch(Range<u64>, Access),
}

/// Of the instruction that `code` starts with, unless its operand is relative to its address.
pub fn movable_length(code: &[u8]) -> Option<usize> {
    let instruction = Decoder::new(64, code, DecoderOptions::NONE).decode();
    (!instruction.is_ip_rel_memory_operand()).then(|| instruction.len())
}

/// `code` starts at the saved pc.
pub fn diagnose(code: &[u8], registers: &Registers, gs_base: u64) -> Diagnosis {
    let instruction = Decoder::with_ip(64, code, registers.rip, DecoderOptions::NONE).decode();
    if instruction.is_privileged() {
        return Diagnosis::GeneralProtection;
    }
    let mut touches = Vec::new();
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    if instruction.is_string_instruction() && repeats && registers.rcx == 0 {
        return Diagnosis::Touches(touches);
    }
    for operand in InstructionInfoFactory::new().info(&instruction).used_memory() {
        let access = match operand.access() {
            OpAccess::Read | OpAccess::CondRead => Access::Read,
            OpAccess::None | OpAccess::NoMemAccess => continue,
            _ => Access::Write,
        };
        let Some(start) = operand.virtual_address(0, value_of(registers, gs_base)) else {
            continue;
        };
        let end = start.wrapping_add(operand_size(&instruction, operand));
        if is_masked(&instruction) {
            return Diagnosis::MayTouch(start..end.max(start.saturating_add(1)), access);
        } else if !is_canonical(start) || !is_canonical(end.wrapping_sub(1)) {
            let on_stack = operand.segment() == Register::SS;
            return if on_stack { Diagnosis::StackFault } else { Diagnosis::GeneralProtection };
        }
        if start % alignment(&instruction, end.wrapping_sub(start)) != 0 {
            return Diagnosis::GeneralProtection;
        }
        touches.push((start..end.max(start.saturating_add(1)), access));
    }
    // A copy reads before it writes.
    touches.sort_by_key(|(_, access)| *access == Access::Write);
    Diagnosis::Touches(touches)
}

/// If `code` is the trap of a failed check, the fault that the program's access would have been.
/// See [`ratel_abi::isolation::trap`].
pub fn failed_check(
    code: &[u8],
    registers: &Registers,
    gs_base: u64,
    load: impl FnOnce(u64) -> Option<u64>,
) -> Option<Diagnosis> {
    let instruction = Decoder::with_ip(64, code, registers.rip, DecoderOptions::NONE).decode();
    if instruction.mnemonic() != Mnemonic::Ud1 || instruction.op1_kind() != OpKind::Memory {
        return None;
    }
    let has = |bit| instruction.op0_register().number() as u8 & bit != 0;
    let operand = instruction.virtual_address(1, 0, value_of(registers, gs_base))?;
    let address = if has(trap::INDIRECT) { load(operand)? } else { operand };
    let access = if has(trap::WRITES) { Access::Write } else { Access::Read };
    Some(match instruction.memory_segment() {
        _ if is_canonical(address) => {
            Diagnosis::Touches(Vec::from([(address..address.saturating_add(1), access)]))
        }
        Register::SS => Diagnosis::StackFault,
        _ => Diagnosis::GeneralProtection,
    })
}

pub(crate) fn value_of(
    registers: &Registers,
    gs_base: u64,
) -> impl Fn(Register, usize, usize) -> Option<u64> {
    let values: [u64; 18] = transmute!(*registers);
    move |register, _, _| match register {
        Register::GS => Some(gs_base),
        Register::FS => None,
        _ if register.is_segment_register() => Some(0),
        _ if register.is_gpr() => {
            let unused_bits = 64 - 8 * register.size();
            Some(values[register.full_register().number()] << unused_bits >> unused_bits)
        }
        _ => None,
    }
}

fn is_masked(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    instruction.op_mask() != Register::None
        || matches!(instruction.mnemonic(), Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq)
}

fn is_canonical(address: u64) -> bool {
    (address as i64) << 16 >> 16 == address as i64
}

pub(crate) fn operand_size(instruction: &Instruction, operand: &UsedMemory) -> u64 {
    // A repeated string operation has no size of its own, and faults on its next element.
    let sizes = [operand.memory_size().size(), instruction.memory_size().size()];
    sizes.into_iter().find(|size| *size != 0).map_or(XSAVE_MINIMUM, |size| size as u64)
}

/// The alignment without which an operand of this size gives #GP.
fn alignment(instruction: &Instruction, size: u64) -> u64 {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 | Xrstor | Xrstor64 => 64,
        Fxsave | Fxsave64 | Fxrstor | Fxrstor64 => 16,
        Vmovaps | Vmovapd | Vmovdqa | Vmovdqa32 | Vmovdqa64 => size,
        Vmovntps | Vmovntpd | Vmovntdq | Vmovntdqa => size,
        Movups | Movupd | Movdqu | Lddqu | Maskmovdqu => 1,
        Pcmpestri | Pcmpestri64 | Pcmpestrm | Pcmpestrm64 | Pcmpistri | Pcmpistrm => 1,
        _ if size == 16 && instruction.encoding() == EncodingKind::Legacy => 16,
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_rax(code: &[u8], rax: u64) -> Diagnosis {
        let registers =
            Registers { rax, rcx: rax, rsp: 0x8000, rsi: 0x10, rdi: 0x20, ..Default::default() };
        diagnose(code, &registers, 0x5000)
    }

    fn touches(list: &[(Range<u64>, Access)]) -> Diagnosis {
        Diagnosis::Touches(list.to_vec())
    }

    #[test]
    fn explicit_and_implicit_operands_are_found() {
        let (read, write) = (Access::Read, Access::Write);
        assert_eq!(with_rax(b"\x48\x89\x58\x08", 0x100), touches(&[(0x108..0x110, write)]));
        assert_eq!(with_rax(b"\x65\x8b\x18", 4), touches(&[(0x5004..0x5008, read)]));
        assert_eq!(with_rax(b"\x50", 0), touches(&[(0x7ff8..0x8000, write)]));
        assert_eq!(with_rax(b"\xf3\xa4", 1), touches(&[(0x10..0x11, read), (0x20..0x21, write)]));
    }

    #[test]
    fn an_instruction_without_memory_cannot_fault() {
        assert_eq!(with_rax(b"\x48\x8d\x18", 0), touches(&[]));
        assert_eq!(with_rax(b"\xf3\xa4", 0), touches(&[]));
    }

    #[test]
    fn protection_faults_follow_from_the_instruction() {
        assert_eq!(with_rax(b"\xf4", 0), Diagnosis::GeneralProtection);
        assert_eq!(with_rax(b"\x8b\x18", 1 << 60), Diagnosis::GeneralProtection);
        assert_eq!(with_rax(b"\x0f\x28\x00", 8), Diagnosis::GeneralProtection);
        assert_eq!(with_rax(b"\x0f\x10\x00", 8), touches(&[(8..24, Access::Read)]));
        assert_eq!(with_rax(b"\x8b\x1c\x04", 1 << 60), Diagnosis::StackFault);
    }
}
