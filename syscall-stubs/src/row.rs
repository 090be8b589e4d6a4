//! A row of the table, and the macro that declares them all.

use crate::shape::{Arg, Refine, Returns, Signature, Unknown};
use crate::table::{DECLARED, Emulated};
use crate::{Call, Errno};
use alloc::borrow::Cow;

#[derive(Clone, Copy)]
pub struct Row {
    pub number: u64,
    pub name: &'static str,
    pub action: Action,
    /// Why the call is refused, or what is missing from it. Often empty.
    pub note: &'static str,
    pub runs_on: RunsOn,
    pub(crate) assisted: bool,
    pub(crate) base: Signature,
    pub(crate) refine: Option<Refine>,
    /// The errnos that are particular to the call. `None` if a file system or driver chooses them.
    pub(crate) errnos: Option<&'static [Errno]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Forward,
    Emulate(Emulated),
    Refuse {
        errno: Errno,
        /// Libraries probe it in healthy runs and fall back, so it is never named on stderr.
        routine: bool,
    },
}

/// Where the host must do its part of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunsOn {
    /// In the process that holds the enclave.
    AddressSpace,
    /// On the caller's own host thread: the call may block, raise a signal in its thread, or
    /// depend on that thread's credentials, affinity or clocks.
    OwnThread,
    /// On any thread that shares the program's descriptors.
    Anywhere,
    /// As [`Self::Anywhere`] if its descriptor is such that the call neither waits nor raises a
    /// signal, and otherwise as [`Self::OwnThread`]. Only the host can tell.
    ByDescriptor,
}

impl Row {
    pub fn status(&self) -> &'static str {
        match self.action {
            Action::Forward => "forwarded",
            Action::Emulate(_) => "emulated",
            Action::Refuse { .. } => "refused",
        }
    }

    /// Whether the host may be asked to make this call.
    pub fn reaches_host(&self) -> bool {
        self.action == Action::Forward || self.assisted
    }

    /// The call's top-level descriptor arguments, without negative ones such as AT_FDCWD.
    pub fn descriptors(&self, call: &Call) -> impl Iterator<Item = i32> + use<> {
        let signature = self.signature(call);
        let shapes = &signature.as_deref().unwrap_or(&self.base).args;
        let is_descriptor = |at: usize| matches!(shapes[at], Arg::Fd | Arg::DirFd | Arg::TargetFd);
        let fds: [i32; 6] =
            core::array::from_fn(|at| if is_descriptor(at) { call.args[at] as i32 } else { -1 });
        fds.into_iter().filter(|&fd| fd >= 0)
    }

    #[inline]
    pub(crate) fn signature(&self, call: &Call) -> Result<Cow<'_, Signature>, Unknown> {
        match self.refine {
            None => Ok(Cow::Borrowed(&self.base)),
            Some(refine) => refine(self.base, &call.args).map(Cow::Owned),
        }
    }

    pub(crate) const fn new(number: u64, name: &'static str, action: Action, args: &[Arg]) -> Self {
        let base = Signature { args: [Arg::Unused; 6], returns: Returns::Zero }.with(0, args);
        let runs_on = RunsOn::Anywhere;
        Self {
            number,
            name,
            action,
            note: "",
            runs_on,
            assisted: false,
            base,
            refine: None,
            errnos: None,
        }
    }

    pub(crate) const fn runs(self, returns: Returns, runs_on: RunsOn) -> Self {
        Self { base: self.base.returning(returns), runs_on, ..self }
    }

    pub(crate) const fn errnos(self, errnos: &'static [Errno]) -> Self {
        Self { errnos: Some(errnos), ..self }
    }

    pub(crate) const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    pub(crate) const fn shaped_by(self, refine: Refine) -> Self {
        Self { refine: Some(refine), ..self }
    }

    /// The runtime may pass this emulated call on to the host.
    pub(crate) const fn assisted(self) -> Self {
        Self { assisted: true, ..self }
    }

    pub(crate) const fn routine(mut self) -> Self {
        if let Action::Refuse { routine, .. } = &mut self.action {
            *routine = true;
        }
        self
    }
}

macro_rules! syscalls {
    (
        forwarded {$(
            $f_number:literal $f_name:ident($($f_arg:expr),*) => $f_returns:expr, $f_place:ident
            $([$($f_errno:ident)*])? $(.$f_option:ident($($f_value:expr)?))*;
        )*}
        emulated {$(
            $e_number:literal $e_name:ident($($e_arg:expr),*) => $e_returns:expr, $e_place:ident
            $([$($e_errno:ident)*])? $(.$e_option:ident($($e_value:expr)?))*;
        )*}
        refused {$(
            $r_number:literal $r_name:ident($($r_arg:expr),*) => $r_errno:ident($r_reason:expr)
            $(.$r_option:ident())*;
        )*}
    ) => {
        /// The calls that the runtime answers.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Emulated { $($e_name),* }

        pub const DECLARED: &[Row] = &[
            $(Row::new($f_number, stringify!($f_name), Action::Forward, &[$($f_arg),*])
                .runs($f_returns, RunsOn::$f_place)
                $(.errnos(&[$(Errno::$f_errno),*]))? $(.$f_option($($f_value)?))*,)*
            $(Row::new(
                $e_number,
                stringify!($e_name),
                Action::Emulate(Emulated::$e_name),
                &[$($e_arg),*],
            ).runs($e_returns, RunsOn::$e_place)
                $(.errnos(&[$(Errno::$e_errno),*]))? $(.$e_option($($e_value)?))*,)*
            $(Row::new(
                $r_number,
                stringify!($r_name),
                Action::Refuse { errno: Errno::$r_errno, routine: false },
                &[$($r_arg),*],
            ).note($r_reason) $(.$r_option())*,)*
        ];
    };
}
pub(crate) use syscalls;

/// Linux skipped these numbers on x86-64, to number later calls alike on every architecture.
const GAP: core::ops::Range<u64> = 336..424;

const fn position(number: u64) -> usize {
    (if number < GAP.end { number } else { number - (GAP.end - GAP.start) }) as usize
}

static ROWS: [Row; DECLARED.len()] = {
    let mut rows = [DECLARED[0]; DECLARED.len()];
    let mut taken = [false; DECLARED.len()];
    let mut next = 0;
    while next < DECLARED.len() {
        let at = position(DECLARED[next].number);
        assert!(!taken[at], "two rows have the same number");
        (rows[at], taken[at]) = (DECLARED[next], true);
        next += 1;
    }
    rows
};

#[inline]
pub fn row(number: u64) -> Option<&'static Row> {
    ROWS.get(position(number)).filter(|row| row.number == number)
}

/// Every row, in the order of their numbers.
pub fn rows() -> &'static [Row] {
    &ROWS
}

/// Whether it is worth asking another thread of the host's to make this call.
#[allow(non_upper_case_globals)]
pub fn may_run_anywhere(call: &Call) -> bool {
    use linux_raw_sys::general::*;
    let is_by_descriptor = |flags_at: usize| {
        call.args[0] as i32 >= 0 && call.args[flags_at] as u32 & AT_EMPTY_PATH != 0
    };
    row(call.number).is_some_and(|row| match row.number as u32 {
        // The others count CPU time, or are a device's.
        __NR_clock_gettime => {
            matches!(call.args[0] as u32, 0 | 1 | CLOCK_MONOTONIC_RAW..=CLOCK_TAI)
        }
        // C libraries make `fstat` of these. The host must see that the path is empty.
        __NR_newfstatat => is_by_descriptor(3),
        __NR_statx => is_by_descriptor(2),
        _ => matches!(row.runs_on, RunsOn::Anywhere | RunsOn::ByDescriptor),
    })
}

/// Whether healthy programs try this call and do without it, so that its refusal explains nothing.
pub fn is_routine(call: &Call) -> bool {
    use linux_raw_sys::{general::__NR_prctl, prctl::PR_SET_VMA};
    // Many kernels are built without names for mappings.
    let names_a_mapping = call.number == __NR_prctl.into() && call.args[0] as u32 == PR_SET_VMA;
    let action = row(call.number).map(|row| row.action);
    names_a_mapping || matches!(action, Some(Action::Refuse { routine: true, .. }))
}
