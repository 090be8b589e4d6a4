//! Crossing the enclave's boundary: EENTER, ERESUME, EEXIT and AEX.

use std::mem::offset_of;

use ratel_sgx_arch::secinfo::{R, TCS, W};
use ratel_sgx_arch::{ExInfo, GprSgx, PAGE_SIZE, leaf};
use zerocopy::IntoBytes;

use super::{Outcome, Visit};
use crate::sim::driver::State;
use crate::sim::fault::{Fault, is_canonical, require};
use crate::sim::model::{EXINFO_SIZE, GPRSGX_SIZE, MISC_EXINFO, attribute};
use crate::sim::switch::{R8, R9, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP, aep, exit_target, flag};
use crate::sim::{tcs, xsave};

const ARGUMENTS: [usize; 5] = [RDI, RSI, RDX, R8, R9];
/// What the host leaves in the registers that carry no argument.
const HOST_JUNK: u64 = 0xbad0_bad0_bad0_bad0;
/// AEXNOTIFY, within the reserved word of GPRSGX.
const NOTIFY_ON_RESUME: u32 = 1 << 24;

/// The addresses of an SSA frame's two regions.
pub struct Frame {
    xsave: u64,
    gprsgx: u64,
}

impl Visit<'_> {
    /// EENTER or ERESUME.
    pub(super) fn enclu_from_host(
        &mut self,
        state: &mut State,
        function: u32,
        arguments: [u64; 5],
    ) -> Result<(), Fault> {
        self.load_tcs(state)?;
        self.session.parts().0.extended.pkru = self.session.key.host_pkru();
        if function == leaf::EENTER {
            self.eenter(state, arguments)?;
        } else {
            self.eresume(state, arguments)?;
        }
        self.tcs.state = 1;
        state.threads.insert(self.tcs_address, self.tcs);
        state.threads_inside += 1;
        self.countdown = state.injector.plan();
        Ok(())
    }

    fn load_tcs(&mut self, state: &mut State) -> Result<(), Fault> {
        let address = self.tcs_address;
        require(address.is_multiple_of(PAGE_SIZE) && is_canonical(address))?;
        if state.epc.walk(address, R)?.epcm != TCS {
            return Err(Fault::epcm(address, R));
        }
        let tcs = state.threads[&address];
        let notifies = state.identity.flags & attribute::AEXNOTIFY != 0;
        require(state.is_initialised() && tcs.state == 0)?;
        require(tcs.flags == if notifies { tcs::AEXNOTIFY } else { 0 })?;
        require((tcs.ossa | tcs.ofsbase | tcs.ogsbase).is_multiple_of(PAGE_SIZE))?;
        self.tcs = tcs;
        Ok(())
    }

    fn frame(&self, state: &State, index: u32) -> Frame {
        let offset =
            self.tcs.ossa.wrapping_add(u64::from(index).wrapping_mul(state.ssa_frame_size));
        let xsave = state.base().wrapping_add(offset);
        Frame { xsave, gprsgx: xsave.wrapping_add(state.ssa_frame_size - GPRSGX_SIZE) }
    }

    /// Without AMX, each region lies in one page.
    pub(super) fn check_frame(&self, state: &mut State, index: u32) -> Result<Frame, Fault> {
        let frame = self.frame(state, index);
        for address in [frame.xsave, frame.gprsgx] {
            state.epc.check(address, W)?;
        }
        Ok(frame)
    }

    fn eenter(&mut self, state: &mut State, arguments: [u64; 5]) -> Result<(), Fault> {
        require(self.tcs.cssa < self.tcs.nssa)?;
        let frame = self.check_frame(state, self.tcs.cssa)?;
        let addresses = [self.tcs.oentry, self.tcs.ofsbase, self.tcs.ogsbase]
            .map(|offset| state.base().wrapping_add(offset));
        require(addresses.into_iter().all(is_canonical))?;

        let rbp = self.entry_rbp();
        let (cpu, key) = self.session.parts();
        let ursp = frame.gprsgx + offset_of!(GprSgx, ursp) as u64;
        state.epc.write(key, ursp, [rbp - 8, rbp].as_bytes());
        [cpu.rip, cpu.fs_base, cpu.gs_base] = addresses;
        cpu.gprs = [HOST_JUNK; 16];
        for (register, value) in ARGUMENTS.into_iter().zip(arguments) {
            cpu.gprs[register] = value;
        }
        (cpu.gprs[RAX], cpu.gprs[RBX]) = (self.tcs.cssa.into(), self.tcs_address);
        (cpu.gprs[RCX], cpu.gprs[RSP], cpu.gprs[RBP]) = (exit_target(), rbp - 8, rbp);
        cpu.rflags = flag::ALWAYS;
        cpu.extended.reset(state.identity.xfrm);
        if self.model.options.dirty_entry {
            cpu.rflags |= flag::ARITHMETIC | flag::DIRECTION | flag::ALIGNMENT_CHECK;
            cpu.extended.make_hostile();
        }
        Ok(())
    }

    fn eresume(&mut self, state: &mut State, arguments: [u64; 5]) -> Result<(), Fault> {
        require(self.tcs.cssa > 0)?;
        let frame = self.check_frame(state, self.tcs.cssa - 1)?;
        let (cpu, key) = self.session.parts();
        let saved: GprSgx = state.epc.read(key, frame.gprsgx);
        if self.tcs.flags & tcs::AEXNOTIFY != 0 && saved.reserved & NOTIFY_ON_RESUME != 0 {
            return self.eenter(state, arguments);
        }
        require([saved.rip, saved.fs_base, saved.gs_base].into_iter().all(is_canonical))?;
        let (xfrm, mut image) = (state.identity.xfrm, [0; PAGE_SIZE as usize]);
        let image = &mut image[..xsave::size(xfrm)];
        state.epc.read_into(key, frame.xsave, image);
        require(cpu.extended.restore(image, xfrm))?;
        (cpu.gprs, cpu.rflags) = (saved.gprs, saved.rflags & flag::RESUMED | flag::ALWAYS);
        (cpu.rip, cpu.fs_base, cpu.gs_base) = (saved.rip, saved.fs_base, saved.gs_base);
        self.tcs.cssa -= 1;
        Ok(())
    }

    pub(super) fn eexit(&mut self, state: &mut State) -> Outcome {
        let cpu = self.session.parts().0;
        (cpu.rip, cpu.gprs[RCX]) = (cpu.gprs[RBX], aep());
        state.transitions.eexit += 1;
        self.free_tcs(state);
        Outcome::Exit
    }

    /// Loads the registers that an AEX leaves to the host.
    pub(super) fn scrub(&mut self, frame: &GprSgx) {
        let cpu = self.session.parts().0;
        cpu.gprs = [0; 16];
        (cpu.gprs[RAX], cpu.gprs[RBX]) = (leaf::ERESUME.into(), self.tcs_address);
        (cpu.gprs[RSP], cpu.gprs[RBP]) = (frame.ursp, frame.urbp);
        (cpu.rip, cpu.gprs[RCX]) = (aep(), aep());
        cpu.rflags &= !(flag::ARITHMETIC | flag::RESUME);
        cpu.extended.reset(xsave::enabled());
    }

    pub(super) fn arguments(&mut self) -> [u64; 5] {
        ARGUMENTS.map(|register| self.session.parts().0.gprs[register])
    }

    pub(super) fn aex(&mut self, state: &mut State, fault: Option<Fault>) -> GprSgx {
        let saved = self.save(state, fault);
        self.tcs.cssa += 1;
        state.transitions.aex += 1;
        self.free_tcs(state);
        saved
    }

    /// Writes frame CSSA.
    pub(super) fn save(&mut self, state: &State, fault: Option<Fault>) -> GprSgx {
        let frame = self.frame(state, self.tcs.cssa);
        let (cpu, key) = self.session.parts();
        let (xfrm, mut image) = (state.identity.xfrm, [0; PAGE_SIZE as usize]);
        let image = &mut image[..xsave::size(xfrm)];
        state.epc.read_into(key, frame.xsave, image);
        cpu.extended.save(image, xfrm);
        state.epc.write(key, frame.xsave, image);

        let mut saved: GprSgx = state.epc.read(key, frame.gprsgx);
        (saved.gprs, saved.rflags, saved.rip) = (cpu.gprs, cpu.rflags, cpu.rip);
        (saved.fs_base, saved.gs_base) = (cpu.fs_base, cpu.gs_base);
        match fault {
            None => saved.exit_info = 0,
            Some(fault) => {
                saved.rflags |= flag::RESUME;
                if !fault.needs_exinfo() {
                    saved.exit_info = fault.exit_info();
                } else if state.identity.miscselect & MISC_EXINFO != 0 {
                    saved.exit_info = fault.exit_info();
                    let Fault { address, error_code, .. } = fault;
                    let details = ExInfo { address, error_code, reserved: 0 };
                    state.epc.write(key, frame.gprsgx - EXINFO_SIZE, details.as_bytes());
                }
            }
        }
        state.epc.write(key, frame.gprsgx, saved.as_bytes());
        saved
    }

    fn free_tcs(&mut self, state: &mut State) {
        self.tcs.state = 0;
        state.threads.insert(self.tcs_address, self.tcs);
        state.threads_inside -= 1;
    }

    pub(super) fn entry_rbp(&self) -> u64 {
        self.model.options.entry_stack.map_or(self.session.switch.entry_rbp, |rbp| rbp.max(8))
    }
}
