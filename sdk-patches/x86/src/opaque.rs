//! Describes a VEX or EVEX instruction to the translator, whose own tables lack the recent ones.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, OpAccess, OpKind, Register,
    RflagsBits,
};
use ratel_abi::opaque::{self, Opaque, READS, WRITES};

const VEX: u8 = 0xc4;
const EVEX: u8 = 0x62;
pub(crate) const ARITHMETIC_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;
/// A tile instruction has no size of its own. This is that of a whole row.
const ROW_SIZE: u8 = 64;

/// `None` unless `code` starts with such an instruction, which does nothing but compute.
pub fn describe(code: &[u8], pc: u64) -> Option<Opaque> {
    let is_prefix = |byte: &u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0x67);
    let prefixes = code.iter().position(|byte| !is_prefix(byte))?;
    let start_size = match code[prefixes] {
        VEX => 4,
        EVEX => 5,
        _ => return None,
    };
    let mut decoder = Decoder::with_ip(64, code, pc, DecoderOptions::NONE);
    let instruction = decoder.decode();
    let offsets = decoder.get_constant_offsets(&instruction);
    let (start, rest) =
        code[prefixes..instruction.len().max(prefixes)].split_at_checked(start_size)?;
    if instruction.flow_control() != FlowControl::Next
        || instruction.is_privileged()
        || instruction.is_vsib()
        || offsets.immediate_size() > 1
    {
        return None;
    }

    let mut it = Opaque {
        modrm: *rest.first()?,
        immediate: *rest.last()?,
        has_immediate: offsets.has_immediate(),
        length: instruction.len() as u8,
        flags_access: match instruction.rflags_modified() {
            0 => 0,
            ARITHMETIC_FLAGS => WRITES,
            _ => READS | WRITES,
        } | if instruction.rflags_read() == 0 { 0 } else { READS },
        ..Opaque::default()
    };
    it.start[..start_size].copy_from_slice(start);
    it.registers[4] = register(instruction.op_mask(), READS);
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(&instruction);
    for (operand, kind) in (0..).zip(instruction.op_kinds()) {
        match (kind, info.op_access(operand)) {
            (OpKind::Register, access) => {
                let named = register(instruction.op_register(operand), bits_of(access));
                *it.registers[..4].get_mut(operand as usize)? = named;
            }
            (OpKind::Memory, OpAccess::CondWrite) => it.memory_access = WRITES,
            (OpKind::Memory, access) => it.memory_access = bits_of(access),
            _ => {}
        }
    }
    if it.memory_access != 0 {
        it.displacement = instruction.memory_displacement64();
        it.memory_size = match instruction.memory_size().size() {
            0 => ROW_SIZE,
            size => size.try_into().ok()?,
        };
        it.segment = match instruction.memory_segment() {
            Register::FS => 0x64,
            Register::GS => 0x65,
            _ => 0,
        };
        if instruction.is_ip_rel_memory_operand() {
            it.relative_at = offsets.displacement_offset() as u8;
        }
        it.base = register(instruction.memory_base(), READS);
        it.index = register(instruction.memory_index(), READS);
        it.scale = if it.index.size == 0 { 0 } else { instruction.memory_index_scale() as u8 };
    }
    Some(it)
}

/// A register that may keep its value counts as read too.
fn bits_of(access: OpAccess) -> u8 {
    match access {
        OpAccess::None | OpAccess::NoMemAccess => 0,
        OpAccess::Read | OpAccess::CondRead => READS,
        OpAccess::Write => WRITES,
        _ => READS | WRITES,
    }
}

fn register(named: Register, access: u8) -> opaque::Register {
    let size = match named {
        _ if named.is_k() => 1,
        _ if named.is_gpr() || named.is_vector_register() => named.size() as u8,
        _ => return opaque::Register::default(),
    };
    opaque::Register { size, number: named.number() as u8, access }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_short_displacement_is_scaled() {
        // vaddph zmm1 {k2}, zmm2, [rax + 2 * 64]
        let it = describe(b"\x62\xf5\x6c\x4a\x58\x48\x02", 0).unwrap();
        assert_eq!((it.length, it.displacement, it.memory_size), (7, 128, 64));
        assert_eq!(it.registers[0], opaque::Register { size: 64, number: 1, access: 3 });
        assert_eq!(it.registers[4], opaque::Register { size: 1, number: 2, access: READS });
    }

    #[test]
    fn other_encodings_and_cut_off_instructions_are_not_described() {
        for code in [&b"\x0f\x05"[..], b"\x62\xf5\x6c\x4a\x58\x48", b"\x64\x64", b""] {
            assert_eq!(describe(code, 0), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 50_000,
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn only_the_instructions_own_bytes_matter(is_evex: bool, map in 1..8u8, rest: [u8; 13]) {
            let start = if is_evex { [EVEX, 0xf0 | map] } else { [VEX, 0xe0 | map] };
            let code = [&start[..], &rest].concat();
            if let Some(it) = describe(&code, 0x1000) {
                prop_assert_eq!(describe(&code[..usize::from(it.length) - 1], 0x1000), None);
                prop_assert_eq!(describe(&code[..it.length.into()], 0x1000), Some(it));
            }
        }
    }
}
