//! Turns a thread's XSAVE image into the one layout that every gdb knows, which is Intel's, and back.

use ratel_abi::debugger::Registers;
use std::ops::Range;

pub const SIZE: usize = 2688;
pub const MXCSR: usize = 24;
pub const X87_REGISTERS: usize = 32;
pub const XMM: usize = 160;
/// Linux puts XCR0 here, in bytes that are left to software.
const XCR0: usize = 464;
const XSTATE_BV: usize = 512;
pub const YMM_HIGH: usize = 576;
pub const MASKS: usize = 1088;
pub const ZMM_HIGH: usize = 1152;
pub const ZMM_16: usize = 1664;

const DEFAULT_FCW: u16 = 0x37f;

/// Each part of an image: its component, where Intel has it, and where this thread's image has it.
fn parts(registers: &Registers) -> impl Iterator<Item = (u32, Range<usize>, usize)> + use<> {
    let ([avx, masks, high, upper], xfrm) =
        (registers.offsets.map(|it| it as usize), registers.xfrm);
    let all = [
        (0, 0..MXCSR, 0),
        (0, X87_REGISTERS..XMM, X87_REGISTERS),
        (1, XMM..XMM + 256, XMM),
        (2, YMM_HIGH..YMM_HIGH + 256, avx),
        (5, MASKS..ZMM_HIGH, masks),
        (6, ZMM_HIGH..ZMM_16, high),
        (7, ZMM_16..SIZE, upper),
    ];
    all.into_iter().filter(move |(component, ..)| xfrm & 1 << component != 0)
}

/// How much of the image a thread has.
pub fn size(registers: &Registers) -> usize {
    parts(registers).map(|(_, range, _)| range.end).fold(YMM_HIGH, usize::max)
}

/// A component that is not in use gets its initial values, since XSAVE may have left any there.
pub fn unpack(registers: &Registers) -> [u8; SIZE] {
    let (mut image, own) = ([0; SIZE], &registers.extended);
    let in_use = own.get(XSTATE_BV).copied().unwrap_or(0);
    image[..2].copy_from_slice(&DEFAULT_FCW.to_le_bytes());
    let used = parts(registers).filter(|(component, ..)| in_use & 1 << component != 0);
    for (_, range, from) in used.chain([(0, MXCSR..X87_REGISTERS, MXCSR)]) {
        own.get(from..from + range.len()).inspect(|bytes| image[range].copy_from_slice(bytes));
    }
    for at in [XCR0, XSTATE_BV] {
        image[at..at + 8].copy_from_slice(&registers.xfrm.to_le_bytes());
    }
    image
}

pub fn pack(image: &[u8; SIZE], registers: &mut Registers) {
    let before = unpack(registers);
    let changed = |range: &Range<usize>| image[range.clone()] != before[range.clone()];
    let changed = parts(registers).filter(|it| changed(&it.1)).fold(0, |all, it| all | 1 << it.0);
    let parts = parts(registers).filter(|(component, ..)| changed & 1 << component != 0);
    for (_, range, to) in parts.chain([(0, MXCSR..MXCSR + 4, MXCSR)]) {
        if let Some(bytes) = registers.extended.get_mut(to..to + range.len()) {
            bytes.copy_from_slice(&image[range]);
        }
    }
    registers.extended.get_mut(XSTATE_BV).into_iter().for_each(|in_use| *in_use |= changed);
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_changed_byte_lands_in_amds_layout_and_nothing_else_changes(
            extended in prop::collection::vec(any::<u8>(), SIZE),
            (part, at) in (0..7usize, any::<prop::sample::Index>()),
        ) {
            let offsets = [576, 832, 896, 1408];
            let mut registers = Registers { extended, xfrm: 0xe7, offsets, ..Registers::default() };
            let (_, range, own) = parts(&registers).nth(part).unwrap();
            let (mut image, at) = (unpack(&registers), at.index(range.len()));
            image[range.start + at] ^= 1;
            pack(&image, &mut registers);
            prop_assert_eq!(registers.extended[own + at], image[range.start + at]);
            prop_assert_eq!(unpack(&registers), image);
        }
    }
}
