//! All that an enclave's measurement depends on, apart from the build.

use crate::config::enclave_options::{EnclaveOptions, SharedMemory};
use crate::config::monitors;
use crate::config::profiler_flags::ProfilerFlags;
use crate::config::size::{GIB, Size};
use crate::image::clients::Clients;
use crate::util::failure::Failure;
use ratel_abi::config::{defence, flags};
use ratel_driver::SgxVersion;
use std::env;
use std::path::Path;

const SGX1_DEFAULT_SIZE: u64 = GIB;
const SGX1_DEFAULT_TCS: u16 = 16;

pub struct Settings<'a> {
    pub version: SgxVersion,
    pub size: u64,
    pub tcs_count: u16,
    pub flags: u32,
    pub disabled_defences: u32,
    pub profiler: &'a ProfilerFlags,
    pub log_directory: Option<&'a Path>,
    pub clients: &'a Clients,
    /// Encoded, or empty.
    pub manifest: &'a [u8],
    pub policy: &'a [u8],
}

impl<'a> Settings<'a> {
    /// For an enclave with no manifest, no diagnostics and no logs.
    pub fn new(
        choices: &EnclaveOptions,
        sgx2_default_size: u64,
        profiler: &'a ProfilerFlags,
        clients: &'a Clients,
    ) -> Result<Self, Failure> {
        let (default_size, default_tcs) = match choices.version() {
            SgxVersion::One => (SGX1_DEFAULT_SIZE, SGX1_DEFAULT_TCS),
            SgxVersion::Two => (sgx2_default_size, 1),
        };
        if choices.aex_notify && choices.version() == SgxVersion::One {
            return Err(Failure::new(
                "AEX-Notify needs SGX2",
                "choose SGX2, or do without AEX-Notify",
            ));
        }
        let wanted = [
            (flags::LARGE_SSA | flags::KNOWS_DEBUGGERS, true),
            (flags::AEX_NOTIFY, choices.aex_notify),
            (flags::ISOLATE, choices.isolate),
            (flags::PUBLIC_SHARED_MEMORY, choices.shared_memory != Some(SharedMemory::Private)),
            (flags::TRANSLATOR_EXIT, profiler.act_at_exit() || !clients.0.is_empty()),
        ];
        let bits = wanted.into_iter().filter_map(|(bit, is_wanted)| is_wanted.then_some(bit));
        Ok(Self {
            version: choices.version(),
            size: choices.size.map_or(default_size, |Size(size)| size),
            tcs_count: choices.tcs.unwrap_or(default_tcs),
            flags: bits.fold(monitors::flags(&choices.monitor), |all, bit| all | bit),
            disabled_defences: if cfg!(feature = "test-hooks") {
                defences_to_disable()?
            } else {
                0
            },
            profiler,
            log_directory: None,
            clients,
            manifest: &[],
            policy: &[],
        })
    }
}

/// For a test build.
fn defences_to_disable() -> Result<u32, Failure> {
    let mut bits = 0;
    for name in env::var("RATEL_TEST_DISABLE").unwrap_or_default().split_terminator(',') {
        match defence::NAMES.iter().find(|(known, _)| *known == name) {
            Some((_, bit)) => bits |= bit,
            None => {
                return Err(Failure::new(
                    format_args!("unknown defence {name:?} in RATEL_TEST_DISABLE"),
                    format_args!("choose from {}", defence::NAMES.map(|(name, _)| name).join(", ")),
                ));
            }
        }
    }
    Ok(bits)
}
