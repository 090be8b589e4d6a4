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
pub use mailbox::empty as empty_mailbox;
pub use send::kill_process;

use crate::arch::lock::Guard;
use crate::threads::{self, Local, Thread};
use crate::{host, process};
use alloc::collections::BTreeMap;
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::{SA_NOCLDSTOP, SA_NOCLDWAIT};
use ratel_abi::ocall::{Op, disposition};
use ratel_core::plain;
use ratel_core::proc_text::SignalSets;
use ratel_core::signal::{DefaultAction, PendingSignals, SigAction, Signal, UNBLOCKABLE};
use ratel_core::signal_frame::AlternateStack;
use serde::{Deserialize, Serialize};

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

/// What a child gets of [`LocalSignals`].
#[derive(Serialize, Deserialize)]
pub struct LocalHeritage {
    #[serde(with = "plain")]
    stack: AlternateStack,
    translator: translator::Heritage,
}

impl LocalHeritage {
    pub fn of(Local { signals, .. }: &Local) -> Self {
        Self { stack: signals.stack, translator: translator::Heritage::of(&signals.translator) }
    }

    /// In a forked child.
    pub fn take_over(self, local: &mut Local) {
        let translator = self.translator.take_over();
        local.signals = LocalSignals { stack: self.stack, saved_mask: None, translator };
    }

    /// In a parent that has its thread back.
    pub fn restore(self, local: &mut Local) {
        (local.signals.stack, local.signals.saved_mask) = (self.stack, None);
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

pub struct State {
    actions: [SigAction; 64],
    translator_actions: [SigAction; 64],
    /// Pending for the process as a whole.
    shared: PendingSignals,
    threads: BTreeMap<i32, Member>,
    /// The signals that some `signalfd` reads. The host's kernel must hold those.
    read_by_descriptor: u64,
}

/// What a child gets of a process's [`State`].
#[derive(Serialize, Deserialize)]
pub struct Heritage {
    #[serde(with = "plain")]
    actions: [SigAction; 64],
    read_by_descriptor: u64,
}

fn state() -> Guard<'static, State> {
    process::current().signals.lock()
}

impl State {
    pub const fn new() -> Self {
        Self {
            actions: [SigAction::DEFAULT; 64],
            translator_actions: [SigAction::DEFAULT; 64],
            shared: PendingSignals::new(),
            threads: BTreeMap::new(),
            read_by_descriptor: 0,
        }
    }

    pub fn heritage(&self) -> Heritage {
        Heritage { actions: self.actions, read_by_descriptor: self.read_by_descriptor }
    }

    /// With the caller as its only thread.
    pub fn inherited(Heritage { actions, read_by_descriptor }: Heritage) -> Self {
        let mut state = Self { actions, read_by_descriptor, ..Self::new() };
        state.add(threads::current());
        state
    }

    fn add(&mut self, thread: &'static Thread) {
        let (pending, translator_pending) = (PendingSignals::new(), PendingSignals::new());
        let member =
            Member { thread, pending, translator_pending, waiting_for: 0, takes_signals: true };
        if self.threads.insert(thread.tid(), member).is_some() {
            host::lied("two threads with one id");
        }
    }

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
        if action.without_handler(signal) == Some(DefaultAction::Ignore) {
            self.shared.discard(signal);
            self.threads.values_mut().for_each(|member| member.pending.discard(signal));
        }
        self.install(signal, action);
    }

    fn install(&mut self, signal: Signal, action: SigAction) {
        let old = core::mem::replace(&mut self.actions[signal.index()], action);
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
    let mut state = state();
    for signal in Signal::all().filter(|signal| signal.bit() & ignored & !UNBLOCKABLE != 0) {
        state.actions[signal.index()] = SigAction::IGNORE;
    }
}

/// For `execve`: handlers go, and ignored signals stay ignored.
pub fn forget_handlers() {
    let mut state = state();
    for signal in Signal::all() {
        let is_ignored = state.actions[signal.index()].handler == SigAction::IGNORE.handler;
        state.install(signal, if is_ignored { SigAction::IGNORE } else { SigAction::DEFAULT });
    }
}

pub fn add_thread(thread: &'static Thread) {
    state().add(thread);
}

/// For `execve`, after which the thread has the process's id.
pub fn rename_thread(tid: i32) {
    let (thread, mut state) = (threads::current(), state());
    let member = state.threads.remove(&thread.tid.swap(tid, SeqCst));
    state.threads.extend(member.map(|member| (tid, member)));
}

/// Whether this thread may be chosen for the process's signals.
pub fn take_signals(takes: bool) {
    state().me().takes_signals = takes;
}

/// The thread has begun to exit, so other threads must take the process's signals.
pub fn retire_thread() {
    take_signals(false);
    set_mask(u64::MAX);
    threads::current().publish_mask();
    host::request(Op::SyncSignals, &[]);
    mailbox::empty();
}

/// For a process that moves to another enclave. The host's kernel holds any later signals.
pub fn withdraw_pending() -> PendingSignals {
    retire_thread();
    let mut state = state();
    let mut pending = core::mem::take(&mut state.shared);
    while let Some(info) = state.me().pending.take(u64::MAX) {
        pending.push(info);
    }
    pending
}

pub fn make_pending(pending: PendingSignals) {
    state().shared = pending;
}

pub fn remove_thread() {
    state().threads.remove(&threads::current().tid());
}

/// Whether this is the id of the process or of a live thread.
pub fn is_own_id(id: i32) -> bool {
    id == process::pid() || thread_with_id(id).is_some()
}

pub fn thread_with_id(tid: i32) -> Option<&'static Thread> {
    state().threads.get(&tid).map(|member| member.thread)
}

/// As on Linux, the first thread counts even after it has ended.
pub fn thread_count() -> usize {
    let state = state();
    let first_is_gone = !state.threads.contains_key(&process::pid()) && !process::vfork::is_child();
    state.threads.len() + usize::from(first_is_gone)
}

/// Without the signals that the host's kernel holds.
pub fn sets_of(tid: i32) -> SignalSets {
    let tid = if tid == process::tid() { threads::current().tid() } else { tid };
    let state = state();
    let mut sets = SignalSets { shared_pending: state.shared.set(), ..SignalSets::default() };
    if let Some(member) = state.threads.get(&tid) {
        (sets.pending, sets.blocked) = (member.pending.set(), member.thread.mask());
    }
    for signal in Signal::all() {
        match state.actions[signal.index()].handler {
            handler if handler == SigAction::DEFAULT.handler => {}
            handler if handler == SigAction::IGNORE.handler => sets.ignored |= signal.bit(),
            _ => sets.caught |= signal.bit(),
        }
    }
    sets
}

/// Changes the program's mask for this thread.
pub fn set_mask(mask: u64) {
    let (thread, mask) = (threads::current(), mask & !UNBLOCKABLE);
    let mut state = state();
    let newly_blocked = mask & !thread.mask.swap(mask, SeqCst);
    let held_by_host = thread.host_mask.load(SeqCst);
    if (state.me().pending.set() | state.shared.set() | held_by_host) & !mask != 0 {
        thread.attention.store(true, SeqCst);
    }
    let heir = state.taker_of(state.shared.set() & newly_blocked);
    drop(state);
    heir.inspect(|heir| heir.interrupt());
}
