//! Reads audit logs and receipts, and says which enclaves may give them.

pub mod log;
pub mod receipts;

use crate::attestation::{Reason, quote::Quote};
use crate::config::{hashes, policy_file};
use crate::util::failure::Failure;
use clap::Args;
use ratel_abi::config::{Config, flags};
use ratel_policy::{Digest, Policy};
use ratel_secrets::evidence::{Frame, Magic, ProcessPath, Run, Unreadable};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

const LONGEST_NONCE: usize = 64;
const HEAD_SIZE: usize = 16;
const LARGEST_FRAME: u64 = 1 << 20;
const WEAKER_MONITORS: u32 =
    flags::WRPKRU_LOG | flags::WRPKRU_OFF | flags::EXIT_TARGET_LOG | flags::EXIT_TARGET_OFF;

pub fn nonce(text: &str) -> Result<String, String> {
    (text.len() <= LONGEST_NONCE)
        .then(|| text.into())
        .ok_or(format!("give at most {LONGEST_NONCE} bytes"))
}

/// The enclave makes the same check.
pub fn check_enclave(policy: &Policy, config: &Config, is_image: bool) -> Result<(), Failure> {
    let (cause, in_manifest, as_option) = match config.flags {
        _ if !policy.asks_for_evidence() => return Ok(()),
        _ if config.clients.size() > 0 => (
            "a client could change it",
            "take `clients` out of the manifest",
            "leave out --client and --tool",
        ),
        bits if bits & WEAKER_MONITORS != 0 => {
            ("a monitor is not on", "take `monitors` out of the manifest", "leave out --monitor")
        }
        bits if bits & flags::ISOLATE == 0 => (
            "the program could change its own counters",
            "sign with: isolate = true",
            "add --isolate",
        ),
        _ => return Ok(()),
    };
    Err(Failure::new(
        format_args!("the policy asks for evidence, but {cause}"),
        if is_image { in_manifest } else { as_option },
    ))
}

/// What the run must have been.
#[derive(Args)]
pub struct ExpectedRun {
    /// For a run's evidence: the nonce that you gave for it
    #[arg(long, value_name = "TEXT", value_parser = nonce)]
    nonce: Option<String>,
    /// For a run's evidence: its policies, each as a file or a digest [default: any]
    #[arg(long, value_name = "FILE|HEX")]
    policy: Vec<PathBuf>,
}

impl ExpectedRun {
    pub fn are_given(&self) -> bool {
        self.nonce.is_some() || !self.policy.is_empty()
    }

    pub fn compare(&self, run: &Run, quote: &Quote) -> Result<Vec<Reason>, Failure> {
        let digest = |name: &PathBuf| {
            hashes::hash(&name.to_string_lossy())
                .or_else(|_| policy_file::read(name).map(|it| it.digest()))
        };
        let expected: BTreeSet<Digest> =
            self.policy.iter().map(digest).collect::<Result<_, _>>()?;
        let objections = [
            (
                quote.enclave.report_data != run.report_data(),
                "other-run",
                "the quote does not vouch for this run",
                DISTRUST,
            ),
            (
                run.nonce != self.nonce.as_deref().unwrap_or_default().as_bytes(),
                "nonce",
                "the run had another nonce, so it may be an old one, or someone else's",
                "give --nonce the one that you chose for this run",
            ),
            (
                !expected.is_empty() && expected != BTreeSet::from_iter(run.policies.clone()),
                "policy",
                "the run had other policies",
                "compare the digests with those of `ratel policy check`, and give --policy once for each",
            ),
        ];
        Ok(objections
            .into_iter()
            .filter(|it| it.0)
            .map(|(_, code, message, help)| Reason::new(code, message, help))
            .collect())
    }
}

const DISTRUST: &str = "do not trust the file, and ask for an unaltered copy";

fn altered(what: impl Into<String>) -> Reason {
    Reason::new("altered", what, DISTRUST)
}

pub fn facts(run: &Run) -> Vec<(&'static str, Value)> {
    vec![
        ("run", hex::encode(run.id).into()),
        ("nonce", String::from_utf8_lossy(&run.nonce).escape_debug().to_string().into()),
        ("policies", json!(Vec::from_iter(run.policies.iter().map(hex::encode)))),
    ]
}

/// The first process is 1, its second child 1.2, and so on.
pub fn name_of(process: &ProcessPath) -> String {
    process.iter().fold("1".into(), |name, number| format!("{name}.{number}"))
}

/// The frames after the first, one at a time.
pub struct Frames {
    file: BufReader<File>,
    magic: Magic,
    pub is_cut: bool,
}

impl Frames {
    pub fn are_at(path: &Path, magic: Magic) -> bool {
        let mut start = Magic::default();
        path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == magic
    }

    pub fn open(path: &Path, magic: Magic, what: &str) -> Result<(Run, Quote, Self), Failure> {
        let help = format!("name {what}");
        let failure = |cause: &str, help: &str| {
            Failure::new(format_args!("cannot use {}: {cause}", path.display()), help)
        };
        let file = File::open(path).map_err(|error| failure(&error.to_string(), &help))?;
        let mut frames = Self { file: BufReader::new(file), magic, is_cut: false };
        match frames.read().map_err(|error| failure(&error.to_string(), &help))? {
            Some(Ok(Frame::Start { run, quote })) => Ok((
                run,
                Quote::parse(&quote).map_err(|_| failure("its quote is damaged", DISTRUST))?,
                frames,
            )),
            Some(Err(Unreadable::Newer)) => {
                Err(failure("it has a newer format", "use a newer Ratel"))
            }
            None => Err(failure("it is empty, so the run never began", &help)),
            _ => Err(failure("it does not start as such a file does", &help)),
        }
    }

    fn read(&mut self) -> io::Result<Option<Result<Frame, Unreadable>>> {
        let mut bytes = Vec::new();
        self.file.by_ref().take(HEAD_SIZE as u64).read_to_end(&mut bytes)?;
        let length = bytes
            .get(HEAD_SIZE - 4..)
            .and_then(|word| word.try_into().ok())
            .map_or(0, u32::from_le_bytes);
        if u64::from(length) > LARGEST_FRAME {
            return Ok(Some(Err(Unreadable::Damaged)));
        }
        self.file.by_ref().take(length.into()).read_to_end(&mut bytes)?;
        Ok((!bytes.is_empty()).then(|| Frame::take(&mut &bytes[..], self.magic)))
    }

    /// `None` at the end, even in the middle of a frame.
    pub fn next(&mut self) -> Result<Option<Frame>, Reason> {
        match self
            .read()
            .map_err(|error| Reason::new("unreadable", error.to_string(), "copy the file again"))?
        {
            Some(Ok(Frame::Start { .. })) => Err(Reason::new(
                "two-runs",
                "the file holds more than one run",
                "a nonce is good for one run: ask for that one's file",
            )),
            Some(Err(Unreadable::Cut)) => {
                self.is_cut = true;
                Ok(None)
            }
            frame => frame.transpose().map_err(|_| altered("a part of the file is damaged")),
        }
    }
}
