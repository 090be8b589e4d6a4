//! SGX2's dynamic memory: the leaves inside and the ioctls outside.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use libc::{EFAULT, EINVAL, ENODEV, EPERM, PROT_NONE, PROT_READ};
use ratel_driver::{Exit, Leaf, SgxVersion};
use ratel_sgx_arch::leaf::{EACCEPT, EACCEPTCOPY, EMODPE};
use ratel_sgx_arch::secinfo::{MODIFIED, PENDING, PR, R, REG, TCS, TRIM, W, X};
use sgx_isa::Tcs;

use crate::fixture::*;

const MISMATCH: u64 = 19;

/// Calls the address in RDI.
fn with_heap(pages: u64) -> Guest {
    let guest = sgx2(code!("call rdi"));
    assert_eq!(guest.accept(FRESH, HEAP, pages), 0);
    guest
}

#[test]
fn a_page_is_pending_until_accepted() {
    let guest = sgx2(code!("mov rdi, [rdi]"));
    assert_eq!(guest.run(guest.base + HEAP + 8), guest.page_fault(HEAP, 0x8005));
    assert_eq!(guest.exinfo().error_code, 0x8005);
    assert_eq!(guest.resume(), guest.page_fault(HEAP, 0x8005));
    assert_eq!(guest.accept(FRESH, HEAP, 1), 0);
    assert_eq!(results(guest.resume())[0], 0);
}

#[test]
fn eaccept_wants_the_exact_state_once() {
    let guest = sgx2(&[]);
    for flags in [FRESH | X, FRESH & !W, REG | R | W | PR, TRIM | MODIFIED] {
        assert_eq!(guest.accept(flags, HEAP, 1), MISMATCH, "{flags:#x}");
    }
    for flags in
        [REG | R | W, FRESH | MODIFIED, TRIM, TCS | MODIFIED | PENDING, FRESH | 0x40, PENDING]
    {
        assert_eq!(guest.page_leaf(EACCEPT, flags, HEAP, 1, 0), GP, "{flags:#x}");
    }
    assert_eq!(guest.accept(FRESH, HEAP, 1), 0);
    assert_eq!(guest.accept(FRESH, HEAP, 1), MISMATCH);
}

#[test]
fn operands_must_be_aligned_inside_and_accessible() {
    let guest = sgx2(&[]);
    guest.poke(DATA, &FRESH);
    for leaf in [EACCEPT, EMODPE, EACCEPTCOPY] {
        for operands in [
            [DATA + 8, HEAP, DATA],
            [DATA, HEAP + 64, DATA],
            [1 << 32, HEAP, DATA],
            [DATA, 1 << 32, DATA],
        ] {
            assert_eq!(guest.enclu(leaf, operands, 0), GP);
        }
        assert_eq!(
            guest.enclu(leaf, [FIRST_TCS, HEAP, DATA], 0),
            guest.page_fault(FIRST_TCS, 0x8005)
        );
    }
    assert_eq!(guest.enclu(EACCEPTCOPY, [DATA, HEAP, DATA + 64], 0), GP);
    assert_eq!(guest.enclu(EACCEPTCOPY, [DATA, HEAP, HEAP], 0), guest.page_fault(HEAP, 0x8005));
    guest.poke(DATA + 56, &1u64);
    assert_eq!(guest.enclu(EACCEPT, [DATA, HEAP, 0], 0), GP);
}

#[test]
fn pages_are_added_only_where_the_host_mapped_the_device() {
    let guest = sgx2(&[]);
    guest.enclave.protect(guest.pages(HEAP, 1), PROT_NONE).unwrap();
    guest.enclave.protect(guest.pages(HEAP - PAGE, 1), RW).unwrap();
    for offset in [HEAP, HEAP - PAGE] {
        assert_eq!(guest.page_leaf(EACCEPT, FRESH, offset, 1, 0), guest.page_fault(offset, 4));
    }
    assert_eq!(guest.transitions().eaug, 0);
}

#[test]
fn the_page_loop_stops_at_the_page_that_fails() {
    for modes in ["", "step"] {
        let guest = in_mode(modes, &[]);
        let accept = |first, count| guest.page_leaf(EACCEPT, FRESH, HEAP + first * PAGE, count, 0);
        let at = |page| guest.base + HEAP + page * PAGE;
        assert_eq!(results(accept(5, 2))[..2], [0, at(7)]);
        guest.try_read(HEAP + 2 * PAGE);
        assert_eq!(results(accept(0, 9))[..2], [MISMATCH, at(5)]);
        results(guest.try_write(HEAP + 4 * PAGE));
        guest.enclave.protect(guest.pages(HEAP + 9 * PAGE, 1), PROT_NONE).unwrap();
        assert_eq!(accept(7, 5), guest.page_fault(HEAP + 9 * PAGE, 4));
        results(guest.try_write(HEAP + 8 * PAGE));
        assert_eq!(guest.transitions().eaug, 9);
    }
}

#[test]
fn a_lone_enclu_takes_one_page() {
    let guest = sgx2(code!(
        "lea rbx, [r12 + 0x11000]; mov qword ptr [rbx], 0x20b; mov rcx, rdi",
        "lea r9, [rdi + 0x4000]; mov r8d, 5; mov eax, r8d; test eax, eax; enclu",
    ));
    results(guest.run(guest.base + HEAP));
    assert_eq!(guest.accept(FRESH, HEAP, 1), MISMATCH);
    assert_eq!(guest.accept(FRESH, HEAP + PAGE, 1), 0);
}

#[test]
fn running_needs_both_the_epcm_and_the_page_tables() {
    let guest = with_heap(1);
    guest.poke(HEAP, &0xc3u8);
    assert_eq!(guest.run(guest.base + HEAP), guest.page_fault(HEAP, 0x8015));
    guest.enclave.protect(guest.pages(HEAP, 1), RW).unwrap();
    results(guest.page_leaf(EMODPE, X, HEAP, 1, 0));
    assert_eq!(guest.resume(), guest.page_fault(HEAP, 0x15));
    guest.enclave.protect(guest.pages(HEAP, 1), RWX).unwrap();
    results(guest.resume());
}

#[test]
fn emodpe_does_not_raise_max_prot_or_take_odd_pages() {
    let guest = with_heap(1);
    results(guest.page_leaf(EMODPE, X, DATA, 1, 0));
    assert_eq!(errno(guest.enclave.protect(guest.pages(DATA, 1), RWX)), libc::EACCES);
    for offset in [HEAP + PAGE, FIRST_TCS] {
        assert_eq!(guest.page_leaf(EMODPE, R, offset, 1, 0), guest.page_fault(offset, 0x8005));
    }
    guest.enclave.restrict_permissions(guest.pages(HEAP, 1), 0).unwrap();
    assert_eq!(guest.page_leaf(EMODPE, W, HEAP, 1, 0), GP);
}

#[test]
fn restriction_bites_at_once_and_mprotect_cannot_undo_it() {
    let guest = with_heap(2);
    guest.enclave.restrict_permissions(guest.pages(HEAP, 2), R | X).unwrap();
    guest.enclave.protect(guest.pages(HEAP, 2), RW).unwrap();
    assert_eq!(guest.try_write(HEAP + PAGE), guest.page_fault(HEAP + PAGE, 0x8007));
    assert_eq!(guest.accept(REG | PR | R | X, HEAP, 2), MISMATCH);
    assert_eq!(guest.accept(REG | PR | R, HEAP, 2), 0);
    results(guest.page_leaf(EMODPE, W, HEAP, 2, 0));
    results(guest.try_write(HEAP + PAGE));
}

#[test]
fn the_ioctls_check_each_page() {
    let guest = with_heap(1);
    let enclave = &guest.enclave;
    guest.try_read(HEAP + PAGE);
    for pending_or_absent in [guest.pages(HEAP + PAGE, 1), guest.pages(HEAP + 2 * PAGE, 1)] {
        assert_eq!(errno(enclave.restrict_permissions(pending_or_absent.clone(), R)), EFAULT);
        assert_eq!(errno(enclave.modify_types(pending_or_absent, TRIM)), EFAULT);
    }
    let page = || guest.pages(HEAP, 1);
    assert_eq!(errno(enclave.restrict_permissions(page(), W)), EINVAL);
    assert_eq!(errno(enclave.restrict_permissions(guest.pages(FIRST_TCS, 1), R)), EINVAL);
    assert_eq!(errno(enclave.restrict_permissions(guest.pages(HEAP + 8, 1), R)), EINVAL);
    assert_eq!(errno(enclave.modify_types(page(), REG)), EINVAL);
    assert_eq!(errno(enclave.modify_types(guest.pages(FIRST_TCS, 1), TCS)), EINVAL);
    assert_eq!(errno(enclave.modify_types(guest.pages(CODE, 1), TCS)), EPERM);
    assert_eq!(errno(enclave.remove_pages(page())), EPERM);
    assert_eq!(errno(enclave.remove_pages(guest.pages(1 << 32, 1))), EINVAL);
}

#[test]
fn removal_needs_the_enclaves_consent_and_frees_the_page() {
    let guest = with_heap(3);
    guest.poke(HEAP + PAGE, &7u64);
    assert_eq!(guest.resident_pages(HEAP, 3), 1);
    guest.enclave.modify_types(guest.pages(HEAP, 3), TRIM).unwrap();
    assert_eq!(guest.try_read(HEAP), guest.page_fault(HEAP, 0x8005));
    assert_eq!(errno(guest.enclave.remove_pages(guest.pages(HEAP, 3))), EPERM);
    assert_eq!(guest.accept(TRIM | MODIFIED, HEAP, 3), 0);
    guest.enclave.remove_pages(guest.pages(HEAP, 3)).unwrap();
    assert_eq!(guest.resident_pages(HEAP, 3), 0);
    assert_eq!(errno(guest.enclave.remove_pages(guest.pages(HEAP, 3))), EFAULT);
    assert_eq!(guest.accept(FRESH, HEAP, 3), 0);
    assert_eq!(guest.peek::<u64>(HEAP + PAGE), 0);
}

#[test]
fn eacceptcopy_fills_fresh_pages_with_exact_rights() {
    let guest = with_heap(2);
    let target = HEAP + 8 * PAGE;
    guest.poke(HEAP + PAGE, &0xc3u8);
    assert_eq!(guest.page_leaf(EACCEPTCOPY, REG | W, target, 1, HEAP), GP);
    assert_eq!(guest.page_leaf(EACCEPTCOPY, TCS, target, 1, HEAP), GP);
    let past_the_source = guest.page_leaf(EACCEPTCOPY, REG | R | X, target, 3, HEAP);
    assert_eq!(past_the_source, guest.page_fault(HEAP + 2 * PAGE, 0x8005));
    results(guest.run(guest.base + target + PAGE));
    assert_eq!(guest.try_write(target), guest.page_fault(target, 0x8007));
    assert_eq!(results(guest.page_leaf(EACCEPTCOPY, REG | R, target, 1, HEAP))[0], MISMATCH);
    guest.enclave.protect(guest.pages(target + 2 * PAGE, 1), PROT_READ).unwrap();
    let read_only = guest.page_leaf(EACCEPTCOPY, REG | R, target + 2 * PAGE, 1, HEAP);
    assert_eq!(read_only, guest.page_fault(target + 2 * PAGE, 6));
}

#[test]
fn no_thread_sees_a_page_half_copied() {
    const PAGES: u64 = 2048;
    let guest =
        sgx2(code!("mov qword ptr [rsi], 1; 2: cmp qword ptr [rsi], 2; jne 2b; mov rdi, [rdi]"));
    let (target, last, stage) = (HEAP + PAGES * PAGE, PAGES * PAGE - 8, AtomicU64::new(0));
    assert_eq!(guest.accept(FRESH, HEAP, PAGES), 0);
    guest.poke(HEAP + last, &7u64);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut exit =
                guest.enter([guest.base + target + last, stage.as_ptr() as u64, 0, 0, 0]);
            while let Exit::Exception { .. } = exit {
                exit = guest.resume();
            }
            results(exit)[0]
        });
        while stage.load(SeqCst) == 0 {
            std::thread::yield_now();
        }
        // The reader is inside for the first copy, and races with the second.
        let first = guest.page_leaf(EACCEPTCOPY, REG | R, target, 1, HEAP + last + 8 - PAGE);
        stage.store(2, SeqCst);
        let second = guest.page_leaf(EACCEPTCOPY, REG | R, target + PAGE, PAGES - 1, HEAP + PAGE);
        assert_eq!((results(first)[0], results(second)[0], reader.join().unwrap()), (0, 0, 7));
    });
    assert_eq!(guest.peek::<u64>(target + PAGE - 8), 7);
}

#[test]
fn a_new_tcs_needs_every_step() {
    let builder = Builder::new(SgxVersion::Two, "", code!("inc rdi"));
    let guest = builder.build();
    assert_eq!(guest.accept(FRESH, HEAP, 4), 0);
    let good = Tcs { ossa: HEAP + 2 * PAGE, ..builder.tcs };
    guest.poke::<[u8]>(HEAP, good.as_ref());
    guest.poke::<[u8]>(HEAP + PAGE, Tcs { cssa: 2, ..good }.as_ref());
    guest.enclave.modify_types(guest.pages(HEAP, 2), TCS).unwrap();
    assert_eq!(guest.page_leaf(EACCEPT, TCS | MODIFIED, HEAP, 1, 0), guest.page_fault(HEAP, 4));
    guest.enclave.protect(guest.pages(HEAP, 2), RW).unwrap();
    let enter = || guest.enclave.enter(guest.base + HEAP, Leaf::Enter, [1, 0, 0, 0, 0]);
    assert!(matches!(enter(), Exit::EntryFault { vector: 14, .. }));
    assert_eq!(guest.page_leaf(EACCEPT, TCS | MODIFIED, HEAP, 2, 0), GP);
    assert_eq!(results(enter())[0], 2);
}

#[test]
fn sgx1_cannot_grow() {
    let guest = sgx1(&[]);
    assert_eq!(guest.try_read(HEAP), guest.page_fault(HEAP, 4));
    for leaf in [EACCEPT, EMODPE, EACCEPTCOPY] {
        assert_eq!(guest.page_leaf(leaf, FRESH, DATA, 1, DATA), GP);
    }
    assert_eq!(errno(guest.enclave.restrict_permissions(guest.pages(DATA, 1), R)), ENODEV);
    assert_eq!(errno(guest.enclave.modify_types(guest.pages(DATA, 1), TRIM)), ENODEV);
    assert_eq!(errno(guest.enclave.remove_pages(guest.pages(DATA, 1))), ENODEV);
}

#[test]
fn pages_touched_apart_still_join_into_one_mapping() {
    let guest = sgx2(&[]);
    for page in (0..64).step_by(2).chain((1..64).step_by(2)) {
        assert_eq!(guest.accept(FRESH, HEAP + page * PAGE, 1), 0);
        guest.poke(HEAP + page * PAGE, &1u8);
    }
    let heap = guest.pages(HEAP, 64);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.contains(&format!("{:x}-{:x} rw-p", heap.start, heap.end)));
}

#[test]
fn running_out_of_mappings_is_explained() {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    if limit.trim().parse::<u64>().unwrap() > 1 << 20 {
        skip("vm.max_map_count is too large to use up");
    }
    let output = in_own_process(|| {
        let body = code!(
            "lea rbx, [r12 + 0x11000]; mov qword ptr [rbx], 0x20b; mov rcx, rdi",
            "2: mov eax, 5; enclu; add rcx, 8192; jmp 2b",
        );
        let builder = Builder::new(SgxVersion::Two, "", body).with(|it| it.secs.size = 1 << 33);
        let guest = builder.build();
        guest.run(guest.base + HEAP);
    });
    assert_stopped(&output, "sysctl vm.max_map_count");
}
