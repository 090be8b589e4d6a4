//! How often a process's threads have left the enclave.

use std::sync::atomic::AtomicU64;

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
