//! Every way into and out of the runtime: EENTER, EEXIT, the gate, and the return to the guest.
//!
//! An AEX can strike at any instruction here. The primary handler then changes nothing but the
//! thread's `work_pending` flag, which the way back to the guest looks at last of all.

use super::notification::{Prefetch, Resumption};
use super::ssa::SsaFrame;
use super::thread::{THREADS, ThreadControl, state};
use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use ratel_abi::config::{Config, defence, tcs_slot};
use ratel_abi::ocall::{MAX_THREADS, entry, exit};
use ratel_abi::stub;
use ratel_sgx_arch::{EXITINFO_VALID, GprSgx, PAGE_SIZE, aex_notify, leaf, xfrm};
use ratel_task::{Thread, ThreadState};
use ratel_x86::context::{Context, DEFAULT_FCW, DEFAULT_MXCSR, XSAVE_MASK};
use ratel_x86::tiles;

/// Offsets in the page that FS points to, which belongs to the TCS.
pub(super) mod local {
    pub const GATE: u64 = 0;
    pub const THREAD: u64 = 8;
    pub const HOST_RIP: u64 = 16;
    pub const HOST_RSP: u64 = 24;
    pub const HOST_RBP: u64 = 32;
    pub const GUEST_RIP: u64 = 40;
    /// While the primary handler runs, where it has saved the host's RIP, RBP and RSP. Otherwise 0.
    pub const HANDLER_FRAME: u64 = 48;
    pub const SHORT_GATE: u64 = ratel_abi::gate::short::OFFSET;
    /// A bit for each hint that has come during a notification.
    pub const DEFERRED_HINTS: u64 = 0x3f8;
    pub const RESUMPTION: u64 = 0x400;
}

/// With every status flag already set, no operation's timing depends on whether it sets one.
const ENTRY_MXCSR: u32 = DEFAULT_MXCSR | 0x3f;
/// Where XSAVE puts XMM0.
const XMM_OFFSET: usize = 160;
const BOOT_STACK_SIZE: usize = 32 << 10;
const STUB_STACK_SIZE: usize = 32 << 10;
const CONTEXT: usize = offset_of!(ThreadControl, local) + offset_of!(ThreadState, context);
const GPRSGX: u64 = tcs_slot::SSA + offset_of!(SsaFrame, saved) as u64;

const _: () = assert!(local::RESUMPTION + size_of::<Resumption>() as u64 <= PAGE_SIZE);
const _: () = assert!(
    offset_of!(ThreadControl, prefetches) == offset_of!(ThreadControl, is_partly_saved) + 1
);

static STARTED: AtomicBool = AtomicBool::new(false);
static STOPPED: AtomicBool = AtomicBool::new(false);

global_asm!(
    include_str!("first_page.s"),
    include_str!("entry.s"),
    STATE_OFFSET = const stub::STATE_OFFSET,
    BUSY = const stub::state::BUSY,
    READY = const stub::state::READY,
    STUB_STACK_SIZE = const STUB_STACK_SIZE,
    TCS_SLOTS = const offset_of!(Config, tcs_slots),
    STATIC_POOL = const offset_of!(Config, static_pool),
    CHECKS = const offset_of!(Config, checks),
    CHECK_SIZE = const size_of::<stub::Check>(),
    STUB_ENTRIES = const offset_of!(Config, stub_entries),
    RUNTIME_DATA = const offset_of!(Config, runtime_data),
    INITIAL_DATA = const offset_of!(Config, initial_data),
    FIRST_URSP = const GPRSGX + offset_of!(GprSgx, ursp) as u64,
    PAGE_CHECK = const defence::PAGE_CHECK,
    ALTERED = const exit::ALTERED,
    WIPED = const exit::WIPED,
    GATE = const local::GATE,
    SHORT_GATE = const local::SHORT_GATE,
    THREAD = const local::THREAD,
    HOST_RIP = const local::HOST_RIP,
    HOST_RSP = const local::HOST_RSP,
    HOST_RBP = const local::HOST_RBP,
    GUEST_RIP = const local::GUEST_RIP,
    HANDLER_FRAME = const local::HANDLER_FRAME,
    DEFERRED_HINTS = const local::DEFERRED_HINTS,
    RESUMED_EXTENDED = const local::RESUMPTION as usize + offset_of!(Resumption, context.extended),
    RESUMED_REGISTERS = const local::RESUMPTION as usize + offset_of!(Resumption, context.registers),
    RESUMED_GS_BASE = const local::RESUMPTION as usize + offset_of!(Resumption, gs_base),
    RESUMED_PREFETCH = const local::RESUMPTION as usize + offset_of!(Resumption, prefetch),
    PREFETCH = const offset_of!(ThreadControl, prefetch),
    PREFETCHES = const offset_of!(ThreadControl, prefetches),
    CODE = const offset_of!(Prefetch, code),
    READ = const offset_of!(Prefetch, read),
    WRITE = const offset_of!(Prefetch, write),
    DELAY = const offset_of!(Prefetch, delay),
    FIRST_AEX_NOTIFY = const GPRSGX + offset_of!(GprSgx, aex_notify) as u64,
    SECOND_EXIT_INFO = const GPRSGX + (size_of::<SsaFrame>() + offset_of!(GprSgx, exit_info)) as u64,
    NOTIFY = const aex_notify::ENABLED,
    EXITINFO_VALID = const EXITINFO_VALID,
    HINT_FAULT = const entry::HINT_FAULT,
    RESUME = const super::primary::RESUME,
    EDECCSSA = const leaf::EDECCSSA,
    LOCAL = const offset_of!(ThreadControl, local),
    EXTENDED = const CONTEXT + offset_of!(Context, extended),
    VECTORS = const CONTEXT + offset_of!(Context, extended) + XMM_OFFSET,
    IS_PARTLY_SAVED = const offset_of!(ThreadControl, is_partly_saved),
    REGISTERS = const CONTEXT + offset_of!(Context, registers),
    STACK_TOP = const offset_of!(ThreadControl, stack_top),
    SAVED_RSP = const offset_of!(ThreadControl, saved_rsp),
    STATE = const offset_of!(ThreadControl, state),
    GS_BASE = const offset_of!(ThreadControl, thread) + offset_of!(Thread, gs_base),
    WORK_PENDING = const offset_of!(ThreadControl, thread) + offset_of!(Thread, host.work_pending),
    CLAIMED = const state::CLAIMED,
    PARKED = const state::PARKED,
    MAX_THREADS = const MAX_THREADS,
    HANDLER_STACK_TOP = const tcs_slot::HANDLER_STACK_TOP,
    BOOT_STACK_SIZE = const BOOT_STACK_SIZE,
    XSAVE_MASK = const XSAVE_MASK,
    AMX = const xfrm::AMX,
    SIZE_WITH_AMX = const tiles::DATA_OFFSET + tiles::DATA_SIZE,
    TILES = const offset_of!(ThreadControl, tiles),
    FIRST_SSA = const tcs_slot::SSA,
    FCW = const DEFAULT_FCW,
    ENTRY_MXCSR = const ENTRY_MXCSR,
    EXIT_MXCSR = const DEFAULT_MXCSR,
    START = const entry::START as i64,
    OCALL = const exit::OCALL,
    HANDLED = const exit::HANDLED,
    REFUSED = const exit::REFUSED,
    STOPPED = const exit::STOPPED,
    EEXIT = const leaf::EEXIT,
    TEST_HOOKS = const cfg!(feature = "test-hooks") as u8,
    DISABLED_DEFENCES = const offset_of!(Config, disabled_defences),
    ENTRY_HYGIENE = const defence::ENTRY_HYGIENE,
    EXIT_HYGIENE = const defence::EXIT_HYGIENE,
    HANDLER_STACK = const defence::HANDLER_STACK,
    threads = sym THREADS,
    started = sym STARTED,
    stopped = sym STOPPED,
    boot = sym crate::start::boot,
    primary = sym super::primary::handle,
    on_call = sym crate::gate::on_call,
    on_short_call = sym crate::gate::on_short_call,
    on_interrupt = sym crate::faults::on_interrupt,
    on_pending_work = sym crate::gate::on_pending_work,
);

unsafe extern "C" {
    safe fn ratel_park(state: u8);
    safe fn ratel_save_rest(context: &mut Context);
    safe fn ratel_exit_stopped() -> !;
    pub(super) fn ratel_wipe(heap_start: u64, heap_end: u64) -> !;
    static _start: u8;
    static ratel_thread_begins: u8;
    static ratel_interrupted: u8;
    static ratel_handle_pending: u8;
    static ratel_return: u8;
    static ratel_return_end: u8;
    static ratel_resuming: u8;
    static ratel_resuming_end: u8;
}

/// A gate saves only the XMM registers, so call this before the rest of the thread's extended state
/// is read or replaced.
pub fn save_whole_context(context: &mut Context) {
    ratel_save_rest(context);
}

/// Leaves for the host to serve the request in this thread's area. Returns when it enters the
/// thread again, on whatever TCS.
pub fn exit_for_ocall() {
    assert!(super::thread::current().is_some());
    ratel_park(state::PARKED);
}

/// As [`exit_for_ocall`], but the thread is over, and free for reuse.
pub fn exit_for_good() -> ! {
    assert!(super::thread::current().is_some());
    ratel_park(state::DEAD);
    unreachable!("a dead thread is started afresh, never resumed")
}

/// From now on every entry is refused, but for a notification: that stands for an ERESUME.
pub fn refuse_entries() {
    STOPPED.store(true, SeqCst);
}

pub(super) fn refuses_entries() -> bool {
    STOPPED.load(SeqCst)
}

/// Stops the enclave from where there is no thread to make an OCALL.
pub fn stop() -> ! {
    refuse_entries();
    ratel_exit_stopped()
}

pub fn entry_point() -> u64 {
    &raw const _start as u64
}

pub(super) fn first_return_address() -> u64 {
    &raw const ratel_thread_begins as u64
}

/// Where a thread goes once the primary handler has saved the guest's context.
pub(super) fn interrupted() -> u64 {
    &raw const ratel_interrupted as u64
}

/// The code between the last look at `work_pending` and the guest, and where to start it over.
pub(super) fn return_path() -> (Range<u64>, u64) {
    let path = &raw const ratel_return as u64..&raw const ratel_return_end as u64;
    (path, &raw const ratel_handle_pending as u64)
}

/// The code that loads a [`Resumption`], after it has given up the second SSA frame.
pub(super) fn resuming_code() -> Range<u64> {
    &raw const ratel_resuming as u64..&raw const ratel_resuming_end as u64
}

pub(super) fn take_deferred_hints() -> u64 {
    let mut hints = 0;
    // SAFETY: EENTER points FS at the TCS's own page, and only the entry code has this word too.
    unsafe {
        asm!("xchg {}, fs:[{}]", inout(reg) hints, const local::DEFERRED_HINTS, options(nostack))
    };
    hints
}
