//! `ratel policy log`.

use crate::attestation::REJECTED;
use crate::attestation::Reason;
use crate::attestation::evidence::{self, Frames, log::Log, name_of};
use crate::commands::print;
use crate::commands::verify::{self, Checks};
use crate::config::policy_file::schema::verb;
use crate::keys::pair;
use crate::util::failure::Failure;
use clap::Args;
use ratel_policy::Action;
use ratel_secrets::evidence::{Event, LOG, ProcessPath, Record};
use serde_json::{Value, json};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, UNIX_EPOCH};

const UNFINISHED: u8 = 2;

#[derive(Args)]
pub struct Options {
    /// The file of `ratel run --audit`
    file: PathBuf,
    /// The secret half of the policy's key
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    #[command(flatten)]
    checks: Checks,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let key = pair::read_secret(&options.key)?;
    let (run, quote, frames) = Frames::open(&options.file, LOG, "the file of `ratel run --audit`")?;
    let (facts, mut reasons) = options.checks.verify(&quote)?;
    reasons.extend(options.checks.expected_run.compare(&run, &quote)?);
    let is_ours = run.audit_key == Some(ratel_secrets::public_point(&key));
    let log = match run.log_secret(&key, &run.key).filter(|_| is_ours) {
        _ if !reasons.is_empty() => Log::default(),
        Some(secret) => {
            let (log, problem) = Log::read(&secret, frames);
            reasons.extend(problem);
            log
        }
        None => {
            let what = format!("{} is encrypted to another key", options.file.display());
            return Err(Failure::new(
                what,
                "give --key the secret half of the one in the policy's [audit]",
            ));
        }
    };
    let is_finished = reasons.is_empty() && log.unfinished.is_empty() && !log.is_cut;
    if options.json {
        let mut report = verify::as_json(facts, &reasons);
        (report["run"], report["finished"]) =
            (Value::from_iter(evidence::facts(&run)), is_finished.into());
        report["records"] = log.records.iter().map(as_json).collect();
        print(&format!("{report:#}"))?;
    } else {
        let line = |it: &(ProcessPath, Record)| {
            format!("{}  {}  {}\n", time(&it.1), name_of(&it.0), text(&it.1.event))
        };
        print(&(String::from_iter(log.records.iter().map(line)) + &verdict(&log, &reasons)))?;
    }
    Ok(match is_finished {
        true => 0,
        false if reasons.is_empty() => UNFINISHED,
        false => REJECTED,
    })
}

fn verdict(log: &Log, reasons: &[Reason]) -> String {
    let open = Vec::from_iter(log.unfinished.iter().map(name_of)).join(", ");
    match open.is_empty() {
        _ if !reasons.is_empty() => verify::as_text(&Vec::new(), reasons),
        true if !log.is_cut => {
            format!("the log is genuine and whole: {} records", log.records.len())
        }
        true => "unfinished: the file ends in a part of a record".into(),
        false => format!(
            "unfinished: process {open} has no last record. It was killed, is still running, or the log was cut"
        ),
    }
}

fn time(record: &Record) -> String {
    humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(record.nanoseconds))
        .to_string()
}

fn text(event: &Event) -> String {
    match event {
        Event::Began { pid } => format!("began with pid {pid}"),
        Event::Judged(about, Action::Allow) => about.to_string(),
        Event::Judged(about, action) => format!("{}: {about}", verb(*action)),
        Event::Forked(number) => format!("started its child {number}"),
        Event::Ended { wait_status } => {
            format!("ended with {}", ExitStatus::from_raw(*wait_status as i32))
        }
    }
}

fn as_json((process, record): &(ProcessPath, Record)) -> Value {
    let (kind, mut fields) = match &record.event {
        Event::Began { pid } => ("began", json!({ "pid": pid })),
        Event::Judged(about, action) => {
            let mut fields = ratel_host::policy::as_json(about);
            fields["outcome"] = verb(*action).into();
            ("call", fields)
        }
        Event::Forked(number) => {
            ("forked", json!({ "child": format!("{}.{number}", name_of(process)) }))
        }
        Event::Ended { wait_status } => ("ended", json!({ "wait_status": wait_status })),
    };
    (fields["event"], fields["process"], fields["time"]) =
        (kind.into(), name_of(process).into(), time(record).into());
    fields
}
