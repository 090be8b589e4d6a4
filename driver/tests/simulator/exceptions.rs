//! What an AEX saves, and what it tells the enclave and the host.

use ratel_driver::{Exit, SgxVersion};
use ratel_sgx_arch::{vector, xfrm};

use crate::fixture::*;

#[test]
fn the_ssa_gets_the_state_and_eresume_brings_it_back() {
    let guest = sgx2(code!("mov r10, 10; movq xmm3, rdi; stc; ud2; movq rsi, xmm3; adc rdi, r10"));
    assert_eq!(guest.run(77), UD);
    let frame = guest.frame();
    assert_eq!((frame.gprs[7], frame.gprs[10], frame.exit_info), (77, 10, 0x8000_0306));
    assert_eq!((frame.rip, frame.rflags & 0x1_0001), (guest.base + BODY + 13, 0x1_0001));
    assert_eq!((frame.ursp, frame.urbp), (frame.gprs[14], frame.gprs[13]));
    assert_eq!(guest.peek::<u64>(SSA + 160 + 3 * 16), 77);
    guest.poke(SSA + 160 + 3 * 16, &78u64);
    guest.edit_frame(|frame| frame.rip += 2);
    assert_eq!(results(guest.resume())[..2], [88, 78]);
}

#[test]
fn the_frame_has_the_layout_that_xrstor_expects() {
    if !is_x86_feature_detected!("avx2") {
        skip("the CPU lacks AVX2");
    }
    let guest = sgx2(code!(
        "test eax, eax; jnz 2f; vmovq xmm5, rdi; vpbroadcastq ymm5, xmm5; ud2",
        "2: mov eax, 7; xor edx, edx; xrstor64 [r12 + 0x14000]",
        "vextracti128 xmm0, ymm5, 1; vmovq rdi, xmm0",
    ));
    assert_eq!(guest.run(77), UD);
    assert_eq!(results(guest.run(0))[0], 77);
}

#[test]
fn vector_state_outside_xfrm_is_caught() {
    if !is_x86_feature_detected!("avx2") {
        skip("the CPU lacks AVX2");
    }
    let output = in_own_process(|| {
        let builder = Builder::new(SgxVersion::Two, "", code!("vpcmpeqb ymm0, ymm0, ymm0"));
        builder.with(|it| it.secs.attributes.xfrm = xfrm::X87_SSE).build().run(0);
    });
    assert_stopped(&output, "which its XFRM lacks");
}

#[test]
fn only_the_enclave_learns_the_exact_address() {
    let guest = sgx2(code!("mov [rdi], al"));
    assert_eq!(guest.run(guest.base + CODE + 0x123), guest.page_fault(CODE, 7));
    let details = guest.exinfo();
    assert_eq!((details.address, details.error_code), (guest.base + CODE + 0x123, 7));
    assert_eq!(guest.frame().exit_info, 0x8000_030e);

    let guest = sgx2(code!("mov [rdi], al"));
    assert_eq!(guest.run(1 << 60), GP);
    assert_eq!((guest.frame().exit_info, guest.exinfo().address), (0x8000_030d, 0));
}

#[test]
fn without_exinfo_a_page_fault_leaves_the_old_record() {
    let guest = sgx1(code!("ud2; mov [rdi], al"));
    assert_eq!(guest.run(guest.base + CODE), UD);
    guest.edit_frame(|frame| frame.rip += 2);
    assert_eq!(guest.resume(), guest.page_fault(CODE, 7));
    assert_eq!((guest.frame().exit_info, guest.exinfo().address), (0x8000_0306, 0));
}

#[test]
fn each_vector_is_recorded_as_hardware_does() {
    let mut missing = Vec::new();
    for (body, vector, exit_info) in [
        (code!("xor ecx, ecx; div ecx"), vector::DE, 0x8000_0300),
        (code!("push 0x40002; popfq; mov eax, [rsp - 7]"), vector::AC, 0x8000_0311),
        (
            code!("push 0; ldmxcsr [rsp]; xorps xmm0, xmm0; divss xmm0, xmm0"),
            vector::XM,
            0x8000_0313,
        ),
        (code!("push 0x340; fldcw [rsp]; fldz; fldz; fdivp; fwait"), vector::MF, 0x8000_0310),
        (code!("bts rsp, 60; push rax"), vector::SS, 0),
    ] {
        let guest = sgx2(body);
        guest.edit_frame(|frame| frame.exit_info = 1);
        let exit = guest.run(0);
        let is_raised = matches!(exit, Exit::Exception { vector: seen, .. } if seen == vector);
        if !is_raised && is_emulated() {
            missing.push(vector);
            continue;
        }
        assert_eq!(exit, Exit::Exception { vector, error_code: 0, address: 0 });
        assert_eq!(guest.frame().exit_info, exit_info);
    }
    if !missing.is_empty() {
        skip(&format!("QEMU does not raise the exceptions {missing:?}"));
    }
}

#[test]
fn an_eaug_fault_overwrites_the_frame() {
    let guest = sgx2(code!(
        "lea rbx, [r12 + 0x11000]; mov qword ptr [rbx], 0x20b; mov rcx, rdi; mov eax, 5; enclu"
    ));
    results(guest.run(guest.base + HEAP));
    assert_eq!((guest.frame().exit_info, guest.exinfo().address), (0x8000_030e, guest.base + HEAP));
}

#[test]
fn the_host_gets_its_own_flags_and_controls_back() {
    let guest = sgx2(code!(
        "push 0x7f80; ldmxcsr [rsp]; push 0x44402; popfq; test rdi, rdi; jz 2f; ud2; 2:"
    ));
    for faults in [0, 1] {
        assert_eq!(guest.run(faults) == UD, faults == 1);
        let flags: u64;
        let mut mxcsr = 0u32;
        // SAFETY: this only reads the flags, and stores to a local.
        unsafe {
            std::arch::asm!("pushfq; pop {}; stmxcsr [{}]", out(reg) flags, in(reg) &raw mut mxcsr);
        }
        assert_eq!((flags & 0x44400, mxcsr & !0x3f), (0, 0x1f80));
    }
}

#[test]
fn pkru_survives_an_aex_only_as_part_of_xfrm() {
    let body = code!(
        "xor ecx, ecx; rdpkru; xor eax, 0x80000000; wrpkru; mov esi, eax",
        "ud2; rdpkru; xor eax, esi; mov edi, eax",
    );
    for (component, lost) in [(xfrm::PKRU, 0), (0, 0x8000_0000)] {
        let builder = Builder::new(SgxVersion::Two, "", body);
        if builder.platform.xfrm & xfrm::PKRU == 0 {
            skip("the CPU lacks protection keys");
        }
        let guest = builder.with(|it| it.secs.attributes.xfrm |= component).build();
        assert_eq!(guest.run(0), UD);
        guest.edit_frame(|frame| frame.rip += 2);
        assert_eq!(results(guest.resume())[0], lost);
    }
}
