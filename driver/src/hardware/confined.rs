//! Confined entry on hardware.

use std::io;

use super::SIGNAL_STACK;
use crate::confine::stub::{self, Emulation, ExitState, Request};
use crate::{Backend, FAULT_SIGNALS, signals};

#[cfg(test)]
mod tests;

/// Without the vDSO, exceptions arrive as signals.
pub fn catch_faults() -> io::Result<()> {
    FAULT_SIGNALS.into_iter().try_for_each(|signal| signals::catch(Backend::Sgx, signal))
}

/// Only tests give an `emulation`.
pub fn enter(request: &Request, emulation: Option<Emulation>) -> ExitState {
    // SAFETY: the thread has its signal stack now, and `Device::confine` has caught the faults.
    SIGNAL_STACK.with(|_| unsafe { stub::run(request, emulation) })
}
