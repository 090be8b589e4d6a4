//! One host thread for each of the enclave's: it enters, serves the OCALL, and enters again.

use crate::ocalls::{self, Step};
use crate::os::{area::Area, call, channel::Channel, relay};
use crate::{Host, children, ending, lending, lock};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::messages::{self, FirstProcess, Start};
use ratel_abi::ocall::{INTERFACE_VERSION, MAX_THREADS, area, entry, exit};
use ratel_driver::{Exit, Leaf};
use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Condvar, Mutex};
use std::{io, mem, thread};

const STACK_SIZE: usize = 256 << 10;

#[derive(Default)]
pub struct HostThread {
    index: u64,
    tid: AtomicI32,
    /// 1 after a wake-up that the thread has not yet taken.
    pub event: AtomicU32,
    must_yield: AtomicBool,
    /// To its parent or its newest child, while the one hands over to the other.
    pub channel: Channel,
    pub child: AtomicI32,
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

type Handover = (Arc<HostThread>, Area);

#[derive(Default)]
pub struct Table {
    /// The newest host thread for each index.
    newest: Mutex<HashMap<u64, Arc<HostThread>>>,
    /// A thread that is to go on as the process's first.
    next_leader: Mutex<Option<Handover>>,
    has_next_leader: Condvar,
}

impl Table {
    fn add(&self, index: u64) -> Arc<HostThread> {
        let thread = Arc::new(HostThread { index, ..HostThread::default() });
        lock(&self.newest).insert(index, thread.clone());
        thread
    }

    pub fn get(&self, index: u64) -> io::Result<Arc<HostThread>> {
        let thread = lock(&self.newest).get(&index).cloned();
        thread.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
    }

    pub fn all(&self) -> Vec<Arc<HostThread>> {
        lock(&self.newest).values().cloned().collect()
    }

    fn wait_for_next_leader(&self) -> Handover {
        let next = self.has_next_leader.wait_while(lock(&self.next_leader), |next| next.is_none());
        next.expect("a panic ends the process").take().expect("the wait is over")
    }
}

pub fn run_first(host: &'static Host, mut area: Area, first: FirstProcess) -> ! {
    let thread = start(host, &mut area, Some(first));
    run(host, thread, area, true);
    unreachable!("the first thread stays")
}

/// Makes the enclave's first entry, and gives the thread that it has made.
fn start(host: &'static Host, area: &mut Area, first: Option<FirstProcess>) -> Arc<HostThread> {
    let (thread, pid) = (host.threads.add(0), std::process::id() as i32);
    thread.tid.store(pid, SeqCst);
    let message = messages::encode(&Start { pid, first });
    area.call_buffer()[..message.len()].copy_from_slice(&message);
    area.set(area::RESULT, message.len() as u64);
    let [address, size] = area.extent();
    let registers = [entry::START, address, size, INTERFACE_VERSION, 0];
    if visit(host, &thread, registers)[0] != exit::HANDLED {
        ending::abort(host, RATEL_FAILED, "the enclave refused to start");
    }
    thread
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
        run(host, own, area, false);
    };
    let handle =
        relay::with_all_blocked(|| thread::Builder::new().stack_size(STACK_SIZE).spawn(main))?;
    thread.tid.store(call::id_of(&handle), SeqCst);
    Ok((thread.tid.load(SeqCst), extent))
}

/// The life of a host thread. The process is named after its leader, so that one never returns.
fn run(mut host: &'static Host, mut thread: Arc<HostThread>, mut area: Area, mut is_leader: bool) {
    loop {
        let step = serve(host, &thread, &mut area);
        relay::detach();
        match step {
            Step::Born(birth) => {
                mem::forget(area);
                let channel;
                (host, area, channel) = children::grow_up(host, birth);
                (thread, is_leader) = (start(host, &mut area, None), true);
                thread.channel.connect(channel);
            }
            Step::BecomeLeader if !is_leader => {
                *lock(&host.threads.next_leader) = Some((thread, area));
                return host.threads.has_next_leader.notify_one();
            }
            _ if is_leader => {
                drop(area);
                (thread, area) = host.threads.wait_for_next_leader();
                thread.tid.store(std::process::id() as i32, SeqCst);
                relay::attach(&area, area.get(area::BLOCKED));
            }
            _ => return,
        }
    }
}

/// Returns when the enclave's thread is no longer this host thread's to run.
fn serve(host: &'static Host, thread: &Arc<HostThread>, area: &mut Area) -> Step {
    let (mut lent, mut is_lent) = (None, false);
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
        // The enclave looks at a lent area once more after the loan has ended.
        lent.take_if(|_| !is_lent);
        let step = match &mut lent {
            Some(lent) => lending::serve(host, thread, lent),
            None => {
                relay::apply_mask(area);
                ocalls::serve(host, thread, area, None)
            }
        };
        match step {
            Step::Continue => {}
            Step::Lend(area) => (lent, is_lent) = (Some(area), true),
            Step::Reclaim => is_lent = false,
            step => return step,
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
