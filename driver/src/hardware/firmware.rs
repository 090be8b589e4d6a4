//! Tells a CPU that lacks SGX from one whose firmware has it switched off.

use super::probe::{SGX_LEAF, hardware_present};
use crate::Finding;
use crate::processor::cpuid;
use std::fs;

pub struct Cpu {
    has_sgx: bool,
    has_sgx_instructions: bool,
    has_launch_control: bool,
    /// Only Linux can read the firmware's choices. It takes from this list what they forbid.
    flags: String,
}

impl Cpu {
    pub fn this() -> Self {
        let features = cpuid(7, 0);
        let has_sgx = features.ebx & 1 << 2 != 0;
        Self {
            has_sgx,
            has_sgx_instructions: has_sgx && cpuid(SGX_LEAF, 0).eax & 1 != 0,
            has_launch_control: features.ecx & 1 << 30 != 0,
            // The device needs both, and the file is slow to read.
            flags: match hardware_present() {
                true => "sgx sgx_lc".into(),
                false => fs::read_to_string("/proc/cpuinfo").unwrap_or_default(),
            },
        }
    }

    pub fn findings(&self) -> [Finding; 3] {
        let is_allowed = |flag| self.flags.split_whitespace().any(|word| word == flag);
        [
            Finding::new(
                "cpu-sgx",
                "a CPU with SGX",
                self.has_sgx,
                "use an Intel machine that has it, or `--backend sim`; a virtual machine must be given it",
            ),
            Finding::new(
                "firmware",
                "SGX switched on in the firmware",
                self.has_sgx_instructions && is_allowed("sgx"),
                "set SGX to Enabled, not Software Controlled, in the firmware; `dmesg | grep -i sgx` \
                 gives Linux's reason, from 5.11 on",
            ),
            Finding::new(
                "launch-control",
                "flexible launch control",
                self.has_launch_control && is_allowed("sgx_lc"),
                match self.has_launch_control {
                    true => "set SGX launch control to Unlocked in the firmware",
                    false => "Linux needs it, so use a CPU that has it",
                },
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_obstacle_is_named() {
        for ([has_sgx, has_sgx_instructions, has_launch_control], flags, remedy) in [
            ([true, true, true], "fpu sgx sgx_lc", None),
            ([false, false, false], "fpu", Some("use an Intel machine")),
            ([true, false, true], "fpu", Some("set SGX to Enabled")),
            ([true, true, true], "fpu sgx_lc", Some("set SGX to Enabled")),
            ([true, true, true], "fpu sgx", Some("launch control to Unlocked")),
            ([true, true, false], "fpu sgx", Some("use a CPU that has it")),
        ] {
            let cpu =
                Cpu { has_sgx, has_sgx_instructions, has_launch_control, flags: flags.into() };
            let first = cpu.findings().into_iter().find_map(|finding| finding.remedy);
            assert_eq!(first.is_some(), remedy.is_some(), "{flags}");
            assert!(first.unwrap_or_default().contains(remedy.unwrap_or_default()), "{flags}");
        }
    }
}
