//! Running the enclave's threads, in the process that maps it.

use crate::jail::cell;
use crate::os::area::Area;
use crate::tcs_pool::TcsPool;
use crate::threads::HostThread;
use crate::{Error, Host, Lineage, Role, construct, ending, failed};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::ocall::{INTERFACE_VERSION, entry, exit};
use ratel_driver::{Enclave, Exit, Leaf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub struct Inside {
    pub enclave: Enclave,
    pub tcs_pool: TcsPool,
    has_started: AtomicBool,
}

impl Inside {
    pub fn build(lineage: &Lineage, is_child: bool) -> Result<Self, Error> {
        let image = &lineage.image;
        #[cfg(feature = "test-hooks")]
        let image = if is_child { crate::hostile::image_for_child(image) } else { image };
        let help = match is_child {
            true => "free some memory, or try a smaller --size",
            false => "try a smaller --size, lift `ulimit -v`, and see `ratel info`",
        };
        let enclave =
            construct::enclave(lineage, image).map_err(failed("build the enclave", help))?;
        Ok(Self { enclave, tcs_pool: TcsPool::new(&image.config), has_started: false.into() })
    }

    /// Returns when the thread has left a request in `area`, or in the one that it has been lent.
    pub fn run_to_ocall(&self, host: &Host, thread: &Arc<HostThread>, area: &Area) {
        if !self.has_started.load(Relaxed) {
            self.has_started.store(true, Relaxed);
            let [address, size] = area.extent();
            let registers = [entry::START, address, size, INTERFACE_VERSION, 0];
            if self.visit(host, thread, area, registers)[0] != exit::HANDLED {
                ending::abort(host, RATEL_FAILED, "the enclave refused to start");
            }
        }
        loop {
            match self.visit(host, thread, area, [thread.index, 0, 0, 0, 0]) {
                [exit::OCALL, ..] => break,
                // It was woken before it was ready, or another thread is ending the process.
                [exit::REFUSED, ..] => thread.wait_for_wake(),
                [_, pc, ..] => stopped(host, pc),
            }
        }
        host.counters.ocalls.fetch_add(1, Relaxed);
    }

    /// Enters on any TCS, and stays until the thread itself leaves.
    fn visit(
        &self,
        host: &Host,
        thread: &Arc<HostThread>,
        area: &Area,
        registers: [u64; 5],
    ) -> [u64; 5] {
        let tcs = self.tcs_pool.take(thread);
        thread.must_yield.store(false, Relaxed);
        let mut outcome = self.enter(host, thread, area, tcs, Leaf::Enter, registers);
        loop {
            let hint = match outcome {
                Exit::Exited(registers) => {
                    self.tcs_pool.give(tcs);
                    #[cfg(feature = "test-hooks")]
                    crate::hostile::look_at_registers(host, registers);
                    return registers;
                }
                Exit::Interrupted if thread.must_yield.swap(false, SeqCst) => entry::HINT_YIELD,
                Exit::Interrupted => entry::HINT_SIGNAL,
                _ => entry::HINT_FAULT,
            };
            #[cfg(feature = "test-hooks")]
            let hint = crate::hostile::hint(hint);
            self.run_primary_handler(host, thread, area, tcs, hint);
            if let Role::Jail(_) = host.role {
                cell::report_in(thread, area);
            }
            outcome = self.enter(host, thread, area, tcs, Leaf::Resume, [0; 5]);
        }
    }

    fn run_primary_handler(
        &self,
        host: &Host,
        thread: &HostThread,
        area: &Area,
        tcs: u64,
        hint: u64,
    ) {
        let mut outcome = self.enter(host, thread, area, tcs, Leaf::Enter, [hint, 0, 0, 0, 0]);
        // The handler can only be resumed. The thread will find the new signal when it looks for the old.
        while outcome == Exit::Interrupted {
            outcome = self.enter(host, thread, area, tcs, Leaf::Resume, [0; 5]);
        }
        match outcome {
            Exit::Exited([exit::HANDLED | exit::REFUSED, ..]) => {}
            Exit::Exited([_, pc, ..]) => stopped(host, pc),
            _ => stopped(host, 0),
        }
    }

    fn enter(
        &self,
        host: &Host,
        thread: &HostThread,
        area: &Area,
        tcs: u64,
        leaf: Leaf,
        registers: [u64; 5],
    ) -> Exit {
        let outcome = match area.key() {
            None => self.enclave.enter(tcs, leaf, registers),
            Some(key) => {
                self.enclave.enter_confined(key, tcs, leaf, registers).unwrap_or_else(|bad| {
                    ending::stop_for_violation(
                        host,
                        &format!("--confine stopped the enclave: {bad}"),
                    )
                })
            }
        };
        let counter = match outcome {
            Exit::Exited(_) => &host.counters.exits,
            Exit::Exception { .. } | Exit::Interrupted => {
                thread.track.count_aex();
                &host.counters.aex
            }
            Exit::EntryFault { vector, .. } => ending::abort(
                host,
                RATEL_FAILED,
                &format!(
                    "cannot enter the enclave: exception {vector}\n\
             help: a suspended machine loses its enclaves; run the program again"
                ),
            ),
        };
        counter.fetch_add(1, Relaxed);
        outcome
    }
}

fn stopped(host: &Host, pc: u64) -> ! {
    let place = if pc == 0 { String::new() } else { format!(" at offset {pc:#x} of its runtime") };
    ending::abort(host, RATEL_FAILED, &format!("the enclave stopped after a fault{place}"))
}
