//! Code that the program keeps rewriting.

use super::{Cost, Finding};
use crate::analysis::Analysis;
use crate::analysis::charges::Charge;
use crate::names::{CODE_CHANGE, CODE_WRITE};

const FEWEST: u64 = 50;

pub fn rewritten(analysis: &Analysis) -> Vec<Finding> {
    let sum = |call| analysis.charges.sum(|it| it.is(&[call]));
    let [changes, writes] = [CODE_CHANGE, CODE_WRITE].map(sum);
    if changes.count.max(writes.count) < FEWEST {
        return Vec::new();
    }
    // A program that never has a page both writable and executable changes its rights twice each time.
    let protecting = Some(sum("mprotect")).filter(|it| it.count >= changes.count.max(FEWEST));
    let protecting = protecting.map(|it| {
        let count = it.count.min(2 * changes.count);
        Charge { count, time: it.time * count as f64 / it.count as f64, ..it }
    });
    let parts = Vec::from_iter([Some(changes), Some(writes), protecting].into_iter().flatten());
    let named = parts
        .iter()
        .filter(|it| it.count > 0)
        .map(|it| Charge { target: None, ..it.clone() }.describe());
    let all = Charge::sum(&parts);
    let texts = [
        "Code is rewritten again and again".into(),
        format!(
            "{} take {}, with the translating that follows",
            Vec::from_iter(named).join(" and "),
            analysis.against_the_run(all.time)
        ),
        "Keep what changes in data, on pages that hold no code, and write each function once, at a new address. In a JIT, raise the threshold for compiling, or use fewer tiers".into(),
    ];
    let costs = parts.iter().map(|it| Cost::Call(it.call.to_string()));
    let found = Finding::new("rewritten-code", analysis.places.get(all.place), all.time, texts);
    vec![
        found.explaining(costs.chain(
            (2.0 * parts[0].time >= analysis.time.translating).then_some(Cost::Translating),
        )),
    ]
}
