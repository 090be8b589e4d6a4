//! A thread as the entry code sees it: its stack, its saved state, and who may run it.
//!
//! Tasks are reused but never freed, so the host can at worst name one that is not parked.

use super::{entry, heap};
use crate::threads::{Local, Thread};
use alloc::boxed::Box;
use core::arch::asm;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64};
use ratel_abi::ocall::MAX_THREADS;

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

pub(super) static TASKS: [AtomicPtr<Task>; MAX_THREADS] =
    [const { AtomicPtr::new(core::ptr::null_mut()) }; MAX_THREADS];

#[repr(C)]
pub(super) struct Task {
    /// Only the thread itself touches this, from the entry code inwards.
    pub local: UnsafeCell<Local>,
    pub thread: Thread,
    pub stack_top: u64,
    pub saved_rsp: AtomicU64,
    pub state: AtomicU8,
    /// See [`entry::whole_context`]. Never set while the thread is parked.
    pub is_partly_saved: AtomicBool,
}

/// A thread that has not run yet.
pub struct Unstarted(&'static Task);

impl Unstarted {
    /// `None` at the limit of threads or of the runtime's heap.
    pub fn new(local: Local) -> Option<Self> {
        static CREATING: crate::arch::lock::Mutex<()> = crate::arch::lock::Mutex::new(());
        let _creating = CREATING.lock();
        for (index, slot) in TASKS.iter().enumerate() {
            // SAFETY: the table holds only null and leaked tasks.
            let Some(task) = (unsafe { slot.load(Acquire).as_ref() }) else {
                if index > 0 && heap::bytes_left() < HEAP_RESERVE {
                    return None;
                }
                let task = Box::leak(Box::new(Task::new(index, local)));
                slot.store(task, Release);
                return Some(Self(task));
            };
            if task.state.compare_exchange(state::DEAD, state::CLAIMED, Acquire, Relaxed).is_ok() {
                // SAFETY: a dead thread never runs again, and claiming it made `local` ours.
                unsafe { *task.local.get() = local };
                return Some(Self(task));
            }
        }
        None
    }

    pub fn thread(&self) -> &'static Thread {
        &self.0.thread
    }

    /// Lets the host enter the thread, which begins by calling `main`.
    pub fn start(self, main: extern "C" fn(&mut Local)) {
        let frame = self.0.stack_top - (SAVED_REGISTERS + 1) * 8;
        let words = [0, 0, 0, 0, 0, main as usize as u64, entry::first_return_address()];
        // SAFETY: the frame lies in the task's own stack, which nothing runs on yet.
        unsafe { (frame as *mut [u64; 7]).write(words) };
        self.0.saved_rsp.store(frame, Relaxed);
        self.0.state.store(state::PARKED, Release);
    }

    pub fn abandon(self) {
        self.0.state.store(state::DEAD, Release);
    }
}

impl Task {
    fn new(index: usize, local: Local) -> Self {
        let stack: &mut [MaybeUninit<u128>] = Box::leak(Box::new_uninit_slice(STACK_SIZE / 16));
        Self {
            local: UnsafeCell::new(local),
            thread: Thread::new(index),
            stack_top: stack.as_mut_ptr_range().end as u64,
            saved_rsp: AtomicU64::new(0),
            state: AtomicU8::new(state::CLAIMED),
            is_partly_saved: AtomicBool::new(false),
        }
    }
}

pub(super) fn current_task() -> Option<&'static Task> {
    let task: *const Task;
    // SAFETY: EENTER points FS at the TCS's own page, where the entry code keeps this pointer.
    unsafe {
        asm!("mov {}, fs:[{}]", out(reg) task, const entry::local::TASK, options(nostack, readonly));
        task.as_ref()
    }
}

/// `None` during the first entry, before there is a thread.
pub fn current() -> Option<&'static Thread> {
    current_task().map(|task| &task.thread)
}

/// The threads that are running, parked or being set up.
pub fn alive() -> impl Iterator<Item = &'static Thread> {
    // SAFETY: the table holds only null and leaked tasks.
    let tasks = TASKS.iter().map_while(|slot| unsafe { slot.load(Acquire).as_ref() });
    tasks.filter(|task| task.state.load(Acquire) != state::DEAD).map(|task| &task.thread)
}
