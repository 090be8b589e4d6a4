//! One ENCLU by the host: EENTER or ERESUME, then traps until an EEXIT or an AEX that the host gets
//! to see.

#[cfg(feature = "bare-cpu")]
pub mod any_enclu;
mod boundary;
mod stub;
mod vdso;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ratel_sgx_arch::secinfo::{R, W, X};
use ratel_sgx_arch::{leaf, vector};

use super::encls::{State, lock};
use super::fault::{Fault, is_canonical, require};
use super::instructions::{self, Kind};
use super::leaves::Leaf;
use super::model::attribute;
use super::registers::{Caller, RAX, RBX, RCX, RSP, flag};
use super::switch::{Session, Trap};
use super::tcs::Tcs;
use super::{Model, stop};
use crate::confine::keys::Key;
use crate::signals;

pub use stub::run_stub;
pub use vdso::call_vdso;

/// How often an enclave was entered and left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transitions {
    pub eexit: u64,
    /// Without those for EAUG.
    pub aex: u64,
    /// Pages added on a fault. On hardware each costs an AEX.
    pub eaug: u64,
}

/// What a trap amounts to.
enum Event {
    /// The enclave goes on.
    None,
    Exit,
    Interrupt,
    Exception(Fault),
}

/// How the host regains control, with the registers that the session then has.
#[derive(Clone, Copy)]
enum Outcome {
    Exit,
    Interrupted,
    Exception(Fault),
    /// The host's leaf faulted.
    Refused(Fault),
}

struct Entry<'a> {
    model: &'a Model,
    session: Session<'a>,
    interrupted: &'a AtomicBool,
    tcs_address: u64,
    /// The TCS, which is this thread's alone while it is busy.
    tcs: Tcs,
    /// Instructions left until an injected AEX.
    countdown: Option<u32>,
    /// The EPC's generation when the enclave last ran.
    generation: u64,
}

impl<'a> Entry<'a> {
    fn new(model: &'a Model, session: Session<'a>, interrupted: &'a AtomicBool) -> Self {
        let tcs = Tcs::default();
        Self { model, session, interrupted, tcs_address: 0, tcs, countdown: None, generation: 0 }
    }

    fn run(&mut self, shared: &Mutex<State>, process: u32, caller: Caller) -> Outcome {
        let switch = self.session.switch;
        switch.caller.set(caller);
        self.tcs_address = caller.gprs[RBX];
        let cpu = self.session.parts().0;
        (cpu.gprs, cpu.extended.pkru) = (caller.gprs, caller.pkru);
        switch.inside.store(true, SeqCst);
        let outcome = self.run_until_exit(shared, process);
        switch.inside.store(false, SeqCst);
        outcome
    }

    fn run_until_exit(&mut self, shared: &Mutex<State>, process: u32) -> Outcome {
        let mut state = lock(shared);
        let entered = if process == state.epc.elrange.process() {
            self.enclu_from_host(&mut state)
        } else {
            // A forked child has no mapping of the enclave.
            Err(Fault::page(self.tcs_address, R, 0))
        };
        if let Err(fault) = entered {
            return Outcome::Refused(fault);
        }
        let host_key = state.host_key;
        loop {
            let stepping = self.model.options.step || self.countdown.is_some();
            let mut event = if stepping { self.before_step(&mut state) } else { Event::None };
            if let Event::None = event {
                let pushes_flags = stepping && self.instruction(&state) == Kind::PushFlags;
                self.generation = state.epc.generation;
                drop(state);
                let trap = self.run_code(host_key, stepping, pushes_flags);
                state = lock(shared);
                event = self.interpret(&mut state, trap);
            }
            if matches!(event, Event::Exit | Event::Exception(_)) && !self.try_to_leave() {
                // The instruction runs again after ERESUME.
                event = Event::Interrupt;
            }
            match event {
                Event::None => {}
                Event::Exit => return self.eexit(&mut state),
                Event::Exception(fault) => {
                    self.trace(&state, format_args!("fault on {:#x}", fault.address));
                    self.aex(&mut state, Some(fault));
                    return Outcome::Exception(fault);
                }
                Event::Interrupt => {
                    self.aex(&mut state, None);
                    if self.interrupted.load(SeqCst) {
                        return Outcome::Interrupted;
                    }
                    // The AEP is the host's ENCLU, which resumes.
                    if let Err(fault) = self.enclu_from_host(&mut state) {
                        return Outcome::Refused(fault);
                    }
                }
            }
        }
    }

    /// Makes signals find host code from now on, unless one has asked for an interruption already.
    fn try_to_leave(&self) -> bool {
        self.session.switch.inside.store(false, SeqCst);
        let interrupted = self.interrupted.load(SeqCst);
        if interrupted {
            self.session.switch.inside.store(true, SeqCst);
        }
        !interrupted
    }

    fn run_code(&mut self, host_key: Key, stepping: bool, pushes_flags: bool) -> Trap {
        self.session.parts().0.rflags |= if stepping { flag::TRAP } else { 0 };
        let trap = self.session.run(host_key);
        let (cpu, _open_key) = self.session.parts();
        cpu.rflags &= !flag::TRAP;
        if pushes_flags && matches!(trap, Trap::Step) {
            // SAFETY: PUSHF has just written this byte, whose lowest bit is TF, and the key is open.
            unsafe { *((cpu.gprs[RSP] + 1) as *mut u8) &= !1 };
        }
        trap
    }

    fn instruction(&mut self, state: &State) -> Kind {
        let (cpu, key) = self.session.parts();
        match instructions::classify(state.epc.fetch(
            key,
            cpu.rip,
            &mut [0; instructions::MAX_LENGTH],
        )) {
            Kind::Timestamp if !self.model.sgx2 => Kind::Illegal,
            kind => kind,
        }
    }

    /// Checks the next instruction before it runs, and counts it towards an injected AEX.
    fn before_step(&mut self, state: &mut State) -> Event {
        let distance = self.distance_from_entry(state);
        #[cfg(feature = "test-hooks")]
        if self.model.options.host_words {
            let ((cpu, key), mut bytes) = (self.session.parts(), [0; instructions::MAX_LENGTH]);
            let rip = cpu.rip;
            let (code, is_inside) =
                (state.epc.fetch(key, rip, &mut bytes), |it| state.epc.contains(it));
            if let Some((address, size)) = super::host_words::narrow_access(code, cpu, is_inside) {
                eprintln!(
                    "ratel: simulator: {rip:#x} reaches {size} bytes of the host's at {address:#x}"
                );
            }
        }
        if self.countdown.is_some_and(|steps| state.injector.fires(steps, distance)) {
            return self.inject(state);
        }
        self.countdown = self.countdown.and_then(|steps| steps.checked_sub(1));
        if !state.epc.contains(self.session.parts().0.rip) {
            Event::Exception(Fault::GENERAL_PROTECTION)
        } else if self.instruction(state) == Kind::Illegal {
            Event::Exception(Fault::INVALID_OPCODE)
        } else {
            Event::None
        }
    }

    fn distance_from_entry(&mut self, state: &State) -> u64 {
        self.session.parts().0.rip.wrapping_sub(state.base().wrapping_add(self.tcs.oentry))
    }

    fn trace(&mut self, state: &State, what: std::fmt::Arguments) {
        if self.model.options.aex_trace {
            eprintln!(
                "ratel: simulator: {what} at entry{:+}",
                self.distance_from_entry(state) as i64
            );
        }
    }

    fn inject(&mut self, state: &State) -> Event {
        self.trace(state, format_args!("AEX"));
        if let Some(signal) = self.model.options.aex_signal {
            signals::raise(signal);
        }
        Event::Interrupt
    }

    /// Says what an SGX CPU would have done where the real one trapped.
    fn interpret(&mut self, state: &mut State, trap: Trap) -> Event {
        const OVERFLOW: u8 = 4;
        let (cpu, key) = self.session.parts();
        let stray = cpu.extended.used_outside(state.identity.xfrm);
        if stray != 0 {
            stop(format_args!(
                "before {:#x} the enclave used XSAVE components {stray:#x}, which its XFRM lacks; \
                 hardware raises #UD",
                cpu.rip
            ));
        }
        let fault = match trap {
            Trap::Signal => return Event::Interrupt,
            // TF cannot be set inside, so only the simulator's own steps are of interest.
            Trap::Step => return Event::None,
            // SYSCALL, INT 0x80, INT3, INT 3 and INT 4 have run here, where SGX faults on them.
            Trap::Syscall | Trap::Exception(Fault { vector: vector::BP | OVERFLOW, .. }) => {
                let is_int3 = state.epc.fetch(key, cpu.rip.wrapping_sub(1), &mut [0]) == [0xcc];
                cpu.rip = cpu.rip.wrapping_sub(if is_int3 { 1 } else { 2 });
                Fault::INVALID_OPCODE
            }
            Trap::Exception(fault) => fault,
        };
        if !state.epc.contains(cpu.rip) {
            return Event::Exception(Fault::GENERAL_PROTECTION);
        }
        let result = match self.instruction(state) {
            // It raised #UD, or #GP on a CPU with SGX, or #PF on a page that traps fetches. One
            // that the enclave may not fetch is not seen as an ENCLU.
            Kind::Enclu { length } => self.enclu(state, length),
            Kind::Illegal => Err(Fault::INVALID_OPCODE),
            _ if fault.vector == vector::PF => self.page_fault(state, fault),
            _ => Err(fault),
        };
        result.unwrap_or_else(Event::Exception)
    }

    fn page_fault(&self, state: &mut State, fault: Fault) -> Result<Event, Fault> {
        if !state.epc.contains(fault.address) {
            require(fault.access() != X)?;
            return Err(fault);
        }
        let augmented = state.epc.augmented;
        let checked = state.epc.check(fault.address, fault.access());
        if state.epc.augmented != augmented {
            if state.injector.loses_race(state.threads_inside) {
                return Err(Fault::page(fault.address, fault.access(), 0));
            } else if state.identity.flags & attribute::AEXNOTIFY != 0 {
                // The enclave gets to see the AEX that the driver has answered with EAUG.
                return Ok(Event::Interrupt);
            }
        }
        checked?;
        if fault.access() == X {
            state.epc.stop_trapping_fetches(fault.address);
        }
        // The access is allowed by now if another thread has changed the page meanwhile.
        if state.epc.generation == self.generation { Err(fault) } else { Ok(Event::None) }
    }

    fn enclu(&mut self, state: &mut State, length: u64) -> Result<Event, Fault> {
        let (cpu, key) = self.session.parts();
        let (number, augmented) = (cpu.gprs[RAX] as u32, state.epc.augmented);
        let operands = (cpu.gprs[RAX], cpu.rflags);
        if matches!(number, leaf::EACCEPT | leaf::EACCEPTCOPY)
            && !state.epc.page(cpu.gprs[RCX]).is_present()
            && state.injector.loses_race(state.threads_inside)
            && state.epc.walk(cpu.gprs[RCX], W).is_ok()
        {
            return Err(Fault::page(cpu.gprs[RCX], if number == leaf::EACCEPT { R } else { W }, 0));
        }
        let mut leaf = Leaf { state, key, cpu };
        match number {
            leaf::EEXIT => {
                require(is_canonical(cpu.gprs[RBX]))?;
                let injected = state.injector.fires_at_exit();
                return Ok(if injected { self.inject(state) } else { Event::Exit });
            }
            leaf::EREPORT => leaf.ereport()?,
            leaf::EGETKEY => leaf.egetkey()?,
            leaf::EACCEPT..=leaf::EACCEPTCOPY if self.model.sgx2 => leaf.page_leaf(number)?,
            leaf::EDECCSSA if self.model.attributes & attribute::AEXNOTIFY != 0 => {
                require(self.tcs.cssa > 0)?;
                self.check_frame(state, self.tcs.cssa - 1)?;
                self.tcs.cssa -= 1;
            }
            _ => return Err(Fault::GENERAL_PROTECTION),
        }
        if state.epc.augmented != augmented {
            self.record_eaug_fault(state, operands);
        }
        let cpu = self.session.parts().0;
        cpu.rip += length;
        cpu.rflags &= !flag::RESUME;
        self.countdown = self.countdown.or_else(|| state.injector.plan());
        Ok(Event::None)
    }

    /// Leaves in the SSA what the AEX for the last EAUG would have, given RAX and RFLAGS from before
    /// the leaf.
    fn record_eaug_fault(&mut self, state: &State, before: (u64, u64)) {
        let cpu = self.session.parts().0;
        let (after, page) = ((cpu.gprs[RAX], cpu.rflags), cpu.gprs[RCX]);
        (cpu.gprs[RAX], cpu.rflags) = before;
        let access = if before.0 as u32 == leaf::EACCEPTCOPY { W } else { R };
        self.save(state, Some(Fault::page(page, access, 0)));
        let cpu = self.session.parts().0;
        (cpu.gprs[RAX], cpu.rflags) = after;
    }
}
