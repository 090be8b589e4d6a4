//! Enclaves that leave by a wrong target or with a forged stack, and the checks of a confined exit.
//! These need no protection keys.

use std::arch::naked_asm;
use std::process::Output;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use ratel_driver::device::Run;
use ratel_driver::signals::{self, AfterSignal};
use ratel_driver::{BadExit, Exit, Leaf};
use ratel_sgx_arch::vector;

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

#[test]
fn a_confined_exit_runs_nothing_at_a_stray_target() {
    let guest = confined("wild-exits", stray_exit());
    let key = guest.key();
    // Host code, unmapped memory, the enclave itself, the kernel, and the vsyscall page.
    for target in
        [gadget_address(), 8, guest.base + BODY, 0xffff << 48 | 1 << 47, !0 << 24 | 0x60_0000]
    {
        assert_eq!(guest.run_confined(&key, target), Err(BadExit::Target { target }));
    }
}

#[test]
fn no_other_byte_near_the_stub_is_a_way_out() {
    let guest = confined("", code!("add r15, rdi; mov rdi, r15"));
    let key = guest.key();
    let right = results(guest.run_confined(&key, 0).unwrap())[0];
    for distance in (-200..200).filter(|&distance| distance != 0) {
        let target = right.wrapping_add_signed(distance);
        assert_eq!(guest.run_confined(&key, distance as u64), Err(BadExit::Target { target }));
    }
}

#[test]
fn a_confined_exit_uses_no_forged_stack() {
    let guest = confined("wild-exits", forged_stack());
    let key = guest.key();
    results(sgx2(code!("nop")).run(0));
    // SAFETY: all zeros are a valid `stack_t`, and the call only fills it.
    let signal_stack = unsafe {
        let mut stack = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        stack.ss_sp as u64 + stack.ss_size as u64 / 2
    };
    for stack in [forged_frame(), 0, 1 << 60, signal_stack] {
        assert_eq!(guest.run_confined(&key, stack), Err(BadExit::Stack { rsp: stack, rbp: stack }));
    }
    for body in [code!("inc r13"), code!("inc r14")] {
        let guest = confined("", body);
        assert!(matches!(guest.run_confined(&guest.key(), 0), Err(BadExit::Stack { .. })));
    }
}

#[test]
fn a_confined_aex_uses_no_forged_stack() {
    let (guest, stack) = (confined("wild-exits", forged_ssa()), forged_frame());
    let forged = Err(BadExit::AexStack { rsp: stack, rbp: stack });
    assert_eq!(guest.run_confined(&guest.key(), stack), forged);

    signals::install(&platform(""), 46, |_, _, _| AfterSignal::Interrupt).unwrap();
    let guest = confined(
        "aex=1,aex-signal=46,aex-focus=4096",
        code!(
            "movq xmm0, rdi; punpcklqdq xmm0, xmm0; movups [r12 + 0x15000 - 40], xmm0; 2: jmp 2b"
        ),
    );
    let key = guest.key();
    let mut exit = guest.run_confined(&key, stack);
    while exit == Ok(Exit::Interrupted) {
        exit = guest.resume_confined(&key);
    }
    assert_eq!(exit, forged);
}

#[test]
fn the_enclave_can_neither_see_nor_clear_the_trap_flag() {
    let guest = confined("", code!("pushfq; pop rsi; and esi, 0x100; push 0; popfq; add r15, rdi"));
    let key = guest.key();
    assert_eq!(results(guest.run_confined(&key, 0).unwrap())[1], 0);
    assert!(matches!(guest.run_confined(&key, 1), Err(BadExit::Target { .. })));
}

#[test]
fn the_trap_flag_outlasts_aexs_and_leaves() {
    // It faults once, has its handler skip the fault, and runs EREPORT before it strays.
    let body = code!(
        "test eax, eax; jz 2f; add qword ptr [r12 + 0x15000 - 48], 2; jmp 3f",
        "2: ud2; lea rbx, [r12 + 0x11000]; mov rcx, rbx; lea rdx, [rbx + 512]; enclu; mov r15, rdi",
        "3:",
    );
    for modes in ["", "aex=5", "step", "dirty-entry"] {
        let (guest, target) = (confined(modes, body), gadget_address());
        let key = guest.key();
        assert_eq!(guest.run_confined(&key, target), Ok(UD));
        results(guest.run_confined(&key, 0).unwrap());
        assert_eq!(guest.resume_confined(&key), Err(BadExit::Target { target }));
    }
}

#[test]
fn a_confined_entry_passes_registers_and_reports_faults() {
    let guest = confined("", code!("inc rdi; inc rsi; inc rdx; inc r8; mov r9, rbx; std"));
    let (key, tcs) = (guest.key(), guest.base + FIRST_TCS);
    let enter = |tcs, leaf| guest.enclave.enter_confined(&key, tcs, leaf, [1, 2, 3, 4, 0]).unwrap();
    assert_eq!(enter(tcs, Leaf::Enter), Exit::Exited([2, 3, 4, 5, tcs]));
    assert_eq!(enter(tcs + 8, Leaf::Enter), ENTRY_GP);
    assert_eq!(enter(tcs, Leaf::Resume), ENTRY_GP);

    let guest = confined("", code!("mov byte ptr [r12 + 0x20008], 1"));
    assert_eq!(guest.run_confined(&guest.key(), 0), Ok(guest.page_fault(HEAP, 0x8007)));
}

#[test]
fn the_stack_of_a_confined_entry_cannot_be_written() {
    let guest = confined("", code!("mov qword ptr [r14 - 8], 0"));
    let exit = guest.run_confined(&guest.key(), 0);
    assert!(matches!(exit, Ok(Exit::Exception { vector: vector::PF, .. })), "{exit:x?}");
}

#[test]
fn a_confined_enclave_has_no_other_way_in() {
    let output = in_own_process(|| _ = confined("", code!("nop")).run(0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("needs `enter_confined`"));
}

#[test]
fn signals_may_strike_anywhere_in_a_confined_transition() {
    assert_finished(&in_own_process(|| enter_under_a_stream_of(&[43, 44])));
}

/// A pending SIGTRAP makes the kernel drop the trap's own.
#[test]
fn a_sent_sigtrap_may_strike_anywhere_in_a_confined_transition() {
    assert_finished(&in_own_process(|| enter_under_a_stream_of(&[43, 44, libc::SIGTRAP])));
}

fn enter_under_a_stream_of(sent: &[i32]) {
    signals::install(&platform(""), 43, |_, _, _| AfterSignal::Interrupt).unwrap();
    for signal in [44, libc::SIGTRAP] {
        signals::install(&platform(""), signal, |_, _, _| AfterSignal::Resume).unwrap();
    }
    let guest = confined(
        "",
        code!("mov rsi, rdi; test edi, 1; cmovz rsi, r15; mov r15, rsi; xor esi, esi"),
    );
    // SAFETY: the call takes no arguments.
    let (thread, key, done) = (unsafe { libc::gettid() }, guest.key(), AtomicBool::new(false));
    let wrong = std::thread::scope(|scope| {
        scope.spawn(|| {
            for signal in sent.iter().copied().cycle().take_while(|_| !done.load(SeqCst)) {
                // SAFETY: the call takes no pointers.
                unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, signal) };
                std::thread::sleep(Duration::from_micros(10));
            }
        });
        let (mut interruptions, mut round, mut wrong) = (0, 0, None);
        while interruptions < 500 && wrong.is_none() {
            round += 1;
            let mut exit = guest.run_confined(&key, round);
            while exit == Ok(Exit::Interrupted) {
                interruptions += 1;
                exit = guest.resume_confined(&key);
            }
            let expected = match round % 2 {
                0 => Ok(Exit::Exited([round, 0, 0, 0, 0])),
                _ => Err(BadExit::Target { target: round }),
            };
            wrong = Some(exit).filter(|&exit| exit != expected);
        }
        done.store(true, SeqCst);
        wrong
    });
    assert_eq!(wrong, None);
}
