//! What this machine's SGX offers, and how to get what it lacks.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ratel_sgx_arch::aex_notify;

use super::firmware::Cpu;
use super::{DEVICE, open_device, remove_pages, vdso};
use crate::device::RemovePages;
use crate::processor::{cpuid, has_fsgsbase, permitted_components};
use crate::{Finding, SgxVersion, Unavailable, confine};

pub(super) const SGX_LEAF: u32 = 0x12;
/// An enclave at address 0 must leave room for the host in the 47-bit address space.
const LARGEST_SIZE_LOG2: u32 = 45;

pub fn hardware_present() -> bool {
    Path::new(DEVICE).exists()
}

pub fn hardware_findings() -> Vec<Finding> {
    let device = open_device();
    let mut findings = basic_findings(&device);
    findings.extend(sgx2_findings(device.as_ref().ok()));
    findings.push(Finding::new(
        "aex-notify",
        "AEX-Notify, a defence against single-stepping",
        has_aex_notify(),
        "only an image with `aex_notify` needs it; update the microcode, and use Linux 6.2 or later",
    ));
    findings.push(confine::finding(false));
    findings
}

pub fn has_aex_notify() -> bool {
    const EDECCSSA: u32 = 1 << 11;
    cpuid(SGX_LEAF, 0).eax & EDECCSSA != 0
        && u64::from(cpuid(SGX_LEAF, 1).eax) & aex_notify::ATTRIBUTE != 0
}

/// The largest SIZE and XFRM.
pub fn limits(version: SgxVersion) -> Result<(u64, u64), Unavailable> {
    let device = open_device();
    for finding in basic_findings(&device) {
        finding.require("cannot use SGX hardware")?;
    }
    if version == SgxVersion::Two {
        for finding in sgx2_findings(device.as_ref().ok()) {
            finding.require("cannot use SGX2")?;
        }
    }
    // SIZE must lie below the limit that CPUID gives.
    let size_log2 = (cpuid(SGX_LEAF, 0).edx >> 8 & 0xff).saturating_sub(1);
    let attributes = cpuid(SGX_LEAF, 1);
    let xfrm = u64::from(attributes.edx) << 32 | u64::from(attributes.ecx);
    Ok((1 << size_log2.min(LARGEST_SIZE_LOG2), xfrm & permitted_components()))
}

fn basic_findings(device: &std::io::Result<File>) -> Vec<Finding> {
    let permission_remedy = match (device, fs::metadata(DEVICE)) {
        (Err(error), Ok(metadata)) if error.kind() == ErrorKind::PermissionDenied => format!(
            "join the device's group with `sudo usermod -aG {} $USER`, then log in again",
            metadata.gid()
        ),
        (Err(error), Ok(_)) => format!("opening it fails with: {error}"),
        _ => "get the device first".to_owned(),
    };
    let mut findings = Vec::from(Cpu::this().findings());
    findings.extend([
        Finding::new(
            "device",
            "the device /dev/sgx_enclave",
            hardware_present(),
            "use Linux 5.11 or later with CONFIG_X86_SGX; pass the device to a container",
        ),
        Finding::new(
            "permissions",
            "permission to open /dev/sgx_enclave",
            device.is_ok(),
            &permission_remedy,
        ),
        Finding::new(
            "exec-dev",
            "a /dev that allows executable mappings",
            allows_exec(device.as_ref().ok()),
            "run `sudo mount -o remount,exec /dev`",
        ),
        Finding::new(
            "vdso",
            "the vDSO's enclave entry",
            vdso::Entry::find().is_some(),
            "use Linux 5.11 or later with CONFIG_X86_SGX",
        ),
        Finding::new(
            "fsgsbase",
            "the FSGSBASE instructions",
            has_fsgsbase(),
            "boot Linux without `nofsgsbase`",
        ),
    ]);
    findings
}

fn sgx2_findings(device: Option<&File>) -> [Finding; 3] {
    let sgx = cpuid(SGX_LEAF, 0);
    // An old kernel gives ENOTTY, and a CPU without SGX2 ENODEV.
    let edmm = device.is_some_and(|device| {
        remove_pages(device, &mut RemovePages::default())
            .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    });
    [
        Finding::new("cpu-sgx2", "a CPU with SGX2", sgx.eax & 2 != 0, "use `--sgx 1`"),
        Finding::new("exinfo", "page-fault details (EXINFO)", sgx.ebx & 1 != 0, "use `--sgx 1`"),
        Finding::new(
            "edmm",
            "a driver that can grow enclaves (EDMM)",
            edmm,
            "use Linux 6.0 or later on a CPU with SGX2, or `--sgx 1`",
        ),
    ]
}

/// Asks the device's own mount where possible: in a container it is not that of `/dev`.
fn allows_exec(device: Option<&File>) -> bool {
    let mut mount = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: either call fills `mount` when it returns 0.
    unsafe {
        let result = match device {
            Some(device) => libc::fstatvfs(device.as_raw_fd(), mount.as_mut_ptr()),
            None => libc::statvfs(c"/dev".as_ptr(), mount.as_mut_ptr()),
        };
        result == 0 && mount.assume_init().f_flag & libc::ST_NOEXEC == 0
    }
}
