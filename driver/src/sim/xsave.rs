//! Extended state in the standard XSAVE format, with the offsets of the real CPU: enclave code runs
//! XSAVE and XRSTOR natively.

use std::ops::Range;
use std::sync::OnceLock;

use ratel_sgx_arch::xfrm;

use crate::processor::{cpuid, permitted_components};

/// The components that hold registers and that the simulator offers.
pub const REGISTERS: u64 = xfrm::X87_SSE | xfrm::AVX | xfrm::AVX512 | xfrm::AMX;

/// The size of an image with all of them.
pub const LARGEST: usize = 11008;

const FCW: usize = 0;
const MXCSR: usize = 24;
const XMM: Range<usize> = 160..416;
const XSTATE_BV: usize = 512;
const EXTENDED: usize = 576;
const COMPONENTS: usize = 19;

struct Layout {
    enabled: u64,
    components: [Range<usize>; COMPONENTS],
}

fn layout() -> &'static Layout {
    static LAYOUT: OnceLock<Layout> = OnceLock::new();
    LAYOUT.get_or_init(|| {
        let enabled = permitted_components() & (REGISTERS | xfrm::PKRU);
        let components = std::array::from_fn(|index| {
            if index < 2 || enabled & 1 << index == 0 {
                return 0..0;
            }
            let component = cpuid(0xd, index as u32);
            component.ebx as usize..(component.ebx + component.eax) as usize
        });
        Layout { enabled, components }
    })
}

/// The components that this machine has, of those that the simulator knows.
pub fn enabled() -> u64 {
    layout().enabled
}

fn ranges(components: u64) -> impl Iterator<Item = Range<usize>> {
    let (all, mut left) = (&layout().components, components);
    std::iter::from_fn(move || {
        let range = all.get(left.trailing_zeros() as usize)?;
        left &= left - 1;
        Some(range.clone())
    })
}

pub fn size(components: u64) -> usize {
    ranges(components).map(|range| range.end).fold(EXTENDED, usize::max)
}

/// An image that XRSTOR always accepts, and PKRU beside it. Past the header, the bytes of an absent
/// component mean nothing.
#[repr(C, align(64))]
pub struct ExtendedState {
    image: [u8; LARGEST],
    pub pkru: u32,
}

impl ExtendedState {
    pub fn new() -> Self {
        Self { image: [0; LARGEST], pkru: 0 }
    }

    /// The state in which a well-behaved host enters.
    pub fn reset(&mut self) {
        self.image[..EXTENDED].fill(0);
        self.put(FCW, 0x037f_u16.to_le_bytes());
        self.put(MXCSR, 0x1f80_u32.to_le_bytes());
    }

    /// Rounding towards zero, single precision, a full x87 stack and junk in the XMM registers.
    pub fn make_hostile(&mut self) {
        self.put(FCW, [0x7f, 0x0c, 0, 0, 0xff]);
        self.put(MXCSR, 0xffc0_u32.to_le_bytes());
        self.image[XMM].fill(0xa5);
        self.put(XSTATE_BV, xfrm::X87_SSE.to_le_bytes());
    }

    /// Takes the state from a signal frame's image.
    pub fn capture(&mut self, frame: &[u8]) {
        self.load(frame, enabled());
    }

    /// The components outside `xfrm` that hold something. They are empty at every entry.
    pub fn used_outside(&self, xfrm: u64) -> u64 {
        let suspects = components(&self.image) & REGISTERS & !xfrm;
        let mut bytes = ranges(suspects).flat_map(|range| &self.image[range]);
        if bytes.any(|&byte| byte != 0) { suspects } else { 0 }
    }

    /// Writes the XSAVE region of an SSA frame, as an AEX does.
    pub fn save(&self, frame: &mut [u8], xfrm: u64) {
        frame[..XMM.end].copy_from_slice(&self.image[..XMM.end]);
        let present = (components(&self.image) | xfrm::PKRU) & xfrm;
        frame[XSTATE_BV..][..8].copy_from_slice(&present.to_le_bytes());
        frame[XSTATE_BV + 8..][..16].fill(0);
        for range in ranges(present & REGISTERS) {
            frame[range.clone()].copy_from_slice(&self.image[range]);
        }
        ranges(xfrm & !present & REGISTERS).for_each(|range| frame[range].fill(0));
        for range in ranges(xfrm & xfrm::PKRU) {
            frame[range][..4].copy_from_slice(&self.pkru.to_le_bytes());
        }
    }

    /// Reads the XSAVE region of an SSA frame as ERESUME does. Returns whether it was well-formed.
    pub fn restore(&mut self, frame: &[u8], xfrm: u64) -> bool {
        let valid = components(frame) & !xfrm == 0
            && frame[XSTATE_BV + 8..][..16] == [0; 16]
            && frame[MXCSR + 2..][..2] == [0; 2];
        if valid {
            self.load(frame, xfrm);
        }
        valid
    }

    fn load(&mut self, frame: &[u8], wanted: u64) {
        let present = components(frame) & wanted;
        self.image[..XMM.end].copy_from_slice(&frame[..XMM.end]);
        self.put(XSTATE_BV, (present & REGISTERS).to_le_bytes());
        for range in ranges(present & REGISTERS) {
            self.image[range.clone()].copy_from_slice(&frame[range]);
        }
        for range in ranges(wanted & xfrm::PKRU) {
            let saved = u32::from_le_bytes(field(frame, range.start));
            self.pkru = if present & xfrm::PKRU != 0 { saved } else { 0 };
        }
    }

    fn put<const N: usize>(&mut self, offset: usize, bytes: [u8; N]) {
        self.image[offset..][..N].copy_from_slice(&bytes);
    }
}

fn components(image: &[u8]) -> u64 {
    u64::from_le_bytes(field(image, XSTATE_BV))
}

fn field<const N: usize>(image: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| image[offset + index])
}
