//! How often a process's threads have left the enclave, and what the whole run would cost on hardware.

use crate::os::shared::{self, Words};
use ratel_driver::costs::{Cost, Counts};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Counters {
    /// Those that came by an exit, and the others.
    pub ocalls: AtomicU64,
    pub exitless: AtomicU64,
    /// Every EEXIT, those of the primary handler too.
    pub exits: AtomicU64,
    /// Those that the host sees. Interrupts and faults that the kernel mends are not among them.
    pub aex: AtomicU64,
}

impl Counters {
    pub fn each(&self) -> [&AtomicU64; 3] {
        [&self.ocalls, &self.exits, &self.aex]
    }
}

/// Each process of a run adds to these at once, so none is lost when it is killed. By default nothing
/// is counted.
#[derive(Clone, Copy, Default)]
pub struct Totals(Option<Words>);

impl Totals {
    pub fn counting() -> io::Result<Self> {
        shared::zeros(Cost::ALL.len()).map(Some).map(Self)
    }

    pub(crate) fn are_counted(self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn add(self, cost: Cost, count: u64) {
        self.0.map(|words| words[cost as usize].fetch_add(count, Relaxed));
    }

    pub fn counts(self) -> Counts {
        Counts(Cost::ALL.map(|cost| self.0.map_or(0, |words| words[cost as usize].load(Relaxed))))
    }
}
