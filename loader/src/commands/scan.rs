//! `ratel scan`. A file may hold millions of findings, so they are written one at a time.

use crate::image::code::{self, Code, instructions, printable_path};
use crate::image::scan::{Role, Scan};
use crate::util::failure::{Failure, say};
use ratel_abi::exit_status::RATEL_FAILED;
use serde_json::json;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

const JSON_VERSION: u32 = 1;
const FOUND: u8 = 1;

/// Returns the exit status.
pub fn run(files: &[PathBuf], as_json: bool) -> Result<u8, Failure> {
    report(&mut BufWriter::new(io::stdout().lock()), files, as_json).map_err(super::cannot_print)
}

fn report(out: &mut impl Write, files: &[PathBuf], as_json: bool) -> io::Result<u8> {
    let mut status = 0;
    if as_json {
        write!(out, "{{\"version\": {JSON_VERSION}, \"files\": [")?;
    }
    for (index, path) in files.iter().enumerate() {
        let (name, bytes) = (printable_path(path), code::read(path, u64::MAX));
        let code = bytes.as_deref().map_err(String::as_str).and_then(|bytes| Code::parse(bytes));
        let scan = code.map(|code| Scan::of(&code));
        if as_json {
            let comma = if index > 0 { "," } else { "" };
            write!(out, "{comma}\n  {{\"path\": {}, ", json!(path.to_string_lossy()))?;
        }
        match &scan {
            Ok(scan) if as_json => write_json(out, scan)?,
            Ok(scan) => write_text(out, &name, scan)?,
            Err(why) if as_json => write!(out, "\"error\": {}}}", json!(why))?,
            Err(_) => out.flush()?,
        }
        status = status.max(match scan {
            Ok(scan) if scan.findings.is_empty() => 0,
            Ok(_) => FOUND,
            Err(why) => {
                say(format_args!(
                    "cannot scan {name}: {why}\n  help: give an x86-64 program or shared library"
                ));
                RATEL_FAILED
            }
        });
    }
    if as_json {
        writeln!(out, "\n]}}")?;
    }
    out.flush().map(|()| status)
}

fn write_text(out: &mut impl Write, name: &str, scan: &Scan) -> io::Result<()> {
    for (pattern, role) in &scan.findings {
        let symbol = scan.names.at(pattern.offset).map(|symbol| format!(" ({symbol})"));
        let role = match role {
            Role::Intended => "an intended instruction".into(),
            Role::Inside(other) => format!("unintended, inside `{}`", instructions::text(other)),
            Role::Data => "unintended, in data".into(),
        };
        let (kind, symbol) = (pattern.kind.name(), symbol.unwrap_or_default());
        writeln!(out, "{name}: {kind} at {:#x}{symbol}: {role}", pattern.address)?;
    }
    let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let kinds: Vec<_> =
        scan.rewritten.iter().map(|(name, count)| format!("{count} {name}")).collect();
    writeln!(
        out,
        "{name}: {}; Ratel would rewrite {}{}",
        counted(scan.findings.len() as u64, "finding"),
        counted(scan.rewritten.values().sum(), "instruction"),
        if kinds.is_empty() { String::new() } else { format!(" ({})", kinds.join(", ")) },
    )
}

fn write_json(out: &mut impl Write, scan: &Scan) -> io::Result<()> {
    let (total, kinds) = (scan.rewritten.values().sum::<u64>(), json!(scan.rewritten));
    write!(out, "\"rewritten\": {total}, \"rewritten_by_kind\": {kinds}, \"findings\": [")?;
    for (index, (pattern, role)) in scan.findings.iter().enumerate() {
        let finding = json!({
            "kind": pattern.kind.name(),
            "address": pattern.address,
            "offset": pattern.offset,
            "symbol": scan.names.at(pattern.offset),
            "intended": *role == Role::Intended,
            "inside": match role {
                Role::Inside(other) => Some(instructions::text(other)),
                _ => None,
            },
        });
        write!(out, "{}\n    {finding}", if index > 0 { "," } else { "" })?;
    }
    write!(out, "]}}")
}
