//! Tells quickly which instructions the monitors need not see, and how long they are.
//!
//! It knows only common opcodes. Everything else is [`Kind::Special`], and takes the slow way
//! through the block event.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

pub const LONGEST_INSTRUCTION: usize = 15;

/// The translator's patch has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Kind {
    Special,
    /// It can be copied as it is.
    Plain,
    /// The same, but for a displacement from RIP. A SIB byte could take the place of RIP.
    RipRelative,
    /// A conditional jump, which ends in its displacement.
    Branch,
    /// A direct jump, likewise.
    Jump,
    /// The translator must decode it, and may have to change it.
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Skimmed {
    pub kind: Kind,
    /// 0 for [`Kind::Special`] and [`Kind::Decode`].
    pub length: u8,
    /// Where the displacement starts, for the kinds that have one.
    pub field: u8,
}

const SPECIAL: Skimmed = Skimmed { kind: Kind::Special, length: 0, field: 0 };

/// What follows an opcode.
#[derive(Clone, Copy)]
enum Form {
    Special,
    Decode,
    Bare(Immediate),
    /// A ModRM byte, whose register field must be one of the bits in the mask.
    ModRm(u8, Immediate),
    Relative(Kind, usize),
    /// TEST has an immediate, and the rest of its group has none.
    Unary(Immediate),
    /// INC, DEC and PUSH, and the indirect calls and jumps.
    Group5,
    Transfer,
}

#[derive(Clone, Copy)]
enum Immediate {
    None,
    Byte,
    /// 2 or 4 bytes.
    Word,
    /// 2, 4 or 8 bytes.
    Full,
}

const ANY: u8 = 0xff;

const fn one_byte_form(opcode: u8) -> Form {
    use Immediate::*;
    match opcode {
        0x00..=0x3f => match opcode & 7 {
            0..=3 => Form::ModRm(ANY, None),
            4 => Form::Bare(Byte),
            5 => Form::Bare(Word),
            _ => Form::Special,
        },
        0x50..=0x5f | 0x90..=0x99 | 0x9b | 0x9e | 0x9f | 0xa4..=0xa7 | 0xaa..=0xaf => {
            Form::Bare(None)
        }
        0xc9 | 0xf5 | 0xf8 | 0xf9 | 0xfc | 0xfd => Form::Bare(None),
        0x6a | 0xa8 | 0xb0..=0xb7 => Form::Bare(Byte),
        0x68 | 0xa9 => Form::Bare(Word),
        0xb8..=0xbf => Form::Bare(Full),
        0x63 | 0x84..=0x8b | 0x8d | 0xd0..=0xd3 => Form::ModRm(ANY, None),
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => Form::ModRm(ANY, Byte),
        0x69 | 0x81 => Form::ModRm(ANY, Word),
        // The others of these groups are XOP, XABORT and XBEGIN.
        0x8f => Form::ModRm(1, None),
        0xc6 => Form::ModRm(1, Byte),
        0xc7 => Form::ModRm(1, Word),
        // FNSTENV and FNSAVE store a pc.
        0xd9 | 0xdd => Form::ModRm(!(1 << 6), None),
        0xd8 | 0xda..=0xdc | 0xde | 0xdf => Form::ModRm(ANY, None),
        0xf6 => Form::Unary(Byte),
        0xf7 => Form::Unary(Word),
        0xfe => Form::ModRm(0b11, None),
        0xff => Form::Group5,
        0x70..=0x7f => Form::Relative(Kind::Branch, 1),
        0xeb => Form::Relative(Kind::Jump, 1),
        0xe9 => Form::Relative(Kind::Jump, 4),
        0xc3 | 0xe8 => Form::Transfer,
        // EVEX and VEX.
        0x62 | 0xc4 | 0xc5 => Form::Decode,
        _ => Form::Special,
    }
}

const fn two_byte_form(opcode: u8) -> Form {
    use Immediate::*;
    match opcode {
        0x0d | 0x10..=0x18 | 0x1e | 0x1f | 0x28..=0x2f | 0x40..=0x6f | 0x74..=0x76 => {
            Form::ModRm(ANY, None)
        }
        0x7c..=0x7f | 0x90..=0x9f | 0xa3 | 0xa5 | 0xab | 0xad | 0xaf..=0xb1 | 0xb3 => {
            Form::ModRm(ANY, None)
        }
        0xb6..=0xb8 | 0xbb..=0xc1 | 0xc3 | 0xd0..=0xfe => Form::ModRm(ANY, None),
        0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6 => Form::ModRm(ANY, Byte),
        0x77 | 0xc8..=0xcf => Form::Bare(None),
        0x80..=0x8f => Form::Relative(Kind::Branch, 4),
        0x38 | 0x3a => Form::Decode,
        _ => Form::Special,
    }
}

static FORMS: [[Form; 256]; 2] = {
    let mut forms = [[Form::Special; 256]; 2];
    let mut opcode = 0;
    while opcode < 256 {
        forms[0][opcode] = one_byte_form(opcode as u8);
        forms[1][opcode] = two_byte_form(opcode as u8);
        opcode += 1;
    }
    forms
};

#[derive(Default)]
struct Prefixes {
    short_operand: bool,
    lock: bool,
    /// FS, GS or a short address.
    changes_address: bool,
    rex: u8,
}

/// Skims the instruction whose bytes `byte_at` gives. It asks for none past the instruction's end,
/// nor past `available`.
pub fn skim(available: usize, byte_at: impl Fn(usize) -> u8) -> Skimmed {
    let available = available.min(LONGEST_INSTRUCTION);
    let skimmed = try_skim(|at| (at < available).then(|| byte_at(at))).unwrap_or(SPECIAL);
    let most = match skimmed.kind {
        Kind::Decode => LONGEST_INSTRUCTION,
        _ => skimmed.length.into(),
    };
    if most <= available { skimmed } else { SPECIAL }
}

fn try_skim(byte_at: impl Fn(usize) -> Option<u8>) -> Option<Skimmed> {
    let (mut at, mut prefixes) = (0, Prefixes::default());
    let mut opcode = loop {
        match byte_at(at)? {
            0x66 => prefixes.short_operand = true,
            0xf0 => prefixes.lock = true,
            0x64 | 0x65 | 0x67 => prefixes.changes_address = true,
            0x26 | 0x2e | 0x36 | 0x3e | 0xf2 | 0xf3 => {}
            other => break other,
        }
        at += 1;
    };
    if opcode & 0xf0 == 0x40 {
        at += 1;
        (prefixes.rex, opcode) = (opcode, byte_at(at)?);
    }
    let is_escaped = opcode == 0x0f;
    if is_escaped {
        at += 1;
        opcode = byte_at(at)?;
    }
    at += 1;

    let decode = Skimmed { kind: Kind::Decode, ..SPECIAL };
    // Intel and AMD disagree about a short operand on a jump.
    let may_transfer = !prefixes.short_operand && !prefixes.lock;
    let group = || byte_at(at).map(|modrm| modrm >> 3 & 7);
    let (has_modrm, immediate) = match FORMS[usize::from(is_escaped)][usize::from(opcode)] {
        Form::Special => return None,
        Form::Decode => return Some(decode),
        Form::Transfer => return may_transfer.then_some(decode),
        Form::Relative(kind, size) => {
            let skimmed = Skimmed { kind, length: (at + size) as u8, field: at as u8 };
            return may_transfer.then_some(skimmed);
        }
        Form::Bare(immediate) => (false, immediate),
        Form::ModRm(mask, immediate) if mask >> group()? & 1 != 0 => (true, immediate),
        Form::ModRm(..) => return None,
        Form::Unary(immediate) => (true, if group()? < 2 { immediate } else { Immediate::None }),
        Form::Group5 => match group()? {
            0 | 1 | 6 => (true, Immediate::None),
            2 | 4 => return may_transfer.then_some(decode),
            _ => return None,
        },
    };
    if prefixes.changes_address {
        return Some(decode);
    }

    let (mut kind, mut field) = (Kind::Plain, 0);
    if has_modrm {
        let modrm = byte_at(at)?;
        at += 1;
        let (mode, mut base) = (modrm >> 6, modrm & 7);
        if (mode, base) == (0, 5) {
            // REX.X would give a SIB byte an index.
            if prefixes.rex & 2 != 0 {
                return Some(decode);
            }
            (kind, field) = (Kind::RipRelative, at as u8);
        } else if mode != 3 && base == 4 {
            base = byte_at(at)? & 7;
            at += 1;
        }
        at += match (mode, base) {
            (0, 5) | (2, _) => 4,
            (1, _) => 1,
            _ => 0,
        };
    }
    let is_wide = prefixes.rex & 8 != 0;
    at += match immediate {
        Immediate::None => 0,
        Immediate::Byte => 1,
        Immediate::Full if is_wide => 8,
        _ if prefixes.short_operand && !is_wide => 2,
        _ => 4,
    };
    Some(Skimmed { kind, length: at as u8, field })
}
