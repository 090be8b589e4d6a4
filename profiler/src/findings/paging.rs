//! A working set beyond the EPC, pages that come and go, and pages that processes fight over.

use super::{Cost, Finding};
use crate::analysis::charges::Charge;
use crate::analysis::{Analysis, calls::Site};
use crate::names::{PAGE_FAULT, SHARED_PAGE};
use crate::units::{counted, size};
use std::collections::BTreeMap;

const PAGE: f64 = 4096.0;
/// In nanoseconds: the 40,000 cycles that Taassori and others measured.
const SWAP: f64 = 13_000.0;
const FEWEST_ROUNDS: u64 = 50;
const GIVING_UP: [&str; 2] = ["munmap", "madvise"];
const MEMORY_CALLS: [&str; 5] = ["mmap", "munmap", "madvise", "mremap", "brk"];
/// Beyond the two with which each process may begin to read and to write a page.
const FEWEST_HANDOVERS: u64 = 10;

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

/// What one function gives up.
#[derive(Default)]
struct Churn {
    rounds: u64,
    bytes: f64,
    cost: f64,
    place: u64,
}

/// The pages that go back to the host. A profile of any release has these.
fn removals(analysis: &Analysis) -> BTreeMap<usize, Churn> {
    let mut groups = BTreeMap::<usize, Churn>::new();
    // An `execve` or a shared page gives pages up too. A release image shows no causes.
    let is_unmapping = |site: &&Site| {
        let cause = analysis.calls.kinds[site.shown].name.strip_prefix("for ");
        matches!(analysis.name_of(site), "Remove" | "Restrict" | "Retype")
            && (!analysis.run.is_debug || cause.is_some_and(|it| MEMORY_CALLS.contains(&it)))
    };
    for site in analysis.calls.sites.iter().filter(is_unmapping) {
        let churn = groups.entry(site.function).or_default();
        churn.place = site.place;
        churn.rounds += if site.pages_removed > 0 { site.count } else { 0 };
        churn.bytes += site.pages_removed as f64 * PAGE;
        // Each page comes back by a fault and an accept.
        churn.cost +=
            site.time as f64 + (site.count + site.pages_removed) as f64 * analysis.transition;
    }
    groups
}

pub fn churn(analysis: &Analysis) -> Vec<Finding> {
    let (charges, mut groups) = (&analysis.charges, removals(analysis));
    // The runtime keeps small blocks for their next use, so only the program's calls show those.
    let gives_up = |it: &Charge| it.is(&GIVING_UP) && it.bytes > 0;
    for sum in charges.grouped(|it| gives_up(it).then_some(it.function)) {
        let churn = groups.entry(sum.function).or_default();
        if sum.count >= churn.rounds.min(FEWEST_ROUNDS) {
            (churn.rounds, churn.bytes, churn.place) = (sum.count, sum.bytes as f64, sum.place);
        }
    }
    groups.retain(|_, it| it.rounds >= FEWEST_ROUNDS);
    // Memory is often mapped in one function, touched in another and given up in a third.
    let is_anonymous = |it: &Charge| it.is(&[PAGE_FAULT]) && it.target.is_none();
    let measured = charges.sum(|it| it.is(&MEMORY_CALLS) || is_anonymous(it)).time;
    let is_measured = charges.sum(is_anonymous).count > 0;
    let churned = groups.values().map(|it| it.bytes).sum::<f64>();
    let all_bytes = churned.max(analysis.calls.pages_added as f64 * PAGE).max(1.0);
    let find = |Churn { rounds, bytes, cost, place }| {
        let texts = [
            "Pages are added and removed in a loop".into(),
            format!("{}, it gives up {} on average", counted(rounds, "time"), size(bytes / rounds as f64)),
            "Keep the memory and use it again. If it is malloc's, set MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ above that size".into(),
        ];
        let saving = if is_measured { measured * bytes / all_bytes } else { cost };
        let costs = Cost::calls(&MEMORY_CALLS).chain(Cost::calls(&[PAGE_FAULT]));
        Finding::new("page-churn", analysis.places.get(place), saving, texts).explaining(costs)
    };
    groups.into_values().map(find).collect()
}

pub fn contention(analysis: &Analysis) -> Vec<Finding> {
    // A lone process fetches a page again after each write-back.
    let processes @ 2.. = analysis.counts().processes else { return Vec::new() };
    let least = 2 * processes + FEWEST_HANDOVERS;
    let pages = analysis.charges.shared_pages.iter().filter(|(_, (count, _))| *count >= least);
    let pages = Vec::from_iter(pages);
    let Some(((file, page), _)) = pages.iter().max_by(|one, other| one.1.1.total_cmp(&other.1.1))
    else {
        return Vec::new();
    };
    let (count, cost) = pages.iter().fold((0, 0.0), |sum, (_, it)| (sum.0 + it.0, sum.1 + it.1));
    let texts = [
        format!("Processes contend for pages of {}", file.label()),
        format!(
            "{} of {} take {}. The costliest page is at offset {:#x}",
            counted(count, "handover"),
            counted(pages.len() as u64, "page"),
            analysis.against_the_run(cost),
            page.saturating_mul(PAGE as u64)
        ),
        "Only one process at a time can write a page. Give each process pages of its own, 4 KiB apart, and add up their results at the end; or use threads".into(),
    ];
    let place =
        analysis.charges.sum(|it| it.is(&[SHARED_PAGE]) && it.is_on(|it| it == &**file)).place;
    let found = Finding::new("contended-pages", analysis.places.get(place), cost, texts);
    vec![found.explaining(Cost::calls(&[SHARED_PAGE]))]
}
