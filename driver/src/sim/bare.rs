//! The simulated CPU for a stand-in for the kernel, which runs the ENCLS leaves, keeps the page
//! tables, and sees to the signals of threads that are not inside. `tests/linux_sgx` is one.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::{io, ptr};

use libc::{siginfo_t, ucontext_t};
use ratel_sgx_arch::secinfo::TCS;
use sgx_isa::{Secs, Sigstruct};

pub use super::encls::Outcome;
use super::encls::State;
use super::enter::any_enclu;
use super::epc::{Page, RIGHTS, page_of};
pub use super::fault::Fault;
pub use super::model::Model;
use super::{Simulator, switch};
use crate::device::Device;
use crate::signals::{self, AfterSignal, Context, FAULT_SIGNALS, INTERRUPTED};
use crate::{Platform, measurement};

pub struct SignalHooks {
    /// Takes each signal of a thread that is not in [`BareEnclave::enclu`], with all but the fault
    /// signals blocked. The context is the kernel's.
    pub outside: unsafe extern "C" fn(i32, *const siginfo_t, *mut ucontext_t),
    /// Keeps a signal that has come during it, and that makes it return.
    pub defer: unsafe extern "C" fn(*const siginfo_t),
}

static HOOKS: OnceLock<SignalHooks> = OnceLock::new();

fn all_but_faults() -> u64 {
    !FAULT_SIGNALS.iter().map(|signal| 1 << (signal - 1)).sum::<u64>()
}

pub fn start(hooks: SignalHooks) -> io::Result<()> {
    HOOKS.get_or_init(|| hooks);
    FAULT_SIGNALS.into_iter().try_for_each(catch)
}

/// Sends a signal to the hooks from now on.
pub fn catch(signal: i32) -> io::Result<()> {
    signals::set_handler(signal, |_, info, context| {
        // SAFETY: the hook only copies the information. A `sigset_t` starts with the kernel's bits.
        unsafe {
            (HOOKS.get().expect("`start` has run").defer)(info);
            ptr::write_unaligned((&raw mut context.uc_sigmask).cast(), all_but_faults());
        }
        INTERRUPTED.with(|interrupted| interrupted.store(true, SeqCst));
        AfterSignal::Resume
    })?;
    switch::catch_signal(signal)
}

/// What the handlers of the fault signals block. An ENCLU is one instruction, so no other signal may
/// find the thread in the handler that stands for it.
pub(crate) fn mask_for_faults() -> u64 {
    HOOKS.get().map_or(0, |_| all_but_faults())
}

/// Says whether a hook has taken the signal.
pub(super) fn pass_on(signal: i32, info: &siginfo_t, context: &mut Context) -> bool {
    // SAFETY: both are the kernel's, of the signal that is being handled.
    let call = |hooks: &SignalHooks| unsafe {
        (hooks.outside)(signal, info, ptr::from_mut(context).cast())
    };
    HOOKS.get().map(call).is_some()
}

/// Either the leaves here build it, or the ioctls of [`Self::simulated_driver`].
pub struct BareEnclave(Simulator);

impl BareEnclave {
    pub fn new(platform: &Platform) -> io::Result<Self> {
        Simulator::new(platform, None).map(Self)
    }

    pub fn simulated_driver(&mut self) -> &mut dyn Device {
        &mut self.0
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state().expect("ECREATE comes first")
    }

    /// It reserves ELRANGE, too. Says whether it has succeeded.
    pub fn ecreate(&mut self, secs: &Secs) -> bool {
        self.0.state = State::ecreate(&self.0.model, secs).ok().flatten().map(Mutex::new);
        self.0.state.is_some()
    }

    pub fn eadd(&self, address: u64, flags: u64, source: &[u8; 4096]) -> Result<(), Fault> {
        let mut state = self.state();
        state.eadd(&page_of(address), flags, source)?;
        state.epc.update(&page_of(address), |page| Page { max_prot: RIGHTS, ..page });
        state.fill(address, &if flags == TCS { measurement::as_added(source) } else { *source });
        let offset = address - state.base();
        state.measurement.add_page(offset, flags, None);
        Ok(())
    }

    pub fn eextend(&self, address: u64) {
        let mut state = self.state();
        let (offset, key) = (address - state.base(), super::guards::OpenKey::new());
        let chunk = state.epc.read(&key, address);
        state.measurement.extend_chunk(offset, &chunk);
    }

    pub fn einit(&self, sigstruct: &Sigstruct) -> bool {
        self.state().einit(sigstruct)
    }

    pub fn eaug(&self, address: u64) {
        self.state().epc.update(&page_of(address), Page::augmented);
    }

    pub fn emodpr(&self, address: u64, rights: u64) -> Outcome<()> {
        self.state().emodpr(&page_of(address), rights)
    }

    pub fn emodt(&self, address: u64, page_type: u64) -> Outcome<()> {
        self.state().emodt(&page_of(address), page_type)
    }

    pub fn eremove(&self, address: u64) {
        let mut state = self.state();
        state.eremove(&page_of(address));
        state
            .epc
            .update(&page_of(address), |page| Page { is_stale: page.mapped.is_some(), ..page });
    }

    /// Makes an entry in the page tables, unless there is one.
    pub fn insert_entry(&self, address: u64, prot: u64) {
        let insert = |page: Page| Page { mapped: page.mapped.or(Some(prot)), ..page };
        self.state().epc.update(&page_of(address), insert);
    }

    /// Changes the entries that exist, or with `None` removes them.
    pub fn change_entries(&self, range: &Range<u64>, prot: Option<u64>) {
        self.state().epc.update(range, |page| Page {
            mapped: page.mapped.and(prot),
            is_stale: page.is_stale && prot.is_some(),
            ..page
        });
    }

    /// EENTER or ERESUME, up to the next exit. `registers` are a signal context's, in and out. The
    /// thread's signal stack is replaced, and all signals are blocked afterwards.
    pub fn enclu(&self, registers: &mut [i64; 23], mask: u64) -> Option<Fault> {
        let state = self.0.state.as_ref().expect("ECREATE comes first");
        any_enclu::run(&self.0.model, state, registers, mask)
    }
}
