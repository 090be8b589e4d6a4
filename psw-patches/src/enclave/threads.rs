//! The host's threads, of which there is one for each of the enclave's.

use super::lock_sleepers::LockSleepers;
use super::profile::track::Track;
use crate::os::{call, channel::Channel, heap, lock, ocall_buffer::OcallBuffer, relay};
use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Condvar, Mutex};
use std::{io, thread};

const STACK_SIZE: usize = 256 << 10;

#[derive(Default)]
pub struct HostThread {
    pub index: u64,
    tid: AtomicI32,
    /// In a jail: the id of the broker's thread that serves this one.
    pub broker_thread: AtomicI32,
    /// In a broker: the jail's thread is waiting.
    pub owes_answer: AtomicBool,
    /// 1 after a wake-up that the thread has not yet taken.
    pub event: AtomicU32,
    pub must_yield: AtomicBool,
    /// To its parent or its newest child, while the one hands over to the other.
    pub channel: Channel,
    pub child: AtomicI32,
    pub track: Track,
}

impl HostThread {
    pub fn tid(&self) -> i32 {
        self.tid.load(SeqCst)
    }

    pub fn wake(&self) {
        self.event.store(1, SeqCst);
        call::wake(&self.event);
    }

    pub fn wait_for_wake(&self) {
        while self.event.swap(0, SeqCst) == 0 {
            call::sleep_through_signals(&self.event);
        }
    }

    pub fn interrupt(&self) {
        relay::interrupt(self.tid());
    }

    pub fn ask_to_yield(&self) {
        self.must_yield.store(true, SeqCst);
        self.interrupt();
    }
}

type NextLeader = (Arc<HostThread>, OcallBuffer);

#[derive(Default)]
pub struct Table {
    /// The newest host thread for each index.
    newest: Mutex<HashMap<u64, Arc<HostThread>>>,
    /// A thread that is to go on as the process's first.
    next_leader: Mutex<Option<NextLeader>>,
    has_next_leader: Condvar,
    has_started_one: AtomicBool,
    pub locks: LockSleepers,
}

impl Table {
    fn add(&self, index: u64) -> Arc<HostThread> {
        let thread = Arc::new(HostThread { index, ..HostThread::default() });
        lock(&self.newest).insert(index, thread.clone());
        thread
    }

    /// The new thread starts with its signals blocked.
    pub fn start(
        &self,
        index: u64,
        main: impl FnOnce(Arc<HostThread>) + Send + 'static,
    ) -> io::Result<Arc<HostThread>> {
        self.has_started_one.store(true, SeqCst);
        let thread = self.add(index);
        let (builder, own) = (thread::Builder::new().stack_size(STACK_SIZE), thread.clone());
        let starting = heap::StartingThread::new();
        let whole_life = move || {
            drop(starting);
            main(own);
            heap::note_ending_thread();
        };
        let handle = relay::with_all_blocked(|| builder.spawn(whole_life))?;
        thread.tid.store(call::id_of(&handle), SeqCst);
        Ok(thread)
    }

    pub fn get(&self, index: u64) -> io::Result<Arc<HostThread>> {
        let thread = lock(&self.newest).get(&index).cloned();
        thread.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
    }

    pub fn has_had_only_one(&self) -> bool {
        !self.has_started_one.load(SeqCst)
    }

    pub fn all(&self) -> Vec<Arc<HostThread>> {
        lock(&self.newest).values().cloned().collect()
    }

    /// For the calling thread, which is the process's first.
    pub fn add_first(&self) -> Arc<HostThread> {
        let thread = self.add(0);
        thread.tid.store(std::process::id() as i32, SeqCst);
        thread
    }

    /// Moves an enclave thread to the process's first host thread.
    pub fn hand_to_leader(&self, thread: Arc<HostThread>, buffer: OcallBuffer) {
        *lock(&self.next_leader) = Some((thread, buffer));
        self.has_next_leader.notify_one();
    }

    /// For the process's first host thread, once it has nothing to run.
    pub fn wait_for_next_leader(&self) -> NextLeader {
        let next = self.has_next_leader.wait_while(lock(&self.next_leader), |next| next.is_none());
        let (thread, buffer) =
            next.expect("a panic ends the process").take().expect("the wait is over");
        thread.tid.store(std::process::id() as i32, SeqCst);
        (thread, buffer)
    }
}
