//! The simulated `/dev/sgx_enclave`: the checks of the Linux driver and of the ENCLS leaves.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, slice};

use fastrand::Rng;
use libc::{EACCES, EAGAIN, EBUSY, EFAULT, EINTR, EINVAL, EIO, ENODEV, EPERM};
use ratel_sgx_arch::secinfo::{MODIFIED, PR, R, REG, TCS, TRIM, W, X};
use ratel_sgx_arch::{PAGE_SIZE, leaf};
use sgx_isa::{ErrorCode, Secs, Sigstruct};
use sha2::{Digest, Sha256};

use super::epc::{Epc, PAGE_TYPE, Page, RIGHTS, has_lone_enclu, page_of};
use super::guards::OpenKey;
use super::injection::Injector;
use super::keys::Identity;
use super::model::attribute;
use super::tcs::Tcs;
use super::{Model, Transitions, catch_signal, enter, sigstruct};
use crate::confine::keys::Key;
use crate::confine::stub::{ExitState, Request};
use crate::device::{
    AddPages, Device, ModifyTypes, PAGE_MEASURE, RemovePages, RestrictPermissions, Run, errno,
};
use crate::mapping::Elrange;
use crate::measurement::{Measurement, as_added};
use crate::{FAULT_SIGNALS, signals};

/// An enclave after ECREATE.
pub struct State {
    pub epc: Epc,
    pub identity: Identity,
    pub ssa_frame_size: u64,
    /// The accepted TCS, by address.
    pub threads: BTreeMap<u64, Tcs>,
    pub threads_inside: u32,
    pub transitions: Transitions,
    pub injector: Injector,
    /// The protection key that the host gives the enclave's pages.
    pub host_key: Key,
    measurement: Measurement,
}

impl State {
    pub fn base(&self) -> u64 {
        self.epc.elrange.range().start
    }

    pub fn is_initialised(&self) -> bool {
        self.identity.flags & attribute::INIT != 0
    }

    /// The addresses that an ioctl names.
    fn range(&self, offset: u64, length: u64) -> io::Result<Range<u64>> {
        let size = self.epc.elrange.range().end - self.base();
        let fits = offset.checked_add(length).is_some_and(|end| end <= size);
        ensure(fits && length != 0 && (offset | length).is_multiple_of(PAGE_SIZE), EINVAL)?;
        Ok(self.base() + offset..self.base() + offset + length)
    }
}

pub struct Simulator {
    model: Model,
    state: Option<Mutex<State>>,
    /// Held during an ioctl. Decides how it fails under `flaky-ioctls`.
    ioctl: Mutex<Rng>,
}

pub fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn ensure(condition: bool, code: i32) -> io::Result<()> {
    if condition { Ok(()) } else { errno(code) }
}

pub fn is_write_only(rights: u64) -> bool {
    rights & (R | W) == W
}

impl Simulator {
    pub fn open(model: Model) -> io::Result<Self> {
        FAULT_SIGNALS.into_iter().try_for_each(catch_signal)?;
        Ok(Self { model, state: None, ioctl: Mutex::new(Rng::with_seed(0)) })
    }

    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        self.state.as_ref().map_or_else(|| errno(EINVAL), |state| Ok(lock(state)))
    }

    fn begin_ioctl(&self) -> io::Result<MutexGuard<'_, Rng>> {
        self.ioctl.try_lock().or_else(|_| errno(EBUSY))
    }

    /// Where an ioctl over `range` is cut short, if it is.
    fn cut(&self, random: &mut Rng, range: &Range<u64>) -> Option<u64> {
        (self.model.options.flaky_ioctls && random.bool())
            .then(|| random.u64(range.clone()) & !(PAGE_SIZE - 1))
    }

    /// The frame of the three EDMM ioctls: `apply` changes one run of equal pages.
    fn edmm(
        &self,
        (offset, length): (u64, u64),
        valid: bool,
        count: &mut u64,
        mut apply: impl FnMut(&mut State, &Range<u64>, Page) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut random = self.begin_ioctl()?;
        ensure(self.model.sgx2, ENODEV)?;
        let mut state = self.state()?;
        ensure(state.is_initialised() && valid && *count == 0, EINVAL)?;
        let range = state.range(offset, length)?;
        let cut = self.cut(&mut random, &range);
        let mut next = range.start;
        while next < cut.unwrap_or(range.end) {
            let run = next..state.epc.run_end(next).min(cut.unwrap_or(range.end));
            let page = state.epc.page(next);
            ensure(page.is_present(), EFAULT)?;
            apply(&mut state, &run, page)?;
            next = run.end;
            *count = next - range.start;
        }
        ensure(cut.is_none(), [EAGAIN, EBUSY, EINTR][random.usize(..3)])
    }

    /// Adds absent pages. `source` is read only for a TCS or if `measured`.
    fn eadd(
        &self,
        state: &mut State,
        range: &Range<u64>,
        flags: u64,
        source: &[u8],
        measured: bool,
    ) -> io::Result<()> {
        let (key, base) = (OpenKey::new(), state.base());
        let addresses = range.clone().step_by(PAGE_SIZE as usize);
        let pages = || addresses.clone().zip(source.as_chunks::<4096>().0);
        if flags == TCS {
            let parse = |(address, page)| Some((address, Tcs::parse(&as_added(page))?));
            let Some(threads) = pages().map(parse).collect::<Option<Vec<_>>>() else {
                return errno(EIO);
            };
            state.threads.extend(threads);
        } else {
            // Nothing can ever map the pages below this, so their contents are not kept.
            let start = range.start.max(state.epc.elrange.mappable().start).min(range.end);
            let contents = &source[(start - range.start) as usize..];
            if measured {
                // Trailing zeros are left to the kernel's zero page.
                let pages = contents.as_chunks::<4096>().0;
                let used = pages.iter().rposition(|page| page != &[0; 4096]);
                state.epc.write(
                    &key,
                    start,
                    pages[..used.map_or(0, |last| last + 1)].as_flattened(),
                );
            } else if self.model.options.garbage {
                let mut garbage = vec![0; contents.len().min(1 << 20)];
                Rng::with_seed(start).fill(&mut garbage);
                for at in (0..contents.len()).step_by(1 << 20) {
                    let size = garbage.len().min(contents.len() - at);
                    state.epc.write(&key, start + at as u64, &garbage[..size]);
                }
            }
        }
        for (address, page) in pages() {
            state.measurement.add_page(address - base, flags, measured.then_some(page));
        }
        let max_prot = if flags == TCS { R | W } else { flags & RIGHTS };
        state.epc.update(range, |page| Page { epcm: flags, max_prot, ..page });
        if measured && flags & X != 0 {
            for (address, _) in pages().filter(|(_, page)| has_lone_enclu(*page)) {
                state.epc.update(&page_of(address), |page| Page { traps_fetches: true, ..page });
            }
        }
        Ok(())
    }

    /// `mmap` and `mprotect`, which differ in what they ask of the old mapping.
    fn set_mapping(&self, range: &Range<u64>, prot: i32, is_new: bool) -> io::Result<()> {
        let mut state = self.state()?;
        state.epc.elrange.admit(range)?;
        let rights = prot as u64;
        ensure(rights & !RIGHTS == 0, EINVAL)?;
        let noexec = self.model.options.noexec_dev && rights & X != 0;
        ensure(!noexec, if is_new { EPERM } else { EACCES })?;
        let exceeds = |(_, page): (_, Page)| page.is_present() && rights & !page.max_prot != 0;
        ensure(!state.epc.runs(range).any(exceeds), EACCES)?;
        // Where the device is not mapped, `mprotect` changes ordinary memory, which stays useless.
        state.epc.update(range, |page| Page {
            mapped: (is_new || page.mapped.is_some()).then_some(rights),
            ..page
        });
        Ok(())
    }
}

/// EMODPR and EMODT refuse a page that awaits an EACCEPT.
fn ensure_modifiable(page: Page, result: &mut u64) -> io::Result<()> {
    if !page.is_settled() {
        *result = ErrorCode::PageNotModifiable as u64;
    }
    ensure(page.is_settled(), EFAULT)
}

impl Device for Simulator {
    fn create(&mut self, secs: &Secs) -> io::Result<()> {
        ensure(self.state.is_none(), EINVAL)?;
        ensure(self.model.accepts(secs), EIO)?;
        let identity = Identity {
            flags: secs.attributes.flags.bits(),
            xfrm: secs.attributes.xfrm,
            miscselect: secs.miscselect.bits(),
            cpusvn_steps: self.model.options.cpusvn,
            machine: self.model.options.machine,
            ..Identity::default()
        };
        self.state = Some(Mutex::new(State {
            epc: Epc::new(Elrange::reserve(secs.baseaddr, secs.size)?, self.model.key())?,
            identity,
            ssa_frame_size: u64::from(secs.ssaframesize) * PAGE_SIZE,
            threads: BTreeMap::new(),
            threads_inside: 0,
            transitions: Transitions::default(),
            injector: Injector::new(&self.model.options),
            host_key: Key::HOST,
            measurement: Measurement::new(secs.ssaframesize, secs.size),
        }));
        Ok(())
    }

    unsafe fn add_pages(&self, arguments: &mut AddPages) -> io::Result<()> {
        let mut random = self.begin_ioctl()?;
        let mut state = self.state()?;
        ensure(!state.is_initialised() && arguments.src.is_multiple_of(PAGE_SIZE), EINVAL)?;
        let range = state.range(arguments.offset, arguments.length)?;
        // SAFETY: the caller vouches for both addresses.
        let ([flags, reserved @ ..], source) = unsafe {
            let source =
                slice::from_raw_parts(arguments.src as *const u8, arguments.length as usize);
            ((arguments.secinfo as *const [u64; 8]).read_unaligned(), source)
        };
        let regular = flags & !RIGHTS == REG && !is_write_only(flags);
        ensure((regular || flags == TCS) && reserved == [0; 7], EINVAL)?;

        let cut = self.cut(&mut random, &range);
        let wanted = range.start..cut.unwrap_or(range.end);
        arguments.count = 0;
        ensure(!wanted.is_empty(), EINTR)?;
        let taken = state.epc.runs(&wanted).find(|(_, page)| page.is_present());
        let free = range.start..taken.as_ref().map_or(wanted.end, |(run, _)| run.start);
        if !free.is_empty() {
            let source = &source[..(free.end - free.start) as usize];
            self.eadd(&mut state, &free, flags, source, arguments.flags & PAGE_MEASURE != 0)?;
            arguments.count = source.len() as u64;
        }
        ensure(taken.is_none(), EBUSY)
    }

    fn init(&self, sigstruct: &Sigstruct) -> io::Result<()> {
        let mut random = self.begin_ioctl()?;
        let mut state = self.state()?;
        ensure(!state.is_initialised() && matches!(sigstruct.vendor, 0 | 0x8086), EINVAL)?;
        let privileged = attribute::PROVISIONKEY | attribute::EINITTOKENKEY;
        ensure(state.identity.flags & privileged == 0, EACCES)?;
        let (model, [flags_mask, xfrm_mask]) = (&self.model, sigstruct.attributemask);
        let supported = sigstruct.attributes.flags.bits() & flags_mask & !model.attributes == 0
            && sigstruct.attributes.xfrm & xfrm_mask & !model.xfrm == 0
            && sigstruct.miscselect.bits() & sigstruct.miscmask & !model.miscselect == 0;
        ensure(supported, EINVAL)?;
        ensure(!(model.options.flaky_ioctls && random.bool()), EINTR)?;

        let identity = Identity {
            mrenclave: state.measurement.clone().finish(),
            mrsigner: Sha256::digest(sigstruct.modulus).into(),
            isvprodid: sigstruct.isvprodid,
            isvsvn: sigstruct.isvsvn,
            ..state.identity
        };
        ensure(sigstruct::authorises(sigstruct, &identity), EPERM)?;
        state.identity = Identity { flags: identity.flags | attribute::INIT, ..identity };
        state.epc.can_grow = model.sgx2;
        Ok(())
    }

    fn restrict_permissions(&self, arguments: &mut RestrictPermissions) -> io::Result<()> {
        let RestrictPermissions { offset, length, permissions, result, count } = arguments;
        let valid = *permissions & !RIGHTS == 0 && !is_write_only(*permissions) && *result == 0;
        self.edmm((*offset, *length), valid, count, |state, run, page| {
            ensure(page.page_type() == REG, EINVAL)?;
            ensure_modifiable(page, result)?;
            let epcm = page.epcm & (*permissions | !RIGHTS) | PR;
            state.epc.update(run, |page| Page { epcm, ..page });
            Ok(())
        })
    }

    fn modify_types(&self, arguments: &mut ModifyTypes) -> io::Result<()> {
        let ModifyTypes { offset, length, page_type, result, count } = arguments;
        let new_type = page_type.rotate_left(8);
        let valid = matches!(new_type, TCS | TRIM) && *result == 0;
        self.edmm((*offset, *length), valid, count, |state, run, page| {
            ensure(matches!((page.page_type(), new_type), (REG, _) | (TCS, TRIM)), EINVAL)?;
            ensure(new_type == TRIM || page.max_prot & (R | W) == R | W, EPERM)?;
            ensure_modifiable(page, result)?;
            let max_prot = if new_type == TCS { R | W } else { page.max_prot };
            state.epc.update(run, |page| Page { epcm: new_type | MODIFIED, max_prot, ..page });
            Ok(())
        })
    }

    fn remove_pages(&self, arguments: &mut RemovePages) -> io::Result<()> {
        let RemovePages { offset, length, count } = arguments;
        self.edmm((*offset, *length), true, count, |state, run, page| {
            ensure(page.epcm & (PAGE_TYPE | MODIFIED) == TRIM, EPERM)?;
            state.epc.update(run, |page| Page { mapped: page.mapped, ..Page::default() });
            state.epc.discard(run);
            Ok(())
        })
    }

    fn mmap(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        self.set_mapping(&range, prot, true)
    }

    fn mprotect(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        self.set_mapping(&range, prot, false)
    }

    fn enter(&self, function: u32, registers: &mut [u64; 5], run: &mut Run) -> i32 {
        match &self.state {
            Some(state)
                if matches!(function, leaf::EENTER | leaf::ERESUME) && run.reserved == [0; 27] =>
            {
                signals::INTERRUPTED.with(|interrupted| {
                    enter::call_vdso(&self.model, state, interrupted, function, registers, run);
                });
                0
            }
            _ => -EINVAL,
        }
    }

    fn confine(&mut self, key: Option<Key>) -> io::Result<()> {
        self.state()?.host_key = key.unwrap_or(Key::HOST);
        Ok(())
    }

    fn enter_confined(&self, request: &Request) -> ExitState {
        let state = self.state.as_ref().expect("`confine` has found the enclave");
        signals::INTERRUPTED
            .with(|interrupted| enter::run_stub(&self.model, state, interrupted, request))
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    fn move_descriptor(&mut self, _to: RawFd) -> io::Result<()> {
        Ok(())
    }

    fn transitions(&self) -> Option<Transitions> {
        let state = self.state().ok()?;
        Some(Transitions { eaug: state.epc.augmented, ..state.transitions })
    }
}
