//! Tells quickly which instructions the monitors need not see, and how they are laid out.
//!
//! It knows only common opcodes. Any other instruction is *special*, and takes the slow way through
//! DynamoRIO's decoder and the block event.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod forms;
#[cfg(test)]
mod tests;

use forms::{Form, Immediate};

pub const LONGEST_INSTRUCTION: usize = 15;
pub const ADDRESS_PREFIX: u8 = 0x67;
pub const FS_PREFIX: u8 = 0x64;
pub const GS_PREFIX: u8 = 0x65;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    /// Control goes on to the next instruction.
    #[default]
    Plain,
    // These four end in their displacement, which follows the opcode.
    Branch,
    /// LOOP and JRCXZ, which have no long form. A prefix can make them use ECX.
    ShortBranch,
    Jump,
    Call,
    IndirectJump,
    IndirectCall,
    /// It may end in the number of bytes that it pops besides.
    Return,
    Syscall,
    /// RDTSC and RDTSCP.
    Timestamp,
}

/// What an instruction's memory operand is relative to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
    /// Nothing that moves with the instruction. It may have no such operand.
    #[default]
    None,
    Rip,
    Fs,
    Gs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Skimmed {
    pub kind: Kind,
    pub origin: Origin,
    pub length: u8,
    /// Where the legacy prefixes end, and any REX, VEX or EVEX prefix starts.
    pub prefixes_end: u8,
    /// Where the opcode ends, and any ModRM byte starts.
    pub opcode_end: u8,
    /// It is sure not to write memory.
    pub only_reads: bool,
}

#[derive(Default)]
struct Prefixes {
    short_operand: bool,
    short_address: bool,
    lock: bool,
    repeat: bool,
    /// The last segment prefix, and whether there are different ones.
    segment: u8,
    mixes_segments: bool,
}

/// Skims the instruction at the start of `code`. `None` if it is special, or is cut off.
#[inline]
pub fn skim(code: &[u8]) -> Option<Skimmed> {
    let byte_at = |at: usize| code.get(at).copied();
    let (mut at, mut prefixes) = (0, Prefixes::default());
    while forms::is_legacy_prefix(byte_at(at)?) {
        match code[at] {
            0x66 => prefixes.short_operand = true,
            ADDRESS_PREFIX => prefixes.short_address = true,
            0xf0 => prefixes.lock = true,
            0xf2 | 0xf3 => prefixes.repeat = true,
            segment => {
                prefixes.mixes_segments |= ![0, segment].contains(&prefixes.segment);
                prefixes.segment = segment;
            }
        }
        at += 1;
    }
    let (prefixes_end, mut is_wide) = (at, false);
    if code[at] & 0xf0 == 0x40 {
        is_wide = code[at] & 8 != 0;
        at += 1;
    }
    let (form, opcode_size) = match byte_at(at)? {
        0x0f => match byte_at(at + 1)? {
            0x38 => (Form::modrm(Immediate::None), 3),
            0x3a => (Form::modrm(Immediate::Byte), 3),
            opcode => (forms::TWO_BYTES[usize::from(opcode)], 2),
        },
        0xc4 | 0xc5 | 0x62 if at != prefixes_end => return None,
        0xc5 => (forms::vector(1, byte_at(at + 2)?), 3),
        0xc4 => (forms::vector(byte_at(at + 1)? & 0x1f, byte_at(at + 3)?), 4),
        0x62 => (forms::vector(byte_at(at + 1)? & 7, byte_at(at + 4)?), 5),
        opcode => (forms::ONE_BYTE[usize::from(opcode)], 1),
    };
    at += opcode_size;
    let opcode_end = at;

    let Form::Known { kind, has_modrm, immediate, effect } =
        form.refined(|| byte_at(at), prefixes.repeat)?
    else {
        return None;
    };
    let (mut origin, mut has_memory) = (Origin::None, false);
    if has_modrm {
        let modrm = byte_at(at)?;
        let (mode, mut base) = (modrm >> 6, modrm & 7);
        (at, has_memory) = (at + 1, mode != 3);
        if (mode, base) == (0, 5) {
            origin = Origin::Rip;
        } else if has_memory && base == 4 {
            (base, at) = (byte_at(at)? & 7, at + 1);
        }
        at += match (mode, base) {
            (0, 5) | (2, _) => 4,
            (1, _) => 1,
            _ => 0,
        };
    }
    at += match immediate {
        Immediate::None => 0,
        Immediate::Byte => 1,
        Immediate::TwoBytes => 2,
        Immediate::Full if is_wide => 8,
        Immediate::Address if prefixes.short_address => 4,
        Immediate::Address => 8,
        _ if prefixes.short_operand && !is_wide => 2,
        _ => 4,
    };

    if kind != Kind::Plain {
        // Intel and AMD disagree about a short operand on a jump.
        if prefixes.short_operand && !is_wide
            || prefixes.lock
            || prefixes.short_address && has_memory
        {
            return None;
        }
    }
    if prefixes.mixes_segments || prefixes.short_address && origin == Origin::Rip {
        return None;
    }
    if matches!(prefixes.segment, FS_PREFIX | GS_PREFIX) && effect != forms::Effect::None {
        let is_simple = has_memory && origin == Origin::None && !prefixes.short_address;
        if !is_simple || kind != Kind::Plain {
            return None;
        }
        origin = if prefixes.segment == FS_PREFIX { Origin::Fs } else { Origin::Gs };
    }
    (at <= code.len().min(LONGEST_INSTRUCTION)).then_some(Skimmed {
        kind,
        origin,
        length: at as u8,
        prefixes_end: prefixes_end as u8,
        opcode_end: opcode_end as u8,
        only_reads: match effect {
            forms::Effect::None | forms::Effect::Reads => true,
            forms::Effect::WritesOperand => !has_memory,
            forms::Effect::Any => false,
        },
    })
}
