//! Runs the enclave's threads, in the process that maps it.

use super::construct::{self, Recipe};
use super::counters::Counters;
use super::tcs_pool::TcsPool;
use super::threads::HostThread;
use crate::os::descriptors::HiddenFds;
use crate::os::error::{Error, failed};
use crate::os::ocall_buffer::OcallBuffer;
use ratel_abi::ocall::{INTERFACE_VERSION, entry, exit};
use ratel_driver::{Enclave, Exit, Leaf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub struct Runner {
    pub enclave: Enclave,
    pub tcs_pool: TcsPool,
    has_started: AtomicBool,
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
    pub before_resume: fn(&HostThread, &OcallBuffer),
}

impl Runner {
    pub fn build(
        recipe: Recipe,
        hidden: &'static HiddenFds,
        is_child: bool,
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
            enclave: construct::enclave(recipe, hidden)
                .map_err(failed("build the enclave", help))?,
            tcs_pool: TcsPool::new(&recipe.image.config),
            has_started: false.into(),
            #[cfg(feature = "test-hooks")]
            hidden,
        })
    }

    /// Returns when the thread has left a request in its buffer, or in that of its `vfork` child.
    pub fn run_to_ocall(&self, caller: Caller) -> Result<(), Stopped> {
        let Caller { thread, buffer, counters, .. } = caller;
        if !self.has_started.load(Relaxed) {
            self.has_started.store(true, Relaxed);
            let [address, size] = buffer.extent();
            let registers = [entry::START, address, size, INTERFACE_VERSION, 0];
            if self.run_to_eexit(caller, registers)?[0] != exit::HANDLED {
                return Err(Stopped::Failure("the enclave refused to start".into()));
            }
        }
        loop {
            match self.run_to_eexit(caller, [thread.index, 0, 0, 0, 0])? {
                [exit::OCALL, ..] => break,
                // It was woken before it was ready, or another thread is ending the process.
                [exit::REFUSED, ..] => thread.wait_for_wake(),
                [_, pc, ..] => return Err(faulted_at(pc)),
            }
        }
        counters.ocalls.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Enters on any TCS, and stays until the thread itself leaves.
    fn run_to_eexit(&self, caller: Caller, registers: [u64; 5]) -> Result<[u64; 5], Stopped> {
        let thread = caller.thread;
        let tcs = self.tcs_pool.take(thread);
        thread.must_yield.store(false, Relaxed);
        let mut outcome = self.enter(caller, tcs, Leaf::Enter, registers)?;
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
            let hint = super::hostile::hint(hint);
            self.run_primary_handler(caller, tcs, hint)?;
            (caller.before_resume)(thread, caller.buffer);
            outcome = self.enter(caller, tcs, Leaf::Resume, [0; 5])?;
        }
    }

    fn run_primary_handler(&self, caller: Caller, tcs: u64, hint: u64) -> Result<(), Stopped> {
        let mut outcome = self.enter(caller, tcs, Leaf::Enter, [hint, 0, 0, 0, 0])?;
        // The handler can only be resumed. The thread will find the new signal when it looks for
        // the old.
        while outcome == Exit::Interrupted {
            outcome = self.enter(caller, tcs, Leaf::Resume, [0; 5])?;
        }
        match outcome {
            Exit::Exited([exit::HANDLED | exit::REFUSED, ..]) => Ok(()),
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
        Ok(outcome)
    }
}

fn faulted_at(pc: u64) -> Stopped {
    let place = if pc == 0 { String::new() } else { format!(" at offset {pc:#x} of its runtime") };
    Stopped::Failure(format!("the enclave stopped after a fault{place}"))
}
