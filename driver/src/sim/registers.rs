//! The registers of a simulated CPU.

use libc::{REG_EFL, REG_RIP};
use ratel_sgx_arch::leaf;

use super::xsave::ExtendedState;

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RDX: usize = 2;
pub const RBX: usize = 3;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const R8: usize = 8;
pub const R9: usize = 9;

/// Where a signal context keeps each register, in the order of their encoding.
pub const CONTEXT_SLOTS: [i32; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

/// Bits of RFLAGS.
pub mod flag {
    pub const ALWAYS: u64 = 0x202;
    pub const ZERO: u64 = 0x40;
    pub const ARITHMETIC: u64 = 0x8d5;
    pub const TRAP: u64 = 0x100;
    pub const DIRECTION: u64 = 0x400;
    pub const RESUME: u64 = 0x1_0000;
    pub const ALIGNMENT_CHECK: u64 = 0x4_0000;
    /// What ERESUME loads: those above but for TF, and NT and ID.
    pub const RESUMED: u64 = ARITHMETIC | DIRECTION | RESUME | ALIGNMENT_CHECK | 0x4000 | 0x20_0000;
}

/// The registers of enclave code.
#[repr(C)]
pub struct Cpu {
    pub extended: ExtendedState,
    pub gprs: [u64; 16],
    pub rflags: u64,
    pub rip: u64,
    pub fs_base: u64,
    pub gs_base: u64,
}

/// Lays out registers as a signal context does.
pub fn as_context(gprs: &[u64; 16], rip: u64, rflags: u64) -> [i64; 23] {
    let mut context = [0; 23];
    let others = [(REG_RIP, rip), (REG_EFL, rflags)];
    for (slot, value) in CONTEXT_SLOTS.into_iter().zip(*gprs).chain(others) {
        context[slot as usize] = value as i64;
    }
    context
}

/// The host's registers at its ENCLU.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub gprs: [u64; 16],
    /// TF, or 0.
    pub trap_flag: u64,
    pub pkru: u32,
}

impl Caller {
    /// The general registers after an AEX, given URSP and URBP. RIP is the AEP, as RCX is.
    pub fn after_aex(&self, rsp: u64, rbp: u64) -> [u64; 16] {
        let mut gprs = [0; 16];
        (gprs[RAX], gprs[RBX], gprs[RCX]) = (leaf::ERESUME.into(), self.gprs[RBX], self.gprs[RCX]);
        (gprs[RSP], gprs[RBP]) = (rsp, rbp);
        gprs
    }
}
