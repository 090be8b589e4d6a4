//! What the options of a plain run, or the lines of a manifest, say about the enclave.

use crate::config::monitors;
use crate::config::size::Size;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};

use ratel_driver::SgxVersion;

#[derive(Args, Clone, Default)]
pub struct EnclaveOptions {
    /// 2 adds memory on demand; 1 adds all of it before the start [default: 2]
    #[arg(long, value_name = "VERSION", value_parser = sgx_version())]
    pub sgx: Option<SgxVersion>,
    /// The enclave's size, a power of two [default: the CPU's limit up to 32T; 1G with --sgx 1]
    #[arg(long)]
    pub size: Option<Size>,
    /// The thread control structures to start with [default: 1; 16 with --sgx 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    pub tcs: Option<u16>,
    /// Whether the host can read and change shared memory [default: public; in an image, private]
    #[arg(long, value_name = "MODE")]
    pub shared_memory: Option<SharedMemory>,
    /// What `wrpkru` or `exit-target` does about a violation [default: stop]
    #[arg(long, value_name = "NAME=stop|log|off")]
    pub monitor: Vec<monitors::Choice>,
    /// Keep the program's loads and stores away from Ratel and the host
    #[arg(long)]
    pub isolate: bool,
    /// Use AEX-Notify, so that the host cannot single-step the enclave. It needs a CPU that has it
    #[arg(long)]
    pub aex_notify: bool,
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

impl EnclaveOptions {
    pub fn version(&self) -> SgxVersion {
        self.sgx.unwrap_or(SgxVersion::Two)
    }
}
