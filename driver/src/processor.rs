//! What this CPU and kernel offer to user code.

use std::arch::x86_64::{__cpuid, __cpuid_count, _xgetbv, CpuidResult};

use ratel_sgx_arch::xfrm;

/// A CPUID leaf, or zeros if the CPU lacks it.
pub fn cpuid(leaf: u32, subleaf: u32) -> CpuidResult {
    if leaf <= __cpuid(0).eax {
        __cpuid_count(leaf, subleaf)
    } else {
        CpuidResult { eax: 0, ebx: 0, ecx: 0, edx: 0 }
    }
}

/// The enabled XSAVE components, or 0 without XSAVE.
pub fn xcr0() -> u64 {
    if !is_x86_feature_detected!("xsave") {
        return 0;
    }
    // SAFETY: XSAVE was just detected, and register 0 always exists.
    unsafe { _xgetbv(0) }
}

/// The same, but without AMX unless the kernel lets this process and its children use that.
pub fn permitted_components() -> u64 {
    const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;
    let tile_data = u64::from(xfrm::TILE_DATA.trailing_zeros());
    // SAFETY: the call takes no pointers.
    let ask = || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, tile_data) };
    if xcr0() & xfrm::AMX == xfrm::AMX && ask() == 0 { xcr0() } else { xcr0() & !xfrm::AMX }
}

/// Whether the kernel has enabled RDPKRU and WRPKRU.
pub fn has_protection_keys() -> bool {
    xcr0() & xfrm::PKRU != 0 && cpuid(7, 0).ecx & 1 << 4 != 0
}

pub fn auxiliary_value(key: libc::c_ulong) -> u64 {
    // SAFETY: `getauxval` takes any key and only reads.
    unsafe { libc::getauxval(key) }
}

/// Whether the kernel lets user code run WRFSBASE and WRGSBASE.
pub fn has_fsgsbase() -> bool {
    auxiliary_value(libc::AT_HWCAP2) & 2 != 0
}
