//! Crossing the enclave's boundary: EENTER, ERESUME, EEXIT and AEX.

use std::mem::offset_of;

use ratel_sgx_arch::secinfo::{R, TCS, W};
use ratel_sgx_arch::{ExInfo, GprSgx, PAGE_SIZE, aex_notify, leaf, xfrm};
use zerocopy::IntoBytes;

use super::{Entry, Outcome};
use crate::signals::ENCLU;
use crate::sim::encls::State;
use crate::sim::fault::{Fault, is_canonical, require};
use crate::sim::model::{EXINFO_SIZE, GPRSGX_SIZE, MISC_EXINFO, attribute};
use crate::sim::registers::{RAX, RBP, RBX, RCX, RSP, flag};
use crate::sim::{tcs, xsave};

/// The addresses of an SSA frame's two regions.
pub struct Frame {
    xsave: u64,
    gprsgx: u64,
}

impl Entry<'_> {
    /// EENTER or ERESUME, with the registers that the session has. A fault leaves them as they are.
    pub(super) fn enclu_from_host(&mut self, state: &mut State) -> Result<(), Fault> {
        self.load_tcs(state)?;
        if self.session.parts().0.gprs[RAX] as u32 == leaf::EENTER {
            self.eenter(state)?;
        } else {
            self.eresume(state)?;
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

    pub(super) fn check_frame(&self, state: &mut State, index: u32) -> Result<Frame, Fault> {
        let frame = self.frame(state, index);
        let offsets = (0..xsave::size(state.identity.xfrm) as u64).step_by(PAGE_SIZE as usize);
        for address in offsets.map(|it| frame.xsave.wrapping_add(it)).chain([frame.gprsgx]) {
            state.epc.check(address, W)?;
        }
        Ok(frame)
    }

    fn eenter(&mut self, state: &mut State) -> Result<(), Fault> {
        require(self.tcs.cssa < self.tcs.nssa)?;
        let frame = self.check_frame(state, self.tcs.cssa)?;
        let addresses = [self.tcs.oentry, self.tcs.ofsbase, self.tcs.ogsbase]
            .map(|offset| state.base().wrapping_add(offset));
        require(addresses.into_iter().all(is_canonical))?;

        let (cpu, key) = self.session.parts();
        let ursp = frame.gprsgx + offset_of!(GprSgx, ursp) as u64;
        state.epc.write(key, ursp, [cpu.gprs[RSP], cpu.gprs[RBP]].as_bytes());
        [cpu.rip, cpu.fs_base, cpu.gs_base] = addresses;
        // Both callers have their ENCLU as the AEP.
        (cpu.gprs[RAX], cpu.gprs[RCX]) = (self.tcs.cssa.into(), cpu.gprs[RCX] + ENCLU.len() as u64);
        cpu.rflags = flag::ALWAYS;
        cpu.extended.reset();
        if self.model.options.dirty_entry {
            cpu.rflags |= flag::ARITHMETIC | flag::DIRECTION | flag::ALIGNMENT_CHECK;
            cpu.extended.make_hostile();
        }
        Ok(())
    }

    fn eresume(&mut self, state: &mut State) -> Result<(), Fault> {
        require(self.tcs.cssa > 0)?;
        let frame = self.check_frame(state, self.tcs.cssa - 1)?;
        let (cpu, key) = self.session.parts();
        let saved: GprSgx = state.epc.read(key, frame.gprsgx);
        if self.tcs.flags & tcs::AEXNOTIFY != 0 && saved.aex_notify & aex_notify::ENABLED != 0 {
            return self.eenter(state);
        }
        require([saved.rip, saved.fs_base, saved.gs_base].into_iter().all(is_canonical))?;
        let (xfrm, mut image) = (state.identity.xfrm, [0; xsave::LARGEST]);
        let image = &mut image[..xsave::size(xfrm)];
        state.epc.read_into(key, frame.xsave, image);
        require(cpu.extended.restore(image, xfrm))?;
        (cpu.gprs, cpu.rflags) = (saved.gprs, saved.rflags & flag::RESUMED | flag::ALWAYS);
        (cpu.rip, cpu.fs_base, cpu.gs_base) = (saved.rip, saved.fs_base, saved.gs_base);
        self.tcs.cssa -= 1;
        Ok(())
    }

    pub(super) fn eexit(&mut self, state: &mut State) -> Outcome {
        let aep = self.session.switch.caller.get().gprs[RCX];
        let cpu = self.session.parts().0;
        (cpu.rip, cpu.gprs[RCX]) = (cpu.gprs[RBX], aep);
        state.transitions.eexit += 1;
        self.free_tcs(state);
        Outcome::Exit
    }

    pub(super) fn aex(&mut self, state: &mut State, fault: Option<Fault>) {
        let saved = self.save(state, fault);
        let caller = self.session.switch.caller.get();
        let cpu = self.session.parts().0;
        cpu.gprs = caller.after_aex(saved.ursp, saved.urbp);
        cpu.rip = cpu.gprs[RCX];
        cpu.rflags &= !(flag::ARITHMETIC | flag::RESUME);
        cpu.extended.reset();
        if state.identity.xfrm & xfrm::PKRU != 0 {
            cpu.extended.pkru = 0;
        }
        self.tcs.cssa += 1;
        state.transitions.aex += 1;
        self.free_tcs(state);
    }

    /// Writes frame CSSA.
    pub(super) fn save(&mut self, state: &State, fault: Option<Fault>) -> GprSgx {
        let frame = self.frame(state, self.tcs.cssa);
        let (cpu, key) = self.session.parts();
        let (xfrm, mut image) = (state.identity.xfrm, [0; xsave::LARGEST]);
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
}
