//! A quote, and what it claims.

use crate::keys::certificate;
use crate::util::failure::Failure;
use crate::util::whole_files;
use base64::prelude::{BASE64_STANDARD, Engine};
use dcap_qvl::quote::EnclaveReport;
use sgx_isa::AttributesFlags;
use std::path::Path;

/// The type of certification data that is the platform's certificate with its issuers.
const CERTIFICATE_CHAIN: u16 = 5;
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
            let what = if cause.ends_with("cannot judge") {
                "is another kind of quote"
            } else {
                "is no quote"
            };
            Failure::new(format_args!("{path} {what}: {cause}"), format_args!("name {WHAT}"))
        })
    }

    pub fn parse(file: &[u8]) -> Result<Self, &'static str> {
        let text: Vec<u8> = file.iter().copied().filter(|it| !it.is_ascii_whitespace()).collect();
        let digits = text.strip_prefix(b"0x").or(text.strip_prefix(b"0X")).unwrap_or(&text);
        let forms =
            [Some(file.to_vec()), hex::decode(digits).ok(), BASE64_STANDARD.decode(&text).ok()];
        // The version, the kind of key, and in later versions the kind of enclave.
        let bytes = forms.into_iter().flatten().find(|it| matches!(it[..], [1..=5, 0, ..]));
        let bytes = match bytes.as_deref() {
            Some([3, ..]) => bytes.expect("it has matched"),
            Some([4 | 5, 0, _, 0, 0x81, 0, 0, 0, ..]) => {
                return Err("it is from TDX, which Ratel cannot judge");
            }
            Some([4 | 5, 0, 2 | 3, 0, ..]) => {
                return Err("it has version 4 or 5 of the format, which Ratel cannot judge");
            }
            Some([1 | 2, 0, 0 | 1, 0, ..]) => {
                return Err("it is an EPID quote, which Ratel cannot judge");
            }
            _ => return Err("it does not start with version 3 of the format"),
        };
        let parts =
            dcap_qvl::quote::Quote::parse(&bytes).map_err(|_| "it is cut short or damaged")?;
        let enclave = *parts.report.as_sgx().ok_or("it is not from an SGX enclave")?;
        Ok(Self { bytes, parts, enclave })
    }

    /// Otherwise it has only the platform's id, which is called the PPID.
    pub fn has_certificate(&self) -> bool {
        self.parts.inner_cert_type() == CERTIFICATE_CHAIN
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
