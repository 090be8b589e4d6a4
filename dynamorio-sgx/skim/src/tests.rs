use super::*;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PREFIXES: [u8; 11] = [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf0, 0xf2, 0xf3];

const ESCAPES: [&[u8]; 7] = [b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a", b"\xc4", b"\xc5", b"\x62"];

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
        Cpuid, Rdpmc, Rdfsbase, Rdgsbase, Wrfsbase, Wrgsbase, Lss, Lfs, Lgs, Sgdt, Sidt, Sldt, Str,
        Smsw, Int, Int1, Int3, Sysenter, Getsec, Vmcall, Vmmcall, Vmfunc, Xbegin, Xabort, Rdpkru,
        Wrpkru, Enclu, Xrstor, Xrstor64, Iret, Iretd, Iretq, Retf,
    ]
    .contains(&instruction.mnemonic());
    let is_far = instruction.is_call_far_indirect() || instruction.is_jmp_far_indirect();
    names_segment || is_privileged || is_listed || is_far
}

fn kind_of(instruction: &Instruction) -> Kind {
    match instruction.flow_control() {
        _ if instruction.mnemonic() == Mnemonic::Syscall => Kind::Syscall,
        _ if matches!(instruction.mnemonic(), Mnemonic::Rdtsc | Mnemonic::Rdtscp) => {
            Kind::Timestamp
        }
        FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => Kind::Branch,
        FlowControl::ConditionalBranch => Kind::ShortBranch,
        FlowControl::UnconditionalBranch => Kind::Jump,
        FlowControl::Call => Kind::Call,
        FlowControl::IndirectBranch => Kind::IndirectJump,
        FlowControl::IndirectCall => Kind::IndirectCall,
        FlowControl::Return => Kind::Return,
        FlowControl::Next => Kind::Plain,
        other => panic!("{:?} is a {other:?}", instruction.code()),
    }
}

fn check(code: &[u8]) -> Option<Kind> {
    let skimmed = skim(code)?;
    for options in [DecoderOptions::NONE, DecoderOptions::AMD] {
        let mut decoder = Decoder::with_ip(64, code, 0x1000, options);
        let instruction = decoder.decode();
        // The CPU faults on the copy of an invalid instruction as it does on the original.
        if instruction.is_invalid() {
            continue;
        }
        assert!(!needs_attention(&instruction), "{code:x?} is {:?}", instruction.code());
        assert_eq!(usize::from(skimmed.length), instruction.len(), "{code:x?}");
        assert_eq!(skimmed.kind, kind_of(&instruction), "{code:x?}");
        let (offsets, end) =
            (decoder.get_constant_offsets(&instruction), skimmed.opcode_end.into());
        if matches!(skimmed.kind, Kind::Branch | Kind::ShortBranch | Kind::Jump | Kind::Call) {
            assert_eq!(offsets.immediate_offset(), end, "{code:x?}");
        }
        assert_eq!(
            skimmed.origin == Origin::Rip,
            instruction.is_ip_rel_memory_operand(),
            "{code:x?}"
        );
        if skimmed.origin == Origin::Rip {
            assert_eq!(offsets.displacement_offset(), end + 1, "{code:x?}");
        }
        for memory in InstructionInfoFactory::new().info(&instruction).used_memory() {
            let origin = match memory.segment() {
                Register::FS => Origin::Fs,
                Register::GS => Origin::Gs,
                _ => skimmed.origin,
            };
            assert_eq!(origin, skimmed.origin, "{code:x?}");
            let reads = matches!(memory.access(), OpAccess::Read | OpAccess::CondRead);
            assert!(reads || !skimmed.only_reads || skimmed.kind == Kind::Call, "{code:x?} writes");
        }
    }
    Some(skimmed.kind)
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
                plain += usize::from(check(&code) == Some(Kind::Plain));
            }
        }
    }
    assert!(plain > 900_000, "only {plain} instructions are plain");
}

#[test]
fn an_instruction_that_is_cut_off_is_special() {
    let load = b"\x48\x8b\x05\x01\x02\x03\x04";
    assert_eq!(check(load), Some(Kind::Plain));
    assert!((0..load.len()).all(|length| check(&load[..length]).is_none()));
    assert_eq!(check(&[&[0x66; 14][..], b"\x90"].concat()), Some(Kind::Plain));
    assert_eq!(check(&[&[0x66; 15][..], b"\x90"].concat()), None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100_000,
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
        escape in prop::sample::select(&ESCAPES[..]),
        rest: [u8; 15],
    ) {
        check(&[&prefixes[..], escape, &rest].concat());
    }
}
