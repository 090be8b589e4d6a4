//! Follows one of the host's clocks with the time-stamp counter, between samples of both.

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SECOND: u64 = 1_000_000_000;
const MILLISECOND: u64 = 1_000_000;

/// The most by which Linux's coarse clocks lag.
pub const COARSE_LAG: u64 = 20 * MILLISECOND;

/// How long a sample is used. A coarse clock stands still meanwhile, so it gets the shortest tick.
const LONGEST_SPAN: u64 = 100 * MILLISECOND;
const LONGEST_COARSE_SPAN: u64 = MILLISECOND;

/// A rate is trusted for this many times as long as it was measured.
const REACH: u64 = 4;

/// A clock that is further behind what was shown than this has been set back.
const SMALLEST_STEP: u64 = MILLISECOND;

/// Bits for the ids of the clocks that can be followed, and of their kinds.
pub const FOLLOWED: u32 = SETTABLE | COARSE | STEADY;
pub const NEVER_SET_BACK: u32 = FOLLOWED & !SETTABLE;
const STEADY: u32 = 1 << CLOCK_MONOTONIC | 1 << CLOCK_MONOTONIC_RAW | 1 << CLOCK_BOOTTIME;
const SETTABLE: u32 = 1 << CLOCK_REALTIME | 1 << CLOCK_REALTIME_COARSE | 1 << CLOCK_TAI;
const COARSE: u32 = 1 << CLOCK_REALTIME_COARSE | 1 << CLOCK_MONOTONIC_COARSE;
pub const CLOCKS: usize = CLOCK_TAI as usize + 1;

/// What [`ratel_abi::ocall::Op::SampleClock`] leaves. It is the host's word, and may be anything.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Sample {
    pub ticks: u64,
    pub time: u64,
    pub steady_time: u64,
}

/// A clock's time for `span` ticks from `ticks` on. The vDSO reads these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Line {
    pub ticks: u64,
    pub span: u64,
    pub time: u64,
    /// Nanoseconds for 2^32 ticks.
    pub rate: u64,
    /// The latest time that an earlier line can have shown.
    pub floor: u64,
}

impl Line {
    pub const NONE: Self = Self { ticks: 0, span: 0, time: 0, rate: 0, floor: 0 };

    pub fn covers(&self, ticks: u64) -> bool {
        ticks.wrapping_sub(self.ticks) < self.span
    }

    /// Outside the span, the time at its nearer end.
    pub fn time_at(&self, ticks: u64) -> u64 {
        let passed = ticks.saturating_sub(self.ticks).min(self.span);
        let gained = (u128::from(passed) * u128::from(self.rate)) >> 32;
        self.time.saturating_add(gained as u64).max(self.floor)
    }
}

#[derive(Clone, Copy)]
pub struct Follower {
    pub line: Line,
    last: Option<Sample>,
    last_rate: Option<u64>,
}

impl Follower {
    pub const NEW: Self = Self { line: Line::NONE, last: None, last_rate: None };

    pub fn end_line_at(&mut self, ticks: u64) {
        self.line.span = self.line.span.min(ticks.saturating_sub(self.line.ticks));
    }

    /// Begins a new line, once the old one has ended.
    pub fn follow(&mut self, clock: u32, sample: Sample) {
        let is = |kind: u32| kind >> clock & 1 != 0;
        let (time, shown) = (sample.time.min(i64::MAX as u64), self.line.time_at(u64::MAX));
        let was_set_back = is(SETTABLE) && shown.saturating_sub(time) > SMALLEST_STEP;
        let longest = if is(COARSE) { LONGEST_COARSE_SPAN } else { LONGEST_SPAN };
        let (rate, span) = self.measure(sample, longest).unwrap_or_default();
        self.line = Line {
            ticks: sample.ticks,
            span,
            time,
            rate: if is(COARSE) { 0 } else { rate },
            floor: if was_set_back { 0 } else { shown },
        };
    }

    /// The rate since the last sample, and for how many ticks it is good.
    fn measure(&mut self, sample: Sample, longest: u64) -> Option<(u64, u64)> {
        let ratio = |nanoseconds: u64, divisor: u64| {
            u64::try_from((u128::from(nanoseconds) << 32).checked_div(divisor.into())?).ok()
        };
        let last = self.last.replace(sample)?;
        let passed = sample.steady_time.checked_sub(last.steady_time)?;
        let rate = ratio(passed, sample.ticks.checked_sub(last.ticks)?)?;
        // The machine has slept or moved, if the rate has jumped.
        let has_jumped = self.last_rate.replace(rate).is_some_and(|it| it.abs_diff(rate) > it / 64);
        let span = ratio(passed.saturating_mul(REACH).min(longest), rate)?;
        (!has_jumped).then_some((rate, span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// A counter of 2.5 GHz, and a clock that is read up to 40 ns late.
    fn sample_at(time: u64) -> Sample {
        let seen = time + time % 41;
        Sample { ticks: time * 5 / 2, time: seen, steady_time: seen }
    }

    #[test]
    fn it_keeps_close_to_the_host_on_few_samples() {
        let (mut follower, mut samples) = (Follower::NEW, 0);
        for time in (SECOND..3 * SECOND).step_by(10_007) {
            let sample = sample_at(time);
            if !follower.line.covers(sample.ticks) {
                follower.follow(CLOCK_MONOTONIC, sample);
                samples += 1;
            }
            assert!(follower.line.time_at(sample.ticks).abs_diff(time) < 300);
        }
        assert!(samples < 30, "{samples}");
    }

    #[test]
    fn only_a_clock_that_can_be_set_goes_back() {
        for (clock, expected) in [(CLOCK_REALTIME, 5), (CLOCK_MONOTONIC, sample_at(SECOND).time)] {
            let mut follower = Follower::NEW;
            follower.follow(clock, sample_at(SECOND));
            follower.follow(clock, Sample { time: 5, ..sample_at(2 * SECOND) });
            assert_eq!(follower.line.time_at(0), expected);
        }
    }

    #[test]
    fn a_rate_measured_across_a_suspension_is_not_used() {
        let mut follower = Follower::NEW;
        follower.follow(CLOCK_BOOTTIME, sample_at(SECOND));
        follower.follow(CLOCK_BOOTTIME, sample_at(2 * SECOND));
        assert_ne!(follower.line.span, 0);
        follower
            .follow(CLOCK_BOOTTIME, Sample { steady_time: 3 * SECOND, ..sample_at(9 * SECOND) });
        assert_eq!(follower.line.span, 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_host_can_turn_a_monotonic_clock_back(
            samples in prop::collection::vec((any::<[u64; 4]>(), 0..64u32), 1..20),
        ) {
            let (mut follower, mut shown) = (Follower::NEW, 0);
            for (words, shift) in samples {
                let [ticks, time, steady_time, read_at] = words.map(|word| word >> shift);
                follower.follow(CLOCK_MONOTONIC, Sample { ticks, time, steady_time });
                prop_assert!(follower.line.time_at(0) >= shown);
                shown = follower.line.time_at(read_at);
            }
        }
    }
}
