//! The simulated `/dev/sgx_enclave`: what the Linux driver checks, and which leaves it runs.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::{fs, io, slice};

use fastrand::Rng;
use libc::{EACCES, EAGAIN, EBUSY, EFAULT, EINTR, EINVAL, EIO, ENODEV, ENOMEM, EPERM};
use ratel_sgx_arch::secinfo::{MODIFIED, R, REG, TCS, TRIM, W, X};
use ratel_sgx_arch::{PAGE_SIZE, leaf};
use sgx_isa::{Secs, Sigstruct};

use super::encls::{Outcome, State, lock};
use super::epc::{PAGE_TYPE, Page, RIGHTS, page_of};
use super::model::attribute;
use super::{Model, Transitions, catch_signal, enter, handover};
use crate::confine::keys::Key;
use crate::confine::stub::{ExitState, Request};
use crate::device::{
    AddPages, Device, ModifyTypes, PAGE_MEASURE, RemovePages, RestrictPermissions, Run, errno,
};
use crate::vmas::Vmas;
use crate::{FAULT_SIGNALS, Platform, signals};

const USUAL_MAX_MAP_COUNT: usize = 65530;

/// It is read before the first enclave is built, since a jail cannot open a file.
static MAX_MAP_COUNT: LazyLock<usize> = LazyLock::new(|| {
    let text = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    text.trim().parse().unwrap_or(USUAL_MAX_MAP_COUNT)
});

pub struct Simulator {
    pub(super) model: Model,
    pub(super) state: Option<Mutex<State>>,
    /// Only a bare CPU has none.
    file: Option<OwnedFd>,
    /// Held during an ioctl. Decides how it fails under `flaky-ioctls`.
    ioctl: Mutex<Rng>,
    vmas: Mutex<Vmas>,
    max_map_count: usize,
}

/// The addresses that an ioctl names.
fn range_of(state: &State, offset: u64, length: u64) -> io::Result<Range<u64>> {
    let size = state.epc.elrange.range().end - state.base();
    let fits = offset.checked_add(length).is_some_and(|end| end <= size);
    ensure(fits && length != 0 && (offset | length).is_multiple_of(PAGE_SIZE), EINVAL)?;
    Ok(state.base() + offset..state.base() + offset + length)
}

fn ensure(condition: bool, code: i32) -> io::Result<()> {
    if condition { Ok(()) } else { errno(code) }
}

pub fn is_write_only(rights: u64) -> bool {
    rights & (R | W) == W
}

impl Simulator {
    pub fn new(platform: &Platform, file: Option<OwnedFd>) -> io::Result<Self> {
        let model = Model::new(platform.version, platform.options).map_err(io::Error::other)?;
        FAULT_SIGNALS.into_iter().try_for_each(catch_signal)?;
        let (ioctl, vmas) = (Mutex::new(Rng::with_seed(0)), Mutex::default());
        let max_map_count = model.options.max_map_count.unwrap_or_else(|| *MAX_MAP_COUNT);
        Ok(Self { model, state: None, file, ioctl, vmas, max_map_count })
    }

    pub(super) fn state(&self) -> io::Result<MutexGuard<'_, State>> {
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
        let range = range_of(&state, offset, length)?;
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

    /// Adds absent pages. `source` is not read if it `is_blank`.
    fn add(
        &self,
        state: &mut State,
        range: &Range<u64>,
        flags: u64,
        source: &[u8],
        [measured, is_blank]: [bool; 2],
    ) -> io::Result<()> {
        state.eadd(range, flags, source).or_else(|_| errno(EIO))?;
        match flags {
            TCS => {}
            _ if !is_blank => state.fill(range.start, source),
            _ if self.model.options.garbage => state.fill_with_garbage(range),
            _ => {}
        }
        let offsets = (range.start - state.base()..).step_by(PAGE_SIZE as usize);
        for (offset, page) in offsets.zip(source.as_chunks::<4096>().0) {
            state.measurement.add_page(offset, flags, measured.then_some(page));
        }
        let max_prot = if flags == TCS { R | W } else { flags & RIGHTS };
        state.epc.update(range, |page| Page { max_prot, ..page });
        Ok(())
    }

    /// # Safety
    /// As for [`Device::add_pages`].
    unsafe fn add_from(&self, arguments: &mut AddPages, is_blank: bool) -> io::Result<()> {
        let mut random = self.begin_ioctl()?;
        let mut state = self.state()?;
        ensure(!state.is_initialised() && arguments.src.is_multiple_of(PAGE_SIZE), EINVAL)?;
        let range = range_of(&state, arguments.offset, arguments.length)?;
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
            self.add(
                &mut state,
                &free,
                flags,
                source,
                [arguments.flags & PAGE_MEASURE != 0, is_blank],
            )?;
            arguments.count = source.len() as u64;
        }
        // A signal can also make Linux start the call over, which then finds its first page taken.
        let is_restarted = taken.is_none() && cut.is_some() && random.bool();
        arguments.count *= u64::from(!is_restarted);
        ensure(taken.is_none() && !is_restarted, EBUSY)
    }

    /// What `mmap` and `mprotect` have in common.
    fn admit_mapping(&self, range: &Range<u64>, prot: i32, noexec: i32) -> io::Result<()> {
        self.state()?.epc.elrange.admit(range)?;
        ensure(prot as u64 & !RIGHTS == 0, EINVAL)?;
        ensure(!(self.model.options.noexec_dev && prot as u64 & X != 0), noexec)
    }
}

fn ensure_within_max_prot(state: &State, range: &Range<u64>, prot: i32) -> io::Result<()> {
    let exceeds = |(_, page): (_, Page)| page.is_present() && prot as u64 & !page.max_prot != 0;
    ensure(!state.epc.runs(range).any(exceeds), EACCES)
}

/// For EMODPR and EMODT.
fn report(outcome: Outcome<()>, result: &mut u64) -> io::Result<()> {
    if let Ok(Err(status)) = outcome {
        *result = status as u64;
    }
    ensure(matches!(outcome, Ok(Ok(()))), EFAULT)
}

impl Device for Simulator {
    fn create(&mut self, secs: &Secs) -> io::Result<()> {
        ensure(self.state.is_none() && secs.size.is_power_of_two(), EINVAL)?;
        self.state = State::ecreate(&self.model, secs)?.map(Mutex::new);
        ensure(self.state.is_some(), EIO)
    }

    unsafe fn add_pages(&self, arguments: &mut AddPages) -> io::Result<()> {
        // SAFETY: the caller vouches for the same.
        unsafe { self.add_from(arguments, false) }
    }

    unsafe fn add_blank_pages(&self, arguments: &mut AddPages) -> io::Result<()> {
        // SAFETY: the caller vouches for the same.
        unsafe { self.add_from(arguments, true) }
    }

    fn hand_over(&self) -> io::Result<OwnedFd> {
        handover::store(&*self.state()?, self.file.as_ref())
    }

    fn take_over(&mut self, secs: &Secs) -> io::Result<()> {
        self.create(secs)?;
        let file = std::fs::File::from(self.file.take().ok_or(io::ErrorKind::NotFound)?);
        handover::load(&mut *self.state()?, &file)?;
        self.state()?.epc.can_grow = self.model.sgx2;
        self.file = Some(file.into());
        Ok(())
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

        ensure(state.einit(sigstruct), EPERM)?;
        state.epc.can_grow = model.sgx2;
        Ok(())
    }

    fn restrict_permissions(&self, arguments: &mut RestrictPermissions) -> io::Result<()> {
        let RestrictPermissions { offset, length, permissions, result, count } = arguments;
        let valid = *permissions & !RIGHTS == 0 && !is_write_only(*permissions) && *result == 0;
        self.edmm((*offset, *length), valid, count, |state, run, page| {
            ensure(page.page_type() == REG, EINVAL)?;
            report(state.emodpr(run, *permissions), result)
        })
    }

    fn modify_types(&self, arguments: &mut ModifyTypes) -> io::Result<()> {
        let ModifyTypes { offset, length, page_type, result, count } = arguments;
        let new_type = page_type.rotate_left(8);
        let valid = matches!(new_type, TCS | TRIM) && *result == 0;
        self.edmm((*offset, *length), valid, count, |state, run, page| {
            ensure(matches!((page.page_type(), new_type), (REG, _) | (TCS, TRIM)), EINVAL)?;
            ensure(new_type == TRIM || page.max_prot & (R | W) == R | W, EPERM)?;
            report(state.emodt(run, new_type), result)?;
            let max_prot = if new_type == TCS { R | W } else { page.max_prot };
            state.epc.update(run, |page| Page { max_prot, ..page });
            Ok(())
        })
    }

    fn remove_pages(&self, arguments: &mut RemovePages) -> io::Result<()> {
        let RemovePages { offset, length, count } = arguments;
        self.edmm((*offset, *length), true, count, |state, run, page| {
            ensure(page.epcm & (PAGE_TYPE | MODIFIED) == TRIM, EPERM)?;
            state.eremove(run);
            if self.model.options.racing_faults {
                state.epc.update(&page_of(run.start), |page| Page { is_stale: true, ..page });
            }
            Ok(())
        })
    }

    fn mmap(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        self.admit_mapping(&range, prot, EPERM)?;
        let (mut state, mut vmas) = (self.state()?, lock(&self.vmas));
        ensure_within_max_prot(&state, &range, prot)?;
        state.epc.update(&range, |page| Page {
            mapped: Some(prot as u64),
            is_stale: false,
            ..page
        });
        vmas.note_mmap(range, prot);
        Ok(())
    }

    fn mprotect(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        self.admit_mapping(&range, prot, EACCES)?;
        let (mut state, mut vmas) = (self.state()?, lock(&self.vmas));
        // Linux goes mapping by mapping. Where the device is not mapped, the memory stays useless.
        for (piece, _) in vmas.pieces(&range) {
            ensure_within_max_prot(&state, &piece, prot)?;
            ensure(vmas.count() < self.max_map_count, ENOMEM)?;
            state.epc.update(&piece, |page| Page { mapped: Some(prot as u64), ..page });
            vmas.note_mprotect(piece, prot);
        }
        Ok(())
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

    fn descriptor(&self) -> RawFd {
        self.file.as_ref().map_or(-1, AsRawFd::as_raw_fd)
    }

    fn transitions(&self) -> Option<Transitions> {
        let state = self.state().ok()?;
        Some(Transitions { eaug: state.epc.augmented, ..state.transitions })
    }
}
