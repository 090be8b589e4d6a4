//! The vDSO's side of an exit: it believes the target and the stack that the enclave leaves it.

use super::{Outcome, Visit};
use crate::sim::stop;
use crate::sim::switch::{RBP, RSP, exit_target};

impl Visit<'_> {
    /// Where a real host would go astray, this stops the process, or under `wild-exits` follows it.
    pub(super) fn return_to_vdso(&mut self, outcome: Outcome) -> Outcome {
        let expected = self.entry_rbp();
        let cpu = self.session.parts().0;
        let exit = match outcome {
            Outcome::Refused(..) => return outcome,
            Outcome::Exit => "EEXIT",
            Outcome::Interrupted | Outcome::Exception(_) => {
                cpu.rip = exit_target();
                "an AEX"
            }
        };
        let (target, rsp, rbp) = (cpu.rip, cpu.gprs[RSP], cpu.gprs[RBP]);
        if (target, rsp, rbp) == (exit_target(), expected - 8, expected) {
            return outcome;
        }
        if self.model.options.wild_exits {
            self.session.run_wild();
            outcome
        } else if target != exit_target() {
            stop(format_args!(
                "EEXIT goes to {target:#x}, not to the address that EENTER gave in RCX; on \
                 hardware the host would crash"
            ))
        } else {
            stop(format_args!(
                "{exit} leaves RSP {rsp:#x} and RBP {rbp:#x}, not those that this thread entered \
                 with; on hardware the host would crash"
            ))
        }
    }
}
