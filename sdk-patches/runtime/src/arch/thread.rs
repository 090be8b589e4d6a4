//! A thread as the entry code sees it: its stack, its saved state, and who may run it.
//!
//! These are reused but never freed, so the host can at worst name one that is not parked.

use super::{entry, heap, notification::Prefetch, tiles};
use alloc::boxed::Box;
use core::arch::asm;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64};
use ratel_abi::ocall::MAX_THREADS;
use ratel_platform::Mutex;
use ratel_sgx_arch::xfrm;
use ratel_task::{Thread, ThreadState};
use ratel_x86::tiles::Tiles;

const STACK_SIZE: usize = 64 << 10;

/// The callee-saved registers that a parked thread has below its return address.
const SAVED_REGISTERS: u64 = 6;

/// The heap that is kept back from new threads, so that those alive can go on.
const HEAP_RESERVE: u64 = 1 << 20;

pub(super) mod state {
    /// On a TCS, or being set up.
    pub const CLAIMED: u8 = 0;
    /// Waiting for the host to enter it.
    pub const PARKED: u8 = 1;
    pub const DEAD: u8 = 2;
}

pub(super) static THREADS: [AtomicPtr<ThreadControl>; MAX_THREADS] =
    [const { AtomicPtr::new(core::ptr::null_mut()) }; MAX_THREADS];

#[repr(C)]
pub(super) struct ThreadControl {
    /// Only the thread itself touches this, from the entry code inwards.
    pub local: UnsafeCell<ThreadState>,
    pub thread: Thread,
    pub stack_top: u64,
    pub saved_rsp: AtomicU64,
    pub state: AtomicU8,
    /// See [`entry::save_whole_context`]. Never set while the thread is parked.
    pub is_partly_saved: AtomicBool,
    /// Whether the return to the guest uses `prefetch`. A gate clears this with the same store.
    pub prefetches: AtomicBool,
    pub prefetch: UnsafeCell<Prefetch>,
    /// Where the entry code keeps the tiles while the thread is parked. Null without AMX.
    pub tiles: *mut Tiles,
}

/// A thread that has not run yet.
pub struct Unstarted(&'static ThreadControl);

impl Unstarted {
    /// `None` at the limit of threads or of the runtime's heap.
    pub fn new(local: ThreadState) -> Option<Self> {
        static CREATING: Mutex<()> = Mutex::new(());
        let _creating = CREATING.lock(crate::host());
        for (index, entry) in THREADS.iter().enumerate() {
            // SAFETY: the table holds only null and leaked threads.
            let Some(control) = (unsafe { entry.load(Acquire).as_ref() }) else {
                if index > 0 && heap::bytes_left() < HEAP_RESERVE {
                    return None;
                }
                let control = Box::leak(Box::new(ThreadControl::new(index, local)));
                entry.store(control, Release);
                return Some(Self(control));
            };
            if control.state.compare_exchange(state::DEAD, state::CLAIMED, Acquire, Relaxed).is_ok()
            {
                // SAFETY: a dead thread never runs again, and claiming it made `local` ours.
                unsafe { *control.local.get() = local };
                return Some(Self(control));
            }
        }
        None
    }

    pub fn thread(&self) -> &'static Thread {
        &self.0.thread
    }

    /// Lets the host enter the thread, which begins by calling `main`.
    pub fn start(self, main: extern "C" fn(&mut ThreadState)) {
        let frame = self.0.stack_top - (SAVED_REGISTERS + 1) * 8;
        let words = [0, 0, 0, 0, 0, main as usize as u64, entry::first_return_address()];
        // SAFETY: the frame lies in the control's own stack, which nothing runs on yet.
        unsafe { (frame as *mut [u64; 7]).write(words) };
        // SAFETY: the image is the control's own too.
        if let Some(tiles) = unsafe { self.0.tiles.as_mut() } {
            // As on Linux, a new thread has the caller's configuration, and empty tiles.
            tiles::save(tiles, xfrm::TILE_CONFIG);
        }
        self.0.saved_rsp.store(frame, Relaxed);
        self.0.state.store(state::PARKED, Release);
    }

    pub fn abandon(self) {
        self.0.state.store(state::DEAD, Release);
    }
}

impl ThreadControl {
    fn new(index: usize, local: ThreadState) -> Self {
        let stack: &mut [MaybeUninit<u128>] = Box::leak(Box::new_uninit_slice(STACK_SIZE / 16));
        Self {
            local: UnsafeCell::new(local),
            thread: Thread::new(index),
            stack_top: stack.as_mut_ptr_range().end as u64,
            saved_rsp: AtomicU64::new(0),
            state: AtomicU8::new(state::CLAIMED),
            is_partly_saved: AtomicBool::new(false),
            prefetches: AtomicBool::new(false),
            prefetch: UnsafeCell::default(),
            tiles: if tiles::exist() { Box::leak(Tiles::new(0)) } else { core::ptr::null_mut() },
        }
    }
}

pub(super) fn current_control() -> Option<&'static ThreadControl> {
    let control: *const ThreadControl;
    // SAFETY: EENTER points FS at the TCS's own page, where the entry code keeps this pointer.
    unsafe {
        asm!("mov {}, fs:[{}]", out(reg) control, const entry::local::THREAD, options(nostack, readonly));
        control.as_ref()
    }
}

/// `None` during the first entry, before there is a thread.
pub fn current() -> Option<&'static Thread> {
    current_control().map(|control| &control.thread)
}

/// The threads that are running, parked or being set up.
pub fn alive() -> impl Iterator<Item = &'static Thread> {
    // SAFETY: the table holds only null and leaked threads.
    let threads = THREADS.iter().map_while(|entry| unsafe { entry.load(Acquire).as_ref() });
    threads
        .filter(|control| control.state.load(Acquire) != state::DEAD)
        .map(|control| &control.thread)
}

/// The most that there have been at one time.
pub fn have_been() -> usize {
    THREADS.iter().take_while(|entry| !entry.load(Acquire).is_null()).count()
}
