//! The Linux SGX driver's interface, on hardware and on a strict simulator.
//!
//! [`Platform`], [`Enclave`], [`Confinement`] and [`signals`] are shared by both backends. They stand on
//! [`device::Device`], which is shaped like the kernel's interface and implemented twice.

mod confine;
pub mod costs;
pub mod device;
mod enclave;
mod hardware;
mod mapping;
mod measurement;
mod platform;
mod processor;
pub mod signals;
mod sim;
mod vmas;

pub use confine::{BadExit, Confinement, ThreadKey};
pub use enclave::{Enclave, Exit, Leaf};
#[cfg(feature = "test-hooks")]
pub use hardware::vdso::Entry as VdsoEntry;
pub use hardware::{hardware_findings, hardware_present};
pub use measurement::Measurement;
pub use platform::{Backend, Finding, Platform, SgxVersion, Unavailable};
pub use signals::FAULT_SIGNALS;
#[cfg(feature = "bare-cpu")]
pub use sim::bare;
pub use sim::{QuotingEnclave, simulated_collateral, simulated_root};
pub use sim::{
    SIMULATED_CPUSVN, SimOptions, Transitions, is_simulated_cpusvn, release_thread,
    simulator_findings,
};
