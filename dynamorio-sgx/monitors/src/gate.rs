//! The client's calls to the runtime.

use crate::dr::Registers;
use core::arch::asm;
use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ratel_abi::gate::{self, ProgramCall};
use ratel_abi::isolation::{Plan, Step};
use ratel_abi::watchpoint::Watchpoint;

/// # Safety
/// The arguments are what `ratel_abi::gate` specifies for `number`.
unsafe fn call(number: u64, args: &[u64]) -> u64 {
    let arg = |index| args.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: FS always points to the runtime's block, whose first word is the gate. That changes
    // only RAX, RCX, R11 and the memory that the caller names.
    unsafe {
        asm!(
            "2: lea rcx, [rip + 3f]",
            "jmp qword ptr fs:[0]",
            "jmp 2b",
            "3:",
            inout("rax") number => result,
            in("rdi") arg(0),
            in("rsi") arg(1),
            in("rdx") arg(2),
            in("r10") arg(3),
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

/// For a profile. Any other run pays for this call only once.
pub fn code_changed(pc: u64) {
    static IS_UNWANTED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the runtime touches no memory for it.
    if !IS_UNWANTED.load(Relaxed) && unsafe { call(gate::CODE_CHANGED, &[pc]) } == 0 {
        IS_UNWANTED.store(true, Relaxed);
    }
}

/// EAX, EBX, ECX and EDX.
pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let mut answer = [0; 4];
    // SAFETY: the runtime writes four words to `answer`.
    unsafe { call(gate::CPUID, &[leaf.into(), subleaf.into(), &raw mut answer as u64]) };
    answer
}

pub fn timestamp(aux: Option<&mut u32>) -> u64 {
    let aux = aux.map_or(0, |aux| &raw mut *aux as u64);
    // SAFETY: the runtime writes one word to `aux`, unless that is null.
    unsafe { call(gate::TIMESTAMP, &[aux]) }
}

/// See [`gate::HAS_TIMESTAMP`].
pub fn has_timestamp() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { call(gate::HAS_TIMESTAMP, &[]) != 0 }
}

/// See [`gate::COUNTS_INSTRUCTIONS`].
pub fn counts_instructions() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { call(gate::COUNTS_INSTRUCTIONS, &[]) != 0 }
}

/// See [`gate::SIGNAL_TRAMPOLINE`].
pub fn trampoline() -> u64 {
    // SAFETY: the call takes no pointer.
    unsafe { call(gate::SIGNAL_TRAMPOLINE, &[]) }
}

/// Returns bits of [`gate::verdict`].
pub fn announce(program_call: &mut ProgramCall) -> u64 {
    // SAFETY: the runtime writes only within the borrowed structure.
    unsafe { call(gate::PROGRAM_CALL, &[&raw mut *program_call as u64]) }
}

pub fn report_result(result: i64) {
    // SAFETY: the call takes no pointer.
    unsafe { call(gate::PROGRAM_RESULT, &[result as u64]) };
}

pub fn report_unsupported(name: &CStr) {
    // SAFETY: the runtime reads `name` up to its NUL.
    unsafe { call(gate::UNSUPPORTED, &[name.as_ptr() as u64]) };
}

/// Does not return if it `stops` the program.
pub fn report_violation(monitor: &CStr, what: &CStr, pc: u64, stops: bool) {
    let args = [monitor.as_ptr() as u64, what.as_ptr() as u64, pc, stops.into()];
    // SAFETY: the runtime reads both strings up to their NULs.
    unsafe { call(gate::VIOLATION, &args) };
}

/// Returns the mask.
pub fn plan_checks(steps: &[Step], plans: &mut [Plan]) -> u64 {
    assert_eq!(steps.len(), plans.len());
    let args = [steps.as_ptr() as u64, plans.as_mut_ptr() as u64, steps.len() as u64];
    // SAFETY: the runtime reads the steps, and writes a valid plan for each.
    let mask = unsafe { call(gate::PLAN_CHECKS, &args) };
    assert!(mask.is_multiple_of(4096), "it is an errno");
    mask
}

/// See [`gate::IS_DEBUGGED`].
pub fn is_debugged() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { call(gate::IS_DEBUGGED, &[]) != 0 }
}

/// See [`gate::NEXT_BREAKPOINT`].
pub fn next_breakpoint(pc: u64) -> u64 {
    // SAFETY: the call takes no pointer.
    unsafe { call(gate::NEXT_BREAKPOINT, &[pc]) }
}

pub fn watchpoint(index: usize) -> Option<Watchpoint> {
    let mut found = Watchpoint::default();
    // SAFETY: the runtime writes one such structure, whose fields may have any values.
    (unsafe { call(gate::WATCHPOINT, &[index as u64, &raw mut found as u64]) } != 0)
        .then_some(found)
}

/// See [`gate::CHECK_POINTS`].
pub fn must_leave_cache(registers: &Registers) -> bool {
    // SAFETY: the runtime only reads the registers.
    unsafe { call(gate::CHECK_POINTS, &[&raw const *registers as u64]) != 0 }
}

/// Of reserved memory.
pub fn commit(address: u64, size: u64, prot: u32) {
    let number = linux_raw_sys::general::__NR_mprotect.into();
    // SAFETY: the call only makes pages usable.
    assert_eq!(unsafe { call(number, &[address, size, prot.into()]) }, 0);
}

/// Adds to the count of instructions, whether or not the runtime wants that.
pub fn count(instructions: u64) {
    // SAFETY: FS always points to the runtime's block, and this word of it is for such counts.
    unsafe {
        asm!("add fs:[{}], {}", const gate::INSTRUCTIONS_OFFSET, in(reg) instructions, options(nostack))
    };
}
