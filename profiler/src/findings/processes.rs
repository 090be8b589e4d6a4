//! Frequent forks and execs.

use super::{Cost, Finding};
use crate::analysis::Analysis;
use crate::analysis::charges::{CHILD, Charge};
use crate::analysis::families::{CLONES, EXECS};
use crate::analysis::tables::Thread;
use crate::units::{counted, time};
use std::collections::HashSet;

const FEWEST: u64 = 10;

fn children(analysis: &Analysis) -> impl Iterator<Item = &Thread> {
    let is_child = |it: &&Thread| it.pid == it.tid && analysis.calls.spawns.contains_key(&it.pid);
    analysis.threads.values().filter(is_child)
}

/// Names the costliest of several.
fn such_as(parts: &[Charge]) -> String {
    match parts {
        [only] => only.describe(),
        _ => format!("{}, and {} more,", parts[0].describe(), Charge::sum(&parts[1..]).count),
    }
}

pub fn forks(analysis: &Analysis) -> Vec<Finding> {
    let is_fork = |it: &Charge| it.is(&CLONES) && it.is_on(|target| target.kind == CHILD);
    let parts = analysis.charges.grouped(|it| is_fork(it).then_some(&it.target));
    let all = Charge::sum(&parts);
    if all.count < FEWEST {
        return Vec::new();
    }
    // A parent waits while its child starts, so the two times overlap.
    let starting = children(analysis).map(|it| it.setup.unwrap_or(0).saturating_sub(it.loading));
    let cost = all.time.max(starting.sum::<u64>() as f64);
    let (copying, remedy) = match analysis.mostly_vforks() {
        true => ("", "Start fewer programs: give each many items, or keep a pool of workers"),
        false => (
            ", and after fork a copy of its parent's memory",
            "Keep a pool of workers, or use threads. To start another program, use posix_spawn or vfork, which copy no memory",
        ),
    };
    let texts = [
        "Frequent forks".into(),
        format!(
            "{} take {}. Each costs {}, since a child needs an enclave{copying}",
            such_as(&parts),
            analysis.against_the_run(cost),
            time(cost / all.count as f64)
        ),
        remedy.into(),
    ];
    let saving = cost * (1.0 - 1.0 / all.count as f64);
    let found = Finding::new("frequent-forks", analysis.places.get(all.place), saving, texts);
    vec![found.explaining(Cost::calls(&CLONES).chain([Cost::Building]))]
}

pub fn execs(analysis: &Analysis) -> Vec<Finding> {
    let parts = analysis.charges.grouped(|it| it.is(&EXECS).then_some(&it.target));
    // A search of PATH makes calls that fail, so the programs are counted instead.
    let (all, count) = (Charge::sum(&parts), analysis.programs.len().saturating_sub(1) as u64);
    if count < FEWEST || parts.is_empty() {
        return Vec::new();
    }
    // One translation of each program would remain.
    let different = HashSet::<_>::from_iter(&analysis.programs).len() as f64;
    let repeated = 1.0 - different / analysis.programs.len() as f64;
    let loading = analysis.threads.values().map(|it| it.loading).sum::<u64>() as f64;
    let cost = all.time + loading + analysis.time.translating * repeated;
    let costliest = (all.target.as_ref()).map(|it| format!(". The costliest is {}", it.label()));
    let texts = [
        "Frequent execs".into(),
        format!(
            "{} take {}, with the loading and translating that each program needs anew{}",
            counted(count, "exec"),
            analysis.against_the_run(cost),
            costliest.unwrap_or_default()
        ),
        "Give one program many items, as `xargs` and `find -exec {} +` do, or use a shell's built-in or a library in its place".into(),
    ];
    let found = Finding::new("frequent-execs", analysis.places.get(all.place), cost, texts);
    vec![found.explaining(Cost::calls(&EXECS).chain((repeated > 0.5).then_some(Cost::Translating)))]
}
