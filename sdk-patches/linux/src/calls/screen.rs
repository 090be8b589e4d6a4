//! Keeps from the translator the calls that would have it act on memory that is not the program's,
//! or on what the runtime is going to refuse. The checks come in Linux's order.

use super::refusal;
use linux_raw_sys::general::*;
use ratel_mm::calls::{end_of_pages, is_sealed, pages, touches_system};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Action, Call, Errno, Failure, ProgramMemory, row};
use ratel_task::Task;

const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;

/// False if the call succeeds with nothing to do.
pub fn screen(task: Task, call: &Call) -> Result<bool, Failure> {
    let [first, second, third, ..] = call.args;
    match call.number as u32 {
        __NR_mmap => mmap(task, call.args)?,
        __NR_munmap => {
            refuse_if(second == 0, Errno::EINVAL)?;
            pages(first, second, Errno::EINVAL)?;
            check_own(task, first, second, Errno::EINVAL)?
        }
        __NR_mprotect => return Ok(mprotect(task, first, second, third)?),
        __NR_mremap => mremap(task, call.args)?,
        // The translator writes the answer itself, so the page must be in and writable.
        __NR_arch_prctl if matches!(first as u32, ARCH_GET_FS | ARCH_GET_GS) => {
            task.memory().write_value(second, &0u64)?
        }
        _ => match row(call.number).map(|row| row.action) {
            Some(Action::Forward | Action::Emulate(_)) => {}
            _ => return Err(refusal(call)),
        },
    }
    Ok(true)
}

fn refuse_if(is_refused: bool, errno: Errno) -> Result<(), Errno> {
    if is_refused { Err(errno) } else { Ok(()) }
}

/// `foreign` is for memory of the translator's or the runtime's.
fn check_own(task: Task, address: u64, length: u64, foreign: Errno) -> Result<(), Errno> {
    refuse_if(touches_system(task.host, address, length), foreign)?;
    refuse_if(is_sealed(task.memory(), address, length), Errno::EPERM)
}

fn mmap(task: Task, [address, length, _, flags, fd, offset]: [u64; 6]) -> Result<(), Errno> {
    let has = |wanted: u32| flags as u32 & wanted != 0;
    refuse_if(!offset.is_multiple_of(PAGE_SIZE), Errno::EINVAL)?;
    refuse_if(!has(MAP_ANONYMOUS) && !task.caller().table().is_open(fd as i32), Errno::EBADF)?;
    refuse_if(length == 0, Errno::EINVAL)?;
    if !has(MAP_FIXED | MAP_FIXED_NOREPLACE) {
        return Ok(());
    }
    pages(address & !(PAGE_SIZE - 1), length, Errno::ENOMEM)?;
    match check_own(task, address, length, Errno::ENOMEM) {
        Err(Errno::EPERM) if has(MAP_FIXED_NOREPLACE) => Err(Errno::EEXIST),
        outcome => outcome,
    }
}

fn mprotect(task: Task, address: u64, length: u64, prot: u64) -> Result<bool, Errno> {
    let grows = u64::from(PROT_GROWSDOWN | PROT_GROWSUP);
    refuse_if(prot & grows == grows || !address.is_multiple_of(PAGE_SIZE), Errno::EINVAL)?;
    if length == 0 {
        return Ok(false);
    }
    let end = end_of_pages(address, length);
    refuse_if(end.is_none(), Errno::ENOMEM)?;
    let known = u64::from(PROT_READ | PROT_WRITE | PROT_EXEC | PROT_SEM) | grows;
    refuse_if(prot & !known != 0, Errno::EINVAL)?;
    if prot & grows != 0 {
        let first = task.kernel.space.lock().first_region(address..end.unwrap_or(address));
        let (start, is_stack) = first.ok_or(Errno::ENOMEM)?;
        let grows_up = prot & u64::from(PROT_GROWSUP) != 0;
        refuse_if(grows_up && start > address, Errno::ENOMEM)?;
        refuse_if(grows_up || !is_stack, Errno::EINVAL)?;
    }
    pages(address, length, Errno::ENOMEM)?;
    check_own(task, address, length, Errno::ENOMEM).map(|()| true)
}

fn mremap(task: Task, [address, length, new_length, flags, new, _]: [u64; 6]) -> Result<(), Errno> {
    let (known, has) =
        (MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, |it| flags & u64::from(it) != 0);
    let is_malformed = flags & !u64::from(known) != 0
        || flags != 0 && !has(MREMAP_MAYMOVE)
        || !address.is_multiple_of(PAGE_SIZE)
        || pages(0, new_length, Errno::EINVAL)?.is_empty();
    refuse_if(is_malformed, Errno::EINVAL)?;
    pages(address, 1, Errno::EFAULT)?;
    pages(address, length, Errno::EINVAL)?;
    check_own(task, address, length, Errno::EFAULT)?;
    if has(MREMAP_FIXED) { check_own(task, new, new_length, Errno::ENOMEM) } else { Ok(()) }
}
