//! EENTER, ERESUME, EEXIT and the vDSO's contract.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ratel_driver::device::Run;
use ratel_driver::{Exit, Leaf, SgxVersion};
use ratel_sgx_arch::{GprSgx, leaf, vector};
use sgx_isa::{AttributesFlags, Tcs, TcsFlags};

use crate::fixture::*;

fn entry_page_fault(guest: &Guest, offset: u64, error_code: u16) -> Exit {
    Exit::EntryFault { vector: vector::PF, error_code, address: guest.base + offset }
}

#[test]
fn five_registers_pass_both_ways() {
    let guest = sgx2(code!("inc rdi; inc rsi; inc rdx; inc r8; mov r9, rbx"));
    assert_eq!(results(guest.enter([1, 2, 3, 4, 0])), [2, 3, 4, 5, guest.base + FIRST_TCS]);
}

#[test]
fn every_eenter_resets_fs_and_gs_but_eresume_restores_them() {
    let guest = sgx2(code!(
        "rdfsbase rsi; rdgsbase rdx; wrfsbase r12; wrgsbase r12",
        "test rdi, rdi; jz 2f; ud2; rdfsbase rsi; rdgsbase rdx; 2:",
    ));
    for _ in 0..2 {
        assert_eq!(results(guest.run(0))[1..3], [guest.base + DATA, guest.base + STACK]);
    }
    assert_eq!(guest.run(1), UD);
    guest.edit_frame(|frame| frame.rip += 2);
    assert_eq!(results(guest.resume())[1..3], [guest.base; 2]);
}

#[test]
fn a_bad_tcs_faults_at_entry() {
    let cases: [fn(&mut Tcs); 5] = [
        |tcs| tcs.ossa += 8,
        |tcs| tcs.ofsbasgx += 8,
        |tcs| tcs.ogsbasgx += 8,
        |tcs| tcs.nssa = 0,
        |tcs| tcs.oentry = 1 << 60,
    ];
    for spoil in cases {
        let builder = Builder::new(SgxVersion::Two, "", code!("nop"));
        assert_eq!(builder.with(|it| spoil(&mut it.tcs)).build().run(0), ENTRY_GP);
    }
    let guest = sgx2(code!("nop"));
    let enter = |offset| guest.enclave.enter(guest.base + offset, Leaf::Enter, [0; 5]);
    assert_eq!(enter(FIRST_TCS + 8), ENTRY_GP);
    assert_eq!(enter(DATA), entry_page_fault(&guest, DATA, 0x8005));
    guest.enclave.protect(guest.pages(FIRST_TCS, 1), libc::PROT_NONE).unwrap();
    assert_eq!(enter(FIRST_TCS), entry_page_fault(&guest, FIRST_TCS, 4));
}

#[test]
fn ssa_pages_cannot_be_lazy() {
    let guest =
        Builder::new(SgxVersion::Two, "", code!("nop")).with(|it| it.tcs.ossa = HEAP).build();
    assert_eq!(guest.run(0), entry_page_fault(&guest, HEAP, 0x8007));
    assert_eq!(guest.accept(FRESH, HEAP, 1), 0);
    results(guest.run(0));
}

#[test]
fn cssa_bounds_entries_and_resumptions() {
    let guest = sgx2(code!("mov rsi, rax; test rdi, rdi; jz 2f; ud2; 2:"));
    assert_eq!(guest.resume(), ENTRY_GP);
    assert_eq!(guest.run(1), UD);
    assert_eq!(results(guest.run(0))[1], 1);
    assert_eq!(guest.run(1), UD);
    assert_eq!(guest.run(0), ENTRY_GP);
    assert_eq!(guest.resume(), UD);
}

#[test]
fn a_busy_tcs_refuses_but_another_runs_beside_it() {
    let guest = sgx2(code!("mov qword ptr [rdi], 1; 2: pause; cmp qword ptr [rdi], 2; jne 2b"));
    let stage = AtomicU64::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| results(guest.run(stage.as_ptr() as u64)));
        while stage.load(SeqCst) == 0 {
            std::thread::yield_now();
        }
        let (busy, beside) = (guest.run(0), guest.try_read(DATA));
        stage.store(2, SeqCst);
        assert_eq!(busy, ENTRY_GP);
        results(beside);
    });
}

#[test]
fn a_threads_state_is_freed_when_it_ends() {
    assert_finished(&in_own_process(|| {
        let guest = sgx2(code!("nop"));
        let mappings_after = |threads| {
            for _ in 0..threads {
                std::thread::scope(|scope| scope.spawn(|| results(guest.run(0))).join().unwrap());
            }
            std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
        };
        assert_eq!(mappings_after(2), mappings_after(20));
    }));
}

#[test]
fn eresume_checks_the_frame() {
    let registers: [fn(&mut GprSgx); 3] = [
        |frame| frame.rip = 1 << 47,
        |frame| frame.fs_base = 1 << 47,
        |frame| frame.gs_base = 1 << 47,
    ];
    let guest = sgx2(code!("ud2"));
    assert_eq!(guest.run(0), UD);
    let good: [u8; 4096] = guest.peek(SSA);
    for spoil in registers {
        guest.edit_frame(spoil);
        assert_eq!(guest.resume(), ENTRY_GP);
        guest.poke(SSA, &good);
    }
    // Reserved MXCSR bits, XSTATE_BV beyond XFRM, the compacted format, reserved header bytes.
    for (offset, byte) in [(26, 4u8), (513, 2), (527, 0x80), (535, 1)] {
        guest.poke(SSA + offset, &byte);
        assert_eq!(guest.resume(), ENTRY_GP, "byte {offset}");
        guest.poke(SSA, &good);
    }
    assert_eq!(guest.resume(), UD);
}

#[test]
fn eresume_loads_neither_tf_nor_ursp() {
    let guest = sgx2(code!("ud2; pushfq; pop rdi"));
    assert_eq!(guest.run(0), UD);
    guest.edit_frame(|frame| (frame.rip, frame.rflags, frame.ursp) = (frame.rip + 2, 0x3101, 7));
    assert_eq!(results(guest.resume())[0], 0x203);
    assert_eq!(guest.frame().ursp, 7);
}

#[test]
fn eexit_does_not_restore_rsp() {
    let output = in_own_process(|| _ = sgx2(code!("mov r14, rsp")).run(0));
    assert_stopped(&output, "EEXIT leaves RSP");
}

#[test]
fn eexit_does_not_restore_rbp() {
    assert_stopped(&in_own_process(|| _ = sgx2(code!("inc r13")).run(0)), "EEXIT leaves RSP");
}

#[test]
fn eexit_must_return_to_the_vdso() {
    assert_eq!(sgx2(code!("bts r15, 60")).run(0), GP);
    assert_stopped(&in_own_process(|| _ = sgx2(code!("inc r15")).run(0)), "EEXIT goes to");
}

#[test]
fn another_thread_cannot_take_over_a_saved_frame() {
    let output = in_own_process(|| {
        let guest = sgx2(code!("ud2"));
        assert_eq!(guest.run(0), UD);
        std::thread::scope(|scope| _ = scope.spawn(|| guest.resume()));
    });
    assert_stopped(&output, "an AEX leaves RSP");
}

#[test]
fn the_vdso_returns_zero_for_a_fault_and_checks_its_arguments() {
    let builder = Builder::new(SgxVersion::Two, "", &[]);
    let mut device = builder.open_device();
    device.create(&builder.secs).unwrap();
    let mut run = Run::new(builder.secs.baseaddr + 8);
    run.user_data = 7;
    let mut registers = [9; 5];
    assert_eq!(device.enter(leaf::EEXIT, &mut registers, &mut run), -libc::EINVAL);
    assert_eq!(device.enter(leaf::EENTER, &mut registers, &mut run), 0);
    assert_eq!((run.function, run.exception_vector, run.user_data), (leaf::EENTER, 13, 7));
    assert_eq!(registers, [13, 0, 0, 9, 9]);
    run.reserved[26] = 1;
    assert_eq!(device.enter(leaf::EENTER, &mut registers, &mut run), -libc::EINVAL);
}

fn notifying(modes: &str, in_secs: bool, in_tcs: bool, body: &'static [u8]) -> Builder {
    Builder::new(SgxVersion::Two, modes, body).with(|it| {
        // SAFETY: both types take any bits; the crate has no names for these two.
        unsafe {
            it.secs.attributes.flags |=
                AttributesFlags::from_bits_unchecked(u64::from(in_secs) << 10);
            it.tcs.flags = TcsFlags::from_bits_unchecked(u64::from(in_tcs) << 1);
        }
    })
}

#[test]
fn aex_notify_turns_eresume_into_eenter() {
    let body = code!("test eax, eax; jnz 2f; ud2; 2: mov rdi, rax; mov eax, 9; enclu");
    let guest = notifying("", true, true, body).build();
    assert_eq!(guest.run(0), UD);
    guest.edit_frame(|frame| frame.aex_notify = 1);
    assert_eq!(results(guest.resume())[0], 1);
    // EDECCSSA has popped the frame.
    assert_eq!(guest.resume(), ENTRY_GP);

    assert_eq!(notifying("", true, false, body).build().run(0), ENTRY_GP);
    assert_eq!(notifying("", false, true, body).build().run(0), ENTRY_GP);
    assert_eq!(sgx2(code!("mov eax, 9; enclu")).run(0), GP);
    let without = notifying("no-aex-notify", true, true, body);
    assert_eq!(errno(without.open_device().create(&without.secs)), libc::EIO);
}
