use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_abi::config::Span;
use ratel_abi::isolation::seen;

const SIZE: u64 = 1 << 30;
const GUARD: u64 = 1 << 24;
const CMP: &[u8] = b"\x39\xc0";
/// `mov (%rax), %bl`
const LOAD: &[u8] = b"\x8a\x18";

fn bounds(flags: u32) -> Bounds {
    let code_cache = Span { start: SIZE / 2 + GUARD, end: SIZE };
    Bounds::new(&Config { enclave_size: SIZE, code_cache, flags, ..Config::default() })
}

fn step(code: &[u8]) -> Step {
    let mut step = Step { ip: 0x40_0000, length: code.len() as u8, ..Step::default() };
    step.code[..code.len()].copy_from_slice(code);
    step
}

fn plans(codes: &[&[u8]]) -> Vec<Plan> {
    plan(&codes.iter().map(|code| step(code)).collect::<Vec<_>>(), bounds(0))
}

/// The method of each instruction's first check, where the flags are dead.
fn methods(codes: &[&[u8]]) -> Vec<Method> {
    let plans = plans(&[codes, &[CMP]].concat());
    plans[..codes.len()].iter().map(|plan| plan.checks[0].method).collect()
}

/// `mov displacement(%rax), %bl`
fn load_at(displacement: i32) -> Vec<u8> {
    [b"\x8a\x98".as_slice(), &displacement.to_le_bytes()].concat()
}

#[test]
fn the_window_passes_the_mask_only_if_shared_memory_is_public() {
    let passes = |flags, address| bounds(flags).mask & address == 0;
    let public = flags::PUBLIC_SHARED_MEMORY;
    assert!(passes(0, SIZE / 2 - 1) && !passes(0, SIZE / 2) && !passes(0, SIZE));
    assert!(passes(public, SIZE) && !passes(public, SIZE - 1) && !passes(public, SIZE / 2 * 3));
}

#[test]
fn a_check_covers_what_lies_within_the_guard() {
    let far = GUARD as i32;
    let methods = methods(&[LOAD, &load_at(-8), &load_at(far / 2), &load_at(far - 8)]);
    assert_eq!(methods, [Method::Base, Method::None, Method::None, Method::Sum]);
}

#[test]
fn an_address_that_could_wrap_is_checked() {
    assert_eq!(methods(&[&load_at(-8)]), [Method::HighBase]);
    assert_eq!(methods(&[LOAD, &load_at(-0x10001)]), [Method::Base, Method::Sum]);
    // A hint does not fault, so it proves nothing.
    assert_eq!(methods(&[b"\x0f\x18\x08", &load_at(-8)])[1], Method::HighBase);
}

#[test]
fn live_flags_are_kept() {
    let method = |next: &[u8]| plans(&[LOAD, next, b"\x90"])[0].checks[0].method;
    assert_eq!(method(CMP), Method::Base);
    // INC, a shift by CL, ADC, REPE CMPSB, and someone else's code.
    for next in [b"\xff\xc1".as_slice(), b"\xd3\xe2", b"\x11\xc9", b"\xf3\xa6", b""] {
        assert_eq!(method(next), Method::BaseKeepingFlags, "{next:x?}");
    }
}

#[test]
fn nothing_is_known_after_foreign_code() {
    assert_eq!(methods(&[LOAD, b"", LOAD])[2], Method::Base);
}

#[test]
fn where_ways_meet_only_what_holds_on_each_is_known() {
    let last_method = |steps: &[Step]| {
        plan(&[steps, &[step(LOAD), step(CMP)]].concat(), bounds(0))[steps.len()].checks[0].method
    };
    let skip_one = Step { seen: seen::BRANCH, ahead: 2, ..step(b"\x74\x02") };
    let (load, change) = (step(LOAD), step(b"\x48\x0f\xc8")); // bswap %rax
    assert_eq!(last_method(&[load, skip_one, step(CMP)]), Method::None);
    assert_eq!(last_method(&[skip_one, load]), Method::Base);
    assert_eq!(last_method(&[load, skip_one, change]), Method::Base);
    assert_eq!(last_method(&[load, Step { seen: seen::ENTRY, ..step(CMP) }]), Method::Base);
    assert_eq!(last_method(&[Step { seen: seen::LAST, ..load }]), Method::Base);
}

#[test]
fn what_cannot_be_described_is_refused() {
    let refused: [&[u8]; 8] = [
        b"\x0f\x01\xd7",         // ENCLU
        b"\x0f\x01\xfc",         // CLZERO
        b"\x0f\xa7\xc0",         // XSTORE
        b"\x0f\xb9\x00",         // UD1
        b"\x64\x8b\x00",         // an FS that the translator has not seen
        b"\xff\xe0",             // a jump that it has not seen
        b"\x8e\xe8",             // a load of GS
        b"\x66\xb8\0\0\x8a\x18", // two instructions that it takes for one
    ];
    for code in refused {
        assert_eq!(plans(&[code])[0].action, Action::Refuse, "{code:x?}");
    }
}

#[test]
fn what_the_translator_would_get_wrong_is_refused() {
    let action = |code, seen| plan(&[Step { seen, ..step(code) }], bounds(0))[0].action;
    let (segment, branch) = (seen::VIRTUAL_SEGMENT, seen::VIRTUAL_SEGMENT | seen::BRANCH);
    assert_eq!(action(b"\x64\xff\x22", branch), Action::Run); // jmp *%fs:(%rdx)
    assert_eq!(action(b"\x64\xff\x21", branch), Action::Refuse); // jmp *%fs:(%rcx)
    assert_eq!(action(b"\x64\xa4", segment), Action::Refuse); // fs movsb
    assert_eq!(action(b"\x64\x0f\xc7\x0f", segment), Action::Refuse); // cmpxchg8b %fs:(%rdi)
    assert_eq!(action(b"\x64\x0f\xae\x07", segment), Action::Refuse); // fxsave %fs:(%rdi)
    assert_eq!(action(b"\x0f\xae\x87\xfc\xff\xff\x7f", 0), Action::Refuse); // fxsave, 2 GiB on
}

/// An instruction on RAX and RCX, what it does to them, and the address that it reads.
#[derive(Clone, Copy, Debug)]
struct Operation(&'static [u8], fn(u64, u64, u64) -> (u64, u64), Option<fn(u64, u64, u64) -> u64>);

/// Those of more than four bytes end in a number that the test chooses.
const OPERATIONS: [Operation; 14] = [
    Operation(b"\x8a\x98....", |a, c, _| (a, c), Some(|a, _, n| a.wrapping_add(n))),
    Operation(b"\x8a\x99....", |a, c, _| (a, c), Some(|_, c, n| c.wrapping_add(n))),
    Operation(
        b"\x8a\x9c\xc8....",
        |a, c, _| (a, c),
        Some(|a, c, n| a.wrapping_add(c << 3).wrapping_add(n)),
    ),
    Operation(b"\x48\x05....", |a, c, n| (a.wrapping_add(n), c), None),
    Operation(b"\x81\xe9....", |a, c, n| (a, c.wrapping_sub(n) & 0xffff_ffff), None),
    Operation(b"\x48\x81\xe1....", |a, c, n| (a, c & n), None),
    Operation(b"\x48\x8d\x84\x48....", |a, c, n| (a.wrapping_add(c << 1).wrapping_add(n), c), None),
    Operation(b"\x48\x29\xc8", |a, c, _| (a.wrapping_sub(c), c), None),
    Operation(b"\x48\x89\xc1", |a, _, _| (a, a), None),
    Operation(b"\x0f\xb7\xc9", |a, c, _| (a, c & 0xffff), None),
    Operation(b"\x0f\xb6\xcd", |a, c, _| (a, c >> 8 & 0xff), None),
    Operation(b"\x48\x0f\xbe\xc9", |a, c, _| (a, c as i8 as u64), None),
    Operation(b"\x48\xc1\xe1\x07", |a, c, _| (a, c << 7), None),
    Operation(b"\xc1\xe9\x0c", |a, c, _| (a, (c & 0xffff_ffff) >> 12), None),
];

const NUMBERS: &[i64] = &[0, -0x8000, 0xffff, 1 << 23, 1 << 24, -1 << 24];
const POINTERS: &[i64] = &[0, 0x8000, 0x1_0000, 1 << 28, 1 << 29];
const INDICES: &[i64] = &[0, 0x2000, 1 << 19, 1 << 21, 1 << 28];

fn near(edges: &'static [i64]) -> impl Strategy<Value = i64> {
    (prop::sample::select(edges), -9..9i64).prop_map(|(edge, offset)| edge + offset)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000, rng_seed: RngSeed::Fixed(1), ..Default::default()
    })]

    /// With a host that leaves every page open that it can.
    #[test]
    fn checks_stop_what_is_forbidden_and_nothing_that_is_allowed(
        chosen in prop::collection::vec((0..OPERATIONS.len(), near(NUMBERS)), 1..8),
        start in [near(POINTERS), near(INDICES)],
        flags_are_dead: bool,
    ) {
        let mut steps: Vec<_> = chosen.iter().map(|&(kind, number)| match OPERATIONS[kind].0 {
            [code @ .., b'.', _, _, _] => step(&[code, &(number as i32).to_le_bytes()].concat()),
            code => step(code),
        }).collect();
        steps.extend(flags_are_dead.then(|| step(CMP)));
        let (bounds, [mut a, mut c]) = (bounds(0), start.map(|value| value as u64));
        for (&(kind, number), plan) in chosen.iter().zip(plan(&steps, bounds)) {
            let Operation(_, effect, reads) = OPERATIONS[kind];
            if let Some(address) = reads.map(|reads| reads(a, c, number as u64)) {
                let base = if plan.checks[0].base == 0 { a } else { c };
                let passes = match plan.checks[0].method {
                    Method::None => true,
                    Method::Base | Method::BaseKeepingFlags => base & bounds.mask == 0,
                    Method::HighBase => base & bounds.mask == 0 && base >= LOWEST_BASE.into(),
                    _ => {
                        let Shortcut { tests_base, index_bits } = plan.checks[0].shortcut;
                        let is_in_doubt = plan.checks[0].shortcut == Shortcut::default()
                            || tests_base && base & bounds.mask != 0
                            || index_bits != 0 && c >> index_bits != 0;
                        !is_in_doubt || address & bounds.mask == 0
                    }
                };
                prop_assert!(!passes || address < SIZE / 2 + GUARD - LONGEST_ACCESS as u64);
                prop_assert!(passes || !(EDGE as u64..SIZE / 2 - EDGE as u64).contains(&address));
                if !passes || address < EDGE as u64 {
                    break;
                }
            }
            (a, c) = effect(a, c, number as u64);
        }
    }

    #[test]
    fn any_bytes_get_a_plan(code: [u8; 15]) {
        let length = Decoder::new(64, &code, DecoderOptions::NONE).decode().len().max(1);
        let plan = plans(&[&code[..length]])[0];
        for check in plan.checks.iter().filter(|check| check.method != Method::None) {
            prop_assert!([check.base, check.index].iter().all(|it| *it < 16 || *it == NO_REGISTER));
        }
    }
}
