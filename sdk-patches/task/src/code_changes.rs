//! Tells the translator of memory that a call has changed in a way that it does not follow itself.

use crate::signals::translator::flag_address;
use crate::{Task, ThreadState, stop_the_world};
use alloc::collections::BTreeMap;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::*;
use ratel_mm::map::{Zone, page_ceil, page_floor};
use ratel_platform::Mutex;
use ratel_syscalls::{Call, Errno, ProgramMemory};

/// Ranges that no thread may run before one has had their translations discarded.
#[derive(Default)]
pub(crate) struct StaleCode {
    is_any: AtomicBool,
    /// Each under a number of its own, and how many numbers have been given out.
    ranges: Mutex<(BTreeMap<u64, Range<u64>>, u64)>,
}

fn stale_code(task: Task) -> &'static StaleCode {
    &task.kernel.process.fresh.stale_code
}

/// For the calling thread to see to, as its call ends.
fn note(task: Task, range: Range<u64>) {
    task.thread.changed_memory.lock(task.host).push(range);
}

/// For code that may be about to change through another mapping, or in another process.
pub fn note_for_all(task: Task, range: Range<u64>) {
    let StaleCode { is_any, ranges } = stale_code(task);
    let (ranges, count) = &mut *ranges.lock(task.host);
    *count += 1;
    ranges.insert(*count, range);
    task.thread.host.note_work();
    if !is_any.swap(true, SeqCst) {
        // The others look as their calls end.
        let running = stop_the_world::others(task).filter(|it| !it.at_safepoint.load(SeqCst));
        running.for_each(|thread| thread.interrupt(task));
    }
}

pub(crate) fn is_any_stale(task: Task) -> bool {
    stale_code(task).is_any.load(SeqCst)
}

/// For `execve`, which starts the translator afresh.
pub fn forget(task: Task) {
    let StaleCode { is_any, ranges } = stale_code(task);
    ranges.lock(task.host).0.clear();
    is_any.store(false, SeqCst);
    task.thread.changed_memory.lock(task.host).clear();
}

pub fn are_noted(task: Task) -> bool {
    is_any_stale(task) || !task.thread.changed_memory.lock(task.host).is_empty()
}

/// The caller has dealt with the one that it was given before.
fn next_stale(task: Task) -> Option<Range<u64>> {
    let (StaleCode { is_any, ranges }, given) = (stale_code(task), &task.thread.given_stale_code);
    let (ranges, _) = &mut *ranges.lock(task.host);
    ranges.remove(&given.load(Relaxed));
    is_any.store(!ranges.is_empty(), SeqCst);
    let (number, range) = ranges.first_key_value()?;
    given.store(*number, Relaxed);
    Some(range.clone())
}

/// Has the translator ask for what was noted, once the call is over.
pub fn announce(task: Task, local: &ThreadState) {
    // Before the thread is ready there is no such flag, and nothing has been translated.
    if let Some(flag) = flag_address(local).filter(|_| are_noted(task)) {
        let _ = task.memory().store(flag, &true);
    }
}

pub(crate) fn is_announced(task: Task, local: &ThreadState) -> bool {
    flag_address(local).is_some_and(|flag| task.memory().load(flag) == Ok(1u8))
}

/// [`ratel_abi::gate::CHANGED_MEMORY`]
pub fn next(task: Task, out: u64) -> Result<u64, Errno> {
    let own = task.thread.changed_memory.lock(task.host).pop();
    let Some(range) = own.or_else(|| next_stale(task)) else { return Ok(0) };
    task.translator_memory().write_value(out, &[range.start, range.end]).map(|()| 1)
}

/// The pages of the program's that an address and a length touch.
fn pages(task: Task, address: u64, length: u64) -> Option<Range<u64>> {
    let zone = task.kernel.space.lock().bounds(task.memory().zone_at(address));
    let end = page_ceil(address.saturating_add(length).min(zone.end))?;
    Some(page_floor(address)..end).filter(|pages| !pages.is_empty())
}

/// Makes one of the program's calls, and notes what the translator could get wrong about it.
pub fn around<E>(task: Task, call: &Call, make: impl FnOnce() -> Result<u64, E>) -> Result<u64, E> {
    let [address, length, third, ..] = call.args;
    match call.number as u32 {
        __NR_mremap => {
            // A watched part would split the mapping.
            pages(task, address, length).map(|old| task.kernel.space.lock().stop_watching(old));
            let new = make()?;
            pages(task, address, length)
                .into_iter()
                .chain(pages(task, new, third))
                .for_each(|pages| note(task, pages));
            Ok(new)
        }
        __NR_mprotect if third & u64::from(PROT_GROWSDOWN) != 0 => {
            let whole = task.kernel.space.lock().region(address).map(|(whole, _)| whole.start);
            let start = whole.unwrap_or(address);
            pages(task, start, length.saturating_add(address - start))
                .into_iter()
                .for_each(|pages| note(task, pages));
            make()
        }
        __NR_mprotect => make().inspect_err(|_| {
            pages(task, address, length).into_iter().for_each(|pages| note(task, pages))
        }),
        _ => make(),
    }
}

/// The translator's `mprotect`, if it is of the program's memory.
pub fn watch(task: Task, address: u64, length: u64, prot: u64) -> bool {
    let is_programs = task.translator_memory().zone_at(address) != Zone::Translator;
    if let Some(pages) = pages(task, address, length).filter(|_| is_programs) {
        task.kernel.space.lock().watch(pages, prot & u64::from(PROT_WRITE) == 0);
    }
    is_programs
}
