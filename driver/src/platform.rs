//! The choice of backend, and what it offers.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, io};

use ratel_sgx_arch::aex_notify;

use crate::device::Device;
use crate::{QuotingEnclave, SimOptions, hardware, sim};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Sgx,
    Sim,
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Sgx => "sgx",
            Self::Sim => "sim",
        })
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "sgx" => Ok(Self::Sgx),
            "sim" => Ok(Self::Sim),
            _ => Err(format!("unknown backend `{name}`; use `sgx` or `sim`")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SgxVersion {
    One,
    Two,
}

/// Why a backend, or confinement, cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{what}\n  cause: {cause}\n  help: {help}")]
pub struct Unavailable {
    pub what: String,
    pub cause: String,
    pub help: String,
}

/// One thing that a backend needs or can use.
#[derive(Clone, Debug)]
pub struct Finding {
    pub name: &'static str,
    pub description: &'static str,
    pub ok: bool,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn new(name: &'static str, description: &'static str, ok: bool, remedy: &str) -> Self {
        Self { name, description, ok, remedy: (!ok).then(|| remedy.to_owned()) }
    }

    pub(crate) fn require(self, what: &str) -> Result<(), Unavailable> {
        let cause = format!("this machine lacks {}", self.description);
        self.remedy.map_or(Ok(()), |help| Err(Unavailable { what: what.to_owned(), cause, help }))
    }
}

#[derive(Clone, Debug)]
pub struct Platform {
    pub backend: Backend,
    pub version: SgxVersion,
    /// The largest SIZE that ECREATE allows.
    pub max_enclave_size: u64,
    /// The XSAVE components that both the CPU's SGX and XCR0 offer.
    pub xfrm: u64,
    pub has_aex_notify: bool,
    pub(crate) options: SimOptions,
}

impl Platform {
    /// The simulator takes its test modes from `RATEL_SIM`.
    pub fn open(backend: Backend, version: SgxVersion) -> Result<Self, Unavailable> {
        match backend {
            Backend::Sim => Self::simulated(version, SimOptions::from_environment()?),
            Backend::Sgx => {
                let (max_enclave_size, xfrm) = hardware::limits(version)?;
                let (has_aex_notify, options) = (hardware::has_aex_notify(), SimOptions::default());
                Ok(Self { backend, version, max_enclave_size, xfrm, has_aex_notify, options })
            }
        }
    }

    pub fn simulated(version: SgxVersion, options: SimOptions) -> Result<Self, Unavailable> {
        let sim::Model { max_enclave_size, xfrm, attributes, .. } =
            sim::Model::new(version, options)?;
        let has_aex_notify = attributes & aex_notify::ATTRIBUTE != 0;
        Ok(Self { backend: Backend::Sim, version, max_enclave_size, xfrm, has_aex_notify, options })
    }

    #[cfg(test)]
    pub(crate) fn pretend_hardware() -> Self {
        let (backend, version, options) = (Backend::Sgx, SgxVersion::Two, SimOptions::default());
        Self { backend, version, max_enclave_size: 0, xfrm: 0, has_aex_notify: false, options }
    }

    /// Hardware has none of its own: `aesmd` runs Intel's.
    pub fn quoting_enclave(&self) -> Option<QuotingEnclave> {
        (self.backend == Backend::Sim)
            .then_some(QuotingEnclave { cpusvn_steps: self.options.cpusvn })
    }

    /// Each enclave needs this opened anew. The simulator only holds its file, so that it is as hard
    /// to come by as the real one.
    pub fn device_path(&self) -> &'static Path {
        match self.backend {
            Backend::Sgx => hardware::DEVICE.as_ref(),
            Backend::Sim => self.options.device.unwrap_or("/dev/null".as_ref()),
        }
    }

    pub fn open_device_file(&self) -> io::Result<OwnedFd> {
        File::options().read(true).write(true).open(self.device_path()).map(OwnedFd::from)
    }

    /// The interface below [`Enclave`](crate::Enclave), for an unused [`Self::open_device_file`].
    pub fn device(&self, file: OwnedFd) -> io::Result<Box<dyn Device>> {
        Ok(match self.backend {
            Backend::Sgx => Box::new(hardware::Hardware::new(file.into())?),
            Backend::Sim => Box::new(sim::Simulator::new(self, Some(file))?),
        })
    }
}
