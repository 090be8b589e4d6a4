//! Confinement: protection keys keep an enclave from the host's memory, and the trap flag from the
//! host's code. Both backends share all of it.
//!
//! | Key | Memory | Inside |
//! |---|---|---|
//! | 0 | The host's own | closed |
//! | common | The enclave, and what is [published](Confinement::publish) | open |
//! | read-only | What an entry must read after it has closed key 0 | readable |
//! | the rest | The buffers of one [`ThreadKey`] | open to that thread alone |

mod exit;
pub(crate) mod keys;
mod probe;
mod rseq;
pub(crate) mod stub;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

pub use exit::BadExit;
pub(crate) use probe::finding;

use crate::{Backend, Exit, Leaf, Platform, Unavailable, sim};
use keys::{Key, Keys};
use stub::{EntryPage, ExitState, Request};

/// Proof that this process can confine enclaves. A forked child may keep it.
#[derive(Clone, Copy)]
pub struct Confinement {
    keys: Option<&'static Keys>,
}

impl Confinement {
    /// Takes all of the process's free protection keys, and opens them to this thread, to those that
    /// it starts later, and to signal handlers. An older thread must call this for itself.
    ///
    /// The first call runs a probe in a child process, so it must precede any seccomp filter.
    pub fn new(platform: &Platform) -> Result<Self, Unavailable> {
        if platform.backend == Backend::Sim {
            sim::take_enclave_key();
        }
        let keys = probe::check(platform.options.no_pkeys).and_then(|()| probe::take_keys());
        let keys = keys.map_err(|missing| Unavailable {
            what: "cannot confine the enclave".to_owned(),
            cause: missing.cause.to_owned(),
            help: missing.help.to_owned(),
        })?;
        keys::open_to_host();
        Ok(Self { keys: Some(keys) })
    }

    /// Checks exits but closes no memory, so that those checks can be tested on any CPU.
    #[cfg(any(test, feature = "test-hooks"))]
    pub fn without_keys() -> Self {
        Self { keys: None }
    }

    /// Lets every confined thread reach `range`, and sets its protection. That outlasts `mprotect`
    /// (but for PROT_EXEC alone), `mremap` and `fork`, and is needed after each `mmap` and `shmat`.
    ///
    /// # Safety
    /// The range must hold nothing that the host relies on.
    pub unsafe fn publish(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        // SAFETY: the caller gives up the range.
        unsafe { keys::assign(self.common_key(), &range, prot) }
    }

    pub(crate) fn common_key(&self) -> Option<Key> {
        self.keys.map(|keys| keys.common)
    }
}

/// One thread's right to its buffers. It may move between host threads, and a clone stands for the
/// same thread. The key is free again when the last clone is dropped, so keep one with each buffer.
#[derive(Clone)]
pub struct ThreadKey(Arc<Option<Key>>);

impl ThreadKey {
    /// Lets entries with this key read and write `range`.
    ///
    /// # Safety
    /// The range must hold nothing that the host relies on, and be unmapped or
    /// [revoked](Self::revoke) before the key is free: its next holder would reach it.
    pub unsafe fn grant(&self, range: Range<u64>) -> io::Result<()> {
        // SAFETY: the caller gives up the range.
        unsafe { keys::assign(*self.0, &range, libc::PROT_READ | libc::PROT_WRITE) }
    }

    /// Makes `range` the host's own again.
    ///
    /// # Safety
    /// The range must have been granted, and still be mapped.
    pub unsafe fn revoke(&self, range: Range<u64>) -> io::Result<()> {
        // SAFETY: the host keeps the access that it had.
        unsafe {
            keys::assign(self.0.and(Some(Key::HOST)), &range, libc::PROT_READ | libc::PROT_WRITE)
        }
    }
}

/// One enclave's confinement. A forked child builds a new one, in which all keys are free.
pub(crate) struct Confined {
    keys: Option<&'static Keys>,
    page: EntryPage,
    /// Each has a clone for each user.
    thread_keys: Mutex<Vec<ThreadKey>>,
}

impl Confined {
    pub fn new(Confinement { keys }: Confinement) -> io::Result<Self> {
        let all = keys.map_or(vec![None], |keys| keys.threads.iter().copied().map(Some).collect());
        let thread_keys = Mutex::new(all.into_iter().map(|key| ThreadKey(Arc::new(key))).collect());
        Ok(Self { keys, page: EntryPage::new(keys.map(|keys| keys.read_only))?, thread_keys })
    }

    pub fn thread_key(&self) -> ThreadKey {
        let all = self.thread_keys.lock().unwrap_or_else(PoisonError::into_inner);
        let least_used = all.iter().min_by_key(|key| Arc::strong_count(&key.0));
        least_used.expect("`Keys` has one for threads").clone()
    }

    pub fn enter(
        &self,
        key: &ThreadKey,
        tcs: u64,
        leaf: Leaf,
        registers: [u64; 5],
        enclu: impl FnOnce(&Request) -> ExitState,
    ) -> Result<Exit, BadExit> {
        let pkru = self.keys.map(|keys| {
            rseq::leave_once();
            keys::open_to_host();
            keys.pkru_inside(key.0.expect("the key is of an enclave with keys"))
        });
        let (function, registers) = leaf.with(registers);
        let request = Request { function, tcs, registers, pkru, page: &self.page };
        let (exit_state, _) = crate::signals::interruptible(|| enclu(&request));
        exit::check(&request, &exit_state)
    }
}
