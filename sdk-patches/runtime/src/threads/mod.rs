//! Threads. A thread belongs to no TCS: it parks at each OCALL and resumes on any.

pub mod futex;
pub mod futex2;
pub mod lifecycle;
mod pi_futex;
mod public_futex;
mod robust;
mod tcs;
pub mod wait;

use crate::arch::{lock::Mutex, task};
use crate::calls::restart::CallClock;
use crate::faults::Interrupt;
use crate::host::{self, Area};
use crate::memory::ReadyPages;
use crate::monitors::LocalMonitors;
use crate::process::vfork;
use crate::profile::LocalProfile;
use crate::signals::LocalSignals;
use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64};
use ratel_abi::ocall::{Op, area};
use ratel_core::context::Context;
use ratel_syscalls::Call;

/// What only the thread itself touches.
pub struct Local {
    /// The guest's registers, while the thread is in the runtime.
    pub context: Context,
    pub interrupt: Interrupt,
    pub signals: LocalSignals,
    pub monitors: LocalMonitors,
    pub profile: LocalProfile,
    /// What the translator takes FS's base to be. The real one is the runtime's.
    pub fs_base: u64,
    pub clear_tid_address: u64,
    /// The program's call that the translator announced, until it has been recorded.
    pub announced: Option<Call>,
    /// The last call that could wait, and whether it is to start over with no handler in between.
    pub last_call: Option<Call>,
    pub is_rewound: bool,
    /// Whether the call last announced is such a one.
    pub is_repeat: bool,
    /// The answer to [`ratel_abi::gate::CHANGES_THREADS`].
    pub changes_threads: bool,
    /// Where the translator goes on, while `context` has the program's pc.
    pub gate_return: u64,
    /// The parent, while the thread is lent to a child.
    pub suspended: Option<Box<vfork::Suspended>>,
}

impl Local {
    pub fn new(context: Context) -> Self {
        Self {
            context,
            interrupt: Interrupt::Asynchronous,
            signals: LocalSignals::default(),
            monitors: LocalMonitors::default(),
            profile: LocalProfile::default(),
            fs_base: 0,
            clear_tid_address: 0,
            announced: None,
            last_call: None,
            is_rewound: false,
            is_repeat: false,
            changes_threads: false,
            gate_return: 0,
            suspended: None,
        }
    }
}

/// What other threads and the primary handler may touch too.
#[derive(Default)]
pub struct Thread {
    pub index: usize,
    pub tid: AtomicI32,
    /// The start and size of its [`Area`].
    pub area: (AtomicU64, AtomicU64),
    pub gs_base: AtomicU64,
    /// Something may need doing before the guest runs again or the thread waits.
    pub attention: AtomicBool,
    /// See [`area::CAUSE`].
    pub cause: AtomicU64,
    pub must_yield: AtomicBool,
    /// The signals that the program blocks, and those that the host was last told of.
    pub mask: AtomicU64,
    pub host_mask: AtomicU64,
    /// How many signals it has ever taken from its mailbox.
    pub mail_taken: AtomicU64,
    pub robust_list: AtomicU64,
    wait_state: AtomicU8,
    /// See [`crate::process::world`].
    pub at_rest: AtomicBool,
    pub must_end: AtomicBool,
    pub loan: vfork::Loan,
    pub clock: CallClock,
    pub ready_pages: ReadyPages,
    /// See [`crate::translator::changes`].
    pub changed_memory: Mutex<Vec<Range<u64>>>,
}

impl Thread {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn tid(&self) -> i32 {
        self.tid.load(Relaxed)
    }

    pub fn mask(&self) -> u64 {
        self.mask.load(SeqCst)
    }

    pub fn take_attention(&self) -> bool {
        self.attention.load(SeqCst) && self.attention.swap(false, SeqCst)
    }

    pub fn is_current(&self) -> bool {
        self.index == current().index
    }

    /// Makes a new or reused thread's record that of the host thread with this id and area.
    /// The host has put `mask` in the area, which a confined caller could not reach.
    pub fn bind(&self, tid: i32, area: Area, mask: u64) {
        area.assign_to(self);
        self.tid.store(tid, Relaxed);
        self.mask.store(mask, SeqCst);
        self.host_mask.store(mask, Relaxed);
        self.mail_taken.store(0, Relaxed);
        self.robust_list.store(0, Relaxed);
        self.at_rest.store(false, SeqCst);
        self.must_end.store(false, SeqCst);
    }

    /// Has the host apply the program's mask at this thread's next OCALL.
    pub fn publish_mask(&self) {
        let mask = self.mask();
        self.host_mask.store(mask, Relaxed);
        Area::current().set_word(area::BLOCKED, mask);
    }

    /// Makes the thread look at its signals soon, whether it computes or waits.
    pub fn interrupt(&self) {
        self.attention.store(true, SeqCst);
        if !self.is_current() {
            host::request(Op::Interrupt, &[self.index as u64]);
        }
    }
}

pub fn current() -> &'static Thread {
    task::current().expect("only the first entry runs without a thread")
}
