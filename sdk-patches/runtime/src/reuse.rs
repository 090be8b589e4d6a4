//! Lets the enclave of a child that has exited serve another child of the same run.

use crate::arch::reuse::{self, MOST_RANGES};
use crate::{current, tcs};
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ratel_abi::config::defence;
use ratel_mm::map::{Memory, Pager, Prot};
use ratel_platform::{Host, Mutex, Run};

/// To wipe or remove more would cost more than a new enclave does.
const MOST_BYTES: u64 = 32 << 20;

static IS_WANTED: AtomicBool = AtomicBool::new(false);
/// Once the program's and the translator's pages have been wiped.
static KEPT: Mutex<Option<[[u64; 3]; MOST_RANGES]>> = Mutex::new(None);

pub fn note_hosts_wish(is_wanted: bool) {
    IS_WANTED.store(is_wanted, Relaxed);
}

/// `None` is a new run, or a coordinator.
pub fn check_run(host: &Host, run: Option<&Run>) {
    let last = reuse::leftovers().run;
    if last != 0 && run.map(|run| run.id) != Some(last) && host.defends(defence::SAME_RUN) {
        host.lied("it reused an enclave outside the run that had it");
    }
}

pub fn kept_pages() -> impl Iterator<Item = (Range<u64>, Prot)> {
    let ranges = reuse::leftovers().ranges.iter().take_while(|[_, end, _]| *end != 0);
    ranges.map(|&[start, end, rights]| (start..end, Prot::from_bits_truncate(rights)))
}

pub fn count_kept_pages() -> u64 {
    let bytes: u64 = kept_pages().map(|(range, _)| range.end - range.start).sum();
    (bytes + reuse::leftovers().heap_size) / ratel_sgx_arch::PAGE_SIZE
}

/// A thread that the host has interrupted could be resumed at any time, but only on another TCS. On
/// SGX1 the rights of pages are the host's process's, and a notification would undo the wipe.
pub fn wipe_memory(host: &Host, memory: &mut Memory<dyn Pager>) {
    let is_possible = host.is_sgx2() && !host.config.has_aex_notify() && tcs::is_single(host);
    if IS_WANTED.load(Relaxed) && is_possible && memory.committed_bytes() <= MOST_BYTES {
        let (mut kept, pages) =
            ([[0; 3]; MOST_RANGES], memory.wipe(MOST_RANGES, host.defends(defence::WIPE)));
        for (entry, (range, rights)) in kept.iter_mut().zip(pages.iter().flatten()) {
            *entry = [range.start, range.end, rights.bits()];
        }
        *KEPT.lock(host) = pages.map(|_| kept);
    }
}

/// In place of the process's last exit, if its memory has been wiped.
pub fn wipe_rest(host: &Host) {
    let kept = *KEPT.lock(host);
    if let Some(kept) = kept {
        reuse::wipe(current().kernel.run.id, kept);
    }
}
