//! Works out which memory an instruction reads and writes, for a debugger's watchpoints.

use crate::context::{DIRECTION_FLAG, Registers};
use crate::fault::{operand_size, value_of};
use alloc::vec::Vec;
use core::ops::Range;
use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Mnemonic::*, OpAccess};
use iced_x86::{OpKind, Register, UsedMemory};

/// The number and the size of each of XSAVE's components that follow its header.
const COMPONENTS: [(u32, u64); 7] =
    [(2, 256), (5, 64), (6, 512), (7, 1024), (9, 8), (17, 64), (18, 8192)];
/// Intel's standard format leaves this much room for MPX, after the AVX registers.
const MPX_GAP: u64 = 256;

/// Each range comes with whether it is read, and whether it is written. `bases` are those of FS and
/// GS, and a repeated instruction goes on until RCX is `last_rcx`.
pub fn of(
    code: &[u8],
    registers: &Registers,
    [fs_base, gs_base]: [u64; 2],
    last_rcx: u64,
    xfrm: u64,
) -> Vec<(Range<u64>, [bool; 2])> {
    let instruction = Decoder::with_ip(64, code, registers.rip, DecoderOptions::NONE).decode();
    let has_prefix = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    let repeats = instruction.is_string_instruction() && has_prefix;
    let count = if repeats { registers.rcx.saturating_sub(last_rcx) } else { 1 };
    let value = |register, index, size| match register {
        Register::FS => Some(fs_base),
        _ => value_of(registers, gs_base)(register, index, size),
    };
    let saved = registers.rax & xfrm;
    let components = COMPONENTS.iter().map(|(number, size)| (saved >> number & 1) * size).sum();
    let beyond_header = match instruction.mnemonic() {
        Xsave | Xsave64 | Xsaveopt | Xsaveopt64 if saved > 0b111 => components + MPX_GAP,
        Xsave | Xsave64 | Xsaveopt | Xsaveopt64 | Xsavec | Xsavec64 | Xrstor | Xrstor64 => {
            components
        }
        _ => 0,
    };
    let access = |operand: &UsedMemory| {
        let kinds = match operand.access() {
            OpAccess::None | OpAccess::NoMemAccess => return None,
            OpAccess::Read | OpAccess::CondRead => [true, false],
            OpAccess::Write | OpAccess::CondWrite => [false, true],
            _ => [true, true],
        };
        // A scatter can write anywhere. A debugger passes over a write that has changed nothing.
        let Some(mut first) = operand.virtual_address(0, value) else {
            return Some((0..u64::MAX, [false, kinds[1]]));
        };
        let element = operand_size(&instruction, operand) + beyond_header;
        // A bit's number in a register is signed, and reaches beyond the operand.
        if matches!(instruction.mnemonic(), Bt | Btc | Btr | Bts)
            && instruction.op1_kind() == OpKind::Register
        {
            let unused_bits = 64 - 8 * element;
            let bit = (value(instruction.op1_register(), 0, 0)? << unused_bits) as i64;
            first = first.wrapping_add((bit >> unused_bits >> 3) as u64 & !(element - 1));
        }
        let size = element.saturating_mul(count);
        let goes_down = count > 1 && registers.rflags & DIRECTION_FLAG != 0;
        let start = if goes_down { first.saturating_sub(size - element) } else { first };
        Some((start..start.saturating_add(size), kinds))
    };
    let mut factory = InstructionInfoFactory::new();
    factory.info(&instruction).used_memory().iter().filter_map(access).collect()
}
