//! The simulated CPU's features, and what the real one must offer for them.

use ratel_sgx_arch::xfrm;
use sgx_isa::Secs;

use super::guards::Support;
use super::{SimOptions, xsave};
use crate::confine::{self, keys::Key};
use crate::processor::{has_fsgsbase, xcr0};
use crate::{Finding, SgxVersion, Unavailable};

/// ATTRIBUTES.FLAGS.
pub mod attribute {
    use sgx_isa::AttributesFlags;

    pub const INIT: u64 = AttributesFlags::INIT.bits();
    pub const DEBUG: u64 = AttributesFlags::DEBUG.bits();
    pub const MODE64BIT: u64 = AttributesFlags::MODE64BIT.bits();
    pub const PROVISIONKEY: u64 = AttributesFlags::PROVISIONKEY.bits();
    pub const EINITTOKENKEY: u64 = AttributesFlags::EINITTOKENKEY.bits();
    pub const AEXNOTIFY: u64 = ratel_sgx_arch::aex_notify::ATTRIBUTE;
}

pub const MISC_EXINFO: u32 = sgx_isa::Miscselect::EXINFO.bits();
pub const GPRSGX_SIZE: u64 = size_of::<ratel_sgx_arch::GprSgx>() as u64;
pub const EXINFO_SIZE: u64 = size_of::<ratel_sgx_arch::ExInfo>() as u64;

#[derive(Clone, Copy)]
pub struct Model {
    pub sgx2: bool,
    pub max_enclave_size: u64,
    pub xfrm: u64,
    pub attributes: u64,
    pub miscselect: u32,
    pub options: SimOptions,
}

impl Model {
    pub fn new(version: SgxVersion, options: SimOptions) -> Result<Self, Unavailable> {
        for finding in requirements() {
            finding.require("cannot use the simulator")?;
        }
        let sgx2 = version == SgxVersion::Two;
        if sgx2 && (options.no_sgx2 || options.no_exinfo) {
            let feature = if options.no_sgx2 { "SGX2" } else { "EXINFO" };
            return Err(Unavailable {
                what: "cannot use SGX2".to_owned(),
                cause: format!("RATEL_SIM asks for a CPU without {feature}"),
                help: "use `--sgx 1`".to_owned(),
            });
        }
        let pkru = if options.no_pkru { 0 } else { xfrm::PKRU };
        let aex_notify = if sgx2 && !options.no_aex_notify { attribute::AEXNOTIFY } else { 0 };
        let keys = attribute::PROVISIONKEY | attribute::EINITTOKENKEY;
        Ok(Self {
            sgx2,
            max_enclave_size: if sgx2 { 1 << 45 } else { 1 << 35 },
            xfrm: xsave::enabled() & (xsave::REGISTERS | pkru),
            attributes: attribute::DEBUG | attribute::MODE64BIT | keys | aex_notify,
            miscselect: if sgx2 { MISC_EXINFO } else { 0 },
            options,
        })
    }

    /// The protection key for enclave pages.
    pub fn key(&self) -> Option<Key> {
        Support::get().key.filter(|_| !self.options.no_pkeys)
    }

    /// The checks of ECREATE.
    pub fn accepts(&self, secs: &Secs) -> bool {
        let (flags, xfrm) = (secs.attributes.flags.bits(), secs.attributes.xfrm);
        let misc = secs.miscselect.bits();
        let avx512 = xfrm & xfrm::AVX512;
        let frame = xsave::size(xfrm) as u64 + GPRSGX_SIZE + u64::from(misc & 1) * EXINFO_SIZE;
        let reserved = [&secs._reserved1[..], &secs._reserved2, &secs._reserved3, &secs.padding];
        secs.size.is_power_of_two()
            && (8192..=self.max_enclave_size).contains(&secs.size)
            && secs.baseaddr.is_multiple_of(secs.size)
            && secs.baseaddr < 1 << 47
            && flags & !self.attributes == 0
            && flags & attribute::MODE64BIT != 0
            && misc & !self.miscselect == 0
            && xfrm & !self.xfrm == 0
            && xfrm & xfrm::X87_SSE == xfrm::X87_SSE
            && (avx512 == 0 || avx512 == xfrm::AVX512 && xfrm & xfrm::AVX != 0)
            && [0, xfrm::AMX].contains(&(xfrm & xfrm::AMX))
            && u64::from(secs.ssaframesize) * ratel_sgx_arch::PAGE_SIZE >= frame
            && reserved.into_iter().flatten().all(|&byte| byte == 0)
    }
}

fn requirements() -> [Finding; 3] {
    [
        Finding::new("xsave", "XSAVE (required)", xcr0() != 0, "use a CPU from 2012 or later"),
        Finding::new(
            "aes-rdrand",
            "AES-NI and RDRAND (required)",
            is_x86_feature_detected!("aes") && is_x86_feature_detected!("rdrand"),
            "use a CPU that has them, and let a virtual machine see them",
        ),
        Finding::new(
            "fsgsbase",
            "the FSGSBASE instructions (required)",
            has_fsgsbase(),
            "use Linux 5.9 or later, booted without `nofsgsbase`, on a CPU that has them",
        ),
    ]
}

/// The simulator's requirements, then the checks that it makes only where the machine can, then
/// whether it can confine.
pub fn simulator_findings() -> Vec<Finding> {
    // A bad RATEL_SIM is reported by `Platform::open`.
    let options = SimOptions::from_environment().unwrap_or_default();
    let support = Support::get();
    let check = |name, description, supported: bool, switched_off: bool, remedy| {
        let remedy = if supported { "it is switched off in RATEL_SIM" } else { remedy };
        Finding::new(name, description, supported && !switched_off, remedy)
    };
    let mut findings = Vec::from(requirements());
    findings.extend([
        check(
            "protection-keys",
            "host and kernel cannot touch enclave memory",
            support.key.is_some(),
            options.no_pkeys,
            "this check needs a CPU and kernel with protection keys (`ospke` in /proc/cpuinfo)",
        ),
        check(
            "syscall-dispatch",
            "SYSCALL is illegal in the enclave",
            support.syscall_dispatch,
            false,
            "this check needs Syscall User Dispatch, in Linux 5.11 or later",
        ),
        check(
            "cpuid-faulting",
            "CPUID is illegal in the enclave",
            support.cpuid_faulting,
            options.no_cpuid_faulting,
            "this check needs a CPU with CPUID faulting (`cpuid_fault` in /proc/cpuinfo)",
        ),
        check(
            "tsc-faulting",
            "RDTSC is illegal in an SGX1 enclave",
            support.tsc_faulting,
            false,
            "this check needs prctl(PR_SET_TSC), which a sandbox may forbid",
        ),
        confine::finding(options.no_pkeys),
    ]);
    findings
}
