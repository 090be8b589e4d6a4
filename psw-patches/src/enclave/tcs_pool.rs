//! The enclave's TCS. A thread holds one only while it is inside; when they run short, waiters
//! are served in turn and the longest holder is made to yield.

use super::threads::HostThread;
use crate::os::lock;
use ratel_abi::config::Config;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

const TIME_SLICE: Duration = Duration::from_millis(2);

pub struct TcsPool(Mutex<State>);

struct State {
    free: Vec<u64>,
    /// In the order in which they came.
    holders: VecDeque<(u64, Arc<HostThread>)>,
    waiters: VecDeque<Arc<Waiter>>,
}

struct Waiter {
    thread: Arc<HostThread>,
    parked: thread::Thread,
    /// 0 until it has been given one.
    tcs: AtomicU64,
}

impl TcsPool {
    pub fn new(config: &Config) -> Self {
        let free = config.built_in_tcs().collect();
        Self(Mutex::new(State { free, holders: VecDeque::new(), waiters: VecDeque::new() }))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    pub fn take(&self, thread: &Arc<HostThread>) -> u64 {
        let mut state = self.lock();
        if let Some(tcs) = state.free.pop() {
            state.holders.push_back((tcs, thread.clone()));
            return tcs;
        }
        let waiter = Arc::new(Waiter {
            thread: thread.clone(),
            parked: thread::current(),
            tcs: AtomicU64::new(0),
        });
        state.waiters.push_back(waiter.clone());
        loop {
            // Only the first in line keeps time.
            let is_first = state.waiters.front().is_some_and(|first| Arc::ptr_eq(first, &waiter));
            drop(state);
            if is_first {
                thread::park_timeout(TIME_SLICE)
            } else {
                thread::park()
            }
            state = self.lock();
            match waiter.tcs.load(SeqCst) {
                0 if is_first => {
                    state.holders.front().inspect(|(_, holder)| holder.ask_to_yield());
                    state.holders.rotate_left(1);
                }
                0 => {}
                tcs => return tcs,
            }
        }
    }

    /// Gives back a TCS, or adds a new one.
    pub fn give(&self, tcs: u64) {
        let mut state = self.lock();
        state.holders.retain(|(held, _)| *held != tcs);
        let Some(waiter) = state.waiters.pop_front() else { return state.free.push(tcs) };
        state.holders.push_back((tcs, waiter.thread.clone()));
        waiter.tcs.store(tcs, SeqCst);
        let next = state.waiters.front().cloned();
        drop(state);
        waiter.parked.unpark();
        next.inspect(|next| next.parked.unpark());
    }
}
