//! Changes to the EPCM. Hardware takes microseconds for each page, so while other threads may want
//! the memory map, a change is made only once that is unlocked.

use crate::arch::enclu::{self, Refused};
use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use ratel_abi::ocall::{self, Ocall};
use ratel_mm::map::{Prot, intersect, size};
use ratel_platform::{Host, Mutex};
use ratel_sgx_arch::secinfo;

#[derive(Clone, Copy)]
pub enum Change {
    /// Zeros, readable and writable.
    Add,
    Remove {
        is_reachable: bool,
    },
    Rights {
        from: Prot,
        to: Prot,
    },
}

/// An OCALL without which the pages would not match the map.
pub fn ask_host(host: &Host, request: impl Ocall) {
    if let Err(errno) = host.call(request) {
        let name = errno.name().unwrap_or("an error");
        host.abort(format_args!(
            "the host could not change the enclave's pages: {name}\n\
             help: with ENOMEM, free some memory or raise vm.max_map_count"
        ));
    }
}

pub fn check(host: &Host, outcome: Result<(), Refused>) {
    outcome.unwrap_or_else(|Refused| host.lied("the pages are not as it was asked to make them"));
}

impl Change {
    pub fn make(self, host: &Host, range: Range<u64>) {
        let (start, size) = (range.start, size(&range));
        match self {
            Self::Add => check(host, enclu::accept_new(range)),
            Self::Remove { is_reachable } => {
                ask_host(host, ocall::Retype { start, size, page_type: secinfo::TRIM });
                if !is_reachable {
                    // EACCEPT must reach the pages, and by now nothing else can.
                    ask_host(host, ocall::Protect { start, size, prot: Prot::all().bits() });
                }
                check(host, enclu::accept(range, secinfo::TRIM | secinfo::MODIFIED));
                ask_host(host, ocall::Remove { start, size });
            }
            Self::Rights { from, to } => {
                if !to.contains(from) {
                    let rights = (from & to).bits();
                    ask_host(host, ocall::Restrict { start, size, rights });
                    check(host, enclu::accept(range.clone(), secinfo::REG | secinfo::PR | rights));
                }
                if !from.contains(to) {
                    check(host, enclu::widen(range, to.bits()));
                }
            }
        }
    }
}

/// Whoever first needs its pages makes it.
struct Deferred {
    range: Range<u64>,
    change: Mutex<Change>,
    is_made: AtomicBool,
}

impl Deferred {
    fn finish(&self, host: &Host) {
        let change = self.change.lock(host);
        if !self.is_made.load(SeqCst) {
            change.make(host, self.range.clone());
            self.is_made.store(true, SeqCst);
        }
    }
}

/// It is kept under the map's lock. No two of its changes overlap.
#[derive(Default)]
pub struct DeferredChanges {
    unfinished: Vec<Arc<Deferred>>,
    /// Those that the present holder of the lock has asked for.
    newest: Vec<Arc<Deferred>>,
}

impl DeferredChanges {
    /// After a [`Self::finish`] of the range.
    pub fn add(&mut self, range: Range<u64>, change: Change) {
        let deferred =
            Arc::new(Deferred { range, change: Mutex::new(change), is_made: false.into() });
        self.newest.push(deferred.clone());
        self.unfinished.push(deferred);
    }

    fn within(&self, range: &Range<u64>) -> impl Iterator<Item = &Arc<Deferred>> {
        let overlaps = move |it: &Deferred| !intersect(&it.range, range).is_empty();
        self.unfinished.iter().filter(move |it| !it.is_made.load(SeqCst) && overlaps(it))
    }

    pub fn is_changing(&self, range: &Range<u64>) -> bool {
        self.within(range).next().is_some()
    }

    pub fn finish(&mut self, host: &Host, range: &Range<u64>) {
        self.within(range).for_each(|it| it.finish(host));
        self.unfinished.retain(|it| !it.is_made.load(SeqCst));
    }

    /// So that looking through them stays cheap.
    pub fn is_full(&self) -> bool {
        self.unfinished.len() >= 64
    }

    pub fn take_newest(&mut self, host: &'static Host) -> Option<impl FnOnce() + use<>> {
        let newest = Some(core::mem::take(&mut self.newest)).filter(|all| !all.is_empty())?;
        Some(move || newest.iter().for_each(|it| it.finish(host)))
    }
}
