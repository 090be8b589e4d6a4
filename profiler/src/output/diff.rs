//! What has changed from one profile to another.

use super::summary::table;
use crate::analysis::{Analysis, charges::Charge};
use crate::findings;
use crate::units::{sanitize, time};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

const MOST_SHOWN: usize = 8;
const MOST_CHARGES: usize = 1000;

/// Each pair is from before, and from after.
#[derive(Serialize)]
pub struct Diff {
    version: u32,
    duration: [u64; 2],
    time: [crate::analysis::Time; 2],
    calls: Vec<Change>,
    charges: Vec<Change>,
    findings_gone: Vec<String>,
    findings_new: Vec<String>,
}

#[derive(Default, Serialize)]
struct Change {
    name: String,
    count: [u64; 2],
    total: [f64; 2],
}

/// `rows` gives names, each with a count and a time. The largest change comes first, where `price` is
/// what one call costs besides that time.
fn changes(
    both: [&Analysis; 2],
    price: f64,
    rows: impl Fn(&Analysis) -> Vec<(String, u64, f64)>,
) -> Vec<Change> {
    let mut by_name = BTreeMap::<_, Change>::new();
    for (at, analysis) in both.into_iter().enumerate() {
        for (name, count, total) in rows(analysis) {
            let change =
                by_name.entry(name.clone()).or_insert(Change { name, ..Change::default() });
            change.count[at] += count;
            change.total[at] += total;
        }
    }
    let weight = |it: &Change| {
        (it.total[1] - it.total[0]).abs() + it.count[1].abs_diff(it.count[0]) as f64 * price
    };
    let mut all = Vec::from_iter(by_name.into_values());
    all.sort_by(|one, other| weight(other).total_cmp(&weight(one)));
    all
}

impl Diff {
    pub fn between(both: [&Analysis; 2]) -> Self {
        let calls = changes(both, both[0].transition, |it| {
            it.kinds()
                .iter()
                .map(|kind| (kind.name.clone(), kind.count, kind.durations.total))
                .collect()
        });
        let row = |it: Charge| {
            (Charge { count: 0, bytes: 0, ..it.clone() }.describe(), it.count, it.time)
        };
        let mut charges =
            changes(both, 0.0, |it| it.charges.by_target().into_iter().map(row).collect());
        charges.truncate(MOST_CHARGES);
        let [before, after] = both.map(|it| {
            BTreeSet::from_iter(findings::of(it).into_iter().map(|finding| finding.title))
        });
        let (findings_gone, findings_new) = (
            before.difference(&after).cloned().collect(),
            after.difference(&before).cloned().collect(),
        );
        Self {
            version: 1,
            duration: both.map(|it| it.run.duration),
            time: both.map(|it| it.time),
            calls,
            charges,
            findings_gone,
            findings_new,
        }
    }

    pub fn text(&self) -> String {
        let change = |[before, after]: [f64; 2]| {
            if before > 0.0 {
                format!("{:+.0}%", 100.0 * (after / before - 1.0))
            } else {
                "new".into()
            }
        };
        let times = |name: &str, both: [f64; 2]| {
            vec![name.into(), time(both[0]), time(both[1]), change(both)]
        };
        let head = |cells: &[&str]| Vec::from_iter(cells.iter().map(|cell| cell.to_string()));
        let parts = self.time[0]
            .parts()
            .into_iter()
            .zip(self.time[1].parts())
            .filter(|(one, other)| one.1 + other.1 > 0.0);
        let first = [
            head(&["", "before", "after", "change"]),
            times("the whole run", self.duration.map(|it| it as f64)),
        ];
        let mut text = table(
            first
                .into_iter()
                .chain(parts.map(|((name, before), (_, after))| times(name, [before, after]))),
        ) + "\n";
        let calls = self.charges.iter().take(MOST_SHOWN).map(|it| {
            [
                times(&sanitize(&it.name, 60), it.total),
                it.count.map(|count| count.to_string()).into(),
            ]
            .concat()
        });
        text += &table(
            [head(&["call", "before", "after", "change", "count", "then"])]
                .into_iter()
                .chain(calls),
        );
        for (label, titles) in [("Gone", &self.findings_gone), ("New", &self.findings_new)] {
            text.extend(titles.iter().map(|title| format!("\n{label}: {}", sanitize(title, 100))));
        }
        text
    }
}
