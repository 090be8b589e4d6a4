//! What an AEX of the guest turns into: a page brought in, an emulated instruction, or a signal.

use crate::arch::notification;
use crate::arch::raw::{self, Source};
use crate::{current, instructions, observers::profile};
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use linux_raw_sys::general::{BUS_ADRERR, SEGV_ACCERR, SEGV_MAPERR};
use ratel_abi::config::{defence, flags};
use ratel_mm::map::{Access, Violation, Zone};
use ratel_sgx_arch::{PAGE_SIZE, page_fault, vector};
use ratel_syscalls::ProgramMemory;
use ratel_task::signals::{self, SigInfo, Signal, exception, frame::Trap};
use ratel_task::{Interrupt, Task, ThreadState};
use ratel_x86::fault::{self, Diagnosis};
use ratel_x86::next_access::{NextAccess, next_access};
use zerocopy::transmute;

/// No instruction is longer.
const CODE_BYTES: usize = 16;

/// The driver can refuse a touch that races with another, but not this often.
const READS_OF_CODE: usize = 4;

/// A fault that the map does not explain is retried, since another thread may just have changed
/// the map. This many in a row are not a race.
const MAX_UNEXPLAINED: u32 = 10_000;

enum Verdict {
    /// The instruction can run now.
    Resolved,
    Unexplained,
    Signal(SigInfo, Trap),
}

pub extern "C" fn on_interrupt(local: &mut ThreadState) {
    static UNEXPLAINED: AtomicU32 = AtomicU32::new(0);
    let task = current();
    let has_stepped = local.lease_faults.end_step(task, &mut local.context.registers.rip);
    let verdict = match local.interrupt {
        _ if has_stepped => Verdict::Resolved,
        Interrupt::Asynchronous => {
            profile::take_tick(task, local);
            return finish_interrupt(task, local);
        }
        Interrupt::Recorded(trap) => recorded(task, local, trap),
        Interrupt::Alleged if task.host.defends(defence::FAULT_CHECK) => alleged(task, local),
        Interrupt::Alleged => exception(local, vector::GP),
    };
    let unexplained = match verdict {
        Verdict::Unexplained => UNEXPLAINED.load(Relaxed) + 1,
        Verdict::Resolved => 0,
        Verdict::Signal(info, trap) => {
            signals::translator::deliver_fault(task, local, &info, trap);
            0
        }
    };
    if unexplained > MAX_UNEXPLAINED {
        task.host.abort(format_args!(
            "the enclave stopped because the host keeps reporting a fault that neither the CPU \
             nor the program's memory map confirms"
        ));
    }
    UNEXPLAINED.store(unexplained, Relaxed);
    finish_interrupt(task, local);
    let pc = local.context.registers.rip;
    local.lease_faults.begin_step(task, &mut local.context.registers.rip, || {
        let (code, _) = code_at(task, pc);
        fault::movable_length(&code).map(|length| code[..length].into())
    });
}

/// The host chooses when the guest is interrupted, so it must not step it this way either.
pub fn finish_interrupt(task: Task, local: &mut ThreadState) {
    signals::handle_pending(task, local);
    if task.host.config.has_aex_notify() {
        let ((code, length), gs_base) =
            (code_at(task, local.context.registers.rip), task.thread.gs_base.load(Relaxed));
        let [gprs @ .., _, pc]: [u64; 18] = transmute!(local.context.registers);
        let access = next_access(u128::from_le_bytes(code), length, &gprs, pc, gs_base);
        // Otherwise the instruction is about to fault.
        let memory = task.kernel.space.lock();
        let if_ready = |address: u64, access| match address.checked_add(1) {
            Some(end) if memory.is_ready(&(address..end), access) => address,
            _ => 0,
        };
        let (read, write) =
            (if_ready(access.read, Access::Read), if_ready(access.write, Access::Write));
        notification::prefetch_on_return(pc, NextAccess { read, write });
    }
}

fn recorded(task: Task, local: &mut ThreadState, trap: Trap) -> Verdict {
    let is_hidden_code = trap.error_code & (page_fault::FETCH | page_fault::EPCM)
        == page_fault::FETCH
        && trap.address >= task.host.config.code_cache.start;
    match trap.vector {
        // Only the host's page tables have refused it.
        vector::PF if is_hidden_code => Verdict::Unexplained,
        vector::PF if trap.error_code & page_fault::FETCH != 0 => task
            .host
            .abort(format_args!("DynamoRIO jumped to {:#x}, which holds no code", trap.address)),
        vector::PF => {
            let writes = trap.error_code & page_fault::WRITE != 0;
            let access = if writes { Access::Write } else { Access::Read };
            profile::faults::around_touch(task, local, trap.address, access, |local| {
                touch(task, local, trap.address..trap.address.saturating_add(1), access)
            })
        }
        vector::UD => undefined(task, local),
        vector => exception(local, vector),
    }
}

fn undefined(task: Task, local: &mut ThreadState) -> Verdict {
    let ((code, _), registers) =
        (code_at(task, local.context.registers.rip), &mut local.context.registers);
    let gs_base = task.thread.gs_base.load(Relaxed);
    let load = |address| task.translator_memory().read_value(address).ok();
    let failed = || fault::failed_check(&code, registers, gs_base, load);
    match task.host.has(flags::ISOLATE).then(failed).flatten() {
        Some(Diagnosis::GeneralProtection) => exception(local, vector::GP),
        Some(Diagnosis::StackFault) => exception(local, vector::SS),
        // To the program, whatever is there is not mapped.
        Some(Diagnosis::Touches(touches)) => {
            let (range, access) = &touches[0];
            page_fault(Signal::SEGV, SEGV_MAPERR, range.start, *access, false)
        }
        Some(Diagnosis::MayTouch(..)) | None => {
            match instructions::emulate(task.host, &code, registers) {
                None => Verdict::Resolved,
                Some(vector) => exception(local, vector),
            }
        }
    }
}

/// Believes the host only if the instruction must fault. SGX2 would have recorded any fault but #SS.
fn alleged(task: Task, local: &mut ThreadState) -> Verdict {
    let gs_base = task.thread.gs_base.load(Relaxed);
    match fault::diagnose(
        &code_at(task, local.context.registers.rip).0,
        &local.context.registers,
        gs_base,
    ) {
        Diagnosis::StackFault => exception(local, vector::SS),
        _ if task.host.is_sgx2() => Verdict::Unexplained,
        Diagnosis::GeneralProtection => exception(local, vector::GP),
        Diagnosis::MayTouch(range, access) => {
            let last = touch(task, local, range.end - 1..range.end, access);
            match (touch(task, local, range.start..range.start.saturating_add(1), access), last) {
                (signal @ Verdict::Signal(..), Verdict::Signal(..)) => signal,
                (Verdict::Resolved, _) | (_, Verdict::Resolved) => Verdict::Resolved,
                _ => Verdict::Unexplained,
            }
        }
        Diagnosis::Touches(touches) => {
            let (public, private): (alloc::vec::Vec<_>, _) =
                touches.into_iter().partition(|(range, _)| task.host.is_public(range.start));
            let mut verdicts = private
                .into_iter()
                .chain(public)
                .map(|(range, access)| touch(task, local, range, access));
            verdicts
                .find(|verdict| !matches!(verdict, Verdict::Unexplained))
                .unwrap_or(Verdict::Unexplained)
        }
    }
}

fn exception(local: &ThreadState, vector: u8) -> Verdict {
    let trap = Trap { vector, ..Trap::default() };
    Verdict::Signal(exception::signal_for(vector, &local.context), trap)
}

fn touch(task: Task, local: &mut ThreadState, range: Range<u64>, access: Access) -> Verdict {
    // No range holds the very last address.
    if range.start == u64::MAX {
        return page_fault(Signal::SEGV, SEGV_MAPERR, range.start, access, false);
    }
    let mut memory = task.kernel.space.lock();
    let was_ready = memory.is_ready(&range, access);
    let (address, violation) = match memory.prepare(range.clone(), access) {
        Err((address, Violation::NeedsLease)) => {
            drop(memory);
            let leased = local.lease_faults.resolve(
                task,
                &local.context.registers,
                address..range.end,
                access,
            );
            let Err(violation) = leased else { return Verdict::Resolved };
            memory = task.kernel.space.lock();
            (address, violation)
        }
        Err(violation) => violation,
        Ok(())
            if task.host.is_public(range.start)
                && local.lease_faults.public_reopenings != memory.public_reopenings() =>
        {
            local.lease_faults.public_reopenings = memory.public_reopenings();
            return Verdict::Resolved;
        }
        // That memory is the host's anyway, and so is the length of the file behind it.
        Ok(()) if task.host.is_public(range.start) => (range.start, Violation::BeyondFile),
        Ok(()) if was_ready => return Verdict::Unexplained,
        Ok(()) => return Verdict::Resolved,
    };
    memory.note_wild_touch(address);
    let (signal, code) = match violation {
        Violation::Unmapped => (Signal::SEGV, SEGV_MAPERR),
        Violation::Forbidden => (Signal::SEGV, SEGV_ACCERR),
        Violation::BeyondFile => (Signal::BUS, BUS_ADRERR),
        Violation::NeedsLease => unreachable!("it has been asked for"),
        Violation::Withheld => {
            task.kernel.space.explain_withheld();
            (Signal::BUS, BUS_ADRERR)
        }
    };
    let is_present = memory.accessible(&(address..address.saturating_add(1)), Access::Read) != 0;
    page_fault(signal, code, address, access, is_present)
}

fn page_fault(
    signal: Signal,
    code: u32,
    address: u64,
    access: Access,
    is_present: bool,
) -> Verdict {
    let error_code = page_fault::USER
        | if access == Access::Write { page_fault::WRITE } else { 0 }
        | if is_present && signal == Signal::SEGV { page_fault::PRESENT } else { 0 };
    Verdict::Signal(
        SigInfo::fault(signal, code, address),
        Trap { vector: vector::PF, error_code, address },
    )
}

/// The bytes of one of the guest's instructions, padded with zeros where its pages end, and how many
/// there are.
fn code_at(task: Task, pc: u64) -> ([u8; CODE_BYTES], u64) {
    let (mut code, memory) = ([0; CODE_BYTES], task.kernel.space.lock());
    let holds_code = |length: &u64| {
        let range = pc..pc.saturating_add(*length);
        memory.zone_of(&range) == Some(Zone::Translator) && memory.is_ready(&range, Access::Read)
    };
    let on_this_page = (PAGE_SIZE - pc % PAGE_SIZE).min(CODE_BYTES as u64);
    let Some(length) = [CODE_BYTES as u64, on_this_page].into_iter().find(holds_code) else {
        task.host.abort(format_args!("DynamoRIO jumped to {pc:#x}, which holds no code"));
    };
    // Zeros would decode as a store.
    let mut read = || raw::copy((&mut code[..length as usize]).into(), Source::foreign(pc, length));
    if !(0..READS_OF_CODE).any(|_| read().is_ok() || !task.host.defends(defence::HIDDEN_PAGES)) {
        task.host.lied("it took away pages that the enclave holds");
    }
    (code, length)
}
