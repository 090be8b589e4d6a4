//! A report for programs. Times are in nanoseconds.

use crate::analysis::{Analysis, calls::Kind, charges::Charge};
use crate::findings::Finding;
use serde_json::{Value, json};

const MOST_FUNCTIONS: usize = 100;
const MOST_CHARGES: usize = 1000;

pub fn report(analysis: &Analysis, findings: &[Finding]) -> Value {
    let call = |kind: &&Kind| {
        let mut fields = json!(kind.durations.statistics());
        fields["name"] = kind.name.clone().into();
        for (name, count) in [
            ("count", kind.count),
            ("exitless", kind.exitless),
            ("bytes", kind.bytes),
            ("aex", kind.aex),
        ] {
            fields[name] = count.into();
        }
        fields
    };
    let function = |(samples, place): &(u64, u64)| {
        analysis
            .places
            .get(*place)
            .map(|it| json!({ "function": it.function, "module": it.module, "source": it.source, "samples": samples }))
    };
    let charge = |it: &Charge| {
        json!({
            "call": &*it.call,
            "target": it.target.as_deref(),
            "description": it.describe(),
            "count": it.count,
            "bytes": it.bytes,
            "time": it.time,
            "waiting": it.waiting,
            "place": analysis.places.get(it.place),
        })
    };
    let busiest = |all: Vec<(u64, u64)>| {
        Value::from_iter(all.iter().take(MOST_FUNCTIONS).filter_map(function))
    };
    json!({
        "version": 1,
        "run": analysis.run,
        "counts": analysis.counts(),
        "costs": analysis.costs.map(|counts| Value::from_iter(counts.named())),
        "estimate_for_hardware": analysis.estimate_for_hardware(),
        "time": analysis.time,
        "transition": analysis.transition,
        "working_set": analysis.largest_working_set(),
        "epc_paging": analysis.epc_paging.map(|[loads, evictions]| json!({ "paged_in": loads, "paged_out": evictions })),
        "calls": analysis.kinds().iter().map(call).collect::<Value>(),
        "charges": analysis.charges.by_target().iter().take(MOST_CHARGES).map(charge).collect::<Value>(),
        "functions": busiest(analysis.samples.functions()),
        "perf_map_functions": busiest(analysis.samples.mapped_functions()),
        "findings": findings,
    })
}
