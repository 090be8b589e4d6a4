//! What a genuine quote must show.

use super::Reason;
use super::advisories::{self, STATUSES, Source, UP_TO_DATE};
use super::genuine::PlatformState;
use super::quote::Quote;
use crate::config::hashes::{bytes, hash};
use clap::Args;
use clap::builder::PossibleValuesParser;

#[derive(Args, Clone, Default)]
pub struct Expectation {
    /// The enclave's measurement. With several, any will do
    #[arg(long, value_name = "HEX", value_parser = hash)]
    pub mrenclave: Vec<[u8; 32]>,
    /// The hash of the key that signed it
    #[arg(long, value_name = "HEX", value_parser = hash, requires = "product_id")]
    pub mrsigner: Option<[u8; 32]>,
    /// Which of its signer's products it is
    #[arg(long, value_name = "N")]
    pub product_id: Option<u16>,
    /// Its lowest acceptable security version
    #[arg(long, value_name = "N", default_value = "0")]
    pub min_version: u16,
    /// The data that it vouches for: up to 64 bytes, after which zeros must follow
    #[arg(long, value_name = "HEX", value_parser = report_data)]
    pub report_data: Option<[u8; 64]>,
    /// Accept a platform with this status. Its advisories must be allowed too
    #[arg(long, value_name = "STATUS", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = status())]
    pub allow_tcb: Vec<String>,
    /// Accept a platform to which this advisory applies, as well as those that Ratel mitigates
    #[arg(long, value_name = "INTEL-SA-NUMBER", value_delimiter = ',', value_parser = advisories::parse)]
    pub allow_advisory: Vec<String>,
    /// Accept a debug enclave, whose memory the host can read and change
    #[arg(long)]
    pub allow_debug: bool,
    /// Accept a quote from Ratel's simulator, which anyone can forge
    #[arg(long)]
    pub allow_simulated: bool,
}

fn status() -> PossibleValuesParser {
    PossibleValuesParser::new([UP_TO_DATE].into_iter().chain(STATUSES.map(|(name, _)| name)))
}

fn report_data(text: &str) -> Result<[u8; 64], String> {
    let (bytes, mut data) = (bytes(text)?, [0; 64]);
    data.get_mut(..bytes.len()).ok_or("give at most 64 bytes")?.copy_from_slice(&bytes);
    Ok(data)
}

impl Expectation {
    pub fn names_an_enclave(&self) -> bool {
        !self.mrenclave.is_empty() || self.mrsigner.is_some()
    }

    /// Every way in which the quote falls short.
    pub fn compare(&self, quote: &Quote, platform: &PlatformState, source: Source) -> Vec<Reason> {
        let mut reasons = Vec::new();
        let mut object = |is_wrong: bool, code, message: &str, help: &str| {
            reasons.extend(is_wrong.then(|| Reason::new(code, message, help)));
        };
        let enclave = &quote.enclave;
        object(
            quote.is_simulated() && !self.allow_simulated,
            "simulated",
            "the quote is from Ratel's simulator, so anyone could have made it",
            "for a test, add --allow-simulated",
        );
        object(
            quote.is_debug() && !self.allow_debug,
            "debug",
            "it is a debug enclave, whose memory the host can read and change",
            "for a test, add --allow-debug",
        );
        object(
            !self.mrenclave.is_empty() && !self.mrenclave.contains(&enclave.mr_enclave),
            "mrenclave",
            "it is another enclave: its measurement is not the expected one",
            "compare --mrenclave with the measurement of what you built",
        );
        object(
            self.mrsigner.is_some_and(|expected| expected != enclave.mr_signer),
            "mrsigner",
            "the enclave was signed with another key",
            "compare --mrsigner with the hash of your key",
        );
        object(
            self.product_id.is_some_and(|expected| expected != enclave.isv_prod_id),
            "product-id",
            &format!("the enclave is another product, number {}", enclave.isv_prod_id),
            "check --product-id",
        );
        object(
            enclave.isv_svn < self.min_version,
            "version",
            &format!("its security version, {}, is below {}", enclave.isv_svn, self.min_version),
            "run a newer version of the enclave",
        );
        object(
            self.report_data.is_some_and(|expected| expected != enclave.report_data),
            "report-data",
            "the quote vouches for other data, so it may be an old one, or someone else's",
            "have the enclave write that data to user_report_data, and make another quote",
        );
        reasons.extend(advisories::objections(
            platform,
            [&self.allow_tcb, &self.allow_advisory],
            source,
        ));
        reasons
    }
}
