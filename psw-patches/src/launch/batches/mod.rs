//! Batches: one exit carries many calls. See [`ratel_abi::ocall::batch`].
//!
//! The host only peeks at what it reads ahead, and works through the queue before it serves anything
//! else. So whenever the kernel is asked, it has what it would have if each call had been made alone.

mod blocks;
mod client;
mod errors;
mod queued;
mod sockets;

pub use client::BatchClient;

use crate::os::{lock, ocall_buffer::OcallBuffer, queue::Queue};
use crate::services::Host;
use ratel_syscalls::Call;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex, OnceLock};

/// Later, the descriptor for that would be one that the program could expect to get.
pub fn read_kernel_settings() {
    LazyLock::force(&sockets::USUAL_MOST_UNSENT);
}

/// Those of one process.
#[derive(Default)]
pub struct Batches {
    /// `None` if it could not be made.
    queue: OnceLock<Option<Queue>>,
    /// Held by the thread that works through the queue.
    working: Mutex<()>,
    waiting_threads: AtomicU32,
    /// Until then no send is queued, because threads have had to wait for each other's.
    crowded_until: AtomicU64,
    /// Whether events come so fast that a timer costs less than the exits that it saves.
    is_busy: AtomicBool,
    last_events: AtomicU64,
    sockets: Mutex<sockets::Sockets>,
    errors: errors::Errors,
    blocks: blocks::Blocks,
    /// The ids of the threads' timers, which are not the program's to use.
    timers: Mutex<BTreeSet<i32>>,
}

/// What a child must know of the sockets that it inherits.
#[derive(Default)]
pub struct Inherited {
    errors: errors::Held,
    listening_ports: BTreeSet<u16>,
}

impl Batches {
    /// A broker has its queue from the start.
    pub fn new(queue: Option<Queue>) -> Self {
        Self { queue: queue.map(Some).map(OnceLock::from).unwrap_or_default(), ..Self::default() }
    }

    pub fn for_child(&self) -> Inherited {
        let listening_ports = lock(&self.sockets).listening_ports.clone();
        Inherited { errors: self.errors.all(), listening_ports }
    }

    pub fn inherit(&self, Inherited { errors, listening_ports }: Inherited) {
        self.errors.hold_all(errors);
        lock(&self.sockets).listening_ports = listening_ports;
    }

    fn waiting_queue(&self) -> Option<Queue> {
        self.queue.get().copied().flatten().filter(|queue| !queue.is_empty())
    }

    /// Whether a call must be left to a thread that has come out of the enclave.
    pub fn need_an_exit(&self) -> bool {
        self.waiting_queue().is_some() || self.errors.are_held()
    }

    /// For each call of the enclave's that has been made, with its pointers as offsets.
    pub fn note(&self, host: &Host, call: &Call, result: i64, buffer: &mut OcallBuffer) {
        self.blocks.note(call, host.hidden.limit());
        if sockets::is_change(call) {
            lock(&self.sockets).note(call, result, buffer);
        }
    }
}
