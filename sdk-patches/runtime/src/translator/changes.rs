//! Tells the translator of memory that a call has changed in a way that it does not follow itself.

use super::MEMORY;
use crate::memory::{self, GuestMemory};
use crate::signals::translator::flag_address;
use crate::threads::{Local, current};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_core::memory::{Area, page_ceil, page_floor};
use ratel_syscalls::{Call, Errno, ProgramMemory};

pub fn note(range: Range<u64>) {
    current().changed_memory.lock().push(range);
}

pub fn are_noted() -> bool {
    !current().changed_memory.lock().is_empty()
}

/// Has the translator ask for what was noted, once the call is over.
pub fn announce(local: &Local) {
    if are_noted() {
        // Before the thread is ready there is no such flag, and nothing has been translated.
        let _ = MEMORY.write_value(flag_address(local), &true);
    }
}

/// [`ratel_abi::gate::CHANGED_MEMORY`]
pub fn next(out: u64) -> Result<u64, Errno> {
    let Some(range) = current().changed_memory.lock().pop() else { return Ok(0) };
    MEMORY.write_value(out, &[range.start, range.end]).map(|()| 1)
}

/// The pages of the program's that an address and a length touch.
fn pages(address: u64, length: u64) -> Option<Range<u64>> {
    let area = memory::lock().bounds(GuestMemory::Program.area_at(address));
    let end = page_ceil(address.saturating_add(length).min(area.end))?;
    Some(page_floor(address)..end).filter(|pages| !pages.is_empty())
}

/// Makes one of the program's calls, and notes what the translator could get wrong about it.
pub fn around<E>(call: &Call, make: impl FnOnce() -> Result<u64, E>) -> Result<u64, E> {
    let [address, length, third, ..] = call.args;
    match call.number as u32 {
        __NR_mremap => {
            // A watched part would split the mapping.
            pages(address, length).map(|old| memory::lock().stop_watching(old));
            let new = make()?;
            pages(address, length).into_iter().chain(pages(new, third)).for_each(note);
            Ok(new)
        }
        __NR_mprotect if third & u64::from(PROT_GROWSDOWN) != 0 => {
            let whole = memory::lock().region(address).map(|(whole, _)| whole.start);
            let start = whole.unwrap_or(address);
            pages(start, length.saturating_add(address - start)).into_iter().for_each(note);
            make()
        }
        __NR_mprotect => make().inspect_err(|_| pages(address, length).into_iter().for_each(note)),
        _ => make(),
    }
}

/// The translator's `mprotect`, if it is of the program's memory.
pub fn watch(address: u64, length: u64, prot: u64) -> bool {
    let is_programs = MEMORY.area_at(address) != Area::Translator;
    if let Some(pages) = pages(address, length).filter(|_| is_programs) {
        memory::lock().watch(pages, prot & u64::from(PROT_WRITE) == 0);
    }
    is_programs
}
