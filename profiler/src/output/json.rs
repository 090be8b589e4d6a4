//! A report for programs. Times are in nanoseconds.

use crate::analysis::{Analysis, calls::Kind};
use crate::findings::Finding;
use serde_json::{Value, json};

const MOST_FUNCTIONS: usize = 100;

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
            .map(|it| json!({ "function": it.function, "module": it.module, "samples": samples }))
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
        "functions": analysis.samples.functions().iter().take(MOST_FUNCTIONS).filter_map(function).collect::<Value>(),
        "findings": findings,
    })
}
