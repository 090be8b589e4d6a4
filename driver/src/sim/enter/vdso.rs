//! The vDSO's side of an entry. It believes the target and the stack that the enclave leaves it.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use ratel_sgx_arch::leaf;

use super::{Entry, Outcome};
use crate::device::Run;
use crate::sim::encls::State;
use crate::sim::epc::page_of;
use crate::sim::fault::Fault;
use crate::sim::registers::{Caller, R8, R9, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
use crate::sim::switch::{aep, exit_target};
use crate::sim::{Model, stop, thread};

const ARGUMENTS: [usize; 5] = [RDI, RSI, RDX, R8, R9];
/// What the host leaves in the registers that carry no argument.
const HOST_JUNK: u64 = 0xbad0_bad0_bad0_bad0;

pub fn call_vdso(
    model: &Model,
    state: &Mutex<State>,
    interrupted: &AtomicBool,
    function: u32,
    registers: &mut [u64; 5],
    run: &mut Run,
) {
    thread::with_session(model, interrupted, |session, process| {
        let rbp = model.options.entry_stack.map_or(session.switch.entry_rbp, |rbp| rbp.max(8));
        let mut gprs = [HOST_JUNK; 16];
        for (register, value) in ARGUMENTS.into_iter().zip(*registers) {
            gprs[register] = value;
        }
        (gprs[RAX], gprs[RBX], gprs[RCX]) = (function.into(), run.tcs, aep());
        (gprs[RSP], gprs[RBP]) = (rbp - 8, rbp);
        let caller = Caller { gprs, trap_flag: 0, pkru: session.key.host_pkru() };

        let mut enter = Entry::new(model, session, interrupted);
        let outcome = enter.run(state, process, caller);
        let (function, fault) = match outcome {
            Outcome::Exit | Outcome::Interrupted => (leaf::EEXIT, None),
            Outcome::Exception(fault) | Outcome::Refused(fault) => {
                (enter.session.parts().0.gprs[RAX] as u32, Some(fault))
            }
        };
        enter.return_to_vdso(outcome, rbp);
        run.function = function;
        *registers = ARGUMENTS.map(|register| enter.session.parts().0.gprs[register]);
        if let Some(Fault { vector, error_code, address }) = fault {
            let address = page_of(address).start;
            (run.exception_vector, run.exception_error_code) = (vector.into(), error_code as u16);
            run.exception_addr = address;
            registers[..3].copy_from_slice(&[vector.into(), error_code.into(), address]);
        }
    });
}

impl Entry<'_> {
    /// Where a real host would go astray, this stops the process, or under `wild-exits` follows it.
    fn return_to_vdso(&mut self, outcome: Outcome, entry_rbp: u64) {
        let cpu = self.session.parts().0;
        let exit = if let Outcome::Exit = outcome {
            "EEXIT"
        } else {
            cpu.rip = exit_target();
            "an AEX"
        };
        let (target, rsp, rbp) = (cpu.rip, cpu.gprs[RSP], cpu.gprs[RBP]);
        if (target, rsp, rbp) == (exit_target(), entry_rbp - 8, entry_rbp) {
            return;
        }
        if self.model.options.wild_exits {
            self.session.run_wild();
        } else if target != exit_target() {
            stop(format_args!(
                "EEXIT goes to {target:#x}, not to the address that EENTER gave in RCX; on \
                 hardware the host would crash"
            ));
        } else {
            stop(format_args!(
                "{exit} leaves RSP {rsp:#x} and RBP {rbp:#x}, not those that this thread entered \
                 with; on hardware the host would crash"
            ));
        }
    }
}
