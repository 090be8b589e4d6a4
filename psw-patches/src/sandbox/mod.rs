//! Protects the host from the enclave: the jail, the guard on descriptors, and policies. It checks
//! each OCALL before the services see it.

mod dispatch;
pub mod guard;
pub mod jail;
pub mod policy;

use crate::services::Host;
use guard::Guard;
use jail::Broker;
use policy::{Denials, Enforcer};

/// The checks of a run, which a forked child keeps.
pub struct Checks {
    /// Where nothing keeps the enclave from the host's memory, it would guard nothing.
    pub guard: Option<Guard>,
    pub enforcer: Option<Enforcer>,
}

/// The sandbox of one process.
pub struct Sandbox {
    pub host: &'static Host,
    pub checks: &'static Checks,
    /// Under `--jail`.
    pub broker: Option<Broker>,
    pub denials: Denials,
}
