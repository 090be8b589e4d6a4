//! A process. An enclave holds one, and for a moment also each `vfork` child of it.
//!
//! The structure that a field is in says what becomes of it, so a new field needs no other code:
//!
//! | In | A child gets | `execve` |
//! |---|---|---|
//! | [`Kept`] | a copy | keeps it |
//! | [`Image`] | a copy | resets it |
//! | [`Fresh`] | the default | keeps it |
//! | [`Transient`] | the default | resets it |

use crate::by_thread::ByThread;
use crate::signals::{self, SigAction};
use crate::{
    Program, Task, Thread, clocks, code_changes, exit_events, futex, limits, remote_memory,
};
use alloc::collections::{BTreeMap, VecDeque};
use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64, AtomicUsize};
use linux_raw_sys::general::__NR_getuid;
use ratel_abi::debugger::Points;
use ratel_abi::ocall::LARGEST_ID;
use ratel_mm::TranslatorAddress;
use ratel_platform::{Host, Loader, Mutex, Save, Saver, saved_fields, syscall};

use ratel_vfs::{CallingTask, Files, FilesSnapshot};
use serde::{Deserialize, Serialize};

/// A `vfork` child uses its parent's `image` and `transient`. The locks are taken in the order of
/// the fields, after the memory's.
#[derive(Default)]
pub struct Process {
    pid: AtomicI32,
    pub kept: Mutex<Kept>,
    /// Whether `kept` has any filter, for calls that would not lock that.
    pub(crate) uses_seccomp: AtomicBool,
    /// A child gets the actions, and `execve` resets those that have a handler.
    pub(crate) signals: Mutex<signals::State>,
    /// A child shares the open files, and `execve` closes the marked descriptors.
    pub files: Files,
    pub image: Mutex<Image>,
    pub fresh: Fresh,
    pub transient: Transient,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Kept {
    pub(crate) limits: limits::Limits,
    /// The signals that the process has given the kernel cause to send.
    pub(crate) expected_signals: u64,
    /// Those of PR_SET_PDEATHSIG, which seem to come from the parent.
    pub(crate) death_signals: u64,
    /// Those that it has chosen for the end of a child.
    pub(crate) exit_signals: u64,
    /// The size of each set of semaphores, as the program gave it to `semget`.
    pub semaphore_sets: BTreeMap<i32, u64>,
    /// A random id, or 0 for the one in which the run began.
    pub uts_namespace: u64,
    /// The mode of `set_mempolicy`.
    pub memory_policy: u16,
    pub(crate) seccomp: ByThread<crate::seccomp::Seccomp>,
    /// Empty unless the host must not know them.
    pub(crate) names: ByThread<Vec<u8>>,
    /// The run's debugger has let go of the process.
    pub(crate) is_detached: bool,
}

#[derive(Default)]
pub struct Image {
    pub(crate) program: Option<Arc<Program>>,
    pub(crate) translator_actions: BTreeMap<u32, SigAction>,
    /// See [`signals::translator`].
    pub(crate) signal_trampoline: TranslatorAddress,
    pub(crate) has_asked_for_tiles: bool,
    /// The translations have checks for these.
    pub(crate) points: Points,
}

impl Save for Image {
    fn save(&self, to: &mut Saver) {
        let Self { program, translator_actions, signal_trampoline, has_asked_for_tiles, points } =
            self;
        to.each(program, Saver::shared);
        to.put(translator_actions);
        to.put(signal_trampoline);
        to.put(has_asked_for_tiles);
        to.put(points);
    }

    fn load(from: &mut Loader) -> Self {
        let program = from.each(Loader::shared).pop();
        Self {
            program,
            translator_actions: from.get(),
            signal_trampoline: from.get(),
            has_asked_for_tiles: from.get(),
            points: from.get(),
        }
    }
}

#[derive(Default)]
pub struct Fresh {
    /// Whether the user started this process.
    pub is_first: AtomicBool,
    /// Its SIGKILL stands for SIGSYS: a seccomp filter has stopped it, or a policy this `vfork` child.
    pub is_stopped: AtomicBool,
    /// A `vfork` child's id with the coordinator, or 0.
    pub(crate) member: AtomicU64,
    /// The signals that have last come on the host's word alone.
    pub(crate) hosts_signals: AtomicU64,
    pub(crate) service: Mutex<Option<&'static Thread>>,
    /// The real user id plus 1, or 0 until the host has been asked.
    real_uid: AtomicU64,
    /// How many threads there are besides one.
    pub(crate) other_threads: AtomicUsize,
    /// See [`crate::stop_the_world`].
    pub(crate) phase: AtomicU8,
    pub(crate) stale_code: code_changes::StaleCode,
    pub(crate) dump: crate::core_dump::State,
}

#[derive(Default)]
pub struct Transient {
    /// Locked before the memory, as are the next two.
    pub(crate) futexes: Mutex<futex::Queues>,
    pub(crate) clocks: Mutex<clocks::Followers>,
    /// By id.
    pub aio_contexts: Mutex<BTreeMap<u64, AioContext>>,
    pub(crate) ending: Mutex<exit_events::Ending>,
    pub(crate) has_begun_exit: AtomicBool,
    pub(crate) remote_memory: remote_memory::State,
}

/// What `io_setup` makes.
pub struct AioContext {
    pub asked: u32,
    /// Requests that another thread is carrying out.
    pub running: usize,
    /// Each is a `struct io_event`.
    pub events: VecDeque<[u64; 4]>,
}

/// What any child gets of a process. A forked one gets its [`Image`] too.
pub struct ProcessSnapshot {
    kept: Kept,
    signals: signals::Inherited,
    pub(crate) files: FilesSnapshot,
}

saved_fields!(ProcessSnapshot { kept, signals, files });

impl ProcessSnapshot {
    /// For the first process.
    pub fn first(files: FilesSnapshot, ignored_signals: u64) -> Self {
        Self {
            kept: Kept::default(),
            signals: signals::Inherited::ignoring(ignored_signals),
            files,
        }
    }
}

/// Checks the host's name for a thread or process.
pub fn checked_id(host: &Host, id: u64) -> i32 {
    if !(1..=LARGEST_ID).contains(&id) {
        host.lied("a process or thread id out of range");
    }
    id as i32
}

impl Process {
    pub fn pid(&self) -> i32 {
        self.pid.load(Relaxed)
    }

    /// Runs `action` on the open descriptors while neither the snapshot nor the host's side of it
    /// can change.
    pub fn snapshot<T>(
        &self,
        task @ Task { host, .. }: Task,
        action: impl FnOnce(&[i32]) -> T,
    ) -> (ProcessSnapshot, T) {
        let Self {
            pid: _,
            kept,
            uses_seccomp: _,
            signals,
            files,
            image: _,
            fresh: _,
            transient: _,
        } = self;
        let mut kept = kept.lock(host).clone();
        kept.seccomp.keep_callers(host);
        kept.names.keep_callers(host);
        let signals = signals.lock(host);
        let (files, outcome) = files.snapshot(host, task.kernel.table_number(), |table| {
            action(&Vec::from_iter(table.numbers()))
        });
        (ProcessSnapshot { kept, signals: signals.inherited(), files }, outcome)
    }

    /// Makes this a new process, whose only thread is the caller. A thread uses one value for all
    /// of its `vfork` children.
    pub fn begin(&self, task: Task, id: i32, mut snapshot: ProcessSnapshot) {
        let Self { pid, kept, uses_seccomp, signals, files, image: _, fresh, transient: _ } = self;
        uses_seccomp.store(snapshot.kept.seccomp.give_to(task.thread), Relaxed);
        snapshot.kept.names.give_to(task.thread);
        pid.store(id, Relaxed);
        *kept.lock(task.host) = snapshot.kept;
        *signals.lock(task.host) = signals::State::new(task, snapshot.signals);
        files.restore(task.host, snapshot.files);
        let Fresh { is_stopped, real_uid, hosts_signals, .. } = fresh;
        hosts_signals.store(0, Relaxed);
        is_stopped.store(false, Relaxed);
        real_uid.store(0, Relaxed);
    }

    /// For `execve`, once the other threads have ended.
    pub fn reset_image(&self, host: &Host) {
        let Self {
            pid: _,
            kept: _,
            uses_seccomp: _,
            signals: _,
            files: _,
            image,
            fresh: _,
            transient,
        } = self;
        let _old = core::mem::take(&mut *image.lock(host));
        let Transient { futexes, clocks, aio_contexts, ending, has_begun_exit, remote_memory } =
            transient;
        remote_memory.reset(host);
        *futexes.lock(host) = Default::default();
        *clocks.lock(host) = Default::default();
        *aio_contexts.lock(host) = Default::default();
        *ending.lock(host) = Default::default();
        has_begun_exit.store(false, Relaxed);
    }
}

impl Task {
    pub fn real_uid(self) -> u32 {
        let known = &self.process().fresh.real_uid;
        if known.load(Relaxed) == 0 {
            known.store(syscall!(self.host, __NR_getuid).unwrap_or(0) + 1, Relaxed);
        }
        known.load(Relaxed).saturating_sub(1) as u32
    }

    pub fn forget_real_uid(self) {
        self.process().fresh.real_uid.store(0, Relaxed);
    }
}
