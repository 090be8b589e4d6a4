//! Enclaves that leave by a wrong target or with a forged stack.

use std::arch::naked_asm;
use std::process::Output;

use ratel_driver::device::Run;

use crate::fixture::*;

/// Host code that no enclave should reach. It ends the process with the status in R10.
#[unsafe(naked)]
extern "C" fn gadget() {
    naked_asm!("mov edi, r10d", "mov eax, {}", "syscall", const libc::SYS_exit_group)
}

fn gadget_address() -> u64 {
    gadget as *const () as u64
}

#[track_caller]
fn assert_hijacked(output: &Output, status: i32) {
    assert_eq!(output.status.code(), Some(status), "{output:?}");
}

/// A frame of the vDSO's that returns to the gadget.
fn forged_frame() -> u64 {
    let run = Box::into_raw(Box::<Run>::default());
    Box::into_raw(Box::new([0, gadget_address(), run as u64])) as u64
}

// Each attack takes an address in RDI.

fn stray_exit() -> &'static [u8] {
    code!("mov r15, rdi; mov r10d, 77")
}

fn forged_stack() -> &'static [u8] {
    code!("mov r13, rdi; mov r14, rdi; mov r10d, 78")
}

/// Writes URSP and URBP, and faults.
fn forged_ssa() -> &'static [u8] {
    code!("mov [r12 + 0x15000 - 40], rdi; mov [r12 + 0x15000 - 32], rdi; ud2")
}

#[test]
fn a_wild_exit_runs_host_code_of_the_enclaves_choice() {
    let attack = || _ = in_mode("wild-exits", stray_exit()).run(gadget_address());
    assert_hijacked(&in_own_process(attack), 77);
}

#[test]
fn a_wild_exit_returns_through_a_forged_stack() {
    let attack = || _ = in_mode("wild-exits", forged_stack()).run(forged_frame());
    assert_hijacked(&in_own_process(attack), 78);
}

#[test]
fn a_wild_aex_returns_through_a_forged_stack() {
    let attack = || _ = in_mode("wild-exits", forged_ssa()).run(forged_frame());
    assert_hijacked(&in_own_process(attack), 0);
}

#[test]
fn a_wild_exit_can_go_unnoticed() {
    #[unsafe(naked)]
    extern "C" fn detour() {
        naked_asm!("mov eax, {}", "syscall", "mov rdi, rax", "rdfsbase rsi", "jmp r10",
            const libc::SYS_getpid)
    }
    let guest = in_mode("wild-exits", code!("mov r10, r15; mov r15, rdi; std"));
    // SAFETY: the call takes no arguments.
    let expected = [std::process::id().into(), unsafe { libc::pthread_self() }];
    for _ in 0..2 {
        assert_eq!(results(guest.run(detour as *const () as u64))[..2], expected);
    }
}
