//! Joins [`ratel_runs`] to DynamoRIO. The overlay's `runs.c` calls these functions, one at a time.

use super::sys;
use crate::gate;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use ratel_abi::isolation::{Plan, Step};
use ratel_runs::{Access, Cache, Miss, Options, Outcome, Registers, System, slot};

/// The overlay's `run_calls_t`.
#[repr(C)]
pub struct Calls {
    resolve: unsafe extern "C" fn(u32, u64, &mut Resolution),
    admit: unsafe extern "C" fn(u64, bool) -> bool,
    invalidate: unsafe extern "C" fn(u64, u64),
    clear: unsafe extern "C" fn(),
    recover: unsafe extern "C" fn(u64, &mut Registers, *const u8) -> u64,
    entry: u64,
}

/// Its `resolution_t`.
#[repr(C)]
struct Resolution {
    outcome: Outcome,
    pc: u64,
    /// The branch, if it is a direct one to an address that is not the program's.
    source: u64,
    is_hot: bool,
}

struct Process;

impl System for Process {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        // SAFETY: DynamoRIO writes only those bytes, and recovers from a fault.
        unsafe { sys::dr_safe_read(address, into.len(), into.as_mut_ptr(), None) }
    }

    fn values<T: Copy + Default>(&self, address: u64, count: usize) -> &'static mut [T] {
        // SAFETY: the overlay has reserved the memory for the cache, which takes each part once
        // and commits it before use. It then holds zeros, which are valid for each of its types.
        unsafe { core::slice::from_raw_parts_mut(address as *mut T, count) }
    }

    fn plan_checks(&self, steps: &[Step], plans: &mut [Plan]) {
        gate::plan_checks(steps, plans);
    }

    fn next_checked(&self, pc: u64) -> u64 {
        if gate::watchpoint(0).is_some() { pc } else { gate::next_breakpoint(pc) }
    }

    fn note_change(&self, pc: u64) {
        gate::code_changed(pc);
    }

    fn commit(&self, address: u64, size: u64, is_code: bool) {
        gate::commit(address, size, PROT_READ | PROT_WRITE | if is_code { PROT_EXEC } else { 0 });
    }
}

struct Shared(UnsafeCell<MaybeUninit<Cache<Process>>>);

// SAFETY: the overlay holds its lock around each call.
unsafe impl Sync for Shared {}

static CACHE: Shared = Shared(UnsafeCell::new(MaybeUninit::uninit()));

/// # Safety
/// [`begin`] has run, and the caller holds the overlay's lock.
unsafe fn cache() -> &'static mut Cache<Process> {
    // SAFETY: so it is there, and no other reference to it is in use.
    unsafe { (*CACHE.0.get()).assume_init_mut() }
}

/// Does nothing if DynamoRIO's options leave no room for runs.
pub fn begin(options: Options) {
    let Some(setup) = sys::dr_reserve_run_cache() else { return };
    // SAFETY: there is one thread so far, and the overlay has none of the functions yet.
    let cache = unsafe { &mut *CACHE.0.get() }.write(Cache::new(Process, *setup, options));
    sys::dr_register_runs(&Calls {
        resolve,
        admit,
        invalidate,
        clear,
        recover,
        entry: cache.entry(),
    });
}

unsafe extern "C" fn resolve(miss: u32, pc: u64, out: &mut Resolution) {
    // SAFETY: the overlay calls it.
    let cache = unsafe { cache() };
    let miss = match miss {
        slot::INDIRECT => Miss::Indirect(pc),
        slot::ENTRY => Miss::Entry(pc),
        link => Miss::Link(link),
    };
    let (pc, outcome) = cache.resolve(miss);
    let (mut source, mut is_hot) = (0, false);
    if let (Miss::Link(link), Outcome::Special) = (miss, outcome) {
        gate::count(cache.uncounted_at(link));
        is_hot = cache.becomes_hot(link);
        source = if cache.is_foreign(pc) { cache.source_of(link) } else { 0 };
    }
    *out = Resolution { outcome, pc, source, is_hot };
}

unsafe extern "C" fn admit(page: u64, is_writable: bool) -> bool {
    let access = if is_writable { Access::Writable } else { Access::Watched };
    // SAFETY: the overlay calls it.
    unsafe { cache() }.admit(page, access).is_ok()
}

unsafe extern "C" fn invalidate(start: u64, end: u64) {
    // SAFETY: the overlay calls it.
    unsafe { cache() }.invalidate(start..end);
}

unsafe extern "C" fn clear() {
    // SAFETY: the overlay calls it.
    unsafe { cache() }.clear();
}

unsafe extern "C" fn recover(at: u64, registers: &mut Registers, gs_base: *const u8) -> u64 {
    // SAFETY: the overlay calls it, with the thread's own page, in which each slot is a word.
    let recovered = unsafe {
        cache().recover(at, registers, &|slot| {
            gs_base.add(slot as usize).cast::<u64>().read_unaligned()
        })
    };
    gate::count(recovered.uncounted);
    recovered.pc
}
