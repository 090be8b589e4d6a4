//! Signals, in two layers that never mix.
//!
//! The *program's* signals are the runtime's business alone, as they are the kernel's on Linux:
//! actions, masks, queues, frames and restarts. The *translator's* are the few that it needs for
//! itself: faults, its own suspend signal and profiling timer, and the stop request by which the
//! runtime asks it to stop the program at an instruction boundary. Neither the host nor the program
//! can send those.

pub mod admission;
pub mod calls;
mod deliver;
pub mod exception;
pub mod frame;
mod mailbox;
pub mod outward;
pub mod send;
pub mod translator;
mod types;

pub(crate) use deliver::SYSCALL_LENGTH;
pub use deliver::{Boundary, ends_wait, handle_pending, lets_call_go_on, return_to_program};
pub(crate) use mailbox::empty as empty_mailbox;
pub use send::{kill_for_host, kill_process};
pub use types::*;

use crate::{Task, Thread};
use alloc::collections::BTreeMap;
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::{SA_NOCLDSTOP, SA_NOCLDWAIT};
use ratel_abi::ocall::{self, disposition};
use ratel_platform::Guard;
use ratel_x86::as_bytes;
use serde::{Deserialize, Serialize};

struct Member {
    thread: &'static Thread,
    pending: PendingSignals,
    translator_pending: PendingSignals,
    /// The signals that it is in `sigtimedwait` for.
    waiting_for: u64,
    /// False once it has begun to exit.
    takes_signals: bool,
}

pub(crate) struct State {
    actions: [SigAction; 64],
    /// Pending for the process as a whole.
    shared: PendingSignals,
    threads: BTreeMap<i32, Member>,
    /// The signals that some `signalfd` reads. The host's kernel must hold those.
    read_by_descriptor: u64,
    /// The kernel may have reaped a child by itself.
    has_ignored_children: bool,
}

/// What a child gets of a process's [`State`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Inherited {
    #[serde(with = "as_bytes")]
    actions: [SigAction; 64],
    read_by_descriptor: u64,
}

impl Inherited {
    /// The host starts out relaying the fatal signals that were not inherited as ignored.
    pub fn ignoring(ignored: u64) -> Self {
        let mut actions = [SigAction::DEFAULT; 64];
        for signal in Signal::all().filter(|signal| signal.bit() & ignored & !UNBLOCKABLE != 0) {
            actions[signal.index()] = SigAction::IGNORE;
        }
        Self { actions, read_by_descriptor: 0 }
    }
}

/// Each is a set of signals, as `/proc` shows them.
#[derive(Clone, Copy, Default)]
pub struct SignalSets {
    pub pending: u64,
    pub shared_pending: u64,
    pub blocked: u64,
    pub ignored: u64,
    pub caught: u64,
}

fn state(task: Task) -> Guard<'static, State> {
    task.process().signals.lock(task.host)
}

impl Default for State {
    fn default() -> Self {
        let (shared, threads) = Default::default();
        Self {
            actions: [SigAction::DEFAULT; 64],
            shared,
            threads,
            read_by_descriptor: 0,
            has_ignored_children: false,
        }
    }
}

impl State {
    /// With the caller as its only thread.
    pub fn new(task: Task, Inherited { actions, read_by_descriptor }: Inherited) -> Self {
        let has_ignored_children = ignores_children(&actions[Signal::CHLD.index()]);
        let mut state =
            Self { actions, read_by_descriptor, has_ignored_children, ..Self::default() };
        state.add(task, task.thread);
        state
    }

    pub fn inherited(&self) -> Inherited {
        let Self { actions, shared: _, threads: _, read_by_descriptor, has_ignored_children: _ } =
            *self;
        Inherited { actions, read_by_descriptor }
    }

    fn add(&mut self, task: Task, thread: &'static Thread) {
        let (pending, translator_pending) = (PendingSignals::new(), PendingSignals::new());
        let member =
            Member { thread, pending, translator_pending, waiting_for: 0, takes_signals: true };
        if self.threads.insert(thread.tid(), member).is_some() {
            task.host.lied("two threads with one id");
        }
    }

    fn me(&mut self, task: Task) -> &mut Member {
        self.threads.get_mut(&task.thread.tid()).expect("a running thread is a member")
    }

    /// A thread that would take one of `signals` now: the caller if it can.
    fn taker_of(&self, task: Task, signals: u64) -> Option<&'static Thread> {
        let takers = self.threads.values().filter(|member| {
            member.takes_signals && signals & (!member.thread.mask() | member.waiting_for) != 0
        });
        takers.map(|member| member.thread).min_by_key(|thread| !thread.is_current(task))
    }

    fn set_action(&mut self, task: Task, signal: Signal, action: SigAction) {
        if action.without_handler(signal) == Some(DefaultAction::Ignore) {
            self.shared.discard(signal);
            self.threads.values_mut().for_each(|member| member.pending.discard(signal));
        }
        self.install(task, signal, action);
    }

    fn install(&mut self, task: Task, signal: Signal, action: SigAction) {
        self.has_ignored_children |= signal == Signal::CHLD && ignores_children(&action);
        let old = core::mem::replace(&mut self.actions[signal.index()], action);
        if host_disposition(signal, &old) != host_disposition(signal, &action) {
            let (disposition, flags) = host_disposition(signal, &action);
            task.host.call_unchecked(ocall::SetDisposition {
                signal: signal.number() as i32,
                disposition,
                flags,
            });
        }
    }
}

fn ignores_children(action: &SigAction) -> bool {
    action.handler == SigAction::IGNORE.handler || action.has(SA_NOCLDWAIT)
}

pub(crate) fn has_ignored_children(task: Task) -> bool {
    state(task).has_ignored_children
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

/// For `execve`: handlers go, and ignored signals stay ignored.
pub fn forget_handlers(task: Task) {
    let mut state = state(task);
    for signal in Signal::all() {
        let is_ignored = state.actions[signal.index()].handler == SigAction::IGNORE.handler;
        state.install(
            task,
            signal,
            if is_ignored { SigAction::IGNORE } else { SigAction::DEFAULT },
        );
    }
}

pub fn add_thread(task: Task, thread: &'static Thread) {
    state(task).add(task, thread);
}

/// For `execve`, after which the thread has the process's id.
pub fn rename_thread(task: Task, tid: i32) {
    let (thread, mut state) = (task.thread, state(task));
    let member = state.threads.remove(&thread.tid.swap(tid, SeqCst));
    state.threads.extend(member.map(|member| (tid, member)));
}

/// Whether this thread may be chosen for the process's signals.
pub fn take_signals(task: Task, takes: bool) {
    state(task).me(task).takes_signals = takes;
}

/// The thread has begun to exit, so other threads must take the process's signals.
pub fn retire_thread(task: Task) {
    take_signals(task, false);
    set_mask(task, u64::MAX);
    task.host.publish_mask();
    task.host.call_unchecked(ocall::SyncSignals {});
    mailbox::empty(task);
}

/// For a process that moves to another enclave. The host's kernel holds any later signals.
pub fn withdraw_pending(task: Task) -> PendingSignals {
    retire_thread(task);
    let mut state = state(task);
    let mut pending = core::mem::take(&mut state.shared);
    while let Some(info) = state.me(task).pending.take(u64::MAX) {
        pending.push(info);
    }
    pending
}

pub fn make_pending(task: Task, pending: PendingSignals) {
    state(task).shared = pending;
}

pub(crate) fn put_back(task: Task, info: SigInfo) {
    state(task).me(task).pending.put_back(info);
    task.thread.host.note_work();
}

pub fn remove_thread(task: Task) {
    state(task).threads.remove(&task.thread.tid());
}

/// Whether this is the id of the process or of a live thread.
pub fn is_own_id(task: Task, id: i32) -> bool {
    id == task.pid() || thread_with_id(task, id).is_some()
}

pub fn thread_with_id(task: Task, tid: i32) -> Option<&'static Thread> {
    state(task).threads.get(&tid).map(|member| member.thread)
}

/// A bit for each [`Thread::table_number`].
pub fn tables_in_use(task: Task) -> u64 {
    let state = state(task);
    state.threads.values().fold(0, |all, it| all | 1 << it.thread.table_number.load(SeqCst))
}

/// As on Linux, the first thread counts even after it has ended.
pub fn thread_count(task: Task) -> usize {
    let state = state(task);
    let first_is_gone = !state.threads.contains_key(&task.pid()) && !task.host.is_vfork_child();
    state.threads.len() + usize::from(first_is_gone)
}

/// Without the signals that the host's kernel holds.
pub fn sets_of(task: Task, tid: i32) -> SignalSets {
    let tid = if tid == task.tid() { task.thread.tid() } else { tid };
    let state = state(task);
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
pub fn set_mask(task: Task, mask: u64) {
    let (thread, mask) = (task.thread, mask & !UNBLOCKABLE);
    let mut state = state(task);
    let newly_blocked = mask & !thread.host.mask.swap(mask, SeqCst);
    let held_by_host = thread.host.host_mask.load(SeqCst);
    if (state.me(task).pending.set() | state.shared.set() | held_by_host) & !mask != 0 {
        thread.host.note_work();
    }
    let heir = state.taker_of(task, state.shared.set() & newly_blocked);
    drop(state);
    heir.inspect(|heir| heir.interrupt(task));
}
