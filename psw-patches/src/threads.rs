//! One host thread for each of the enclave's: it enters, serves the OCALL, and enters again.

use crate::os::area::Area;
use crate::os::{call, relay};
use crate::{Host, ending, ocalls};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::ocall::{INTERFACE_VERSION, MAX_THREADS, area, entry, exit};
use ratel_driver::{Exit, Leaf};
use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, RwLock};
use std::{io, thread};

const STACK_SIZE: usize = 256 << 10;

#[derive(Default)]
pub struct HostThread {
    index: u64,
    tid: AtomicI32,
    /// 1 after a wake-up that the thread has not yet taken.
    pub event: AtomicU32,
    must_yield: AtomicBool,
}

impl HostThread {
    pub fn wake(&self) {
        self.event.store(1, SeqCst);
        call::wake(&self.event);
    }

    fn wait_for_wake(&self) {
        while self.event.swap(0, SeqCst) == 0 {
            call::sleep_through_signals(&self.event);
        }
    }

    pub fn interrupt(&self) {
        relay::interrupt(self.tid.load(SeqCst));
    }

    pub fn ask_to_yield(&self) {
        self.must_yield.store(true, SeqCst);
        self.interrupt();
    }
}

/// The newest host thread for each index.
#[derive(Default)]
pub struct Table(RwLock<HashMap<u64, Arc<HostThread>>>);

impl Table {
    fn add(&self, index: u64) -> Arc<HostThread> {
        let thread = Arc::new(HostThread { index, ..HostThread::default() });
        self.0.write().expect("a panic ends the process").insert(index, thread.clone());
        thread
    }

    pub fn get(&self, index: u64) -> io::Result<Arc<HostThread>> {
        let thread = self.0.read().expect("a panic ends the process").get(&index).cloned();
        thread.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
    }
}

pub fn run_first(host: &'static Host, mut area: Area, start_message: &[u8]) -> ! {
    let thread = host.threads.add(0);
    thread.tid.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
    area.call_buffer()[..start_message.len()].copy_from_slice(start_message);
    area.set(area::RESULT, start_message.len() as u64);
    let [address, size] = area.extent();
    let registers = [entry::START, address, size, INTERFACE_VERSION, 0];
    if visit(host, &thread, registers)[0] != exit::HANDLED {
        ending::abort(host, RATEL_FAILED, "the enclave refused to start");
    }
    serve(host, &thread, area);
    // The process is named after this thread, so it stays until the last one ends.
    wait_for_the_end()
}

/// Gives the new thread's id, and its area's address and size.
pub fn spawn(host: &'static Host, index: u64, blocked: u64) -> io::Result<(i32, [u64; 2])> {
    if index >= MAX_THREADS as u64 {
        return Err(io::Error::from_raw_os_error(libc::EAGAIN));
    }
    let (thread, area) = (host.threads.add(index), Area::new()?);
    let (extent, own) = (area.extent(), thread.clone());
    let main = move || {
        relay::attach(&area, blocked);
        own.wait_for_wake();
        serve(host, &own, area);
    };
    let handle =
        relay::with_all_blocked(|| thread::Builder::new().stack_size(STACK_SIZE).spawn(main))?;
    thread.tid.store(call::id_of(&handle), SeqCst);
    Ok((thread.tid.load(SeqCst), extent))
}

/// Returns when the enclave's thread has ended.
fn serve(host: &'static Host, thread: &Arc<HostThread>, mut area: Area) {
    loop {
        match visit(host, thread, [thread.index, 0, 0, 0, 0]) {
            [exit::OCALL, ..] => host.counters.ocalls.fetch_add(1, Relaxed),
            // It was woken before it was ready, or another thread is ending the process.
            [exit::REFUSED, ..] => {
                thread.wait_for_wake();
                continue;
            }
            [_, pc, ..] => stopped(host, pc),
        };
        if ocalls::serve(host, thread, &mut area).is_break() {
            return relay::detach();
        }
    }
}

/// Enters on any TCS, and stays until the thread itself leaves.
fn visit(host: &Host, thread: &Arc<HostThread>, registers: [u64; 5]) -> [u64; 5] {
    let tcs = host.tcs_pool.take(thread);
    thread.must_yield.store(false, Relaxed);
    let mut outcome = enter(host, tcs, Leaf::Enter, registers);
    loop {
        let hint = match outcome {
            Exit::Exited(registers) => {
                host.tcs_pool.give(tcs);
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
        run_primary_handler(host, tcs, hint);
        outcome = enter(host, tcs, Leaf::Resume, [0; 5]);
    }
}

fn run_primary_handler(host: &Host, tcs: u64, hint: u64) {
    let mut outcome = enter(host, tcs, Leaf::Enter, [hint, 0, 0, 0, 0]);
    // The handler can only be resumed. The thread will find the new signal when it looks for the old.
    while outcome == Exit::Interrupted {
        outcome = enter(host, tcs, Leaf::Resume, [0; 5]);
    }
    match outcome {
        Exit::Exited([exit::HANDLED | exit::REFUSED, ..]) => {}
        Exit::Exited([_, pc, ..]) => stopped(host, pc),
        _ => stopped(host, 0),
    }
}

fn enter(host: &Host, tcs: u64, leaf: Leaf, registers: [u64; 5]) -> Exit {
    let outcome = host.enclave.enter(tcs, leaf, registers);
    let counter = match outcome {
        Exit::Exited(_) => &host.counters.exits,
        Exit::Exception { .. } | Exit::Interrupted => &host.counters.aex,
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

fn stopped(host: &Host, pc: u64) -> ! {
    let place = if pc == 0 { String::new() } else { format!(" at offset {pc:#x} of its runtime") };
    ending::abort(host, RATEL_FAILED, &format!("the enclave stopped after a fault{place}"))
}

fn wait_for_the_end() -> ! {
    relay::detach();
    loop {
        thread::park();
    }
}
