//! Turns the host's CPUID answers into ones that are true of the enclave.
//!
//! A host that lies about a feature gains a slower path or a #UD. One that lies about the XSAVE
//! layout could make code overrun a buffer, so those answers are checked or computed here.

use crate::context::{ExtendedState, XSAVE_SIZE};
use crate::tiles;
use ratel_sgx_arch::xfrm;

/// EAX, EBX, ECX and EDX.
pub type Answer = [u32; 4];

const XSAVE_LEAF: u32 = 0xd;
/// The size of the legacy area and the header.
const XSAVE_BASE_SIZE: u32 = 576;

/// Each XSAVE component above SSE: its number, size, and offsets on Intel and on AMD.
const COMPONENTS: [(u32, u32, [u32; 2]); 6] = [
    (2, 256, [576, 576]),
    (5, 64, [1088, 832]),
    (6, 512, [1152, 896]),
    (7, 1024, [1664, 1408]),
    (17, tiles::CONFIG_SIZE as u32, [tiles::CONFIG_OFFSET as u32; 2]),
    (18, tiles::DATA_SIZE as u32, [tiles::DATA_OFFSET as u32; 2]),
];

/// What XSAVE writes when XCR0 also has PKRU, as it may under the simulator.
const SIZE_WITH_PKRU: u32 = 2696;

#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub xfrm: u64,
    /// What XGETBV reads.
    pub xcr0: u64,
}

/// The subleaf that matters for `leaf`: callers leave ECX undefined for the others.
pub fn subleaf(leaf: u32, ecx: u32) -> u32 {
    let has_subleaves = matches!(
        leaf,
        4 | 7 | 0xb | 0xd | 0xf | 0x10 | 0x12 | 0x14 | 0x17 | 0x18 | 0x1b | 0x1d
            ..=0x24 | 0x8000_001d | 0x8000_0020 | 0x8000_0026
    );
    if has_subleaves { ecx } else { 0 }
}

const fn bits<const N: usize>(numbers: [u32; N]) -> u32 {
    let (mut mask, mut index) = (0, 0);
    while index < N {
        mask |= 1 << numbers[index];
        index += 1;
    }
    mask
}

/// `None` if no CPU that can run this enclave gives the host's answer. A feature is shown only if it
/// is listed here, so that a later CPU's new ones are hidden. `tests/test_instruction_sets.py` names each bit.
pub fn sanitize(leaf: u32, subleaf: u32, host: Answer, features: Features) -> Option<Answer> {
    let [eax, ebx, ecx, edx] = host;
    let with = |components: u64, mask: u32| if features.xfrm & components == 0 { 0 } else { mask };
    let [avx, avx512, amx] =
        [xfrm::AVX, xfrm::AVX512, xfrm::AMX].map(|it| move |mask| with(it, mask));
    // The translator saves the vector registers that these bits admit to.
    let has = |word: u32, needed: u32| (word & needed == needed).then_some(());
    Some(match (leaf, subleaf) {
        (0, _) => (eax >= XSAVE_LEAF).then_some(host)?,
        (1, _) => {
            has(ecx, bits([26, 27]) | avx(bits([28])))?;
            has(edx, bits([0, 8, 15, 19, 23, 24, 25, 26]))?;
            // The translator aligns its code and data by the cache line, which has 64 bytes.
            (ebx >> 8 & 0xff == 8).then_some(())?;
            // Not MONITOR, VMX, SMX or SYSENTER.
            let plain = !bits([3, 5, 6, 16, 12, 28, 29]);
            [eax, ebx, ecx & (plain | avx(bits([12, 28, 29]))), edx & !bits([10, 11, 20, 30])]
        }
        (7, 0) => {
            has(ebx, avx512(bits([16])))?;
            // Not SGX, RTM, MPX, protection keys, shadow stacks, Key Locker or user interrupts.
            let first = bits([0, 1, 3, 4, 6, 7, 8, 9, 10, 12, 13, 15, 18, 19, 20, 23, 24, 25, 29])
                | avx(bits([5]))
                | avx512(bits([16, 17, 21, 26, 27, 28, 30, 31]));
            let second = bits([2, 8, 16, 22, 24, 25, 27, 28])
                | avx(bits([9, 10]))
                | avx512(bits([1, 6, 11, 12, 14]));
            let third = bits([4, 9, 10, 11, 13, 14, 15, 26, 27, 28, 29, 30, 31])
                | avx512(bits([2, 3, 8, 23]))
                | amx(bits([22, 24, 25]));
            [eax.min(1), ebx & first, ecx & second, edx & third]
        }
        (7, 1) => {
            let first = bits([10, 11, 12])
                | avx(bits([0, 1, 2, 4, 7, 23]))
                | avx512(bits([5]))
                | amx(bits([21]));
            [eax & first, 0, 0, edx & (avx(bits([4, 5, 10])) | amx(bits([8])))]
        }
        (XSAVE_LEAF, _) => xsave_layout(subleaf, host, features)?,
        // Programs size their buffers by the one palette: eight tiles of 16 rows of 64 bytes.
        (0x1d, 0) => [1, 0, 0, 0].map(amx),
        (0x1d, 1) => [1024 << 16 | 8192, 8 << 16 | 64, 16, 0].map(amx),
        (0x1e, 0) => [0, 64 << 8 | 16, 0, 0].map(amx),
        (0x8000_0000, _) => (eax > leaf).then_some(host)?,
        (0x8000_0001, _) => {
            // The translator saves the flags with LAHF.
            has(ecx, bits([0]))?;
            // Not SVM, XOP, LWP or MONITORX.
            let first =
                bits([0, 1, 3, 4, 5, 6, 7, 8, 9, 10, 13, 17, 19, 22, 23, 24, 26, 27, 28, 30])
                    | avx(bits([16, 21]));
            [eax, ebx, ecx & first, edx & !bits([10, 18, 19, 21, 28])]
        }
        (0x8000_0008, _) => [eax, 0, ecx, 0],
        // These describe caches, topology, clocks and the hypervisor, and name no instruction.
        (2..=4 | 6 | 0xb | 0x15..=0x18 | 0x1a | 0x1f | 0x4000_0000..=0x4000_ffff, _)
        | (0x8000_0002..=0x8000_0007 | 0x8000_0019 | 0x8000_001d | 0x8000_001e | 0x8000_0026, _) => {
            host
        }
        _ => [0; 4],
    })
}

fn xsave_layout(subleaf: u32, host: Answer, features: Features) -> Option<Answer> {
    let size = match features.xcr0 {
        xcr0 if xcr0 & xfrm::AMX != 0 => ExtendedState::size(xfrm::AMX) as u32,
        xcr0 if xcr0 & xfrm::PKRU != 0 => SIZE_WITH_PKRU,
        xcr0 if xcr0 & !(xfrm::X87_SSE | xfrm::AVX) != 0 => XSAVE_SIZE as u32,
        xcr0 if xcr0 & xfrm::AVX != 0 => XSAVE_BASE_SIZE + 256,
        _ => XSAVE_BASE_SIZE,
    };
    let component = COMPONENTS.iter().find(|(number, ..)| *number == subleaf);
    match (subleaf, component) {
        (0, _) => Some([features.xfrm as u32, size, size, 0]),
        // XSAVEOPT, XSAVEC and XGETBV's second register.
        (1, _) => Some([host[0] & 7, size, 0, 0]),
        (_, Some((number, size, offsets))) if features.xfrm & 1 << number != 0 => {
            // The compacted format aligns the tiles.
            let alignment = if xfrm::AMX & 1 << number == 0 { 0 } else { 2 };
            offsets.contains(&host[1]).then_some([*size, host[1], alignment, 0])
        }
        _ => Some([0; 4]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AVX: Features = Features { xfrm: 7, xcr0: 7 };
    const AVX512: Features = Features { xfrm: 0xe7, xcr0: 0xe7 };

    #[test]
    fn the_xsave_size_does_not_come_from_the_host() {
        assert_eq!(sanitize(0xd, 0, [3, 16, 16, 0], AVX), Some([7, 832, 832, 0]));
        assert_eq!(sanitize(0xd, 0, [3, 16, 16, 0], AVX512), Some([0xe7, 2688, 2688, 0]));
    }

    #[test]
    fn a_component_lies_where_some_cpu_puts_it() {
        assert_eq!(sanitize(0xd, 7, [1, 1408, 0, 0], AVX512), Some([1024, 1408, 0, 0]));
        assert_eq!(sanitize(0xd, 7, [1024, 9000, 0, 0], AVX512), None);
        assert_eq!(sanitize(0xd, 7, [1024, 1664, 0, 0], AVX), Some([0; 4]));
    }

    #[test]
    fn the_host_cannot_choose_the_cache_line() {
        let accepts = |words: &u32| sanitize(1, 0, [0, words << 8, !0, !0], AVX).is_some();
        assert!((0..256).filter(accepts).eq([8]));
    }

    #[test]
    fn the_host_cannot_hide_lahf() {
        assert_eq!(sanitize(0x8000_0000, 0, [0x8000_0000, 0, 0, 0], AVX), None);
        assert_eq!(sanitize(0x8000_0001, 0, [0, 0, !1, 0], AVX), None);
        assert_eq!(sanitize(0x8000_0001, 0, [0, 0, 1, 0], AVX), Some([0, 0, 1, 0]));
    }

    #[test]
    fn features_outside_xfrm_are_hidden() {
        let [_, ebx, ecx, edx] = sanitize(7, 0, [u32::MAX; 4], AVX).unwrap();
        assert_eq!([ebx >> 5 & 1, ebx >> 16 & 1, ecx >> 3 & 3, edx >> 24 & 1], [1, 0, 0, 0]);
    }

    #[test]
    fn amx_comes_whole_with_its_components() {
        let amx = Features { xfrm: 0x6_00e7, xcr0: 0x6_00e7 };
        assert_eq!(sanitize(7, 0, [u32::MAX; 4], amx).unwrap()[3] >> 22 & 0xf, 0xf);
        assert_eq!(sanitize(0xd, 0, [0; 4], amx), Some([0x6_00e7, 11008, 11008, 0]));
        assert_eq!(sanitize(0xd, 18, [64, 2816, 6, 0], amx), Some([8192, 2816, 2, 0]));
        assert_eq!(sanitize(0x1d, 1, [1; 4], amx), Some([0x400_2000, 0x8_0040, 16, 0]));
        assert_eq!(sanitize(0x1d, 1, [1; 4], AVX512), Some([0; 4]));
    }

    #[test]
    fn the_host_cannot_hide_registers_from_the_translator() {
        assert_eq!(sanitize(1, 0, [0, 0, !(1 << 28), u32::MAX], AVX), None);
        assert_eq!(sanitize(7, 0, [0; 4], AVX512), None);
    }
}
