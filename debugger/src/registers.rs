//! The registers that gdb is told of, and where each is in what a stopped thread has reported.

use maud::{Markup, html};
use ratel_abi::debugger::Registers;
use ratel_host::cores::{USER_CODE, USER_DATA, xsave};
use std::ops::Range;
use zerocopy::{FromBytes, IntoBytes};

/// The bytes of a thread's state are the XSAVE image, and then these.
const GENERAL: usize = xsave::SIZE;
const BASES: usize = GENERAL + 18 * 8;
const ORIG_RAX: usize = BASES + 16;
const SELECTORS: usize = ORIG_RAX + 8;
/// x87's tag word in full, where XSAVE has one bit for each register.
const TAGS: usize = SELECTORS + 6 * 4;

const AVX: u64 = 4;
const AVX512: u64 = 0xe0;

/// In gdb's order: each with the number that encodes it.
const GENERAL_NAMES: [(&str, usize); 8] = [
    ("rax", 0),
    ("rbx", 3),
    ("rcx", 1),
    ("rdx", 2),
    ("rsi", 6),
    ("rdi", 7),
    ("rbp", 5),
    ("rsp", 4),
];
/// gdb's numbers for RBP, RSP and RIP, and their places among the general registers.
pub const EXPEDITED: [(usize, usize); 3] = [(6, 5), (7, 4), (16, 17)];

const FLAGS: &str = "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID";
const MXCSR_FLAGS: &str = "IE DE ZE OE UE PE DAZ IM DM ZM OM UM PM - - FZ";
/// The ways to look at a vector: the name, the type of an element, and how many there are.
const LANES: [(&str, &str, u32); 8] = [
    ("v8_bfloat16", "bfloat16", 8),
    ("v8_half", "ieee_half", 8),
    ("v4_float", "ieee_single", 4),
    ("v2_double", "ieee_double", 2),
    ("v16_int8", "int8", 16),
    ("v8_int16", "int16", 8),
    ("v4_int32", "int32", 4),
    ("v2_int64", "int64", 2),
];

struct Register {
    feature: &'static str,
    name: String,
    kind: &'static str,
    size: usize,
    /// In the state. Zeros stand for any further bytes.
    place: Range<usize>,
}

fn table(xfrm: u64) -> Vec<Register> {
    let mut all = Vec::new();
    let mut add = |feature, name: &str, kind, size, place: Range<usize>| {
        all.push(Register { feature, name: name.into(), kind, size, place });
    };
    let at = |start: usize, size: usize| start..start + size;
    for (name, number) in GENERAL_NAMES {
        let kind = if matches!(name, "rbp" | "rsp") { "data_ptr" } else { "int64" };
        add("core", name, kind, 8, at(GENERAL + 8 * number, 8));
    }
    (8..16).for_each(|it| add("core", &format!("r{it}"), "int64", 8, at(GENERAL + 8 * it, 8)));
    add("core", "rip", "code_ptr", 8, at(GENERAL + 8 * 17, 8));
    add("core", "eflags", "i386_eflags", 4, at(GENERAL + 8 * 16, 4));
    for (index, name) in ["cs", "ss", "ds", "es", "fs", "gs"].into_iter().enumerate() {
        add("core", name, "int32", 4, at(SELECTORS + 4 * index, 4));
    }
    (0..8).for_each(|it| {
        add("core", &format!("st{it}"), "i387_ext", 10, at(xsave::X87_REGISTERS + 16 * it, 10))
    });
    let x87 = [("fctrl", 0, 2), ("fstat", 2, 2), ("ftag", TAGS, 2), ("fiseg", 12, 4)];
    let pointers = [("fioff", 8, 4), ("foseg", 20, 4), ("fooff", 16, 4), ("fop", 6, 2)];
    x87.into_iter()
        .chain(pointers)
        .for_each(|(name, start, size)| add("core", name, "int", 4, at(start, size)));
    (0..16)
        .for_each(|it| add("sse", &format!("xmm{it}"), "vec128", 16, at(xsave::XMM + 16 * it, 16)));
    add("sse", "mxcsr", "i386_mxcsr", 4, at(xsave::MXCSR, 4));
    add("linux", "orig_rax", "int", 8, at(ORIG_RAX, 8));
    add("segments", "fs_base", "int", 8, at(BASES, 8));
    add("segments", "gs_base", "int", 8, at(BASES + 8, 8));
    if xfrm & AVX != 0 {
        (0..16).for_each(|it| {
            add("avx", &format!("ymm{it}h"), "uint128", 16, at(xsave::YMM_HIGH + 16 * it, 16))
        });
    }
    if xfrm & AVX512 != 0 {
        let upper = |number: usize| xsave::ZMM_16 + 64 * (number - 16);
        (16..32).for_each(|it| add("avx512", &format!("xmm{it}"), "vec128", 16, at(upper(it), 16)));
        (16..32).for_each(|it| {
            add("avx512", &format!("ymm{it}h"), "uint128", 16, at(upper(it) + 16, 16))
        });
        (0..8).for_each(|it| {
            add("avx512", &format!("k{it}"), "uint64", 8, at(xsave::MASKS + 8 * it, 8))
        });
        let high =
            |number| if number < 16 { xsave::ZMM_HIGH + 32 * number } else { upper(number) + 32 };
        (0..32).for_each(|it| add("avx512", &format!("zmm{it}h"), "v2ui128", 32, at(high(it), 32)));
    }
    all
}

fn flags(id: &str, names: &str) -> Markup {
    let named = names.split(' ').enumerate().filter(|(_, name)| *name != "-");
    html! { flags id=(id) size="4" { @for (bit, name) in named { field name=(name) start=(bit) end=(bit) {} } } }
}

/// gdb's `target.xml`.
pub fn description(xfrm: u64) -> String {
    let all = table(xfrm);
    let vectors = html! {
        @for (name, kind, count) in LANES { vector id=(name) type=(kind) count=(count) {} }
        vector id="v2ui128" type="uint128" count="2" {}
        union id="vec128" {
            @for (name, ..) in LANES { field name=(name) type=(name) {} }
            field name="uint128" type="uint128" {}
        }
    };
    let whole = html! {
        target {
            architecture { "i386:x86-64" }
            osabi { "GNU/Linux" }
            @for part in all.chunk_by(|a, b| a.feature == b.feature) {
                feature name={ "org.gnu.gdb.i386." (part[0].feature) } {
                    @match part[0].feature {
                        "core" => (flags("i386_eflags", FLAGS)),
                        "sse" => { (vectors) (flags("i386_mxcsr", MXCSR_FLAGS)) }
                        "avx512" => (vectors),
                        _ => {}
                    }
                    @for it in part { reg name=(it.name) bitsize=(8 * it.size) type=(it.kind) {} }
                }
            }
        }
    };
    whole.into_string()
}

/// The class of each register, in two bits: valid, zero, special or empty.
fn full_tags(image: &[u8]) -> u16 {
    let (top, used) = (usize::from(image[3] >> 3 & 7), image[4]);
    (0..8).fold(0, |all, number| {
        let value = &image[xsave::X87_REGISTERS + 16 * ((number + 8 - top) % 8)..][..10];
        let tag = match (u16::from_le_bytes([value[8], value[9]]) & 0x7fff, value[7] >> 7) {
            _ if used >> number & 1 == 0 => 3,
            (0, _) if value[..8] == [0; 8] => 1,
            (0 | 0x7fff, _) | (_, 0) => 2,
            _ => 0,
        };
        all | tag << (2 * number)
    })
}

fn state(registers: &Registers) -> Vec<u8> {
    let (image, selectors) =
        (xsave::unpack(registers), [USER_CODE as u32, USER_DATA as u32, 0, 0, 0, 0]);
    let Registers { general, bases, orig_rax, .. } = registers;
    let tags = full_tags(&image);
    [
        &image,
        general.as_bytes(),
        bases.as_bytes(),
        orig_rax.as_bytes(),
        selectors.as_bytes(),
        tags.as_bytes(),
    ]
    .concat()
}

/// As in the reply to `g`.
pub fn to_gdb(registers: &Registers) -> Vec<u8> {
    let (state, mut all) = (state(registers), Vec::new());
    for Register { size, place, .. } in table(registers.xfrm) {
        all.extend(state[place].iter().copied().chain([0; 8]).take(size));
    }
    all
}

/// `None` if the bytes are too few, or Linux would refuse them.
pub fn from_gdb(old: &Registers, mut bytes: &[u8]) -> Option<Registers> {
    let (mut state, mut new) = (state(old), old.clone());
    for Register { size, place, .. } in table(old.xfrm) {
        let value = &bytes.split_off(..size)?[..place.len()];
        state[place].copy_from_slice(value);
    }
    let tags = u16::read_from_prefix(&state[TAGS..]).ok()?.0;
    state[4] =
        (0..8).fold(0, |all, number| all | u8::from(tags >> (2 * number) & 3 != 3) << number);
    new.general = FromBytes::read_from_prefix(&state[GENERAL..]).ok()?.0;
    new.bases = FromBytes::read_from_prefix(&state[BASES..]).ok()?.0;
    new.orig_rax = FromBytes::read_from_prefix(&state[ORIG_RAX..]).ok()?.0;
    xsave::pack(state.first_chunk()?, &mut new);
    (state[xsave::MXCSR + 2..][..2] == [0, 0]).then_some(new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn one_threads_registers_can_be_given_to_another(
            general: [u32; 18],
            mut extended in prop::collection::vec(any::<u8>(), xsave::SIZE),
            xfrm in prop::sample::select(&[3u64, 7, 0xe7][..]),
        ) {
            extended[xsave::MXCSR + 2..][..2].fill(0);
            let blank = Registers { xfrm, offsets: [576, 832, 896, 1408], extended: vec![0; xsave::SIZE], ..Registers::default() };
            let sent = to_gdb(&Registers { general: general.map(u64::from), extended, ..blank.clone() });
            prop_assert_eq!(to_gdb(&from_gdb(&blank, &sent).unwrap()), &sent[..]);
            prop_assert!(from_gdb(&blank, &sent[1..]).is_none());
        }
    }
}
