//! `ratel verify`.

use super::print;
use crate::attestation::REJECTED;
use crate::attestation::advisories::Source;
use crate::attestation::collateral::{self, Collateral};
use crate::attestation::evidence::{self, ExpectedRun, Frames, receipts::Receipts};
use crate::attestation::expectation::Expectation;
use crate::attestation::genuine::{self, PlatformState};
use crate::attestation::peer::{self, Peer};
use crate::attestation::{Reason, pccs::Pccs, quote::Quote};
use crate::keys::certificate;
use crate::util::failure::Failure;
use crate::util::whole_files;
use chrono::{DateTime, NaiveDate, NaiveTime};
use clap::Args;
use ratel_secrets::evidence::RECEIPTS;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

#[derive(Args)]
pub struct Options {
    /// A DCAP quote, as bytes, hexadecimal or Base64; an RA-TLS certificate; or a run's receipts. Or a server to
    /// ask for its certificate: https://HOST:PORT, tls://HOST:PORT or postgresql://HOST:PORT
    quote: PathBuf,
    /// Keep that server's certificate if it is accepted, for clients to trust as their only root
    #[arg(long, value_name = "FILE")]
    save_certificate: Option<PathBuf>,
    #[command(flatten)]
    checks: Checks,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Checks {
    /// Intel's word on the platform, as a file. A simulated quote needs none
    #[arg(long, value_name = "FILE", conflicts_with = "pccs")]
    collateral: Option<PathBuf>,
    /// Fetch the collateral from this caching service
    #[arg(long, value_name = "URL")]
    pccs: Option<String>,
    /// Do not check that service's TLS certificate. The collateral's signatures are still checked
    #[arg(long, requires = "pccs")]
    pccs_insecure: bool,
    /// Keep the collateral, if the quote is genuine by it
    #[arg(long, value_name = "FILE")]
    save_collateral: Option<PathBuf>,
    /// Judge as of this time: 2025-07-01, 2025-07-01T12:00:00Z, or seconds since 1970 [default: now]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    at: Option<u64>,
    #[command(flatten)]
    pub expectation: Expectation,
    #[command(flatten)]
    pub expected_run: ExpectedRun,
}

fn seconds(text: &str) -> Result<u64, &'static str> {
    let midnight = |day: NaiveDate| day.and_time(NaiveTime::MIN).and_utc().timestamp();
    let moment = DateTime::parse_from_rfc3339(text).map(|moment| moment.timestamp());
    let seconds = moment.or_else(|_| text.parse().map(midnight)).ok().or(text.parse().ok());
    (seconds.and_then(|seconds| seconds.try_into().ok()))
        .ok_or("give YYYY-MM-DD, a time with its zone as in RFC 3339, or seconds since 1970")
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let url = options.quote.to_str().filter(|it| it.contains("://") && !options.quote.exists());
    let (quote, for_its_key, certificate) = match url {
        Some(url) => {
            let peer: Peer = url.parse().map_err(|help| {
                Failure::new(format_args!("{url:?} is no server's address"), help)
            })?;
            let (_, certificate) =
                peer::runtime()?.block_on(peer.connect()).map_err(|it| peer.failure(it))?;
            peer.quote_in(&certificate).map(|(quote, data)| (quote, Some(data), certificate))?
        }
        None if options.save_certificate.is_some() => {
            return Err(Failure::new(
                "a quote vouches only for a certificate's key, and not for the rest of a file",
                "give --save-certificate the server's address, such as https://HOST:PORT",
            ));
        }
        None if Frames::are_at(&options.quote, RECEIPTS) => return verify_receipts(options),
        None => Quote::read(&options.quote).map(|(quote, data)| (quote, data, Vec::new()))?,
    };
    if options.checks.expected_run.are_given() {
        return Err(Failure::new(
            format_args!(
                "--nonce and --policy are for receipts, and {} is a quote",
                options.quote.display()
            ),
            "for the data that a quote vouches for, use --report-data",
        ));
    }
    let (facts, reasons) = options.checks.verify_with_key(&quote, for_its_key)?;
    if let Some(path) = options.save_certificate.as_ref().filter(|_| reasons.is_empty()) {
        save(path, &certificate)?;
    }
    print(&if options.json {
        format!("{:#}", as_json(facts, &reasons))
    } else {
        as_text(&facts, &reasons)
    })?;
    Ok(if reasons.is_empty() { 0 } else { REJECTED })
}

fn verify_receipts(options: &Options) -> Result<u8, Failure> {
    let (run, quote, frames) =
        Frames::open(&options.quote, RECEIPTS, "the file of `ratel run --receipts`")?;
    let (facts, mut reasons) = options.checks.verify(&quote)?;
    reasons.extend(options.checks.expected_run.compare(&run, &quote)?);
    let receipts = Receipts::read(&run, frames)
        .map_err(|reason| reasons.push(reason))
        .ok()
        .filter(|_| reasons.is_empty());
    let (about, totals) = (evidence::facts(&run), receipts.as_ref().map(Receipts::totals));
    if options.json {
        let mut report = as_json(facts, &reasons);
        (report["run"], report["usage"]) =
            (Value::from_iter(about), totals.map(Value::from_iter).into());
        report["by_process"] = receipts.as_ref().map(Receipts::by_process).into();
        print(&format!("{report:#}"))?;
    } else {
        let usage = totals.map(|it| {
            format!(
                "\nIt has used, in bytes where it is a size; the CPU time is the host's word:\n{}",
                lines(&it)
            )
        });
        print(&format!(
            "{}\nThe run:\n{}{}",
            as_text(&facts, &reasons),
            lines(&about),
            usage.unwrap_or_default()
        ))?;
    }
    Ok(if reasons.is_empty() { 0 } else { REJECTED })
}

/// Only an earlier certificate is replaced.
fn save(path: &Path, certificate: &[u8]) -> Result<(), Failure> {
    let is_other = |it: Vec<u8>| {
        !it.is_empty()
            && (!it.starts_with(b"-----BEGIN CERT")
                || certificate::parse(&it).is_none_or(|it| it.quote.is_none()))
    };
    if path.is_file() && whole_files::read(path, "").ok().is_none_or(is_other) {
        return Err(whole_files::cannot_write(path)(std::io::ErrorKind::AlreadyExists.into()));
    }
    let text = ratel_secrets::certificate::pem("CERTIFICATE", certificate);
    whole_files::replace(path, &text).map_err(whole_files::cannot_write(path))
}

impl Checks {
    /// For a quote that must vouch for a certificate's key, by this report data.
    pub fn verify_with_key(
        &self,
        quote: &Quote,
        data: Option<[u8; 64]>,
    ) -> Result<(Facts, Vec<Reason>), Failure> {
        let (facts, mut reasons) = self.verify(quote)?;
        if !facts.is_empty() && data.is_some_and(|data| data != quote.enclave.report_data) {
            reasons.push(Reason::new(
                "certificate-key",
                "the quote vouches for another key than the certificate's",
                "do not trust this peer: it has copied the quote from someone else",
            ));
        }
        Ok((facts, reasons))
    }

    /// There are facts only if the quote is genuine.
    pub fn verify(&self, quote: &Quote) -> Result<(Facts, Vec<Reason>), Failure> {
        if !self.expectation.names_an_enclave() {
            return Err(Failure::new(
                format_args!(
                    "any enclave can make a genuine quote, so say which you expect\n\
                     this one claims, unchecked:\n{}",
                    lines(&claims(quote))
                ),
                "add --mrenclave, or --mrsigner and --product-id",
            ));
        }
        let collateral = find_collateral(self, quote)?;
        let now = self.at.unwrap_or_else(|| UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        match genuine::check(quote, &collateral, now) {
            Ok(platform) => {
                if let Some(path) = &self.save_collateral {
                    collateral::write(path, &collateral)?;
                }
                Ok((
                    facts(quote, &platform),
                    self.expectation.compare(quote, &platform, Source::Options),
                ))
            }
            Err(reason) => Ok((Vec::new(), vec![reason])),
        }
    }
}

fn find_collateral(options: &Checks, quote: &Quote) -> Result<Collateral, Failure> {
    match (&options.collateral, &options.pccs) {
        _ if quote.is_simulated() => Ok(collateral::simulated()),
        (Some(path), _) => collateral::read(path),
        (_, Some(url)) => Pccs::new(url, options.pccs_insecure).collateral_for(quote),
        _ => Err(Failure::new(
            "a quote from hardware can be checked only with its collateral",
            "add --collateral FILE, or --pccs URL",
        )),
    }
}

pub type Facts = Vec<(&'static str, Value)>;

fn claims(quote: &Quote) -> Facts {
    let enclave = &quote.enclave;
    vec![
        ("mrenclave", hex::encode(enclave.mr_enclave).into()),
        ("mrsigner", hex::encode(enclave.mr_signer).into()),
        ("product_id", enclave.isv_prod_id.into()),
        ("security_version", enclave.isv_svn.into()),
        ("report_data", hex::encode(enclave.report_data).into()),
        ("debug", quote.is_debug().into()),
        ("aex_notify", quote.has_aex_notify().into()),
        ("simulated", quote.is_simulated().into()),
    ]
}

fn facts(quote: &Quote, PlatformState { status, advisories }: &PlatformState) -> Facts {
    [claims(quote), vec![("tcb_status", json!(status)), ("advisories", json!(advisories))]].concat()
}

pub fn lines(facts: &Facts) -> String {
    fn words(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Bool(is_so) => if *is_so { "yes" } else { "no" }.into(),
            Value::Array(all) if all.is_empty() => "none".into(),
            Value::Array(all) => Vec::from_iter(all.iter().map(words)).join(", "),
            Value::Null => "not counted".into(),
            Value::Object(all) => {
                Vec::from_iter(all.iter().map(|(name, count)| format!("{name} {count}"))).join(", ")
            }
            number => number.to_string(),
        }
    }
    let line =
        |(name, value): &(&str, _)| format!("  {:17}{}\n", name.replace('_', " "), words(value));
    facts.iter().map(line).collect()
}

pub fn as_text(facts: &Facts, reasons: &[Reason]) -> String {
    let reason =
        |Reason { message, help, .. }: &Reason| format!("rejected: {message}\n  help: {help}\n");
    let verdict = if reasons.is_empty() {
        "accepted\n".into()
    } else {
        reasons.iter().map(reason).collect::<String>()
    };
    if facts.is_empty() {
        verdict
    } else {
        format!("{verdict}\nThe quote shows:\n{}", lines(facts))
    }
}

pub fn as_json(facts: Facts, reasons: &[Reason]) -> Value {
    let reason = |it: &Reason| json!({ "code": it.code, "message": it.message, "help": it.help });
    json!({
        "version": 1,
        "accepted": reasons.is_empty(),
        "reasons": reasons.iter().map(reason).collect::<Value>(),
        "quote": (!facts.is_empty()).then(|| Value::from_iter(facts)),
    })
}
