//! Threads and processes that cost more than their work, and sleeps that cost more than their wait.

use super::{Cost, Finding};
use crate::analysis::Analysis;
use crate::analysis::calls::Site;
use crate::analysis::families::CLONES;
use crate::units::time;
use std::collections::BTreeMap;

const FEWEST_THREADS: u64 = 10;
const FEWEST_SLEEPS: u64 = 100;

pub fn short_lived(analysis: &Analysis) -> Vec<Finding> {
    // By the site that made them: how many, their overhead and their lives.
    let mut groups = BTreeMap::<usize, (u64, f64, f64)>::new();
    for (id, thread) in &analysis.threads {
        let (Some(setup), Some(&(site, making))) =
            (thread.setup, analysis.calls.spawns.get(&thread.tid))
        else {
            continue;
        };
        let translating = analysis.samples.by_thread.get(id).map_or(0, |counts| counts[1])
            * analysis.run.sample_interval;
        let (count, overhead, life) = groups.entry(site).or_default();
        *count += 1;
        *overhead += (making + setup + translating) as f64;
        *life += (making + thread.end - thread.start) as f64;
    }
    let find = |(site, (count, overhead, life)): (usize, (u64, f64, f64))| {
        let (site, overhead) = (&analysis.calls.sites[site], overhead.min(life));
        let (what, remedy) = match analysis.name_of(site) {
            "Spawn" => ("threads", "Keep a pool of threads, and hand them the work"),
            _ => (
                "processes",
                "Each needs a new enclave. Give one process many items, as `xargs` and `find -exec {} +` do, use a shell's built-in, or keep a pool of workers",
            ),
        };
        let evidence = format!(
            "{count} of them each take {} to start, translate and end, for {} of work",
            time(overhead / count as f64),
            time((life - overhead) / count as f64)
        );
        let texts = [format!("Short-lived {what}: reuse them"), evidence, remedy.into()];
        let costs = Cost::calls(&CLONES).chain([Cost::Building]);
        (count >= FEWEST_THREADS && overhead > life - overhead).then(|| {
            Finding::new("short-lived", analysis.places.get(site.place), overhead, texts)
                .explaining(costs)
        })
    };
    groups.into_iter().filter_map(find).collect()
}

pub fn short_sleeps(analysis: &Analysis) -> Vec<Finding> {
    let waking = analysis
        .calls
        .kinds
        .iter()
        .find(|kind| kind.name == "Wake")
        .map_or(0.0, |kind| kind.durations.mean());
    let find = |site: &Site| {
        let count = site.short_sleeps as f64;
        let cost = site.overslept as f64 + count * (waking + 2.0 * analysis.transition);
        let texts = [
            "Short sleeps on a lock".into(),
            format!("{count} sleeps each wait {} for another thread, and cost {} to begin and end", time(site.waited as f64 / count), time(cost / count)),
            "Hand over more work at a time, give each thread data of its own, or use fewer threads. For a lock that is held briefly, spin first (PTHREAD_MUTEX_ADAPTIVE_NP)".into(),
        ];
        (cost > site.waited as f64).then(|| {
            Finding::new("short-sleeps", analysis.places.get(site.place), cost, texts)
                .explaining(Cost::calls(&["futex"]))
        })
    };
    analysis
        .calls
        .sites
        .iter()
        .filter(|site| site.short_sleeps >= FEWEST_SLEEPS)
        .filter_map(find)
        .collect()
}
