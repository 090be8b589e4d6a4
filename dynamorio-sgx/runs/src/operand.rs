//! Rewrites a memory operand that is relative to RIP, FS or GS.

use crate::arena::Arena;
use crate::code::{distance, fits_32_bits, slot};
use crate::steps;
use ratel_skim::{FS_PREFIX, GS_PREFIX, LONGEST_INSTRUCTION, Origin, Skimmed};

const RSP: u8 = 4;
/// RSI, RDI and RBP. No instruction with a memory operand uses one of these without naming it.
const SPARES: [u8; 3] = [6, 7, 5];

/// An instruction with a memory operand, which can be changed.
struct Parts {
    bytes: [u8; 16],
    skimmed: Skimmed,
    /// The byte with the X and B bits, the first of the two, and whether they are inverted.
    extension: Option<(usize, u8, bool)>,
    /// The register that a VEX or EVEX prefix names.
    third_register: Option<u8>,
}

impl Parts {
    fn new(skimmed: &Skimmed, source: &[u8]) -> Self {
        let (mut bytes, at) = ([0; 16], usize::from(skimmed.prefixes_end));
        let length = usize::from(skimmed.length);
        bytes[..length].copy_from_slice(&source[..length]);
        let named = |at: usize| Some(!bytes[at] >> 3 & 0xf);
        let (extension, third_register) = match bytes[at] {
            0x40..=0x4f => (Some((at, 0, false)), None),
            0xc5 => (None, named(at + 1)),
            0xc4 | 0x62 => (Some((at + 1, 5, true)), named(at + 2)),
            _ => (None, None),
        };
        Self { bytes, skimmed: *skimmed, extension, third_register }
    }

    /// Bit 0 is B, and bit 1 is X.
    fn extends(&self, bit: u8) -> bool {
        self.extension.is_some_and(|(at, first, is_inverted)| {
            (self.bytes[at] >> (first + bit) & 1 != 0) != is_inverted
        })
    }

    fn clear_extension(&mut self, bit: u8) {
        if let Some((at, first, _)) = self.extension.filter(|_| self.extends(bit)) {
            self.bytes[at] ^= 1 << (first + bit);
        }
    }

    fn modrm(&self) -> u8 {
        self.bytes[usize::from(self.skimmed.opcode_end)]
    }

    fn sib(&self) -> Option<u8> {
        (self.modrm() & 7 == 4).then(|| self.bytes[usize::from(self.skimmed.opcode_end) + 1])
    }

    fn base(&self) -> Option<u8> {
        let low = self.sib().unwrap_or(self.modrm()) & 7;
        ((self.modrm() >> 6, low) != (0, 5)).then(|| low | u8::from(self.extends(0)) << 3)
    }

    /// What follows the ModRM and SIB bytes.
    fn rest(&self) -> &[u8] {
        let start = usize::from(self.skimmed.opcode_end) + 1 + usize::from(self.sib().is_some());
        &self.bytes[start..self.skimmed.length.into()]
    }

    fn spare(&self) -> Option<u8> {
        let index = self.sib().map(|sib| sib >> 3 & 7);
        let named = [Some(self.modrm() >> 3 & 7), self.third_register, index, self.base()];
        SPARES.into_iter().find(|register| !named.contains(&Some(*register)))
    }

    /// Up to its ModRM byte, with this mode and this last field.
    fn put_start(&self, code: &mut Arena<u8>, mode: u8, last_field: u8) {
        let (prefixes, opcode) =
            self.bytes[..self.skimmed.opcode_end.into()].split_at(self.skimmed.prefixes_end.into());
        for prefix in prefixes.iter().filter(|it| ![FS_PREFIX, GS_PREFIX].contains(it)) {
            code.push(*prefix);
        }
        code.extend(opcode);
        code.push(mode << 6 | self.modrm() & 0x38 | last_field);
    }
}

/// Whether [`put_moved`] can take the instruction, wherever it is to go.
pub fn can_move(skimmed: &Skimmed, source: &[u8]) -> bool {
    if skimmed.origin == Origin::Rip {
        return true;
    }
    // POP would add to RSP first.
    let parts = Parts::new(skimmed, source);
    parts.spare().is_some() && parts.base() != Some(RSP)
}

/// What a RIP-relative operand of the instruction at `pc` names.
#[inline]
pub fn rip_target(skimmed: &Skimmed, source: &[u8], pc: u64) -> u64 {
    let field =
        source[usize::from(skimmed.opcode_end) + 1..].first_chunk().expect("it was skimmed");
    (pc + u64::from(skimmed.length)).wrapping_add_signed(i32::from_le_bytes(*field).into())
}

/// Adds code that does what the instruction at `pc` does, and gives the kind of that step.
#[inline]
pub fn put_moved(
    code: &mut Arena<u8>,
    skimmed: &Skimmed,
    source: &[u8; 16],
    pc: u64,
    segment_bases: [u32; 2],
) -> steps::Kind {
    if skimmed.origin == Origin::Rip
        && let Some(distance) =
            distance(code.end() + u64::from(skimmed.length), rip_target(skimmed, source, pc))
    {
        let field = code.len() + usize::from(skimmed.opcode_end) + 1;
        code.extend_with_start(source, skimmed.length.into());
        code[field..][..4].copy_from_slice(&distance.to_le_bytes());
        return steps::Kind::Copy;
    }
    put_rebuilt(code, Parts::new(skimmed, source), pc, segment_bases)
}

fn put_rebuilt(code: &mut Arena<u8>, old: Parts, pc: u64, bases: [u32; 2]) -> steps::Kind {
    let (skimmed, mut new) = (old.skimmed, Parts { ..old });
    new.clear_extension(0);
    let spare = old.spare().expect("`can_move` has said so");
    if skimmed.origin == Origin::Rip {
        let (target, immediate) = (rip_target(&skimmed, &old.bytes, pc), &old.rest()[4..]);
        if fits_32_bits(target) && usize::from(skimmed.length) < LONGEST_INSTRUCTION {
            // A SIB byte that names no register.
            new.clear_extension(1);
            new.put_start(code, 0, 4);
            code.put32(&[0x25], target as u32);
            code.extend(immediate);
            return steps::Kind::Simple;
        }
        code.put_save(spare, slot::RCX);
        code.put_set(spare, target);
        new.put_start(code, 1, spare);
        code.push(0);
        code.extend(immediate);
    } else {
        code.put_save(spare, slot::RCX);
        code.put_load(spare, bases[usize::from(skimmed.origin == Origin::Gs)]);
        if let Some(base) = old.base() {
            // lea spare, [base + spare]
            code.extend(&[0x48 | base >> 3, 0x8d, 0x44 | spare << 3, spare << 3 | base & 7, 0]);
        }
        let (mode, added): (_, &[u8]) = match old.modrm() >> 6 {
            0 if old.base().is_none() => (2, &[]),
            0 => (1, &[0]),
            mode => (mode, &[]),
        };
        new.put_start(code, mode, old.sib().map_or(spare, |_| 4));
        old.sib().map(|sib| code.push(sib & !7 | spare));
        code.extend(added);
        code.extend(old.rest());
    }
    code.put_load(spare, slot::RCX);
    steps::Kind::Borrowing
}

/// Loads R11 with the target of an indirect call or jump.
pub fn put_load_target(code: &mut Arena<u8>, skimmed: &Skimmed, source: &[u8; 16], pc: u64) {
    if skimmed.origin == Origin::Rip {
        let (load, target) = ([0x4c, 0x8b, 0x1d], rip_target(skimmed, source, pc));
        if distance(code.end() + 7, target).is_some() {
            return code.put_relative(&load, target);
        }
        code.put_set(crate::code::R11, target);
        return code.extend(&[0x4d, 0x8b, 0x1b]); // mov r11, [r11]
    }
    let (first, modrm) =
        (source[usize::from(skimmed.prefixes_end)], usize::from(skimmed.opcode_end));
    let extensions = if first == 0xff { 0 } else { first & 3 };
    code.extend(&[0x4c | extensions, 0x8b, source[modrm] & 0xc7 | 0x18]);
    code.extend(&source[modrm + 1..skimmed.length.into()]);
}
