//! Fetches a quote's collateral from a Provisioning Certificate Caching Service, by version 4 of
//! its interface.

use super::collateral::Collateral;
use super::quote::Quote;
use crate::keys::certificate;
use crate::util::failure::Failure;
use dcap_qvl::intel::{parse_pck_extension, pck_ca, quote_ca, quote_fmspc};
use dcap_qvl::quote::EncryptedPpidParams;
use percent_encoding::percent_decode;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;
use ureq::Agent;
use ureq::http::HeaderMap;
use ureq::tls::{RootCerts, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(30);
const INTERFACE: &str = "/sgx/certification/v4";
const DER_SEQUENCE: u8 = 0x30;

pub struct Pccs {
    agent: Agent,
    base: String,
}

struct Reply {
    url: String,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Pccs {
    pub fn new(url: &str, is_insecure: bool) -> Self {
        let provider = Arc::new(crate::util::tls::provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .disable_verification(is_insecure)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder().timeout_global(Some(TIMEOUT)).max_redirects(0);
        Self {
            agent: config.http_status_as_error(false).tls_config(tls.build()).build().into(),
            base: url.trim_end_matches('/').trim_end_matches(INTERFACE).to_owned() + INTERFACE,
        }
    }

    pub fn collateral_for(&self, quote: &Quote) -> Result<Collateral, Failure> {
        let chain = quote
            .parts
            .encrypted_ppid_params()
            .ok()
            .map(|it| self.certificate(quote, &it))
            .transpose()?;
        let facts = match &chain {
            Some(chain) => certificate::der_of(chain.as_bytes())
                .and_then(|it| Some((parse_pck_extension(&it).ok()?.fmspc, pck_ca(&it).ok()?))),
            None => quote_fmspc(&quote.parts).ok().zip(quote_ca(&quote.parts).ok()),
        };
        let Some((model, issuer)) = facts else {
            return Err(Failure::new(
                "the quote holds no readable certificate of its platform",
                "register the quoting machine with a PCCS, and have it make another",
            ));
        };
        let platform = self.get(&format!("tcb?fmspc={}", hex::encode_upper(model)))?;
        let quoting_enclave = self.get("qe/identity")?;
        let revoked = self.get(&format!("pckcrl?ca={}&encoding=der", issuer.as_id_str()))?;
        let (tcb_info, tcb_info_signature) = platform.signed("tcbInfo")?;
        let (qe_identity, qe_identity_signature) = quoting_enclave.signed("enclaveIdentity")?;
        Ok(Collateral {
            root_ca_crl: self.get("rootcacrl")?.der()?,
            pck_crl: revoked.der()?,
            pck_crl_issuer_chain: revoked.chain("SGX-PCK-CRL-Issuer-Chain")?,
            tcb_info,
            tcb_info_signature,
            tcb_info_issuer_chain: platform.chain("TCB-Info-Issuer-Chain")?,
            qe_identity,
            qe_identity_signature,
            qe_identity_issuer_chain: quoting_enclave.chain("SGX-Enclave-Identity-Issuer-Chain")?,
            pck_certificate_chain: chain,
        })
    }

    /// The platform's, with its issuers, for a quote that has only an encrypted PPID.
    fn certificate(&self, quote: &Quote, id: &EncryptedPpidParams) -> Result<String, Failure> {
        let fields: [(_, &[u8]); 5] = [
            ("qeid", quote.parts.qeid()),
            ("encrypted_ppid", &id.encrypted_ppid),
            ("cpusvn", &id.cpusvn),
            ("pcesvn", &id.pcesvn.to_le_bytes()),
            ("pceid", &id.pceid),
        ];
        let query =
            fields.map(|(name, bytes)| format!("{name}={}", hex::encode_upper(bytes))).join("&");
        let reply = self.get(&format!("pckcert?{query}"))?;
        Ok(format!(
            "{}\n{}",
            String::from_utf8_lossy(&reply.body).trim(),
            reply.chain("SGX-PCK-Certificate-Issuer-Chain")?
        ))
    }

    fn get(&self, resource: &str) -> Result<Reply, Failure> {
        let url = format!("{}/{resource}", self.base);
        let unreachable = |error| {
            Failure::new(
                format_args!("cannot fetch {url}: {error}"),
                "check --pccs; for a certificate of its own, set SSL_CERT_FILE or add --pccs-insecure",
            )
        };
        let (head, mut body) = self.agent.get(&url).call().map_err(unreachable)?.into_parts();
        if !head.status.is_success() {
            return Err(Failure::new(
                format_args!("cannot fetch {url}: the answer is {}", head.status),
                "check --pccs, and that the service has this platform's collateral",
            ));
        }
        Ok(Reply { body: body.read_to_vec().map_err(unreachable)?, headers: head.headers, url })
    }
}

impl Reply {
    fn lacks(&self, what: impl Display) -> Failure {
        Failure::new(
            format_args!("the answer from {} has no {what}", self.url),
            "give --pccs the address of a PCCS",
        )
    }

    fn chain(&self, header: &str) -> Result<String, Failure> {
        let value = self.headers.get(header).ok_or_else(|| self.lacks(header))?;
        Ok(percent_decode(value.as_bytes()).decode_utf8_lossy().into())
    }

    /// A PCCS sends some revocation lists in hexadecimal.
    fn der(&self) -> Result<Vec<u8>, Failure> {
        let der = hex::decode(self.body.trim_ascii()).unwrap_or_else(|_| self.body.clone());
        if der.first() == Some(&DER_SEQUENCE) {
            Ok(der)
        } else {
            Err(self.lacks("revocation list"))
        }
    }

    /// The very text of a field, since that is what the signature covers, and the signature.
    fn signed(&self, field: &str) -> Result<(String, Vec<u8>), Failure> {
        let parts = || {
            let fields: BTreeMap<&str, &RawValue> = serde_json::from_slice(&self.body).ok()?;
            let signature = hex::decode(fields.get("signature")?.get().trim_matches('"')).ok()?;
            Some((fields.get(field)?.get().into(), signature))
        };
        parts().ok_or_else(|| self.lacks(format_args!("signed {field}")))
    }
}
