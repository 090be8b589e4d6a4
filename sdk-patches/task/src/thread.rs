//! A thread belongs to no TCS: it parks at each OCALL and resumes on any.

use crate::debugger::Tracee;
use crate::signals::frame::{AlternateStack, Trap};
use crate::signals::translator::TranslatorSignals;
use crate::{CloneRequest, LeaseFaults, Process, Task, vfork};
use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use ratel_abi::ocall;
use ratel_mm::{ProgramAddress, ThreadMemory};
use ratel_platform::{HostThread, Mutex, OcallArea};
use ratel_sgx_arch::xfrm::TILE_CONFIG;
use ratel_syscalls::Call;
use ratel_x86::{as_bytes, context::Context, tiles::Tiles};
use serde::{Deserialize, Serialize};

/// What the primary handler found.
#[derive(Clone, Copy)]
pub enum Interrupt {
    Asynchronous,
    /// The CPU recorded this fault in the SSA.
    Recorded(Trap),
    /// Only the host says that there was a fault.
    Alleged,
}

/// What only the thread itself touches.
pub struct ThreadState {
    /// The registers of the program or the translator, while the thread is in the runtime.
    pub context: Context,
    pub interrupt: Interrupt,
    pub(crate) signal_stack: AlternateStack,
    pub(crate) translator: TranslatorSignals,
    /// What the translator takes FS's base to be. The real one is the runtime's.
    pub fs_base: u64,
    pub clear_tid_address: ProgramAddress,
    /// The program's call that the translator announced, until it has a result.
    pub announced: Option<Call>,
    /// The program's pc at that call.
    pub announced_at: u64,
    /// The last call that could wait, and whether it is to start over with no handler in between.
    pub last_call: Option<Call>,
    pub is_rewound: bool,
    /// Whether the call last announced is such a one.
    pub is_repeat: bool,
    /// The answer to [`ratel_abi::gate::CHANGES_THREADS`].
    pub changes_threads: bool,
    /// What the announced call asks for, if it makes a thread or a process. It is read only once.
    pub clone_request: CloneRequest,
    /// Where the translator goes on, while `context` has the program's pc.
    pub gate_return: u64,
    /// A monitor has stopped a `vfork` child, which dies as soon as the translator lets go of it.
    pub is_stopped: bool,
    /// How, from where and to where the runtime last moved the program.
    pub last_transfer: Option<(&'static str, u64, u64)>,
    /// A profiler's tick is waiting for the program's registers.
    pub wants_sample: bool,
    pub lease_faults: LeaseFaults,
    pub(crate) tracee: Tracee,
    /// The parent, while the thread runs a `vfork` child.
    pub(crate) suspended: Option<Box<vfork::Suspended>>,
}

impl ThreadState {
    pub fn new(context: Context) -> Self {
        Self {
            context,
            interrupt: Interrupt::Asynchronous,
            signal_stack: AlternateStack::default(),
            translator: TranslatorSignals::default(),
            fs_base: 0,
            clear_tid_address: ProgramAddress(0),
            announced: None,
            announced_at: 0,
            last_call: None,
            is_rewound: false,
            is_repeat: false,
            changes_threads: false,
            clone_request: CloneRequest::default(),
            gate_return: 0,
            is_stopped: false,
            last_transfer: None,
            wants_sample: false,
            lease_faults: LeaseFaults::default(),
            tracee: Tracee::default(),
            suspended: None,
        }
    }

    /// The runtime has just changed the program's pc, which was `from`.
    pub(crate) fn note_transfer(&mut self, how: &'static str, from: u64) {
        self.last_transfer = Some((how, from, self.context.registers.rip));
    }

    /// Tells the observers of the announced call's result, once.
    #[inline]
    pub fn finish_call(&mut self, task: Task, result: Option<i64>) {
        if let Some(call) = self.announced.take() {
            task.observe(|observer| observer.on_result(task, &call, result));
        }
    }
}

/// What other threads and the primary handler may touch too.
#[derive(Default)]
pub struct Thread {
    pub host: HostThread,
    pub memory: ThreadMemory,
    pub index: usize,
    pub(crate) tid: AtomicI32,
    pub gs_base: AtomicU64,
    pub must_yield: AtomicBool,
    /// The signals that the translator blocks.
    pub(crate) translator_mask: AtomicU64,
    /// See [`Self::save_mask`].
    saved_mask: AtomicU64,
    /// How many signals it has ever taken from its mailbox.
    pub(crate) mail_taken: AtomicU64,
    pub robust_list: AtomicU64,
    /// See [`ratel_vfs::CallingTask::table_number`].
    pub table_number: AtomicU32,
    pub(crate) wait_state: AtomicU8,
    /// See [`crate::stop_the_world`].
    pub(crate) at_safepoint: AtomicBool,
    pub(crate) must_end: AtomicBool,
    /// For a debugger or a core.
    pub(crate) must_stop: AtomicBool,
    pub(crate) vfork: vfork::VforkState,
    /// See [`crate::code_changes`].
    pub(crate) changed_memory: Mutex<Vec<Range<u64>>>,
    pub(crate) given_stale_code: AtomicU64,
    pub profiled: Profiled,
}

/// What a profiler keeps for a thread. The times are ticks of the time-stamp counter.
#[derive(Default)]
pub struct Profiled {
    /// When its current call or fault began.
    pub began: AtomicU64,
    /// When it last changed code, or 0.
    pub changed_code: AtomicU64,
    /// The cause of a fault whose place in the program is still to be found, or 0.
    pub unplaced: AtomicU64,
}

/// No mask holds SIGKILL, so its bit says that one is saved.
const IS_SAVED: u64 = 1 << (linux_raw_sys::general::SIGKILL - 1);

impl Thread {
    pub fn new(index: usize) -> Self {
        Self { index, host: HostThread::new(index), ..Self::default() }
    }

    pub fn tid(&self) -> i32 {
        self.tid.load(Relaxed)
    }

    /// The signals that the program blocks.
    pub fn mask(&self) -> u64 {
        self.host.mask()
    }

    /// Notes the mask to go back to when a call such as `sigsuspend` ends.
    pub(crate) fn save_mask(&self) {
        self.saved_mask.store(self.mask() | IS_SAVED, Relaxed);
    }

    #[inline]
    pub(crate) fn take_saved_mask(&self) -> Option<u64> {
        let saved = Some(self.saved_mask.load(Relaxed)).filter(|saved| *saved != 0)?;
        self.saved_mask.store(0, Relaxed);
        Some(saved & !IS_SAVED)
    }

    #[inline]
    pub(crate) fn vfork_child(&self) -> Option<&Process> {
        (self.host.vfork_child.load(Relaxed) != 0).then(|| self.vfork.child())
    }

    /// Makes a new or reused thread's record that of the host thread with this id and area.
    /// The host has put `mask` in the area, which a confined caller could not reach.
    pub fn bind(&self, tid: i32, area: OcallArea, mask: u64) {
        self.host.set_area(area);
        self.tid.store(tid, Relaxed);
        self.host.mask.store(mask, SeqCst);
        self.host.host_mask.store(mask, Relaxed);
        for word in [&self.translator_mask, &self.saved_mask, &self.mail_taken, &self.robust_list] {
            word.store(0, Relaxed);
        }
        self.at_safepoint.store(false, SeqCst);
        self.must_end.store(false, SeqCst);
        self.must_stop.store(false, SeqCst);
        self.host.is_service.store(false, SeqCst);
    }

    /// See [`crate::service`].
    pub fn is_service(&self) -> bool {
        self.host.is_service.load(SeqCst)
    }

    pub(crate) fn is_current(&self, task: Task) -> bool {
        self.index == task.thread.index
    }

    /// Makes the thread look at its signals soon, whether it computes or waits.
    pub(crate) fn interrupt(&self, task: Task) {
        self.host.note_work();
        if !self.is_current(task) {
            task.host.call_unchecked(ocall::Interrupt { thread: self.index });
        }
    }
}

/// What a forked child gets of the thread that made it.
#[derive(Serialize, Deserialize)]
pub struct ThreadSnapshot {
    /// As the gate is to return it.
    context: Context,
    fs_base: u64,
    gs_base: u64,
    #[serde(with = "as_bytes")]
    signal_stack: AlternateStack,
    translator: TranslatorSignals,
    translator_mask: u64,
    /// As on Linux, the tiles themselves are left behind.
    tile_config: Option<Vec<u8>>,
}

impl ThreadSnapshot {
    pub fn of(task: Task, local: &ThreadState) -> Self {
        let mut context = local.context.clone();
        context.registers.rip = local.gate_return;
        Self {
            context,
            fs_base: local.fs_base,
            gs_base: task.thread.gs_base.load(Relaxed),
            signal_stack: local.signal_stack,
            translator: local.translator.for_child(),
            translator_mask: task.thread.translator_mask.load(Relaxed),
            tile_config: task.kernel.cpu.tiles().map(|tiles| tiles.config.into()),
        }
    }

    pub fn restore(self, task: Task, local: &mut ThreadState) {
        let Self {
            context,
            fs_base,
            gs_base,
            signal_stack,
            translator,
            translator_mask,
            tile_config,
        } = self;
        *local = ThreadState { fs_base, signal_stack, translator, ..ThreadState::new(context) };
        task.thread.translator_mask.store(translator_mask, Relaxed);
        task.set_gs_base(gs_base);
        if let Some(config) = tile_config {
            let mut tiles = Tiles::new(TILE_CONFIG);
            tiles.config.copy_from_slice(&config);
            task.kernel.cpu.set_tiles(Some(&tiles));
        }
    }
}

impl Task {
    pub fn set_gs_base(self, base: u64) {
        self.thread.gs_base.store(base, Relaxed);
        self.kernel.cpu.set_gs_base(base);
    }
}
