//! What confined entry needs on hardware. The simulator has the same for its own sake.

use std::io;

use crate::confine::stub::{self, Emulation, Landing, Request};
use crate::signals::{self, SignalStack};
use crate::{Backend, FAULT_SIGNALS};

#[cfg(test)]
mod tests;

struct Installed(SignalStack);

impl Drop for Installed {
    fn drop(&mut self) {
        self.0.uninstall();
    }
}

thread_local! {
    static SIGNAL_STACK: Installed = {
        let stack = SignalStack::new().and_then(|stack| stack.install().map(|()| stack));
        Installed(stack.expect("no memory for a signal stack"))
    };
}

/// Without the vDSO, exceptions arrive as signals.
pub fn catch_faults() -> io::Result<()> {
    FAULT_SIGNALS.into_iter().try_for_each(|signal| signals::catch(Backend::Sgx, signal))
}

/// Only tests give an `emulation`.
pub fn enter(request: &Request, emulation: Option<Emulation>) -> Landing {
    // SAFETY: the thread has its signal stack now, and `Device::confine` has caught the faults.
    SIGNAL_STACK.with(|_| unsafe { stub::run(request, emulation) })
}
