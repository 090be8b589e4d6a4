//! Instructions that behave differently inside an enclave.

use std::arch::x86_64::{__cpuid, _rdtsc};
use std::process::Command;

use ratel_driver::{SgxVersion, release_thread};
use ratel_sgx_arch::secinfo::{R, REG, W, X};

use crate::fixture::*;
use crate::signer;

#[track_caller]
fn assert_illegal(guest: &Guest) {
    assert_eq!(guest.run(0), UD);
    let frame = guest.frame();
    assert_eq!((frame.rip, frame.gprs[0], frame.exit_info), (guest.base + BODY, 0, 0x8000_0306));
}

#[test]
fn syscall_is_illegal() {
    require("syscall-dispatch");
    assert_illegal(&sgx2(code!("syscall")));
    assert_illegal(&sgx2(code!("int 0x80")));
}

#[test]
fn cpuid_is_illegal_inside_and_works_outside() {
    require("cpuid-faulting");
    let before = __cpuid(0);
    assert_illegal(&sgx2(code!("cpuid")));
    assert_eq!(__cpuid(0), before);
}

#[test]
fn rdtsc_is_illegal_on_sgx1_only() {
    require("tsc-faulting");
    // SAFETY: every x86-64 CPU has RDTSC.
    let now = || unsafe { _rdtsc() };
    let before = (now(), std::time::Instant::now());
    assert_illegal(&sgx1(code!("rdtsc")));
    assert_illegal(&sgx1(code!("rdtscp")));
    assert!(now() > before.0 && std::time::Instant::now() > before.1);
    assert!(std::thread::spawn(now).join().unwrap() > before.0);
    results(sgx2(code!("rdtsc; rdtscp")).run(0));
}

#[test]
fn a_released_thread_can_exec_and_enter_again() {
    let guest = sgx1(code!("nop"));
    results(guest.run(0));
    release_thread();
    assert!(Command::new("date").output().unwrap().status.success());
    results(guest.run(0));
}

#[test]
fn a_released_thread_is_restricted_again_at_its_next_entry() {
    require("tsc-faulting");
    let guest = sgx1(code!("rdtsc"));
    results(sgx1(code!("nop")).run(0));
    release_thread();
    assert_eq!(guest.run(0), UD);
}

#[test]
fn interrupts_and_port_io_raise_ud() {
    for body in [
        code!("int3"),
        code!(".byte 0xcd, 3"),
        code!("int 4"),
        code!("int 0x21"),
        code!("in al, dx"),
        code!("rep outsb"),
        code!(".byte 0x66; enclu"),
    ] {
        assert_illegal(&sgx2(body));
    }
    assert_eq!(sgx2(code!("hlt")).run(0), GP);
}

#[test]
fn step_mode_catches_what_the_cpu_would_run() {
    for body in [
        code!("cpuid"),
        code!("sysenter"),
        code!("rdpmc"),
        code!("iretq"),
        code!("retfq"),
        code!(".byte 0xff, 0x2c, 0x24"),
        code!(".byte 0xff, 0x1c, 0x24"),
        code!("mov ds, eax"),
        code!("pop fs"),
        code!("lgs eax, [rsp]"),
        code!("sgdt [rsp - 16]"),
        code!("sidt [rsp - 16]"),
        code!("sldt eax"),
        code!("str eax"),
        code!("smsw eax"),
        code!("vmcall"),
    ] {
        assert_illegal(&in_mode("step", body));
    }
    results(in_mode("step", code!("mov eax, ds; xor ecx, ecx; xgetbv; rdtsc; pause")).run(0));
}

#[test]
fn the_trap_flag_is_neither_obeyed_nor_shown() {
    for modes in ["", "step"] {
        let guest = in_mode(modes, code!("push 0x102; popfq; nop; nop; pushfq; pop rdi"));
        assert_eq!(results(guest.run(0))[0], 0x202);
    }
}

#[test]
fn code_outside_the_enclave_cannot_run() {
    extern "C" fn harmless() {}
    let call = code!("call rdi");
    assert_eq!(sgx2(call).run(c"data".as_ptr() as u64), GP);
    assert_eq!(sgx2(call).run(0), GP);
    assert_eq!(sgx2(code!("jmp r15")).run(0), GP);
    assert_eq!(in_mode("step", call).run(harmless as *const () as u64), GP);
}

#[test]
fn host_code_that_makes_a_system_call_cannot_run() {
    require("syscall-dispatch");
    assert_eq!(sgx2(code!("call rdi")).run(libc::getppid as *const () as u64), GP);
}

#[test]
fn entry_leaves_and_unknown_ones_raise_gp() {
    for leaf in [2, 3, 8, 100] {
        assert_eq!(sgx2(code!("mov eax, edi; enclu")).run(leaf), GP);
    }
}

/// The first page of its heap is one whose fetches the simulator traps.
fn with_a_lone_enclu(body: &'static [u8]) -> Guest {
    let mut page = [0xcc; PAGE as usize];
    *page.last_chunk_mut().unwrap() = [0x0f, 0x01, 0xd7];
    let builder = Builder::new(SgxVersion::Two, "", body);
    let (guest, mut measurement) = builder.add_pages();
    guest.enclave.add_pages(HEAP, PAGE, REG | R | W | X, Some(&page)).unwrap();
    measurement.add_page(HEAP, REG | R | W | X, Some(&page));
    let mut sigstruct = signer::unsigned(&builder.secs, measurement.finish());
    signer::sign(&mut sigstruct, 0);
    guest.enclave.init(&sigstruct).unwrap();
    guest
}

#[test]
fn the_page_of_a_lone_enclu_behaves_as_any_other() {
    let guest = || {
        let call =
            code!("mov rbp, r13; mov rsp, r14; mov rbx, r15; mov eax, 4; add rdi, r12; jmp rdi");
        with_a_lone_enclu(call)
    };
    let enclu = HEAP + PAGE - 3;

    let leaves = guest();
    assert_eq!(results(leaves.run(enclu))[0], leaves.base + enclu);
    assert_eq!(leaves.peek::<[u8; 4]>(enclu - 1), [0xcc, 0x0f, 0x01, 0xd7]);
    assert_eq!(leaves.run(HEAP), UD);
    assert_eq!(leaves.frame().rip, leaves.base + HEAP);

    let closed = guest();
    closed.enclave.protect(closed.pages(HEAP, 1), RW).unwrap();
    assert_eq!(closed.run(enclu), closed.page_fault(HEAP, 0x15));

    // INC ESI
    let changed = guest();
    changed.poke(enclu - 2, &[0xff_u8, 0xc6]);
    assert_eq!(results(changed.run(enclu - 2))[1], 1);
}
