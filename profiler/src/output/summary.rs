//! A report that fits a screen.

use crate::analysis::{Analysis, calls::Kind, charges::Charge};
use crate::findings::Finding;
use crate::units::{counted, sanitize, share, size, time};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

const MOST_CHARGES: usize = 4;
const MOST_CALLS: usize = 3;
const MOST_FINDINGS: usize = 3;
const LONGEST_TEXT: usize = 400;

pub(super) const COLUMNS: [&str; 9] =
    ["OCALL", "count", "total", "mean", "median", "deviation", "90%", "95%", "99%"];

pub(super) fn cells(kind: &Kind) -> Vec<String> {
    let it = kind.durations.statistics();
    let times = [it.total, it.mean, it.median, it.deviation, it.p90, it.p95, it.p99].map(time);
    [sanitize(&kind.name, 40), kind.count.to_string()].into_iter().chain(times).collect()
}

pub(super) fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = Vec::from_iter(rows);
    let width = rows.iter().map(|row| row[0].chars().count()).fold(28, usize::max);
    let line = |row: Vec<String>| {
        format!(
            "  {:width$}{}\n",
            row[0],
            String::from_iter(row[1..].iter().map(|cell| format!("{cell:>10}")))
        )
    };
    rows.into_iter().map(line).collect()
}

/// What the run was, and what the profile lacks.
pub(super) fn facts(analysis: &Analysis) -> Vec<String> {
    let (run, counts) = (&analysis.run, analysis.counts());
    let ending = run.wait_status.map(|status| format!(", {}", ExitStatus::from_raw(status)));
    let backend = if run.backend == "sim" { "the simulator" } else { "hardware" };
    let working_set = analysis
        .largest_working_set()
        .map(|bytes| format!("Working set: up to {}. ", size(bytes as f64)));
    let paging = analysis.epc_paging.map_or(
        "EPC paging is absent: only hardware with kprobes shows it".into(),
        |[loads, evictions]| format!("EPC paging: {loads} pages in, {evictions} out"),
    );
    let threads = analysis.threads.values().filter(|it| it.role.is_none());
    let lines = [
        Some(format!(
            "{} on {backend} with SGX{}{}. Processes: {}. Threads: {}",
            time(run.duration as f64),
            run.sgx,
            ending.unwrap_or_default(),
            threads.clone().filter(|it| it.pid == it.tid).count(),
            threads.count()
        )),
        analysis.estimate_for_hardware().zip(analysis.costs).map(|(estimate, counts)| {
            let counts =
                counts.named().map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
            format!(
                "On hardware, an estimated {}: {}",
                time(estimate),
                Vec::from_iter(counts).join(", ")
            )
        }),
        Some(format!(
            "{} OCALLs, {} of them exitless; {} AEX; {} pages accepted, {} given up",
            counts.ocalls, counts.exitless, counts.aex, counts.pages_accepted, counts.pages_removed
        )),
        Some(working_set.unwrap_or_default() + &paging),
        (!run.is_debug).then(|| "It is a release image, so this is only what the host sees".into()),
        (!run.is_finished)
            .then(|| "The recording is unfinished: it was killed, or is still going on".into()),
        (run.lost_events > 0)
            .then(|| format!("{} events were lost, so the counts are too low", run.lost_events)),
    ];
    lines.into_iter().flatten().collect()
}

pub(super) fn headline(finding: &Finding) -> String {
    let saving = (finding.saving > 0.0).then(|| format!(" (saves about {})", time(finding.saving)));
    finding.title.clone() + &saving.unwrap_or_default()
}

/// Its time, its share of the run, and what it is.
pub(super) fn charge_cells(analysis: &Analysis, charge: &Charge) -> [String; 3] {
    let waiting = (charge.waiting > charge.time)
        .then(|| format!(", besides {} of waiting", time(charge.waiting)));
    let what = sanitize(&charge.describe(), LONGEST_TEXT) + &waiting.unwrap_or_default();
    [time(charge.time), share(charge.time, analysis.run.duration as f64), what]
}

pub fn text(analysis: &Analysis, findings: &[Finding]) -> String {
    let mut text = format!(
        "{}\n{}\n\nWhere the threads' time went\n",
        sanitize(&analysis.run.command, 100),
        facts(analysis).join("\n")
    );
    let parts = analysis.time.parts();
    let whole = parts.iter().map(|(_, part)| part).sum();
    text += &table(
        parts
            .into_iter()
            .filter(|(_, part)| *part > 0.0)
            .map(|(name, part)| vec![name.into(), time(part), share(part, whole)]),
    );
    let (native, mapped) = (analysis.samples.functions(), analysis.samples.mapped_functions());
    let samples = native.iter().map(|(count, _)| count).sum::<u64>();
    let functions = if mapped.is_empty() { native } else { mapped };
    let busiest = functions.iter().take(3).filter_map(|(count, place)| {
        Some(format!(
            "{} {}",
            sanitize(&analysis.places.get(*place)?.function, 40),
            share(*count as f64, samples as f64)
        ))
    });
    if !functions.is_empty() {
        let busiest = Vec::from_iter(busiest).join(", ");
        text += &format!("  In the program: {busiest} (of {})\n", counted(samples, "sample"));
    }
    text += "\nWhat the program's calls cost\n";
    for charge in analysis.charges.overview().iter().take(MOST_CHARGES) {
        let [time, share, what] = charge_cells(analysis, charge);
        text += &format!("  {time:>8}{share:>6}  {what}\n");
    }
    text += "\n";
    text += &table(
        [COLUMNS.map(String::from).into()]
            .into_iter()
            .chain(analysis.shown_kinds().into_iter().take(MOST_CALLS).map(cells)),
    );
    text += if findings.is_empty() { "\nNo findings.\n" } else { "\nFindings\n" };
    for (rank, finding) in (1..).zip(findings.iter().take(MOST_FINDINGS)) {
        text += &format!("{rank}. {}\n", sanitize(&headline(finding), LONGEST_TEXT));
        let lines = [
            ("evidence", Some(finding.evidence.clone())),
            ("place", finding.place_as_text()),
            ("remedy", Some(finding.remedy.clone())),
        ];
        text.extend(lines.into_iter().filter_map(|(label, line)| {
            Some(format!("   {label:10}{}\n", sanitize(&line?, LONGEST_TEXT)))
        }));
    }
    if let Some(more @ 1..) = findings.len().checked_sub(MOST_FINDINGS) {
        text += &format!("--html and --json have {more} more.\n");
    }
    text
}
