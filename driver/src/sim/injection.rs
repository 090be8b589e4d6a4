//! When to inject an AEX, under `aex=SEED`, and when a fault loses a race in the driver.

use std::collections::HashSet;

use fastrand::Rng;

use crate::{SimOptions, signals};

/// An AEX comes at most this many instructions, as a power of two, after it was planned.
const REACH_LOG2: u32 = 10;

/// With a focus, this many instructions are stepped: enough to get from one call to the next.
const FOCUSED_REACH: u32 = 4096;

/// After an AEX, this many entries belong to its handling.
const ENTRIES_TO_RESUME: u32 = 5;

/// With a focus, one instruction in this many has an AEX.
const FOCUSED_ODDS: u32 = 48;

/// While other threads are inside, one in this many of the faults that add a page loses a race. That
/// is how often an EACCEPT lost against a thread that touched its page, with Linux's own driver.
const RACE_ODDS: u32 = 40;

pub struct Injector {
    random: Option<Rng>,
    signal: Option<i32>,
    focus: Option<u64>,
    each: Option<[i64; 2]>,
    /// The instructions within `each` that have had an AEX.
    struck: HashSet<u64>,
    entries_since_aex: u32,
    always_races: bool,
    faults: u32,
}

impl Injector {
    pub fn new(options: &SimOptions) -> Self {
        Self {
            random: options.aex_seed.map(Rng::with_seed),
            signal: options.aex_signal,
            focus: options.aex_focus,
            each: options.aex_each,
            struck: HashSet::new(),
            entries_since_aex: u32::MAX,
            always_races: options.racing_faults,
            faults: 0,
        }
    }

    /// Whether the driver adds the page for another thread, and reports this one's fault.
    pub fn loses_race(&mut self, threads_inside: u32) -> bool {
        self.faults = self.faults.wrapping_add(1);
        self.always_races || threads_inside > 1 && self.faults.is_multiple_of(RACE_ODDS)
    }

    /// After an entry or a leaf: how many instructions to step before the next AEX, if any. Short
    /// distances are favoured, since entry code is the most delicate.
    pub fn plan(&mut self) -> Option<u32> {
        let random = self.random.as_mut()?;
        if self.each.is_some() && self.signal.is_some_and(|it| !signals::has_handler(it)) {
            // The first AEX at an instruction would go unseen.
            return None;
        }
        if self.focus.is_some() || self.each.is_some() {
            self.entries_since_aex = self.entries_since_aex.saturating_add(1);
            return Some(FOCUSED_REACH);
        }
        let reach = 1 << random.u32(0..=REACH_LOG2);
        random.bool().then(|| random.u32(0..reach))
    }

    /// Whether an AEX comes before the instruction at `distance` from the entry point, which is
    /// being stepped with `countdown` steps to go.
    pub fn fires(&mut self, countdown: u32, distance: u64) -> bool {
        if let Some([first, last]) = self.each {
            // Otherwise the handling of each AEX could bring more than one other.
            let mut again = || {
                self.entries_since_aex > ENTRIES_TO_RESUME
                    && self.random.as_mut().is_some_and(|it| it.u32(0..FOCUSED_ODDS) == 0)
            };
            let fires = (first..=last).contains(&(distance as i64))
                && (self.struck.insert(distance) || again());
            if fires {
                self.entries_since_aex = 0;
            }
            return fires;
        }
        match (&mut self.random, self.focus) {
            (Some(random), Some(focus)) => distance < focus && random.u32(0..FOCUSED_ODDS) == 0,
            _ => countdown == 0,
        }
    }

    /// Whether an AEX comes just before an EEXIT, which stepping seldom reaches.
    pub fn fires_at_exit(&mut self) -> bool {
        self.each.is_none() && self.random.as_mut().is_some_and(|random| random.u32(0..4) == 0)
    }
}
