//! What follows each opcode.

use crate::Kind;

#[derive(Clone, Copy)]
pub enum Form {
    Special,
    Known {
        kind: Kind,
        has_modrm: bool,
        immediate: Immediate,
        effect: Effect,
    },
    /// The ModRM byte tells which instruction it is.
    Group(Group),
}

#[derive(Clone, Copy)]
pub enum Immediate {
    None,
    Byte,
    TwoBytes,
    /// 2 or 4 bytes.
    Word,
    /// 2, 4 or 8 bytes.
    Full,
    Address,
}

/// On memory, at most.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    None,
    Reads,
    WritesOperand,
    Any,
}

#[derive(Clone, Copy)]
pub enum Group {
    /// The register field must be one of the bits in the mask.
    Only(u8, Immediate, Effect),
    /// TEST has an immediate, and the rest of its group has none.
    Unary(Immediate),
    /// INC, DEC and PUSH, and the indirect calls and jumps.
    Five,
    /// XGETBV and RDTSCP, among the system's instructions.
    Seven,
    /// CMPXCHG16B, XSAVEC, RDRAND, RDSEED and RDPID.
    Nine,
    /// The fences, flushes and saves of state, beside XRSTOR and those that reach FS and GS.
    Fifteen,
}

impl Form {
    const fn plain(has_modrm: bool, immediate: Immediate, effect: Effect) -> Self {
        Self::Known { kind: Kind::Plain, has_modrm, immediate, effect }
    }

    pub const fn modrm(immediate: Immediate) -> Self {
        Self::plain(true, immediate, Effect::WritesOperand)
    }

    const fn of(kind: Kind, has_modrm: bool, immediate: Immediate) -> Self {
        let effect = if has_modrm { Effect::Any } else { Effect::None };
        Self::Known { kind, has_modrm, immediate, effect }
    }

    /// Gives a group's member.
    #[inline]
    pub fn refined(self, modrm: impl FnOnce() -> Option<u8>, repeats: bool) -> Option<Self> {
        let Self::Group(group) = self else { return Some(self) };
        let modrm = modrm()?;
        let (number, is_register) = (modrm >> 3 & 7, modrm >= 0xc0);
        let bare = Self::modrm(Immediate::None);
        Some(match (group, number) {
            (Group::Only(mask, immediate, effect), _) if mask >> number & 1 != 0 => {
                Self::plain(true, immediate, effect)
            }
            (Group::Unary(immediate), 0 | 1) => Self::plain(true, immediate, Effect::Reads),
            (Group::Unary(_), _) | (Group::Five, 0 | 1) => bare,
            (Group::Five, 2) => Self::of(Kind::IndirectCall, true, Immediate::None),
            (Group::Five, 4) => Self::of(Kind::IndirectJump, true, Immediate::None),
            (Group::Five, 6) => Self::plain(true, Immediate::None, Effect::Any),
            (Group::Nine, 7) if is_register => bare,
            _ if repeats => Self::Special,
            (Group::Seven, _) if modrm == 0xd0 => bare,
            (Group::Seven, _) if modrm == 0xf9 => Self::of(Kind::Timestamp, true, Immediate::None),
            (Group::Nine, 1 | 4) | (Group::Fifteen, 0..=4 | 6 | 7) if !is_register => bare,
            (Group::Nine, 6) | (Group::Fifteen, 5..=7) if is_register => bare,
            _ => Self::Special,
        })
    }
}

const fn one_byte(opcode: u8) -> Form {
    use Immediate::*;
    let reads = Form::plain(true, None, Effect::Reads);
    match opcode {
        0x00..=0x3f => match opcode & 7 {
            0 | 1 if opcode < 0x38 => Form::modrm(None),
            0..=3 => reads,
            4 => Form::plain(false, Byte, Effect::None),
            5 => Form::plain(false, Word, Effect::None),
            _ => Form::Special,
        },
        0x90..=0x99 | 0x9b | 0x9e | 0x9f | 0xf5 | 0xf8 | 0xf9 | 0xfc | 0xfd => {
            Form::plain(false, None, Effect::None)
        }
        0x58..=0x5f | 0x9d | 0xc9 | 0xd7 => Form::plain(false, None, Effect::Reads),
        0x50..=0x57 | 0x9c | 0xa4..=0xa7 | 0xaa..=0xaf => Form::plain(false, None, Effect::Any),
        0x6a => Form::plain(false, Byte, Effect::Any),
        0x68 => Form::plain(false, Word, Effect::Any),
        0xa0..=0xa3 => Form::plain(false, Address, Effect::Any),
        0xa8 | 0xb0..=0xb7 => Form::plain(false, Byte, Effect::None),
        0xa9 => Form::plain(false, Word, Effect::None),
        0xb8..=0xbf => Form::plain(false, Full, Effect::None),
        0x8d => Form::plain(true, None, Effect::None),
        0x63 | 0x84 | 0x85 | 0x8a | 0x8b => reads,
        0x86..=0x89 | 0xd0..=0xd3 | 0xd8..=0xdf => Form::modrm(None),
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => Form::modrm(Byte),
        0x69 | 0x81 => Form::modrm(Word),
        // The others of these groups are XOP, XABORT and XBEGIN.
        0x8f => Form::Group(Group::Only(1, None, Effect::WritesOperand)),
        0xc6 => Form::Group(Group::Only(1, Byte, Effect::WritesOperand)),
        0xc7 => Form::Group(Group::Only(1, Word, Effect::WritesOperand)),
        0xf6 => Form::Group(Group::Unary(Byte)),
        0xf7 => Form::Group(Group::Unary(Word)),
        0xfe => Form::Group(Group::Only(0b11, None, Effect::WritesOperand)),
        0xff => Form::Group(Group::Five),
        0x70..=0x7f => Form::of(Kind::Branch, false, Byte),
        0xe0..=0xe3 => Form::of(Kind::ShortBranch, false, Byte),
        0xeb => Form::of(Kind::Jump, false, Byte),
        0xe9 => Form::of(Kind::Jump, false, Word),
        0xe8 => Form::of(Kind::Call, false, Word),
        0xc2 => Form::of(Kind::Return, false, TwoBytes),
        0xc3 => Form::of(Kind::Return, false, None),
        _ => Form::Special,
    }
}

const fn two_bytes(opcode: u8) -> Form {
    use Immediate::*;
    match opcode {
        0x1f => Form::plain(true, None, Effect::None),
        0x40..=0x4f | 0xaf | 0xb6 | 0xb7 | 0xbe | 0xbf => Form::plain(true, None, Effect::Reads),
        // MASKMOVDQU writes through RDI.
        0xf7 => Form::plain(true, None, Effect::Any),
        0x0d | 0x10..=0x18 | 0x1e | 0x28..=0x2f | 0x50..=0x6f | 0x74..=0x76 => Form::modrm(None),
        0x7c..=0x7f | 0x90..=0x9f | 0xa3 | 0xa5 | 0xab | 0xad | 0xb0 | 0xb1 | 0xb3 => {
            Form::modrm(None)
        }
        0xb8 | 0xbb..=0xbd | 0xc0 | 0xc1 | 0xc3 | 0xd0..=0xfe => Form::modrm(None),
        0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6 => Form::modrm(Byte),
        0x77 | 0xc8..=0xcf => Form::plain(false, None, Effect::None),
        0x80..=0x8f => Form::of(Kind::Branch, false, Word),
        0x05 => Form::of(Kind::Syscall, false, None),
        0x31 => Form::of(Kind::Timestamp, false, None),
        0x01 => Form::Group(Group::Seven),
        0xc7 => Form::Group(Group::Nine),
        0xae => Form::Group(Group::Fifteen),
        _ => Form::Special,
    }
}

/// VEX and EVEX. The length of each of their instructions follows from its map and opcode.
pub fn vector(map: u8, opcode: u8) -> Form {
    match (map, opcode) {
        (1, 0x77) => Form::plain(false, Immediate::None, Effect::None),
        (1, 0xf7) => Form::plain(true, Immediate::None, Effect::Any),
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3, _) => Form::modrm(Immediate::Byte),
        (1 | 2 | 5 | 6, _) => Form::modrm(Immediate::None),
        _ => Form::Special,
    }
}

macro_rules! table {
    ($entry:expr, $blank:expr) => {{
        let (mut table, mut byte) = ([$blank; 256], 0);
        while byte < 256 {
            table[byte] = $entry(byte as u8);
            byte += 1;
        }
        table
    }};
}

pub static ONE_BYTE: [Form; 256] = table!(one_byte, Form::Special);
pub static TWO_BYTES: [Form; 256] = table!(two_bytes, Form::Special);

#[inline]
pub fn is_legacy_prefix(byte: u8) -> bool {
    const fn is_one(byte: u8) -> bool {
        matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
    }
    static ALL: [bool; 256] = table!(is_one, false);
    ALL[usize::from(byte)]
}
