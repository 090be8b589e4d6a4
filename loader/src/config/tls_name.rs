//! A host's name or address, for the certificate of RA-TLS.

use rustls::pki_types::ServerName;
use std::str::FromStr;

#[derive(Clone)]
pub struct TlsName(pub String);

impl FromStr for TlsName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = ServerName::try_from(text.strip_prefix("*.").unwrap_or(text)).is_ok();
        let name = is_valid.then(|| Self(text.trim_end_matches('.').to_lowercase()));
        name.ok_or("write a host's name in ASCII or its address, with no port, such as \"api.example\" or \"192.0.2.1\"")
    }
}
