//! Turns the host's CPUID answers into ones that are true of the enclave.
//!
//! A host that lies about a feature gains a slower path or a #UD. One that lies about the XSAVE
//! layout could make code overrun a buffer, so those answers are checked or computed here.

use crate::context::XSAVE_SIZE;
use ratel_sgx_arch::xfrm;

/// EAX, EBX, ECX and EDX.
pub type Answer = [u32; 4];

const XSAVE_LEAF: u32 = 0xd;
/// The size of the legacy area and the header.
const XSAVE_BASE_SIZE: u32 = 576;

/// Each XSAVE component above SSE: its number, size, and offsets on Intel and on AMD.
const COMPONENTS: [(u32, u32, [u32; 2]); 4] =
    [(2, 256, [576, 576]), (5, 64, [1088, 832]), (6, 512, [1152, 896]), (7, 1024, [1664, 1408])];

/// What XSAVE writes when XCR0 also has PKRU, or AMX too, as it may under the simulator.
const SIZE_WITH_PKRU: u32 = 2696;
const SIZE_WITH_AMX: u32 = 11008;
const AMX: u64 = 0x6_0000;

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

/// `None` if no CPU that can run this enclave gives the host's answer.
pub fn sanitize(leaf: u32, subleaf: u32, host: Answer, features: Features) -> Option<Answer> {
    let [mut eax, mut ebx, mut ecx, mut edx] = host;
    let avx = features.xfrm & xfrm::AVX != 0;
    let avx512 = features.xfrm & xfrm::AVX512 != 0;
    let unless = |present: bool, mask: u32| if present { 0 } else { mask };
    match (leaf, subleaf) {
        (0, _) if eax < XSAVE_LEAF => return None,
        (1, _) => {
            // The translator saves the vector registers that these bits admit to.
            let needed = bits([26, 27]) | if avx { bits([28]) } else { 0 };
            let baseline = bits([0, 8, 15, 23, 24, 25, 26]);
            if ecx & needed != needed || edx & baseline != baseline {
                return None;
            }
            // MONITOR, VMX and SMX; FMA, AVX and F16C.
            ecx &= !(bits([3, 5, 6]) | unless(avx, bits([12, 28, 29])));
        }
        (7, 0) => {
            if avx512 && ebx & bits([16]) == 0 {
                return None;
            }
            // SGX, RTM and MPX; AVX2; the AVX-512 family.
            ebx &= !(bits([2, 11, 14])
                | unless(avx, bits([5]))
                | unless(avx512, bits([16, 17, 21, 26, 27, 28, 30, 31])));
            // Protection keys, shadow stacks, Key Locker and launch control; VAES and VPCLMULQDQ;
            // AVX-512.
            ecx &= !(bits([3, 4, 7, 23, 30])
                | unless(avx, bits([9, 10]))
                | unless(avx512, bits([1, 6, 11, 12, 14])));
            // User interrupts, branch tracking and AMX; the parts of AVX-512 that the translator
            // cannot decode.
            edx &= !(bits([5, 20, 22, 24, 25]) | bits([2, 3, 8, 23]));
        }
        // Of these, the translator knows only AVX-VNNI, AVX-512's BF16 and the fast strings.
        (7, 1) => {
            eax &= bits([4, 5, 10, 11, 12]) & !(unless(avx, bits([4])) | unless(avx512, bits([5])));
            (ebx, ecx, edx) = (0, 0, 0);
        }
        // Nor does it know CLZERO and RDPRU.
        (0x8000_0008, _) => ebx &= !bits([0, 4]),
        (XSAVE_LEAF, _) => return xsave_layout(subleaf, host, features),
        (0x12 | 0x1d | 0x1e | 0x24, _) => return Some([0; 4]),
        _ => {}
    }
    Some([eax, ebx, ecx, edx])
}

fn xsave_layout(subleaf: u32, host: Answer, features: Features) -> Option<Answer> {
    let size = match features.xcr0 {
        xcr0 if xcr0 & AMX != 0 => SIZE_WITH_AMX,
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
            offsets.contains(&host[1]).then_some([*size, host[1], 0, 0])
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
    fn features_outside_xfrm_are_hidden() {
        let [_, ebx, ecx, edx] = sanitize(7, 0, [u32::MAX; 4], AVX).unwrap();
        assert_eq!([ebx >> 5 & 1, ebx >> 16 & 1, ecx >> 3 & 3, edx >> 24 & 1], [1, 0, 0, 0]);
    }

    #[test]
    fn the_host_cannot_hide_registers_from_the_translator() {
        assert_eq!(sanitize(1, 0, [0, 0, !(1 << 28), u32::MAX], AVX), None);
        assert_eq!(sanitize(7, 0, [0; 4], AVX512), None);
    }
}
