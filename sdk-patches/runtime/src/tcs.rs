//! Adds a TCS on SGX2 when threads outnumber them. Where none can be added, they are shared.

use crate::arch::{enclu, heap, thread};
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use ratel_abi::ocall;
use ratel_platform::Host;
use ratel_sgx_arch::{PAGE_SIZE, secinfo};

static ADDED: AtomicUsize = AtomicUsize::new(0);

pub fn provide_for(host: &Host, threads: usize) {
    let built_in = host.config.built_in_tcs().count();
    let one_more = |added: usize| (built_in + added < threads).then_some(added + 1);
    if !host.is_sgx2() || ADDED.fetch_update(SeqCst, SeqCst, one_more).is_err() {
        return;
    }
    let Some(tcs) = heap::take_tcs_slot() else { return };
    host.call_unchecked(ocall::Retype { start: tcs, size: PAGE_SIZE, page_type: secinfo::TCS });
    if enclu::accept(tcs..tcs + PAGE_SIZE, secinfo::TCS | secinfo::MODIFIED).is_err() {
        host.lied("it did not make a TCS of the page");
    }
    host.call_unchecked(ocall::AddTcs { address: tcs });
}

/// Then the process has never had a second thread.
pub fn is_single(host: &Host) -> bool {
    host.config.built_in_tcs().count() + ADDED.load(SeqCst) == 1 && thread::have_been() == 1
}
