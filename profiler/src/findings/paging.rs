//! A working set beyond the EPC, and pages that come and go.

use super::Finding;
use crate::analysis::Analysis;
use crate::units::size;
use std::collections::BTreeMap;

const PAGE: f64 = 4096.0;
/// In nanoseconds: the 40,000 cycles that Taassori and others measured.
const SWAP: f64 = 13_000.0;
const FEWEST_ROUNDS: u64 = 50;

pub fn beyond_epc(analysis: &Analysis) -> Vec<Finding> {
    let (epc, largest) =
        (analysis.run.epc_bytes.unwrap_or(u64::MAX), analysis.largest_working_set().unwrap_or(0));
    let excess =
        Vec::from_iter(analysis.working_set.iter().filter_map(|[_, bytes]| bytes.checked_sub(epc)));
    let (pages, evidence) = match analysis.epc_paging {
        Some([loads, _]) if loads > 0 => {
            (loads as f64, format!("the kernel brought {loads} pages back into the EPC"))
        }
        _ => (
            excess.iter().sum::<u64>() as f64 / PAGE,
            format!(
                "it touches up to {} in an interval, and more than the EPC's {} in {} of {}",
                size(largest as f64),
                size(epc as f64),
                excess.len(),
                analysis.working_set.len()
            ),
        ),
    };
    let busiest =
        analysis.samples.functions().first().and_then(|(_, place)| analysis.places.get(*place));
    let remedy = "Work through the data in parts that fit, shrink the program's caches, run fewer processes, or use a larger EPC";
    vec![Finding::new(
        "paging",
        busiest,
        pages * SWAP,
        ["The working set exceeds the EPC".into(), evidence, remedy.into()],
    )]
}

pub fn churn(analysis: &Analysis) -> Vec<Finding> {
    // By function: the rounds, the pages, the calls' cost, and a place.
    let mut groups = BTreeMap::<usize, (u64, u64, f64, u64)>::new();
    for site in analysis
        .calls
        .sites
        .iter()
        .filter(|site| matches!(analysis.name_of(site), "Remove" | "Restrict" | "Retype"))
    {
        let (rounds, pages, cost, _) =
            groups.entry(site.function).or_insert((0, 0, 0.0, site.place));
        *rounds += if site.pages_removed > 0 { site.count } else { 0 };
        *pages += site.pages_removed;
        *cost += site.time as f64 + site.count as f64 * analysis.transition;
    }
    let find = |(rounds, pages, cost, place): (u64, u64, f64, u64)| {
        let texts = [
            "Pages are added and removed in a loop".into(),
            format!("{rounds} times, it gives up {} on average", size(pages as f64 * PAGE / rounds as f64)),
            "Keep the memory and use it again. If it is malloc's, set MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ above that size".into(),
        ];
        // Each page comes back by a fault and an accept.
        Finding::new(
            "page-churn",
            analysis.places.get(place),
            cost + pages as f64 * analysis.transition,
            texts,
        )
    };
    groups.into_values().filter(|(rounds, ..)| *rounds >= FEWEST_ROUNDS).map(find).collect()
}
