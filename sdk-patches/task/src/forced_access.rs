//! Reaches the program's private memory whatever its rights, as `ptrace` and Linux's cores do.

use crate::{Task, code_changes, remote_memory};
use alloc::vec::Vec;
use ratel_mm::map::{Prot, page_ceil, page_floor};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::ProgramMemory;

/// The other threads must be stopped.
fn with_rights<T>(
    task: Task,
    (address, length): (u64, u64),
    rights: Prot,
    action: impl FnOnce() -> Option<T>,
) -> Option<T> {
    let pages = page_floor(address)..page_ceil(address.checked_add(length)?)?;
    let mut memory = task.kernel.space.lock();
    let (range, region) = memory.region(address)?;
    let is_private = !region.is_shared() && address < task.host.config.program.end;
    let prot = (pages.end <= range.end && is_private).then_some(region.granted())?;
    memory.protect(pages.clone(), prot | rights).ok()?;
    drop(memory);
    let outcome = action();
    task.kernel.space.lock().protect(pages.clone(), prot).ok()?;
    if prot.contains(Prot::EXEC) {
        code_changes::note_for_all(task, pages);
    }
    outcome
}

/// It gives fewer bytes where the rights change.
pub fn read(task: Task, address: u64, length: u64) -> Option<Vec<u8>> {
    let read = |length| {
        remote_memory::read(task, task.pid(), address, length).ok().filter(|it| !it.is_empty())
    };
    let in_page = length.min(PAGE_SIZE - address % PAGE_SIZE);
    read(length).or_else(|| with_rights(task, (address, in_page), Prot::READ, || read(in_page)))
}

pub fn write(task: Task, address: u64, bytes: &[u8]) -> Option<()> {
    let write = || task.memory().write(address, bytes).ok();
    write().or_else(|| with_rights(task, (address, bytes.len() as u64), Prot::READ_WRITE, write))
}
