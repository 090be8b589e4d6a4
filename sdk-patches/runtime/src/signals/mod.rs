//! Signals, in two layers that never mix.
//!
//! The *program's* signals are the runtime's business alone, as they are the kernel's on Linux:
//! actions, masks, queues, frames and restarts. The *translator's* are the few that it needs for
//! itself: faults, its own suspend signal and profiling timer, and the summons by which the runtime
//! asks it to stop the program at an instruction boundary. Neither the host nor the program can
//! send those.

pub mod calls;
mod deliver;
mod mailbox;
pub mod send;
pub mod translator;

pub use deliver::{Boundary, attend, ends_wait, return_to_program};

use crate::arch::lock::Mutex;
use crate::host;
use crate::threads::{self, Thread};
use alloc::collections::BTreeMap;
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::{SA_NOCLDSTOP, SA_NOCLDWAIT};
use ratel_abi::ocall::{Op, disposition};
use ratel_core::signal::{DefaultAction, PendingSignals, SigAction, Signal, UNBLOCKABLE};
use ratel_core::signal_frame::AlternateStack;

/// A thread's signal state that no other thread touches.
#[derive(Default)]
pub struct LocalSignals {
    stack: AlternateStack,
    /// The mask to go back to when a call such as `sigsuspend` ends.
    saved_mask: Option<u64>,
    translator: translator::Local,
}

impl LocalSignals {
    pub fn for_new_thread(&self) -> Self {
        Self { translator: self.translator.for_new_thread(), ..Self::default() }
    }
}

struct Member {
    thread: &'static Thread,
    pending: PendingSignals,
    translator_pending: PendingSignals,
    /// The signals that it is in `sigtimedwait` for.
    waiting_for: u64,
    /// False once it has begun to exit.
    takes_signals: bool,
}

struct State {
    actions: [SigAction; 64],
    translator_actions: [SigAction; 64],
    /// Pending for the process as a whole.
    shared: PendingSignals,
    threads: BTreeMap<i32, Member>,
    /// The signals that some `signalfd` reads. The host's kernel must hold those.
    read_by_descriptor: u64,
}

static STATE: Mutex<State> = Mutex::new(State {
    actions: [SigAction::DEFAULT; 64],
    translator_actions: [SigAction::DEFAULT; 64],
    shared: PendingSignals::new(),
    threads: BTreeMap::new(),
    read_by_descriptor: 0,
});

impl State {
    fn me(&mut self) -> &mut Member {
        self.threads.get_mut(&threads::current().tid()).expect("a running thread is a member")
    }

    /// A thread that would take one of `signals` now: the caller if it can.
    fn taker_of(&self, signals: u64) -> Option<&'static Thread> {
        let takers = self.threads.values().filter(|member| {
            member.takes_signals && signals & (!member.thread.mask() | member.waiting_for) != 0
        });
        takers.map(|member| member.thread).min_by_key(|thread| !thread.is_current())
    }

    fn set_action(&mut self, signal: Signal, action: SigAction) {
        let old = core::mem::replace(&mut self.actions[signal.index()], action);
        if action.without_handler(signal) == Some(DefaultAction::Ignore) {
            self.shared.discard(signal);
            self.threads.values_mut().for_each(|member| member.pending.discard(signal));
        }
        if host_disposition(signal, &old) != host_disposition(signal, &action) {
            let (disposition, flags) = host_disposition(signal, &action);
            host::request(Op::SetDisposition, &[signal.number().into(), disposition, flags]);
        }
    }
}

/// The kernel ignores and stops by itself. A fatal signal comes inside, so that shared copies are
/// written back first.
fn host_disposition(signal: Signal, action: &SigAction) -> (u64, u64) {
    let disposition = match action.without_handler(signal) {
        None | Some(DefaultAction::Terminate) => disposition::RELAY,
        Some(_) if action.handler == SigAction::IGNORE.handler => disposition::IGNORE,
        Some(_) => disposition::DEFAULT,
    };
    (disposition, action.flags & u64::from(SA_NOCLDSTOP | SA_NOCLDWAIT))
}

/// The host starts out relaying the fatal signals that were not inherited as ignored.
pub fn inherit(ignored: u64) {
    let mut state = STATE.lock();
    for signal in Signal::all().filter(|signal| signal.bit() & ignored & !UNBLOCKABLE != 0) {
        state.actions[signal.index()] = SigAction::IGNORE;
    }
}

pub fn add_thread(thread: &'static Thread) {
    let (pending, translator_pending) = (PendingSignals::new(), PendingSignals::new());
    let member =
        Member { thread, pending, translator_pending, waiting_for: 0, takes_signals: true };
    if STATE.lock().threads.insert(thread.tid(), member).is_some() {
        host::lied("two threads with one id");
    }
}

/// The thread has begun to exit, so other threads must take the process's signals.
pub fn retire_thread() {
    STATE.lock().me().takes_signals = false;
    set_mask(u64::MAX);
    threads::current().publish_mask();
    host::request(Op::SyncSignals, &[]);
    mailbox::empty();
}

pub fn remove_thread() {
    STATE.lock().threads.remove(&threads::current().tid());
}

/// Whether this is the id of the process or of a live thread.
pub fn is_own_id(id: i32) -> bool {
    id == threads::lifecycle::pid() || thread_with_id(id).is_some()
}

pub fn thread_with_id(tid: i32) -> Option<&'static Thread> {
    STATE.lock().threads.get(&tid).map(|member| member.thread)
}

/// Changes the program's mask for this thread.
fn set_mask(mask: u64) {
    let (thread, mask) = (threads::current(), mask & !UNBLOCKABLE);
    let mut state = STATE.lock();
    let newly_blocked = mask & !thread.mask.swap(mask, SeqCst);
    let held_by_host = thread.host_mask.load(SeqCst);
    if (state.me().pending.set() | state.shared.set() | held_by_host) & !mask != 0 {
        thread.attention.store(true, SeqCst);
    }
    let heir = state.taker_of(state.shared.set() & newly_blocked);
    drop(state);
    heir.inspect(|heir| heir.interrupt());
}
