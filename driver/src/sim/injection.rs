//! When to inject an AEX, under `aex=SEED`.

use fastrand::Rng;

/// An AEX comes at most this many instructions, as a power of two, after it was planned.
const REACH_LOG2: u32 = 10;

pub struct Injector(Option<Rng>);

impl Injector {
    pub fn new(seed: Option<u64>) -> Self {
        Self(seed.map(Rng::with_seed))
    }

    /// After an entry or a leaf: how many instructions to step before the next AEX, if any. Short
    /// distances are favoured, since entry code is the most delicate.
    pub fn plan(&mut self) -> Option<u32> {
        let random = self.0.as_mut()?;
        let reach = 1 << random.u32(0..=REACH_LOG2);
        random.bool().then(|| random.u32(0..reach))
    }

    /// Whether an AEX comes just before an EEXIT, which stepping seldom reaches.
    pub fn strikes_at_exit(&mut self) -> bool {
        self.0.as_mut().is_some_and(|random| random.u32(0..4) == 0)
    }
}
