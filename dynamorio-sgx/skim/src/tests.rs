use super::*;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::cell::Cell;

const PREFIXES: [u8; 11] = [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf0, 0xf2, 0xf3];

/// What the monitors rewrite or watch, and what the translator must treat itself.
fn needs_attention(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let names_segment = (0..instruction.op_count()).any(|operand| {
        instruction.op_kind(operand) == OpKind::Register
            && instruction.op_register(operand).is_segment_register()
    });
    // An enclave may not run the others in these groups.
    let is_privileged = instruction.is_privileged()
        && !matches!(
            instruction.mnemonic(),
            Invept
                | Invvpid
                | Invpcid
                | Wrussd
                | Wrussq
                | Enqcmds
                | Loadiwkey
                | Hreset
                | Rdmsr
                | Wrmsrns
        );
    let is_listed = [
        Cpuid, Rdtsc, Rdtscp, Rdpmc, Rdfsbase, Rdgsbase, Wrfsbase, Wrgsbase, Lss, Lfs, Lgs, Sgdt,
        Sidt, Sldt, Str, Smsw, Int, Int1, Int3, Syscall, Sysenter, Getsec, Vmcall, Vmmcall, Vmfunc,
        Xbegin, Xabort, Rdpkru, Wrpkru, Enclu, Xrstor, Xrstor64, Popf, Popfq, Iret, Iretd, Iretq,
        Retf, Fnstenv, Fnsave, Fxsave, Fxsave64, Xsave, Xsave64,
    ]
    .contains(&instruction.mnemonic());
    let is_far = instruction.is_call_far_indirect() || instruction.is_jmp_far_indirect();
    names_segment || is_privileged || is_listed || is_far
}

fn check(code: &[u8]) -> Kind {
    let furthest = Cell::new(0);
    let Skimmed { kind, length, field } = skim(code.len(), |at| {
        furthest.set(furthest.get().max(at));
        code[at]
    });
    for options in [DecoderOptions::NONE, DecoderOptions::AMD] {
        let mut decoder = Decoder::with_ip(64, code, 0x1000, options);
        let instruction = decoder.decode();
        // The CPU faults on the copy of an invalid instruction as it does on the original.
        if kind == Kind::Special || instruction.is_invalid() {
            continue;
        }
        assert!(!needs_attention(&instruction), "{code:x?} is {:?}", instruction.code());
        assert!(furthest.get() < instruction.len(), "{code:x?}");
        if kind == Kind::Decode {
            continue;
        }
        assert_eq!(usize::from(length), instruction.len(), "{code:x?}");
        let offsets = decoder.get_constant_offsets(&instruction);
        let expected = match instruction.flow_control() {
            FlowControl::ConditionalBranch => (Kind::Branch, offsets.immediate_offset()),
            FlowControl::UnconditionalBranch => (Kind::Jump, offsets.immediate_offset()),
            FlowControl::Next if instruction.is_ip_rel_memory_operand() => {
                (Kind::RipRelative, offsets.displacement_offset())
            }
            FlowControl::Next => (Kind::Plain, 0),
            other => panic!("{code:x?} is a {other:?}"),
        };
        assert_eq!((kind, usize::from(field)), expected, "{code:x?}");
        let is_virtual = matches!(instruction.segment_prefix(), Register::FS | Register::GS);
        assert!(!is_virtual || instruction.flow_control() != FlowControl::Next, "{code:x?}");
    }
    kind
}

#[test]
fn every_opcode_and_modrm_agrees_with_a_full_decoder() {
    let mut plain = 0;
    let prefixes: [&[u8]; 8] =
        [b"", b"\x66", b"\x48", b"\x66\x48", b"\x42", b"\xf2", b"\xf3", b"\x64"];
    for (prefix, escape) in prefixes.iter().flat_map(|it| [(it, &b""[..]), (it, b"\x0f")]) {
        for opcode_and_modrm in 0..=u16::MAX {
            for sib in [0x24, 0x25] {
                let code = [prefix, escape, &opcode_and_modrm.to_be_bytes(), &[sib; 13]].concat();
                plain += usize::from(check(&code) == Kind::Plain);
            }
        }
    }
    assert!(plain > 900_000, "only {plain} instructions are plain");
}

#[test]
fn an_instruction_that_is_cut_off_is_special() {
    let (load, call) = (b"\x48\x8b\x05\x01\x02\x03\x04", b"\xe8\0\0\0\0");
    assert_eq!(check(load), Kind::RipRelative);
    for code in (0..load.len()).map(|length| &load[..length]).chain([&call[..]]) {
        assert_eq!(check(code), Kind::Special);
    }
    assert_eq!(check(&[&[0x66; 14][..], b"\x90"].concat()), Kind::Plain);
    assert_eq!(check(&[&[0x66; 15][..], b"\x90"].concat()), Kind::Special);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_prefixes_agree_with_a_full_decoder(
        prefixes in prop::collection::vec(
            prop_oneof![prop::sample::select(&PREFIXES[..]), 0x40..=0x4f_u8],
            0..5,
        ),
        is_escaped: bool,
        rest: [u8; 15],
    ) {
        check(&[&prefixes[..], &b"\x0f"[..usize::from(is_escaped)], &rest].concat());
    }
}
