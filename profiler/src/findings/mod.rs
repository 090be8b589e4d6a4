//! What is worth changing.

mod calls;
mod code;
mod encrypted;
mod interface;
mod paging;
mod processes;
mod remainder;
mod threads;

use crate::analysis::{Analysis, calls::Site, tables::Place};
use crate::names::PERF_MAP;
use crate::units::{share, time};
use serde::Serialize;

/// Less than this, or than this share of the run, is not worth reporting.
const LEAST_SAVING: f64 = 1e6;
const LEAST_SHARE: f64 = 0.01;

#[derive(Serialize)]
pub struct Finding {
    /// For programs.
    pub kind: &'static str,
    pub title: String,
    pub evidence: String,
    pub place: Option<Place>,
    /// An estimate, in nanoseconds.
    pub saving: f64,
    pub remedy: String,
    pub tighter_policy: Option<String>,
    /// The costs that need no other finding.
    #[serde(skip)]
    explains: Vec<Cost>,
}

#[derive(PartialEq, Eq, Hash)]
enum Cost {
    /// A call or a fault, on any target.
    Call(String),
    /// One on the target with this name.
    CallOn(String, String),
    Translating,
    Building,
}

impl Cost {
    fn calls<'a>(names: &'a [&str]) -> impl Iterator<Item = Self> + 'a {
        names.iter().map(|name| Self::Call((*name).into()))
    }
}

/// The largest saving comes first.
pub fn of(analysis: &Analysis) -> Vec<Finding> {
    let detectors = [
        calls::short,
        calls::close,
        threads::short_lived,
        threads::short_sleeps,
        paging::beyond_epc,
        paging::churn,
        paging::contention,
        encrypted::small_writes,
        encrypted::synced_writes,
        processes::forks,
        processes::execs,
        code::rewritten,
    ];
    let least = LEAST_SAVING.max(LEAST_SHARE * analysis.run.duration as f64);
    let mut all = Vec::from_iter(
        detectors.into_iter().flat_map(|detect| detect(analysis)).filter(|it| it.saving >= least),
    );
    all.extend(remainder::large_costs(analysis, &all).into_iter().filter(|it| it.saving >= least));
    // What threads save side by side shortens the run only once.
    let (duration, split) = (analysis.run.duration as f64, analysis.time);
    let busy = split.parts().iter().map(|(_, part)| part).sum::<f64>() - split.waiting;
    for finding in &mut all {
        finding.saving = (finding.saving * duration / busy.max(duration)).min(duration);
    }
    all.sort_by(|one, other| other.saving.total_cmp(&one.saving).then(one.title.cmp(&other.title)));
    all.extend(interface::wider_than_needed(analysis));
    all
}

impl Finding {
    fn new(
        kind: &'static str,
        place: Option<&Place>,
        saving: f64,
        [title, evidence, remedy]: [String; 3],
    ) -> Self {
        let (place, explains) = (place.cloned(), Vec::new());
        Self { kind, title, evidence, place, saving, remedy, tighter_policy: None, explains }
    }

    fn explaining(mut self, costs: impl IntoIterator<Item = Cost>) -> Self {
        self.explains.extend(costs);
        self
    }

    pub fn place_as_text(&self) -> Option<String> {
        let Place { module, address, function, source } = self.place.as_ref()?;
        Some(match source {
            Some(source) => format!("{function}, at {source}"),
            None if module.is_empty() || module == PERF_MAP => {
                format!("{function}, at {address:#x}")
            }
            None => format!("{function}, at {module}+{address:#x}"),
        })
    }
}

impl Analysis {
    fn name_of(&self, site: &Site) -> &str {
        &self.calls.kinds[site.kind].name
    }

    /// Such as "12 ms, which is 40% of the run's time". Several threads can spend more than all of it.
    fn against_the_run(&self, cost: f64) -> String {
        format!(
            "{}, which is {} of the run's time",
            time(cost),
            share(cost, self.run.duration as f64)
        )
    }
}
