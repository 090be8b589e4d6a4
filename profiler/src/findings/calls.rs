//! Calls that are too short, or too close to each other. The thresholds are those of sgx-perf.

use super::{Cost, Finding};
use crate::analysis::Analysis;
use crate::analysis::calls::{CLOSE, SHORT, Site};
use crate::analysis::families::{self, READS, WRITES};
use crate::units::{share, size, time};

const SHORT_SHARES: [f64; 3] = [0.35, 0.5, 0.65];
const GAP_WEIGHTS: [f64; 4] = [1.0, 0.75, 0.5, 0.35];
const LEAST_SHARE: f64 = 0.35;
/// Starting a program makes some dozens of any call.
const FEWEST: u64 = 200;

const GOOD_BUFFER: u64 = 64 << 10;

/// The host's services have findings of their own.
fn is_a_system_call(analysis: &Analysis, site: &Site) -> bool {
    !families::is_service(analysis.name_of(site))
}

fn has_small_buffers(name: &str, site: &Site) -> bool {
    (READS.contains(&name) || WRITES.contains(&name)) && site.bytes / site.count < GOOD_BUFFER / 2
}

fn remedy_for(analysis: &Analysis, site: &Site) -> String {
    remedy_for_call(analysis, analysis.name_of(site), site.bytes / site.count)
}

/// For a call that is made too often. `bytes` are those of one.
pub fn remedy_for_call(analysis: &Analysis, name: &str, bytes: u64) -> String {
    let (each, is_small) = (size(bytes as f64), (1..GOOD_BUFFER / 2).contains(&bytes));
    match name {
        _ if is_small && WRITES.contains(&name) => format!(
            "Write 64 KiB at a time, not {each}: turn off an unbuffered or line-buffered mode, raise the program's block size, or use setvbuf or writev"
        ),
        _ if is_small && READS.contains(&name) => format!(
            "Read 64 KiB at a time, not {each}: raise the program's block size, or use a buffered reader"
        ),
        "clock_gettime" | "gettimeofday" | "time" if analysis.run.sgx == 1 => {
            "Use --sgx 2, where reading the time needs no exit".into()
        }
        "lseek" => "Keep track of the position, and use pread or pwrite".into(),
        "stat" | "lstat" | "fstat" | "newfstatat" | "statx" | "access" | "readlink" | "getcwd"
        | "getppid" | "uname" => {
            format!("Keep the answer of {name}, in place of asking again")
        }
        "poll" | "ppoll" | "select" | "pselect6" | "epoll_wait" | "epoll_pwait" | "sched_yield" => {
            "Wait with a timeout, and for many events at once, in place of polling".into()
        }
        "fcntl" | "flock" | "fsync" | "fdatasync" => {
            "Lock and sync once for many changes: in a database, use one transaction".into()
        }
        _ => format!("Move {name} out of its loop, or do the work of many in one call"),
    }
}

pub fn short(analysis: &Analysis) -> Vec<Finding> {
    let find = |site: &Site| {
        let at = (0..SHORT.len())
            .find(|at| site.short[*at] as f64 >= SHORT_SHARES[*at] * site.count as f64)?;
        let name = analysis.name_of(site);
        let option = match analysis.run.allows_exitless {
            true => "Or leave a core free, so that Ratel makes such calls without an exit",
            false => {
                "Or run without --no-exitless, --jail and --confine, so that such calls need no exit"
            }
        };
        let texts = [
            format!("{name} is too short to be worth a transition"),
            format!(
                "{} of {} calls leave the enclave for under {}, and each transition costs {}",
                share(site.short[at] as f64, site.count as f64),
                site.count,
                time(SHORT[at] as f64),
                time(analysis.transition)
            ),
            format!("{}. {option}", remedy_for(analysis, site)),
        ];
        Some(
            Finding::new(
                "short-calls",
                analysis.places.get(site.place),
                site.short[2] as f64 * analysis.transition,
                texts,
            )
            .explaining(Cost::calls(&[name])),
        )
    };
    analysis
        .calls
        .sites
        .iter()
        .filter(|site| site.count >= FEWEST && is_a_system_call(analysis, site))
        .filter_map(find)
        .collect()
}

pub fn close(analysis: &Analysis) -> Vec<Finding> {
    let mut found = Vec::new();
    for (&[first, second], pair) in &analysis.calls.pairs {
        let (before, site) = (&analysis.calls.sites[first], &analysis.calls.sites[second]);
        let weight: f64 =
            pair.gaps.iter().zip(GAP_WEIGHTS).map(|(count, weight)| *count as f64 * weight).sum();
        // Of calls that take turns, the one that came first leads.
        let is_mirrored = first > second
            && analysis
                .calls
                .pairs
                .get(&[second, first])
                .is_some_and(|it| 2 * it.count > pair.count);
        if pair.count < FEWEST
            || is_mirrored
            || ![before, site].iter().all(|it| is_a_system_call(analysis, it))
            || (pair.count as f64) < LEAST_SHARE * site.count as f64
            || weight < LEAST_SHARE * pair.count as f64
        {
            continue;
        }
        let (earlier, name, near) = (
            analysis.name_of(before),
            analysis.name_of(site),
            pair.gaps.iter().sum::<u64>() as f64,
        );
        // Only a call's fixed cost goes away, and that is no more than the time of the shortest.
        let cost = |site: &Site| {
            analysis.calls.kinds[site.kind].durations.percentiles([10])[0].min(SHORT[2] as f64)
                + analysis.transition * site.exits as f64 / site.count as f64
        };
        let evidence = format!(
            "{earlier} comes straight before {} of {} calls of {name}, {} of those times by under {}",
            share(pair.count as f64, site.count as f64),
            site.count,
            share(near, pair.count as f64),
            time(CLOSE[3] as f64)
        );
        let copies = has_small_buffers(earlier, before)
            && has_small_buffers(name, site)
            && READS.contains(&earlier) != READS.contains(&name);
        let merger = match (earlier, name) {
            _ if copies => format!(
                "Move 64 KiB at a time, not {}: raise the program's block size. Between files, copy_file_range merges the two",
                size(site.bytes as f64 / site.count as f64)
            ),
            ("lseek", "read" | "write") => format!("Merge them into one p{name}"),
            ("write", "write") => "Merge them into one writev".into(),
            _ if earlier.starts_with("open") || name.starts_with("open") || name == "close" => {
                "Keep the file open, in place of opening it each time".into()
            }
            _ => format!("Merge them, or drop one. {}", remedy_for(analysis, site)),
        };
        let (kind, saving, title, remedy) = match first == second {
            true => (
                "repeated-calls",
                cost(site),
                format!("{name} is repeated: batch it"),
                remedy_for(analysis, site),
            ),
            false => (
                "paired-calls",
                cost(site) + if copies { cost(before) } else { 0.0 },
                format!("{earlier} and {name} come in pairs: merge them"),
                merger,
            ),
        };
        found.push(
            Finding::new(
                kind,
                analysis.places.get(site.place),
                near * saving,
                [title, evidence, remedy],
            )
            .explaining(Cost::calls(&[earlier, name])),
        );
    }
    found
}
