//! Single instructions.

use core::arch::asm;

/// Eight bytes from RDRAND, which the host cannot influence.
pub fn random() -> u64 {
    let value;
    // SAFETY: every SGX processor has RDRAND, and it touches only the register and the flags.
    unsafe { asm!("2: rdrand {0}", "jnc 2b", out(reg) value, options(nomem, nostack)) };
    value
}

/// The counter and TSC_AUX. On SGX1 this is an illegal instruction.
#[inline(never)]
pub fn timestamp() -> (u64, u32) {
    let (low, high, aux): (u32, u32, u32);
    // SAFETY: RDTSCP writes only these registers. Where it is illegal it stops the enclave.
    unsafe {
        asm!("rdtscp", out("eax") low, out("edx") high, out("ecx") aux, options(nomem, nostack));
    }
    (u64::from(high) << 32 | u64::from(low), aux)
}

pub fn xcr0() -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: an enclave cannot be entered without OSXSAVE, so XGETBV with ECX 0 is legal.
    unsafe {
        asm!("xgetbv", in("ecx") 0, out("eax") low, out("edx") high, options(nomem, nostack));
    }
    u64::from(high) << 32 | u64::from(low)
}

/// `base` must be canonical.
pub fn set_gs_base(base: u64) {
    // SAFETY: GS is the translator's; the runtime reads nothing through it.
    unsafe { asm!("wrgsbase {0}", in(reg) base, options(nomem, nostack, preserves_flags)) };
}

/// Keeps later loads from running ahead of a check on the host's data.
pub fn speculation_barrier() {
    // SAFETY: LFENCE changes no state.
    unsafe { asm!("lfence", options(nostack, preserves_flags)) };
}
