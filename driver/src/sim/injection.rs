//! When to inject an AEX, under `aex=SEED`.

use fastrand::Rng;

use crate::SimOptions;

/// An AEX comes at most this many instructions, as a power of two, after it was planned.
const REACH_LOG2: u32 = 10;

/// With a focus, this many instructions are stepped: enough to get from one call to the next.
const FOCUSED_REACH: u32 = 4096;

/// With a focus, one instruction in this many has an AEX.
const FOCUSED_ODDS: u32 = 48;

pub struct Injector {
    random: Option<Rng>,
    focus: Option<u64>,
}

impl Injector {
    pub fn new(options: &SimOptions) -> Self {
        Self { random: options.aex_seed.map(Rng::with_seed), focus: options.aex_focus }
    }

    /// After an entry or a leaf: how many instructions to step before the next AEX, if any. Short
    /// distances are favoured, since entry code is the most delicate.
    pub fn plan(&mut self) -> Option<u32> {
        let random = self.random.as_mut()?;
        if self.focus.is_some() {
            return Some(FOCUSED_REACH);
        }
        let reach = 1 << random.u32(0..=REACH_LOG2);
        random.bool().then(|| random.u32(0..reach))
    }

    /// Whether an AEX comes before the instruction at `distance` from the entry point, which is
    /// being stepped with `countdown` steps to go.
    pub fn fires(&mut self, countdown: u32, distance: u64) -> bool {
        match (&mut self.random, self.focus) {
            (Some(random), Some(focus)) => distance < focus && random.u32(0..FOCUSED_ODDS) == 0,
            _ => countdown == 0,
        }
    }

    /// Whether an AEX comes just before an EEXIT, which stepping seldom reaches.
    pub fn fires_at_exit(&mut self) -> bool {
        self.random.as_mut().is_some_and(|random| random.u32(0..4) == 0)
    }
}
