//! The test modes of `RATEL_SIM`, and what is reported about the machine.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_driver::device::{AddPages, RemovePages, RestrictPermissions};
use ratel_driver::{
    Backend, Measurement, Platform, SgxVersion, SimOptions, Transitions, hardware_findings,
    hardware_present, simulator_findings,
};
use ratel_sgx_arch::secinfo::{MODIFIED, R, REG, TRIM};
use ratel_sgx_arch::xfrm;

use crate::fixture::*;
use crate::signer;

#[test]
fn the_variable_is_read_and_a_bad_word_explained() {
    assert_finished(&in_own_process(|| {
        let open = |modes| {
            // SAFETY: no other thread of this process reads the environment.
            unsafe { std::env::set_var("RATEL_SIM", modes) };
            Platform::open(Backend::Sim, SgxVersion::Two)
        };
        let error = open("garbage,garbled").unwrap_err();
        assert!(error.what.contains("RATEL_SIM") && error.cause.contains("`garbled`"));
        assert!(error.help.contains("flaky-ioctls"));
        assert!(open("aex=soon").is_err() && open("aex-signal=10").is_err());
        assert_eq!(open("no-pkru, no-pkeys").unwrap().xfrm & xfrm::PKRU, 0);
        assert!(simulator_findings().iter().any(|it| it.name == "protection-keys" && !it.ok));
    }));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_list_parses_only_if_every_word_does(seed: u64, stray in "[A-Z=é]{1,8}") {
        let expected = SimOptions { garbage: true, aex_seed: Some(seed), ..SimOptions::default() };
        prop_assert_eq!(format!("aex={seed},garbage").parse(), Ok(expected));
        let error = format!("garbage,{stray}").parse::<SimOptions>().unwrap_err();
        prop_assert!(error.contains(&stray));
    }
}

#[test]
fn features_can_be_taken_away() {
    for modes in ["no-sgx2", "no-exinfo"] {
        let open = |version| Platform::simulated(version, modes.parse().unwrap());
        assert!(open(SgxVersion::Two).unwrap_err().help.contains("--sgx 1"));
        open(SgxVersion::One).unwrap();
    }
    let builder = Builder::new(SgxVersion::Two, "no-pkru", &[]);
    let builder = builder.with(|it| it.secs.attributes.xfrm |= xfrm::PKRU);
    assert_eq!(errno(builder.open_device().create(&builder.secs)), libc::EIO);
    results(in_mode("no-cpuid-faulting", code!("cpuid")).run(0));
}

#[test]
fn a_noexec_dev_is_explained() {
    let builder = Builder::new(SgxVersion::Two, "noexec-dev", &[]);
    let enclave = builder.create().unwrap();
    let page = builder.secs.baseaddr..builder.secs.baseaddr + PAGE;
    assert!(enclave.map(page.clone(), RWX).unwrap_err().to_string().contains("remount,exec"));
    enclave.map(page.clone(), RW).unwrap();
    assert_eq!(errno(enclave.protect(page, RWX)), libc::EACCES);
}

#[test]
fn missing_hardware_is_explained() {
    if hardware_present() {
        skip("this machine has SGX");
    }
    let findings = hardware_findings();
    assert!(findings.iter().any(|it| it.name == "device" && !it.ok));
    assert!(findings.iter().all(|it| it.ok == it.remedy.is_none()));
    let error = Platform::open(Backend::Sgx, SgxVersion::One).unwrap_err();
    let first = findings.into_iter().find(|it| !it.ok).unwrap();
    assert!(error.cause.contains(first.description) && Some(error.help) == first.remedy);
}

#[test]
fn unmeasured_pages_cost_nothing_or_hold_garbage() {
    assert_eq!(sgx2(&[]).resident_pages(UNMEASURED, 2), 0);
    let guest = in_mode("garbage", &[]);
    assert_ne!(guest.peek::<u64>(UNMEASURED + 2 * PAGE - 8), 0);
    assert_eq!(guest.peek::<u64>(DATA), 0);
}

#[test]
fn a_dirty_entry_catches_an_enclave_that_trusts_its_flags() {
    let body =
        code!("pushfq; pop rdi; push 0; stmxcsr [rsp]; pop rsi; push 0; fnstcw [rsp]; pop rdx");
    let [flags, mxcsr, fcw, ..] = results(in_mode("dirty-entry", body).run(0));
    assert!(flags & 0x40400 == 0x40400 && mxcsr != 0x1f80 && fcw != 0x37f);
    let [flags, mxcsr, fcw, ..] = results(sgx2(body).run(0));
    assert_eq!((flags & 0x40400, mxcsr, fcw), (0, 0x1f80, 0x37f));
}

#[test]
fn flaky_ioctls_stop_short_and_a_stale_count_is_refused() {
    const SIZE: u64 = 64 * PAGE;
    let builder = Builder::new(SgxVersion::Two, "flaky-ioctls", &[]);
    let mut device = builder.open_device();
    device.create(&builder.secs).unwrap();
    let (source, secinfo) = (vec![0u8; (SIZE + PAGE) as usize], [REG | R, 0, 0, 0, 0, 0, 0, 0]);
    let (src, secinfo) = ((source.as_ptr() as u64).next_multiple_of(PAGE), secinfo.as_ptr() as u64);
    let (mut offset, mut counts) = (0, BTreeSet::new());
    for length in [PAGE, SIZE].repeat(20) {
        let mut arguments = AddPages { src, offset, length, secinfo, flags: 0, count: 0 };
        // SAFETY: both addresses lie in locals that are large enough.
        let result = unsafe { device.add_pages(&mut arguments) };
        counts.insert(result.map(|()| arguments.count == length).map_err(|it| it.raw_os_error()));
        offset += arguments.count;
        // After a restart, the count does not say how many pages are in.
        let is_taken = |offset| {
            let mut one = AddPages { src, offset, length: PAGE, secinfo, flags: 0, count: 0 };
            // SAFETY: likewise.
            let mut add = || unsafe { device.add_pages(&mut one) }.map_err(|it| it.raw_os_error());
            std::iter::repeat_with(&mut add).find(|it| *it != Err(Some(libc::EINTR)))
                != Some(Ok(()))
        };
        while is_taken(offset) {
            offset += PAGE;
        }
        offset += PAGE;
    }
    assert_eq!(
        counts,
        [Ok(true), Ok(false), Err(Some(libc::EINTR)), Err(Some(libc::EBUSY))].into()
    );

    let mut measurement = Measurement::new(1, builder.secs.size);
    (0..offset / PAGE).for_each(|page| measurement.add_page(page * PAGE, REG | R, None));
    let mut sigstruct = signer::unsigned(&builder.secs, measurement.finish());
    signer::sign(&mut sigstruct, 0);
    while let Err(error) = device.init(&sigstruct) {
        assert_eq!(error.raw_os_error(), Some(libc::EINTR));
    }
    let fresh = RestrictPermissions { length: SIZE, permissions: R, ..Default::default() };
    let restrict = |mut arguments| device.restrict_permissions(&mut arguments);
    let errors: BTreeSet<_> =
        (0..50).filter_map(|_| restrict(fresh).err()?.raw_os_error()).collect();
    assert_eq!(errors, [libc::EINTR, libc::EAGAIN, libc::EBUSY].into());
    assert_eq!(errno(restrict(RestrictPermissions { count: PAGE, ..fresh })), libc::EINVAL);
    assert_eq!(errno(restrict(RestrictPermissions { result: 20, ..fresh })), libc::EINVAL);
    assert_eq!(errno(device.remove_pages(&mut RemovePages::default())), libc::EINVAL);
}

#[test]
fn the_enclave_type_rides_out_flaky_ioctls() {
    let guest = in_mode("flaky-ioctls", &[]);
    for _ in 0..10 {
        assert_eq!(guest.accept(FRESH, HEAP, 100), 0);
        guest.enclave.restrict_permissions(guest.pages(HEAP, 100), R).unwrap();
        guest.enclave.modify_types(guest.pages(HEAP, 100), TRIM).unwrap();
        assert_eq!(guest.accept(TRIM | MODIFIED, HEAP, 100), 0);
        guest.enclave.remove_pages(guest.pages(HEAP, 100)).unwrap();
    }
}

#[test]
fn a_fault_that_loses_a_race_in_the_driver_is_tried_again() {
    let body = code!(
        "lea rbx, [r12 + 0x11000]; mov qword ptr [rbx], 0x20b; mov rcx, rdi; mov eax, 5; enclu"
    );
    let guest = in_mode("racing-faults", body);
    results(guest.run(guest.base + HEAP));

    let mut run = ratel_driver::device::Run::new(guest.base + FIRST_TCS);
    guest.enclave.device().enter(2, &mut [guest.base + HEAP + PAGE, 0, 0, 0, 0], &mut run);
    assert_eq!((run.exception_vector, run.exception_error_code), (14, 4));
}

#[test]
fn a_page_that_was_touched_as_it_was_removed_needs_a_refresh() {
    let guest = in_mode("racing-faults", &[]);
    assert_eq!(guest.accept(FRESH, HEAP, 1), 0);
    guest.enclave.modify_types(guest.pages(HEAP, 1), TRIM).unwrap();
    assert_eq!(guest.accept(TRIM | MODIFIED, HEAP, 1), 0);
    guest.enclave.remove_pages(guest.pages(HEAP, 1)).unwrap();
    assert_eq!(guest.page_leaf(5, FRESH, HEAP, 1, 0), guest.page_fault(HEAP, 0x8005));
    guest.enclave.refresh(guest.base + HEAP).unwrap();
    assert_eq!(guest.accept(FRESH, HEAP, 1), 0);
}

#[test]
fn injected_aexs_catch_an_enclave_that_keeps_data_in_its_frame() {
    simulator_only("it needs one of its modes");
    // Takes and clears the RIP slot of the frame, and sums 1 to 20 in a vector register.
    let body = code!(
        "xor edi, edi; xchg rdi, [r12 + 0x14fd0]; mov ecx, 20; pxor xmm1, xmm1",
        "2: movq xmm0, rcx; paddq xmm1, xmm0; dec ecx; jnz 2b; movq rsi, xmm1",
    );
    let struck = |modes| {
        let guest = in_mode(modes, body);
        let runs = (0..100).map(|_| results(guest.run(0))).inspect(|it| assert_eq!(it[1], 210));
        runs.map(|it| it[0].saturating_sub(guest.base)).collect::<Vec<_>>()
    };
    assert_eq!(struck(""), [0; 100]);
    let places = struck("aex=1");
    assert!(places.contains(&CODE) && places.iter().any(|&rip| rip > BODY));
    assert!(places == struck("aex=1") && places != struck("aex=2"));
}

#[test]
fn transitions_are_counted() {
    let guest = sgx2(code!("ud2"));
    guest.run(0);
    guest.accept(FRESH, HEAP, 10);
    let transitions = guest.transitions();
    assert_eq!(transitions, Transitions { eexit: 2, aex: 1, eaug: 10 });
}
