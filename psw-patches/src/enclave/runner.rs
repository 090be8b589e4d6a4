//! Runs the enclave's threads, in the process that maps it.

use super::construct::{self, Device, Recipe};
use super::counters::{Counters, Totals};
use super::tcs_pool::TcsPool;
use super::threads::HostThread;
use crate::os::descriptors::HiddenFds;
use crate::os::error::{Error, failed};
use crate::os::ocall_buffer::OcallBuffer;
use ratel_abi::ocall::{INTERFACE_VERSION, area, entry, exit};
use ratel_driver::{Enclave, Exit, Leaf, costs::Cost};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// If the enclave cannot accept a page after this many refreshes, the driver has none to give.
const MOST_REFRESHES: u32 = 100;

const ALTERED: &str = "the enclave refused to start, because its pages are not those that were signed\n\
                       help: copy the image again, or sign again";

pub struct Runner {
    pub enclave: Enclave,
    pub tcs_pool: TcsPool,
    has_started: AtomicBool,
    may_be_reused: bool,
    is_wiped: AtomicBool,
    totals: Totals,
    /// As far as they are in the totals.
    pages_accepted: AtomicU64,
    #[cfg(feature = "test-hooks")]
    config: ratel_abi::config::Config,
    #[cfg(feature = "test-hooks")]
    hidden: &'static HiddenFds,
}

/// Why the enclave cannot go on, as a message for the user.
pub enum Stopped {
    Failure(String),
    /// It has tried to break out of `--confine`.
    Violation(String),
}

/// The thread that is to enter.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub thread: &'a Arc<HostThread>,
    pub buffer: &'a OcallBuffer,
    pub counters: &'a Counters,
    /// Called between the enclave's handling of an AEX and the ERESUME.
    pub before_resume: &'a dyn Fn(&OcallBuffer),
}

impl Runner {
    pub fn build(
        recipe: Recipe,
        device: Device,
        #[cfg_attr(not(feature = "test-hooks"), expect(unused_variables))]
        hidden: &'static HiddenFds,
        is_child: bool,
        may_be_reused: bool,
    ) -> Result<Self, Error> {
        #[cfg(feature = "test-hooks")]
        let recipe = match is_child {
            true => Recipe { image: super::hostile::image_for_child(recipe.image), ..recipe },
            false => recipe,
        };
        let help = match is_child {
            true => "free some memory, or try a smaller --size",
            false => "try a smaller --size, lift `ulimit -v`, and see `ratel info`",
        };
        Ok(Self {
            enclave: construct::enclave(recipe, device)
                .map_err(failed("build the enclave", help))?,
            tcs_pool: TcsPool::new(&recipe.image.config),
            has_started: false.into(),
            may_be_reused,
            is_wiped: false.into(),
            totals: recipe.totals,
            pages_accepted: 0.into(),
            #[cfg(feature = "test-hooks")]
            config: recipe.image.config,
            #[cfg(feature = "test-hooks")]
            hidden,
        })
    }

    /// Whether the enclave has ended, and could start again.
    pub fn is_wiped(&self) -> bool {
        self.may_be_reused && self.is_wiped.load(Relaxed)
    }

    /// Returns when the thread has left a request in its buffer, or in that of its `vfork` child.
    pub fn run_to_ocall(&self, caller: Caller) -> Result<(), Stopped> {
        let Caller { thread, buffer, counters, .. } = caller;
        if !self.has_started.load(Relaxed) {
            self.has_started.store(true, Relaxed);
            let [address, size] = buffer.extent();
            let registers =
                [entry::START, address, size, INTERFACE_VERSION, self.may_be_reused.into()];
            match self.run_to_eexit(caller, registers)? {
                [exit::HANDLED, kept, ..] => self.totals.add(Cost::PagesKept, kept),
                [exit::ALTERED, ..] => return Err(Stopped::Failure(ALTERED.into())),
                _ => return Err(Stopped::Failure("the enclave refused to start".into())),
            }
        }
        loop {
            match self.run_to_eexit(caller, [thread.index, 0, 0, 0, 0])? {
                [exit::OCALL, exit::WIPED, ..] => break self.is_wiped.store(true, Relaxed),
                [exit::OCALL, ..] => break,
                // It was woken before it was ready, or another thread is ending the process.
                [exit::REFUSED, ..] => thread.wait_for_wake(),
                [_, pc, ..] => return Err(faulted_at(pc)),
            }
        }
        counters.ocalls.fetch_add(1, Relaxed);
        if self.totals.are_counted() {
            let now = buffer.get(area::PAGES_ACCEPTED);
            let before = self.pages_accepted.fetch_max(now, Relaxed);
            self.totals.add(Cost::PagesAccepted, now.saturating_sub(before));
        }
        Ok(())
    }

    /// Enters on any TCS, and stays until the thread itself leaves.
    fn run_to_eexit(&self, caller: Caller, registers: [u64; 5]) -> Result<[u64; 5], Stopped> {
        let thread = caller.thread;
        let tcs = self.tcs_pool.take(thread);
        thread.must_yield.store(false, Relaxed);
        let mut outcome = self.enter(caller, tcs, Leaf::Enter, registers)?;
        let (mut last_refreshed, mut refreshes) = (0, 0);
        loop {
            let hint = match outcome {
                Exit::Exited(registers) => {
                    self.tcs_pool.give(tcs);
                    #[cfg(feature = "test-hooks")]
                    super::hostile::look_at_registers(self.hidden, registers);
                    return Ok(registers);
                }
                Exit::Interrupted if thread.must_yield.swap(false, SeqCst) => entry::HINT_YIELD,
                Exit::Interrupted => entry::HINT_SIGNAL,
                _ => entry::HINT_FAULT,
            };
            #[cfg(feature = "test-hooks")]
            let hint = super::hostile::hint(&self.enclave, &self.config, hint);
            let page = self.run_primary_handler(caller, tcs, hint)?;
            refreshes = if page == std::mem::replace(&mut last_refreshed, page) {
                refreshes + 1
            } else {
                0
            };
            if page != 0 && (refreshes > MOST_REFRESHES || self.enclave.refresh(page).is_err()) {
                return Err(Stopped::Failure(
                    "the driver cannot add a page to the enclave\n\
                     help: free some memory, and see whether `dmesg` blames SGX"
                        .into(),
                ));
            }
            (caller.before_resume)(caller.buffer);
            outcome = self.enter(caller, tcs, Leaf::Resume, [0; 5])?;
        }
    }

    /// Gives the page to refresh, or 0.
    fn run_primary_handler(&self, caller: Caller, tcs: u64, hint: u64) -> Result<u64, Stopped> {
        let mut outcome =
            self.enter(caller, tcs, Leaf::Enter, [hint, entry::WITH_HINT, 0, 0, 0])?;
        // The handler can only be resumed. The thread will find the new signal when it looks for
        // the old.
        while outcome == Exit::Interrupted {
            outcome = self.enter(caller, tcs, Leaf::Resume, [0; 5])?;
        }
        match outcome {
            Exit::Exited([exit::HANDLED, page, ..]) => Ok(page),
            Exit::Exited([exit::REFUSED, ..]) => Ok(0),
            Exit::Exited([_, pc, ..]) => Err(faulted_at(pc)),
            _ => Err(faulted_at(0)),
        }
    }

    fn enter(
        &self,
        caller: Caller,
        tcs: u64,
        leaf: Leaf,
        registers: [u64; 5],
    ) -> Result<Exit, Stopped> {
        let outcome = match caller.buffer.key() {
            None => self.enclave.enter(tcs, leaf, registers),
            Some(key) => self.enclave.enter_confined(key, tcs, leaf, registers).map_err(|bad| {
                Stopped::Violation(format!("--confine stopped the enclave: {bad}"))
            })?,
        };
        let counter = match outcome {
            Exit::Exited(_) => &caller.counters.exits,
            Exit::Exception { .. } | Exit::Interrupted => {
                caller.thread.track.count_aex();
                &caller.counters.aex
            }
            Exit::EntryFault { vector, .. } => {
                return Err(Stopped::Failure(format!(
                    "cannot enter the enclave: exception {vector}\n\
                     help: a suspended machine loses its enclaves; run the program again"
                )));
            }
        };
        counter.fetch_add(1, Relaxed);
        self.totals.add(Cost::Exits, 1);
        Ok(outcome)
    }
}

fn faulted_at(pc: u64) -> Stopped {
    let place = if pc == 0 { String::new() } else { format!(" at offset {pc:#x} of its runtime") };
    Stopped::Failure(format!(
        "the enclave stopped after a fault{place}\n\
         help: unless the host has lied about the fault or caused it, please report this as a bug"
    ))
}
