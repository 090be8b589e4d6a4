//! What is worth changing.

mod calls;
mod interface;
mod paging;
mod threads;

use crate::analysis::{Analysis, calls::Site, tables::Place};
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
    ];
    let least = LEAST_SAVING.max(LEAST_SHARE * analysis.run.duration as f64);
    let mut all = Vec::from_iter(
        detectors.into_iter().flat_map(|detect| detect(analysis)).filter(|it| it.saving >= least),
    );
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
        Self { kind, title, evidence, place: place.cloned(), saving, remedy, tighter_policy: None }
    }

    pub fn place_as_text(&self) -> Option<String> {
        let Place { module, address, function, source } = self.place.as_ref()?;
        Some(format!(
            "{function}, at {}",
            source.clone().unwrap_or(format!("{module}+{address:#x}"))
        ))
    }
}

impl Analysis {
    fn name_of(&self, site: &Site) -> &str {
        &self.calls.kinds[site.kind].name
    }
}
