//! An ENCLU that any host code has run, with whatever registers it had.

use std::sync::Mutex;

use super::{Entry, Outcome};
use crate::signals::{self, INTERRUPTED};
use crate::sim::encls::State;
use crate::sim::registers::{CONTEXT_SLOTS, Caller, flag};
use crate::sim::{Fault, Model, thread};

/// `registers` are a signal context's, in and out. Signals are let in as `mask` says, and all are
/// blocked afterwards. Gives the exception, if there was one.
pub fn run(
    model: &Model,
    state: &Mutex<State>,
    registers: &mut [i64; 23],
    mask: u64,
) -> Option<Fault> {
    let [rip, flags] = [libc::REG_RIP, libc::REG_EFL].map(|slot| slot as usize);
    let gprs = CONTEXT_SLOTS.map(|slot| registers[slot as usize] as u64);
    let trap_flag = registers[flags] as u64 & flag::TRAP;
    let enter = |interrupted: &_| {
        thread::with_session(model, interrupted, |session, process| {
            let caller = Caller { gprs, trap_flag, pkru: session.key.host_pkru() };
            let mut entry = Entry::new(model, session, interrupted);
            signals::swap_mask(mask);
            let outcome = entry.run(state, process, caller);
            signals::swap_mask(!0);
            let cpu = entry.session.parts().0;
            for (slot, value) in CONTEXT_SLOTS.into_iter().zip(cpu.gprs) {
                registers[slot as usize] = value as i64;
            }
            if !matches!(outcome, Outcome::Refused(_)) {
                (registers[rip], registers[flags]) =
                    (cpu.rip as i64, (cpu.rflags | trap_flag) as i64);
            }
            match outcome {
                Outcome::Exit => (trap_flag != 0).then_some(Fault::SINGLE_STEP),
                Outcome::Interrupted => None,
                Outcome::Exception(fault) | Outcome::Refused(fault) => Some(fault),
            }
        })
    };
    let (fault, _) = signals::interruptible(|| INTERRUPTED.with(enter));
    thread::release_thread();
    fault
}
