//! What the options of a plain run, or the lines of a manifest, say about the enclave.

use crate::clients::Clients;
use crate::enclave::Settings;
use crate::failure::Failure;
use crate::monitors;
use crate::profiler_flags::ProfilerFlags;
use crate::size::{GIB, Size};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use ratel_abi::config::{defence, flags};
use ratel_driver::SgxVersion;
use std::env;

const SGX1_DEFAULT_SIZE: u64 = GIB;
const SGX1_DEFAULT_TCS: u16 = 16;

#[derive(Args, Clone, Default)]
pub struct Choices {
    /// 2 adds memory on demand; 1 adds all of it before the start [default: 2]
    #[arg(long, value_name = "VERSION", value_parser = sgx_version())]
    pub sgx: Option<SgxVersion>,
    /// The enclave's size, a power of two [default: the CPU's limit up to 1T; 1G with --sgx 1]
    #[arg(long)]
    pub size: Option<Size>,
    /// The thread control structures to start with [default: 1; 16 with --sgx 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    pub tcs: Option<u16>,
    /// Where shared mappings live: in host memory, or in a copy that is written back [default: public]
    #[arg(long, value_name = "MODE")]
    pub shared_memory: Option<SharedMemory>,
    /// What `wrpkru` or `exit-target` does about a violation [default: stop]
    #[arg(long, value_name = "NAME=stop|log|off")]
    pub monitor: Vec<monitors::Choice>,
    /// Keep the program's loads and stores away from Ratel and the host
    #[arg(long)]
    pub isolate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SharedMemory {
    Public,
    Private,
}

fn sgx_version() -> impl TypedValueParser<Value = SgxVersion> {
    PossibleValuesParser::new(["1", "2"])
        .map(|name| if name == "1" { SgxVersion::One } else { SgxVersion::Two })
}

impl Choices {
    pub fn version(&self) -> SgxVersion {
        self.sgx.unwrap_or(SgxVersion::Two)
    }

    /// For an enclave with no manifest, no diagnostics and no logs.
    pub fn settings<'a>(
        &self,
        sgx2_default_size: u64,
        profiler: &'a ProfilerFlags,
        clients: &'a Clients,
    ) -> Result<Settings<'a>, Failure> {
        let (default_size, default_tcs) = match self.version() {
            SgxVersion::One => (SGX1_DEFAULT_SIZE, SGX1_DEFAULT_TCS),
            SgxVersion::Two => (sgx2_default_size, 1),
        };
        let wanted = [
            (flags::ISOLATE, self.isolate),
            (flags::PUBLIC_SHARED_MEMORY, self.shared_memory != Some(SharedMemory::Private)),
            (flags::TRANSLATOR_EXIT, profiler.act_at_exit() || !clients.0.is_empty()),
        ];
        let bits = wanted.into_iter().filter_map(|(bit, is_wanted)| is_wanted.then_some(bit));
        Ok(Settings {
            version: self.version(),
            size: self.size.map_or(default_size, |Size(size)| size),
            tcs_count: self.tcs.unwrap_or(default_tcs),
            flags: bits.fold(monitors::flags(&self.monitor), |all, bit| all | bit),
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
