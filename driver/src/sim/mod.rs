//! A strict simulator of SGX and its Linux driver. Enclave code runs natively; each ENCLU, fault or
//! signal traps back here. `docs/internals/simulator.md` lists what is enforced and what is not.

#[cfg(feature = "bare-cpu")]
pub mod bare;
mod driver;
mod encls;
mod enter;
mod epc;
mod fault;
mod guards;
mod handover;
#[cfg(feature = "test-hooks")]
mod host_words;
mod injection;
mod instructions;
mod keys;
mod leaves;
mod model;
mod options;
mod quoting;
mod registers;
mod sigstruct;
mod switch;
mod tcs;
mod thread;
mod xsave;

use std::fmt;
use std::io::Write;

pub use driver::Simulator;
pub use enter::Transitions;
pub use fault::Fault;
pub use guards::take_enclave_key;
pub use keys::{SIMULATED_CPUSVN, is_simulated_cpusvn};
pub use model::{Model, simulator_findings};
pub use options::SimOptions;
pub use quoting::{QuotingEnclave, simulated_collateral, simulated_root};
pub use switch::catch_signal;
pub use thread::release_thread;

/// Ends the process where hardware would crash the host, or the simulator cannot go on.
fn stop(reason: fmt::Arguments<'_>) -> ! {
    // There is nobody to tell if stderr is closed.
    let _ = writeln!(std::io::stderr(), "ratel: simulator: {reason}");
    std::process::exit(125)
}
