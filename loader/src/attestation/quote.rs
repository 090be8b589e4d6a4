//! A quote, and what it claims.

use crate::keys::certificate;
use crate::util::failure::Failure;
use crate::util::whole_files;
use base64::prelude::{BASE64_STANDARD, Engine};
use dcap_qvl::quote::EnclaveReport;
use sgx_isa::AttributesFlags;
use std::path::Path;

/// Version 3, which is that of SGX.
const START: [u8; 2] = [3, 0];
const WHAT: &str =
    "a DCAP quote of an SGX enclave, as bytes, hexadecimal or Base64, or an RA-TLS certificate";

pub struct Quote {
    pub bytes: Vec<u8>,
    pub parts: dcap_qvl::quote::Quote,
    /// Unproven until [`super::genuine::check`] has passed.
    pub enclave: EnclaveReport,
}

impl Quote {
    /// From an RA-TLS certificate, with the report data that would vouch for that one's key.
    pub fn read(path: &Path) -> Result<(Self, Option<[u8; 64]>), Failure> {
        let file = whole_files::read(path, WHAT)?;
        let outcome = match certificate::parse(&file) {
            Some(it) => (it.quote.ok_or("the certificate carries none"))
                .and_then(|quote| Ok((Self::parse(&quote)?, Some(it.report_data)))),
            None => Self::parse(&file).map(|quote| (quote, None)),
        };
        outcome.map_err(|cause| {
            let path = path.display();
            Failure::new(format_args!("{path} is no quote: {cause}"), format_args!("name {WHAT}"))
        })
    }

    pub fn parse(file: &[u8]) -> Result<Self, &'static str> {
        let text: Vec<u8> = file.iter().copied().filter(|it| !it.is_ascii_whitespace()).collect();
        let forms =
            [Some(file.into()), hex::decode(&text).ok(), BASE64_STANDARD.decode(&text).ok()];
        let bytes: Vec<u8> = (forms.into_iter().flatten().find(|it| it.starts_with(&START)))
            .ok_or("it does not start with version 3 of the format")?;
        let parts =
            dcap_qvl::quote::Quote::parse(&bytes).map_err(|_| "it is cut short or damaged")?;
        let enclave = *parts.report.as_sgx().ok_or("it is not from an SGX enclave")?;
        Ok(Self { bytes, parts, enclave })
    }

    pub fn is_simulated(&self) -> bool {
        ratel_driver::is_simulated_cpusvn(&self.enclave.cpu_svn)
    }

    pub fn has_aex_notify(&self) -> bool {
        let flags = self.enclave.attributes.first_chunk().expect("the flags come first");
        u64::from_le_bytes(*flags) & ratel_sgx_arch::aex_notify::ATTRIBUTE != 0
    }

    pub fn is_debug(&self) -> bool {
        u64::from(self.enclave.attributes[0]) & AttributesFlags::DEBUG.bits() != 0
    }
}
