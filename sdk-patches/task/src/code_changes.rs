//! Tells the translator of memory that a call has changed in a way that it does not follow itself.

use crate::signals::translator::flag_address;
use crate::{Task, ThreadState, stop_the_world};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_mm::map::{Zone, page_ceil, page_floor};
use ratel_syscalls::{Call, Errno, ProgramMemory};

pub fn note(task: Task, range: Range<u64>) {
    if !task.thread.is_service() {
        return task.thread.changed_memory.lock(task.host).push(range);
    }
    for thread in stop_the_world::others(task) {
        let mut noted = thread.changed_memory.lock(task.host);
        if !noted.contains(&range) {
            noted.push(range.clone());
        }
    }
}

pub fn are_noted(task: Task) -> bool {
    !task.thread.changed_memory.lock(task.host).is_empty()
}

/// Has the translator ask for what was noted, once the call is over.
pub fn announce(task: Task, local: &ThreadState) {
    // Before the thread is ready there is no such flag, and nothing has been translated.
    if let Some(flag) = flag_address(local).filter(|_| are_noted(task)) {
        let _ = task.memory().store(flag, &true);
    }
}

/// [`ratel_abi::gate::CHANGED_MEMORY`]
pub fn next(task: Task, out: u64) -> Result<u64, Errno> {
    let Some(range) = task.thread.changed_memory.lock(task.host).pop() else { return Ok(0) };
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
