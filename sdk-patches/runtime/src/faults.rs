//! What an AEX of the guest turns into: a page brought in, an emulated instruction, or a signal.

use crate::arch::raw::{self, Source};
use crate::memory::{self, GuestMemory, is_public};
use crate::threads::{self, Local};
use crate::{enclave, host, instructions, profile, signals};
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use linux_raw_sys::general::{BUS_ADRERR, SEGV_ACCERR, SEGV_MAPERR};
use ratel_abi::config::{defence, flags};
use ratel_core::exception;
use ratel_core::fault::{self, Diagnosis};
use ratel_core::memory::{Access, Area, Violation, page_floor};
use ratel_core::signal::{SigInfo, Signal};
use ratel_core::signal_frame::Trap;
use ratel_sgx_arch::{PAGE_SIZE, page_fault, vector};
use ratel_syscalls::ProgramMemory;

const LONGEST_INSTRUCTION: usize = 15;

/// A fault that the map does not explain is retried, since another thread may just have changed
/// the map. This many in a row are not a race.
const MAX_UNEXPLAINED: u32 = 10_000;

/// What the primary handler found.
#[derive(Clone, Copy)]
pub enum Interrupt {
    Asynchronous,
    /// The CPU recorded this fault in the SSA.
    Recorded(Trap),
    /// Only the host says that there was a fault.
    Alleged,
}

enum Verdict {
    /// The instruction can run now.
    Mended,
    Unexplained,
    Signal(SigInfo, Trap),
}

pub extern "C" fn on_interrupt(local: &mut Local) {
    static UNEXPLAINED: AtomicU32 = AtomicU32::new(0);
    let verdict = match local.interrupt {
        Interrupt::Asynchronous => {
            profile::take_tick(local);
            return signals::attend(local);
        }
        Interrupt::Recorded(trap) => recorded(local, trap),
        Interrupt::Alleged if enclave::defends(defence::FAULT_CHECK) => alleged(local),
        Interrupt::Alleged => exception(local, vector::GP),
    };
    let unexplained = match verdict {
        Verdict::Unexplained => UNEXPLAINED.load(Relaxed) + 1,
        Verdict::Mended => 0,
        Verdict::Signal(info, trap) => {
            signals::translator::deliver_fault(local, &info, trap);
            0
        }
    };
    if unexplained > MAX_UNEXPLAINED {
        host::abort(format_args!(
            "the enclave stopped because the host keeps reporting a fault that neither the CPU \
             nor the program's memory map confirms"
        ));
    }
    UNEXPLAINED.store(unexplained, Relaxed);
    signals::attend(local);
}

fn recorded(local: &mut Local, trap: Trap) -> Verdict {
    match trap.vector {
        vector::PF if trap.error_code & page_fault::FETCH != 0 => host::abort(format_args!(
            "DynamoRIO jumped to {:#x}, which holds no code",
            trap.address
        )),
        vector::PF => {
            let writes = trap.error_code & page_fault::WRITE != 0;
            let access = if writes { Access::Write } else { Access::Read };
            touch(trap.address..trap.address.saturating_add(1), access)
        }
        vector::UD => undefined(local),
        vector => exception(local, vector),
    }
}

fn undefined(local: &mut Local) -> Verdict {
    let (code, registers) = (code_at_pc(local), &mut local.context.registers);
    let gs_base = threads::current().gs_base.load(Relaxed);
    let load = |address| GuestMemory::Translator.read_value(address).ok();
    let failed = || fault::failed_check(&code, registers, gs_base, load);
    match enclave::has(flags::ISOLATE).then(failed).flatten() {
        Some(Diagnosis::GeneralProtection) => exception(local, vector::GP),
        Some(Diagnosis::StackFault) => exception(local, vector::SS),
        // To the program, whatever is there is not mapped.
        Some(Diagnosis::Touches(touches)) => {
            let (range, access) = &touches[0];
            page_fault(Signal::SEGV, SEGV_MAPERR, range.start, *access, false)
        }
        None => match instructions::emulate(&code, registers) {
            None => Verdict::Mended,
            Some(vector) => exception(local, vector),
        },
    }
}

/// Believes the host only if the instruction must fault.
fn alleged(local: &Local) -> Verdict {
    let gs_base = threads::current().gs_base.load(Relaxed);
    match fault::diagnose(&code_at_pc(local), &local.context.registers, gs_base) {
        Diagnosis::GeneralProtection => exception(local, vector::GP),
        Diagnosis::StackFault => exception(local, vector::SS),
        Diagnosis::Touches(touches) => {
            let (public, private): (alloc::vec::Vec<_>, _) =
                touches.into_iter().partition(|(range, _)| is_public(range.start));
            let mut verdicts =
                private.into_iter().chain(public).map(|(range, access)| touch(range, access));
            verdicts
                .find(|verdict| !matches!(verdict, Verdict::Unexplained))
                .unwrap_or(Verdict::Unexplained)
        }
    }
}

fn exception(local: &Local, vector: u8) -> Verdict {
    let trap = Trap { vector, ..Trap::default() };
    Verdict::Signal(exception::signal_for(vector, &local.context), trap)
}

fn touch(range: Range<u64>, access: Access) -> Verdict {
    let mut memory = memory::lock();
    let was_ready = memory.is_ready(&range, access);
    let (address, violation) = match memory.prepare(range.clone(), access) {
        Err(violation) => violation,
        // That memory is the host's anyway, and so is the length of the file behind it.
        Ok(()) if is_public(range.start) => (range.start, Violation::BeyondFile),
        Ok(()) if was_ready => return Verdict::Unexplained,
        Ok(()) => return Verdict::Mended,
    };
    let (signal, code) = match violation {
        Violation::Unmapped => (Signal::SEGV, SEGV_MAPERR),
        Violation::Forbidden => (Signal::SEGV, SEGV_ACCERR),
        Violation::BeyondFile => (Signal::BUS, BUS_ADRERR),
        Violation::Withheld => {
            memory::explain_withheld();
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

/// The bytes of the guest's next instruction, padded with zeros where its page ends.
fn code_at_pc(local: &Local) -> [u8; LONGEST_INSTRUCTION] {
    let (pc, mut code) = (local.context.registers.rip, [0; LONGEST_INSTRUCTION]);
    if memory::lock().area_of(&(pc..pc.saturating_add(LONGEST_INSTRUCTION as u64)))
        != Some(Area::Translator)
    {
        host::abort(format_args!("DynamoRIO jumped to {pc:#x}, which holds no code"));
    }
    let on_this_page = (page_floor(pc) + PAGE_SIZE - pc).min(LONGEST_INSTRUCTION as u64);
    for length in [on_this_page, LONGEST_INSTRUCTION as u64] {
        let _ = raw::copy((&mut code[..length as usize]).into(), Source::foreign(pc, length));
    }
    code
}

/// Completes a fault that the translator has traced to the program's instruction at `pc`.
pub fn as_the_program_sees_it(info: SigInfo, trap: Trap, pc: u64) -> (SigInfo, Trap) {
    let raised_by_the_cpu = trap.vector != 0 || info.signal() == Signal::FPE;
    if raised_by_the_cpu {
        return (exception::at_pc(info, pc), trap);
    }
    // The translator found that it could not fetch or decode the instruction.
    if info.signal() == Signal::ILL {
        return (
            exception::illegal_instruction(pc),
            Trap { vector: vector::UD, ..Trap::default() },
        );
    }
    let address = info.fields[0];
    let is_mapped = address < enclave::config().program.end || is_public(address);
    let is_mapped = is_mapped && memory::lock().region(address).is_some();
    let code = if is_mapped { SEGV_ACCERR } else { SEGV_MAPERR };
    let error_code = page_fault::USER | page_fault::FETCH | u32::from(is_mapped);
    (SigInfo::fault(Signal::SEGV, code, address), Trap { vector: vector::PF, error_code, address })
}
