//! The first SSA frame of a TCS, in which an AEX has saved the interrupted code.

use ratel_abi::config::{flags, tcs_slot};
use ratel_sgx_arch::{ExInfo, GprSgx, PAGE_SIZE};
use ratel_x86::context::{Context, ExtendedState};
use zerocopy::transmute;

const CLEAN_FLAGS: u64 = 0x202;
const SIZE: usize = tcs_slot::ssa_frame_pages(flags::LARGE_SSA) as usize * PAGE_SIZE as usize;
const UNUSED: usize = SIZE - size_of::<ExtendedState>() - size_of::<ExInfo>() - size_of::<GprSgx>();

#[repr(C)]
pub(super) struct SsaFrame {
    extended: ExtendedState,
    /// The tiles are here, and only the CPU touches them.
    unused: [u8; UNUSED],
    pub details: ExInfo,
    pub saved: GprSgx,
}

const _: () = assert!(size_of::<SsaFrame>() == SIZE);

impl SsaFrame {
    pub fn copy_to(&self, context: &mut Context) {
        let GprSgx { gprs, rflags, rip, .. } = self.saved;
        let mut registers = [rflags; 18];
        registers[..16].copy_from_slice(&gprs);
        registers[17] = rip;
        context.registers = transmute!(registers);
        context.extended.clone_from(&self.extended);
    }

    pub fn copy_from(&mut self, context: &Context) {
        let [gprs @ .., rflags, rip]: [u64; 18] = transmute!(context.registers);
        (self.saved.gprs, self.saved.rflags, self.saved.rip) = (gprs, rflags, rip);
        self.extended.clone_from(&context.extended);
    }

    /// To code of the runtime's that needs no register.
    pub fn redirect(&mut self, pc: u64) {
        (self.saved.rip, self.saved.rflags) = (pc, CLEAN_FLAGS);
    }
}
