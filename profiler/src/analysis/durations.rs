//! The statistics of many durations, in bounded memory.

use serde::Serialize;
use std::collections::HashMap;

/// Percentiles are exact to this many digits.
const DIGITS: u32 = 4;

#[derive(Default)]
pub struct Durations {
    pub count: u64,
    pub total: f64,
    /// Of the squared distances from the mean, by Welford's method.
    spread: f64,
    counts: HashMap<u64, u64>,
}

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Statistics {
    pub total: f64,
    pub mean: f64,
    pub median: f64,
    /// That of the whole population.
    pub deviation: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Durations {
    pub fn add(&mut self, nanoseconds: u64) {
        let (value, before) = (nanoseconds as f64, self.mean());
        (self.count, self.total) = (self.count + 1, self.total + value);
        self.spread += (value - before) * (value - self.mean());
        let unit = 10u64.pow((nanoseconds.max(1).ilog10() + 1).saturating_sub(DIGITS));
        *self.counts.entry(nanoseconds / unit * unit).or_default() += 1;
    }

    pub fn mean(&self) -> f64 {
        self.total / self.count.max(1) as f64
    }

    /// Each duration, and how often it came.
    pub fn each(&self) -> impl Iterator<Item = (u64, u64)> {
        self.counts.iter().map(|(value, count)| (*value, *count))
    }

    /// By the nearest rank.
    pub fn percentiles<const N: usize>(&self, percents: [u64; N]) -> [f64; N] {
        let mut sorted = Vec::from_iter(self.each());
        sorted.sort_unstable();
        percents.map(|percent| {
            let (rank, mut seen) = ((self.count * percent).div_ceil(100), 0);
            let reaches = |(_, count): &&(u64, u64)| {
                seen += count;
                seen >= rank
            };
            sorted.iter().find(reaches).map_or(0.0, |(value, _)| *value as f64)
        })
    }

    pub fn statistics(&self) -> Statistics {
        let [median, p90, p95, p99] = self.percentiles([50, 90, 95, 99]);
        let deviation = (self.spread / self.count.max(1) as f64).sqrt();
        Statistics { total: self.total, mean: self.mean(), median, deviation, p90, p95, p99 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

            #[test]
            fn percentiles_are_those_of_the_sorted_list(mut all in prop::collection::vec((0..1u64 << 40, 0..40u32).prop_map(|(it, shift)| it >> shift), 1..200), percent in 1..=100u64) {
                let mut durations = Durations::default();
                all.iter().for_each(|value| durations.add(*value));
                all.sort_unstable();
                let (exact, [found]) = (all[(all.len() * percent as usize).div_ceil(100) - 1] as f64, durations.percentiles([percent]));
                let tolerance = if exact < 1e4 { 0.0 } else { exact / 1e3 };
    prop_assert!(found <= exact && exact - found <= tolerance);
            }
        }
}
