//! The ENCLU of a confined entry. The stub and its checks are the real ones: this is only the CPU.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use super::{Entry, Outcome};
use crate::confine::stub::{self, AtEnclu, ExitState, Request};
use crate::sim::encls::State;
use crate::sim::registers::{Caller, RCX, as_context, flag};
use crate::sim::{Model, stop, thread};

pub fn run_stub(
    model: &Model,
    state: &Mutex<State>,
    interrupted: &AtomicBool,
    request: &Request,
) -> ExitState {
    thread::with_session(model, interrupted, |session, process| {
        let host_pkru = session.key.host_pkru();
        let mut enter = Entry::new(model, session, interrupted);
        let mut enclu = |found: &AtEnclu| {
            let mut gprs = [0; 16];
            gprs[..found.gprs.len()].copy_from_slice(&found.gprs);
            let pkru = request.pkru.map_or(host_pkru, |_| found.pkru as u32);
            let trap_flag = found.rflags & flag::TRAP;
            let fault = match enter.run(state, process, Caller { gprs, trap_flag, pkru }) {
                _ if trap_flag == 0 => stop(format_args!("a confined entry lacks the trap flag")),
                Outcome::Exit => enter.session.trap_at_exit(),
                // An AEX restores TF too, but leaves no trap pending.
                Outcome::Interrupted => None,
                Outcome::Exception(fault) | Outcome::Refused(fault) => Some(fault),
            };
            let gprs = &enter.session.parts().0.gprs;
            ExitState { registers: as_context(gprs, gprs[RCX], flag::ALWAYS | trap_flag), fault }
        };
        // SAFETY: the session has a signal stack, and the simulator's handler calls `intercept`.
        unsafe { stub::run(request, Some(&mut enclu)) }
    })
}
