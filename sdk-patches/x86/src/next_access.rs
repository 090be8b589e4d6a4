//! The memory that an interrupted instruction is sure to touch, so that it can be prefetched.
//!
//! The host can single-step this very code. So it does not use the full decoder, and neither
//! branches on the instruction or the registers nor indexes memory by them. It knows the usual
//! integer, SSE and AVX instructions, and gives nothing for the rest.

use core::hint::black_box;

/// An address for each kind of access, or 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextAccess {
    pub read: u64,
    pub write: u64,
}

/// Values of a byte.
#[derive(Clone, Copy)]
struct Set([u64; 4]);

impl Set {
    const fn of(ranges: &[(u8, u8)]) -> Self {
        let (mut words, mut index) = ([0; 4], 0);
        while index < ranges.len() {
            let mut byte = ranges[index].0 as usize;
            while byte <= ranges[index].1 as usize {
                words[byte / 64] |= 1 << (byte % 64);
                byte += 1;
            }
            index += 1;
        }
        Self(words)
    }

    fn has(self, byte: u64) -> bool {
        nth(&self.0, byte >> 6) >> (byte & 63) & 1 != 0
    }
}

macro_rules! set {
    ($($first:literal $(..= $last:literal)?),*) => {
        Set::of(&[$(($first, [$first, $($last,)? $first][1])),*])
    };
}

const PREFIXES: Set = set![0x65, 0x66, 0xf0, 0xf2, 0xf3];

// By their ModRM operands. A write that is not certain counts as a read.
const READS: Set = set![
    0x02,
    0x03,
    0x0a,
    0x0b,
    0x12,
    0x13,
    0x1a,
    0x1b,
    0x22,
    0x23,
    0x2a,
    0x2b,
    0x32,
    0x33,
    0x38..=0x3b,
    0x63,
    0x69,
    0x6b,
    0x80,
    0x81,
    0x83..=0x85,
    0x8a,
    0x8b,
    0xc0,
    0xc1,
    0xd0..=0xd3,
    0xf6,
    0xf7,
    0xff
];
const WRITES: Set = set![
    0x00,
    0x01,
    0x08,
    0x09,
    0x10,
    0x11,
    0x18,
    0x19,
    0x20,
    0x21,
    0x28,
    0x29,
    0x30,
    0x31,
    0x86..=0x89,
    0xc6,
    0xc7,
    0xfe
];
const READS_AFTER_0F: Set = set![
    0x10,
    0x12,
    0x14..=0x16,
    0x28,
    0x2a,
    0x2c..=0x2f,
    0x40..=0x4f,
    0x51..=0x70,
    0x74..=0x76,
    0x7e,
    0xaf,
    0xb6..=0xb8,
    0xbc..=0xbf,
    0xc2,
    0xc6,
    0xd1..=0xd5,
    0xd8..=0xe6,
    0xe8..=0xef,
    0xf1..=0xf6,
    0xf8..=0xfe
];
const WRITES_AFTER_0F: Set =
    set![0x11, 0x13, 0x17, 0x29, 0x2b, 0x7f, 0x91..=0x9f, 0xb0, 0xb1, 0xc0, 0xc1, 0xc3, 0xd6, 0xe7];

const SHORT_IMMEDIATE: Set = set![0x6b, 0x80, 0x83, 0xc0, 0xc1, 0xc6];
const LONG_IMMEDIATE: Set = set![0x69, 0x81, 0xc7];
const SHORT_IMMEDIATE_AFTER_0F: Set = set![0x70, 0xc2, 0xc6];

const PUSHES: Set = set![0x50..=0x57, 0x68, 0x6a, 0x9c, 0xe8];
const POPS: Set = set![0x58..=0x5f, 0x9d, 0xc3];
const MOVS: Set = set![0xa4, 0xa5];
const MOVS_AND_STOS: Set = set![0xa4, 0xa5, 0xaa, 0xab];

const RCX: usize = 1;
const RSP: usize = 4;
const RSI: usize = 6;
const RDI: usize = 7;

/// `value`, or 0.
pub fn only_if(condition: bool, value: u64) -> u64 {
    value & black_box(u64::from(condition)).wrapping_neg()
}

/// It reads them all.
fn nth(values: &[u64], index: u64) -> u64 {
    values.iter().zip(0..).fold(0, |found, (value, at)| found | only_if(at == index, *value))
}

/// The bytes that have not been decoded yet.
struct Code {
    rest: u128,
    used: u64,
}

impl Code {
    fn peek(&self) -> u64 {
        u64::from(self.rest as u8)
    }

    fn skip(&mut self, count: u64) {
        (self.rest, self.used) = (self.rest >> ((8 * count) & 127), self.used + count);
    }

    /// The next byte, or 0.
    fn take_if(&mut self, condition: bool) -> u64 {
        let byte = only_if(condition, self.peek());
        self.skip(condition.into());
        byte
    }
}

/// Of `code`, which is in little-endian order, only the first `length` bytes are known.
pub fn next_access(
    code: u128,
    length: u64,
    gprs: &[u64; 16],
    rip: u64,
    gs_base: u64,
) -> NextAccess {
    let mut code = Code { rest: code, used: 0 };
    let (mut uses_gs, mut is_narrow, mut repeats) = (false, false, false);
    for _ in 0..4 {
        let prefix = code.take_if(PREFIXES.has(code.peek()));
        uses_gs |= prefix == 0x65;
        is_narrow |= prefix == 0x66;
        repeats |= prefix | 1 == 0xf3;
    }
    let mut rex = code.take_if(code.peek() & 0xf0 == 0x40);
    let escape = code.take_if((code.peek() == 0x0f) | (code.peek() | 1 == 0xc5));
    let vex = code.take_if(escape == 0xc4);
    code.skip((escape | 1 == 0xc5).into());
    rex |= only_if(escape == 0xc4, !vex >> 5 & 3);
    let (is_plain, is_after_0f) =
        (escape == 0, (escape == 0x0f) | (escape == 0xc5) | (vex & 31 == 1));
    let opcode = code.take_if(true);
    let has_opcode = is_plain & (code.used <= length);
    let either = |plain: Set, after_0f: Set| {
        is_plain & plain.has(opcode) | is_after_0f & after_0f.has(opcode)
    };

    let modrm = code.take_if(true);
    let (mode, extension, has_sib) = (modrm >> 6, modrm >> 3 & 7, modrm & 7 == 4);
    let sib = code.take_if(has_sib);
    let (base, index) = (sib & 7 | only_if(!has_sib, modrm & 7), sib >> 3 & 7 | rex << 2 & 8);
    let lacks_base = (mode == 0) & (base == 5);
    let is_far = lacks_base | (mode == 2);
    let displacement =
        only_if(is_far, code.rest as i32 as u64) | only_if(mode == 1, code.rest as i8 as u64);
    code.skip(only_if(is_far, 4) | u64::from(mode == 1));
    let is_test = is_plain & (opcode | 1 == 0xf7) & (extension < 2);
    let is_short = either(SHORT_IMMEDIATE, SHORT_IMMEDIATE_AFTER_0F) | is_test & (opcode == 0xf6);
    let is_long = is_plain & LONG_IMMEDIATE.has(opcode) | is_test & (opcode == 0xf7);
    code.skip(u64::from(is_short) | only_if(is_long, 4 >> u64::from(is_narrow & (rex & 8 == 0))));
    let operand = [
        displacement,
        only_if(uses_gs, gs_base),
        only_if(!lacks_base, nth(gprs, base | rex << 3 & 8)),
        only_if(has_sib & (index != 4), nth(gprs, index) << (sib >> 6)),
        only_if(lacks_base & !has_sib, rip.wrapping_add(code.used)),
    ];
    let operand = only_if(
        (mode != 3) & (code.used <= length),
        operand.into_iter().fold(0, u64::wrapping_add),
    );

    let is_arithmetic = is_plain & ((opcode | 1 == 0x81) | (opcode == 0x83)) & (extension != 7);
    let in_last_group = is_plain & (opcode == 0xff) & (code.used <= length);
    let writes = either(WRITES, WRITES_AFTER_0F) | is_arithmetic | in_last_group & (extension < 2);
    let pushes = has_opcode & PUSHES.has(opcode) | in_last_group & (extension | 4 == 6);
    let moves_string = has_opcode & !uses_gs & (!repeats | (gprs[RCX] != 0));
    NextAccess {
        read: only_if(either(READS, READS_AFTER_0F), operand)
            | only_if(has_opcode & POPS.has(opcode), gprs[RSP])
            | only_if(moves_string & MOVS.has(opcode), gprs[RSI]),
        write: only_if(writes, operand)
            | only_if(pushes, gprs[RSP].wrapping_sub(1))
            | only_if(moves_string & MOVS_AND_STOS.has(opcode), gprs[RDI]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::{self, Diagnosis};
    use crate::{Access, context::Registers};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const RIP: u64 = 0x7000_0000;
    const GS_BASE: u64 = 0x40_0000_0000;

    fn gprs() -> [u64; 16] {
        core::array::from_fn(|index| (index as u64 + 1) << 32)
    }

    fn of(bytes: &[u8]) -> NextAccess {
        let code = bytes.iter().rev().fold(0, |code, byte| code << 8 | u128::from(*byte));
        next_access(code, bytes.len() as u64, &gprs(), RIP, GS_BASE)
    }

    #[test]
    fn usual_instructions_are_known() {
        let [rax, rcx, _, _, rsp, _, rsi, rdi, r8, ..] = gprs();
        for (bytes, read, write) in [
            (&b"\x48\x8b\x44\xc8\xf8"[..], rax + 8 * rcx - 8, 0),
            (b"\x65\x48\x89\x04\x25\x10\0\0\0", 0, GS_BASE + 16),
            (b"\x66\xc7\x05\x20\0\0\0\x01\0", 0, RIP + 9 + 32),
            (b"\x83\x38\x01", rax, 0),
            (b"\xc4\xc1\x7e\x7f\x00", 0, r8),
            (b"\xff\x10", rax, rsp - 1),
            (b"\xf3\xa4", rsi, rdi),
            (b"\xc3", rsp, 0),
            (b"\x48\x8d\x00", 0, 0),
            (b"\x48\x8b\x80\0", 0, 0),
        ] {
            assert_eq!(of(bytes), NextAccess { read, write }, "{bytes:x?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 30_000, ..Default::default() })]

        #[test]
        fn it_names_only_what_the_instruction_touches(
            start in prop::collection::vec(
                prop::sample::select(&b"\x0f\x0f\x41\x4a\x65\x66\xc4\xc5\xe1\xf2\xf3"[..]), 0..3),
            rest: [u8; 12],
        ) {
            let (bytes, values) = ([&start[..], &rest].concat(), [&gprs()[..], &[0, RIP]].concat());
            let registers: Registers = zerocopy::FromBytes::read_from_bytes(
                zerocopy::IntoBytes::as_bytes(&values[..])).unwrap();
            let is_valid = !iced_x86::Decoder::new(64, &bytes, 0).decode().is_invalid();
            if let (true, Diagnosis::Touches(touches)) = (is_valid, fault::diagnose(&bytes, &registers, GS_BASE)) {
                let NextAccess { read, write } = of(&bytes);
                prop_assert!(read == 0 || touches.iter().any(|(range, _)| range.contains(&read)));
                let is_written = |it: &(core::ops::Range<u64>, _)| it.0.contains(&write) && it.1 == Access::Write;
                prop_assert!(write == 0 || touches.iter().any(is_written));
            }
        }
    }
}
