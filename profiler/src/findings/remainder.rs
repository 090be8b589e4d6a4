//! Any large cost that no other finding explains.

use super::calls::remedy_for_call;
use super::{Cost, Finding};
use crate::analysis::charges::{Charge, OWN_WORK, SEVERAL};
use crate::analysis::families::{CLONES, EXECS, READS, SYNCS, WRITES};
use crate::analysis::tables::Target;
use crate::analysis::{Analysis, Time};
use crate::names::{CODE_CHANGE, CODE_WRITE, PAGE_FAULT, PROFILING, SHARED_PAGE};
use crate::units::time;
use std::collections::{HashMap, HashSet};

const KIND: &str = "large-cost";
const LEAST_SHARE: f64 = 0.1;
const LEAST_EXPLAINED: f64 = 0.25;
/// No pattern says how much a remedy can remove, so this much is assumed.
const LIKELY_GAIN: f64 = 0.5;
/// The runtime's share comes from samples, and fewer than this may be chance.
const FEWEST_SAMPLES: u64 = 5;
const LARGE_BUFFER: u64 = 32 << 10;
const FEW_CALLS: u64 = 20;

const LIVE_LONGER: &str = "It is paid once for each process, so do more work in each";

fn remedy(analysis: &Analysis, charge: &Charge) -> String {
    let each = charge.bytes / charge.count.max(1);
    let moves_much = (charge.is(&READS) || charge.is(&WRITES)) && each >= LARGE_BUFFER;
    let text = match &*charge.call {
        OWN_WORK => LIVE_LONGER,
        PAGE_FAULT if charge.target.is_some() => {
            "Each page of a mapped file is copied in when it is first touched. Touch fewer, or keep the process and its mapping for more work"
        }
        PAGE_FAULT => {
            "Each new page must be added and accepted. Use less memory, or use the same memory again"
        }
        SHARED_PAGE => {
            "Each shared page is copied to the process that touches it. Share less, or use threads"
        }
        CODE_WRITE | CODE_CHANGE => "Write generated code once, and keep data on other pages",
        _ if charge.is(&CLONES) && analysis.mostly_vforks() => LIVE_LONGER,
        _ if charge.is(&CLONES) => {
            "Make children before the parent has touched much memory, and keep them. To start another program, use posix_spawn"
        }
        _ if charge.is(&EXECS) => LIVE_LONGER,
        _ if charge.is(&SYNCS) => "Sync less often, or use a faster disk",
        _ if moves_much && charge.is_on(Target::is_encrypted) => {
            "The buffers are large enough, so this is the price of the cipher and the disk. Move fewer bytes, and keep what is no secret out of the encrypted directory"
        }
        _ if moves_much => {
            "The buffers are large enough, so this is the price of copying. Move fewer bytes, or between files use copy_file_range"
        }
        call if call.contains(' ') => {
            "A release image hides the cause. Sign the image with debug = true, and profile it again"
        }
        _ if (1..FEW_CALLS).contains(&charge.count) => {
            "These few calls are slow. Ask less of each, or make them while other work goes on"
        }
        call => return remedy_for_call(analysis, call, each),
    };
    text.into()
}

fn costs_in(charge: &Charge) -> impl Iterator<Item = Cost> {
    let on_target =
        charge.target.as_ref().map(|it| Cost::CallOn(charge.call.to_string(), it.name.clone()));
    on_target.into_iter().chain([Cost::Call(charge.call.to_string())])
}

/// A finding that would save little of its costs must not hide them.
fn explained<'a>(analysis: &Analysis, findings: &'a [Finding]) -> HashSet<&'a Cost> {
    let Time { translating, setup, .. } = analysis.time;
    let mut times = HashMap::from([(Cost::Translating, translating), (Cost::Building, setup)]);
    for charge in &analysis.charges.all {
        costs_in(charge).for_each(|cost| *times.entry(cost).or_default() += charge.time);
    }
    let saves_much = |it: &&Finding| {
        it.saving
            >= LEAST_EXPLAINED * it.explains.iter().filter_map(|cost| times.get(cost)).sum::<f64>()
    };
    findings.iter().filter(saves_much).flat_map(|it| &it.explains).collect()
}

/// Each call on one target that costs over `least`, and then each call whose other targets do together.
fn calls(analysis: &Analysis, explained: &HashSet<&Cost>, least: f64) -> Vec<Finding> {
    let is_open =
        |it: &Charge| !it.is(&[PROFILING]) && !costs_in(it).any(|it| explained.contains(&it));
    let open = analysis.charges.grouped(|it| is_open(it).then_some((&it.call, &it.target)));
    let (mut large, mut small): (Vec<_>, Vec<_>) = open.into_iter().partition(|it| it.time > least);
    small.sort_by(|one, other| one.call.cmp(&other.call));
    let spread = small.chunk_by(|one, other| one.call == other.call).map(Charge::spread);
    large.extend(spread.filter(|it| it.time > least));
    let find = |charge: Charge| {
        // A title has no figures, so that it is the same in two profiles.
        let target = charge.target.clone().filter(|it| it.kind != SEVERAL);
        let title = Charge { count: 0, bytes: 0, target, ..charge.clone() }.describe();
        let each = (charge.count > 1)
            .then(|| format!(". Each takes {}", time(charge.time / charge.count as f64)));
        let texts = [
            format!("Much time goes to {title}"),
            format!(
                "{}: {}{}",
                charge.describe(),
                analysis.against_the_run(charge.time),
                each.unwrap_or_default()
            ),
            remedy(analysis, &charge),
        ];
        Finding::new(KIND, analysis.places.get(charge.place), LIKELY_GAIN * charge.time, texts)
    };
    large.into_iter().map(find).collect()
}

pub fn large_costs(analysis: &Analysis, others: &[Finding]) -> Vec<Finding> {
    let explained = explained(analysis, others);
    let (least, split) = (LEAST_SHARE * analysis.run.duration as f64, analysis.time);
    let charged = analysis.charges.sum(|it| !it.is(&[CODE_CHANGE])).time;
    let unexplained = Some(split.runtime + split.host - charged)
        .filter(|it| *it >= (FEWEST_SAMPLES * analysis.run.sample_interval) as f64);
    // A fork lasts until its child's enclave is built.
    let building = split.setup - analysis.charges.sum(|it| it.is(&CLONES)).time;
    let parts = [
        (
            Some(Cost::Translating),
            "translating",
            split.translating,
            "Code is translated once in each process that runs it. Load less of it, and do more work in each process",
        ),
        (Some(Cost::Building), "building enclaves and threads", building, LIVE_LONGER),
        (
            None,
            "the runtime, outside the program's calls",
            unexplained.unwrap_or(0.0),
            "This is mostly signals, and the start and the end of processes and threads. Use fewer of those, and slower timers",
        ),
    ];
    let mut found = calls(analysis, &explained, least);
    for (cost, what, spent, remedy) in parts {
        if spent > least && cost.is_none_or(|cost| !explained.contains(&cost)) {
            let evidence = format!("it takes {}", analysis.against_the_run(spent));
            let texts = [format!("Much time goes to {what}"), evidence, remedy.into()];
            found.push(Finding::new(KIND, None, LIKELY_GAIN * spent, texts));
        }
    }
    found
}
