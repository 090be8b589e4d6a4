//! Keeps other threads out of the C library's heap for a `clone`. Its `fork` does that by itself,
//! but takes no flags.

use super::call;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{RwLock, RwLockReadGuard};

/// There are several, so that threads seldom share one's cache line.
#[repr(align(128))]
struct Gate(RwLock<()>);

static GATES: [Gate; 16] = [const { Gate(RwLock::new(())) }; 16];

/// The C library allocates for a thread that starts, and frees for one that ends, past the gates.
static STARTING: AtomicUsize = AtomicUsize::new(0);
static ENDING: [AtomicI32; 64] = [const { AtomicI32::new(0) }; 64];

fn pass() -> RwLockReadGuard<'static, ()> {
    let on_stack = 0u8;
    let gate = &GATES[((&raw const on_stack).addr() >> 18) % GATES.len()];
    gate.0.read().expect("a panic ends the process")
}

struct Gated;

#[global_allocator]
static HEAP: Gated = Gated;

// SAFETY: each method passes its arguments to the system's allocator, and gives its result.
unsafe impl GlobalAlloc for Gated {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let _inside = pass();
        // SAFETY: the caller's promises are those that it needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let _inside = pass();
        // SAFETY: likewise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let _inside = pass();
        // SAFETY: likewise.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let _inside = pass();
        // SAFETY: likewise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Lasts from before a thread is made until its own code runs.
pub struct StartingThread(());

impl StartingThread {
    pub fn new() -> Self {
        let _inside = pass();
        STARTING.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for StartingThread {
    fn drop(&mut self) {
        STARTING.fetch_sub(1, SeqCst);
    }
}

/// The last thing that a thread does.
pub fn note_ending_thread() {
    let own = rustix::thread::gettid().as_raw_pid();
    let take = |slot: &AtomicI32| {
        let (_inside, old) = (pass(), slot.load(SeqCst));
        (old == 0 || !call::is_thread(old))
            && slot.compare_exchange(old, own, SeqCst, SeqCst).is_ok()
    };
    while !ENDING.iter().any(take) {
        std::thread::yield_now();
    }
}

/// `action` must not allocate.
pub fn with_others_out<T>(action: impl FnOnce() -> T) -> T {
    loop {
        let closed = GATES.each_ref().map(|gate| gate.0.write());
        let is_ending =
            |slot: &AtomicI32| slot.load(SeqCst) != 0 && call::is_thread(slot.load(SeqCst));
        if STARTING.load(SeqCst) == 0 && !ENDING.iter().any(is_ending) {
            return action();
        }
        drop(closed);
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
}
