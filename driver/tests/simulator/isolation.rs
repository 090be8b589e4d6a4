//! Who can touch enclave memory.

use std::io::{Write, pipe};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;

use ratel_driver::{Exit, SgxVersion};

use crate::fixture::*;

/// Has the kernel read one byte at `address`.
fn kernel_can_read(address: u64) -> bool {
    let (_reader, mut writer) = pipe().unwrap();
    writer.write_all(b"x").unwrap();
    // SAFETY: the kernel checks the pointer, and only reads.
    unsafe { libc::write(writer.as_raw_fd(), address as _, 1) == 1 }
}

#[test]
fn the_kernel_cannot_use_a_private_pointer() {
    require("protection-keys");
    let guest = sgx2(code!("nop"));
    assert!(!kernel_can_read(guest.base + DATA));
    results(guest.run(0));
    assert!(!kernel_can_read(guest.base + DATA) && !kernel_can_read(guest.base + CODE));
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT));
}

#[test]
fn a_host_that_reads_the_ssa_dies() {
    require("protection-keys");
    let output = in_own_process(|| {
        let guest = sgx2(code!("ud2"));
        assert_eq!(guest.run(0), UD);
        // SAFETY: the page is mapped; this is the fault under test.
        unsafe { ((guest.base + SSA) as *const u8).read_volatile() };
    });
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn without_keys_only_that_check_is_lost() {
    let guest = in_mode("no-pkeys", code!("inc rdi"));
    assert_eq!(results(guest.run(1))[0], 2);
    assert!(kernel_can_read(guest.base + DATA));
    assert_eq!(guest.try_read(HEAP), guest.page_fault(HEAP, 0x8005));
}

#[test]
fn the_enclave_cannot_touch_a_tcs_or_run_data() {
    let guest = sgx2(code!("jmp rdi"));
    assert_eq!(guest.try_read(FIRST_TCS), guest.page_fault(FIRST_TCS, 0x8005));
    assert_eq!(guest.try_write(FIRST_TCS), guest.page_fault(FIRST_TCS, 0x8007));
    assert_eq!(guest.run(guest.base + DATA), guest.page_fault(DATA, 0x15));
}

/// Forks after an entry, and has `check` look at the child's own enclave, which runs SYSCALL if RDI
/// is not 0.
fn check_in_forked_child(check: fn(&Guest) -> bool) {
    let builder =
        Builder::new(SgxVersion::Two, "no-pkeys", code!("test rdi, rdi; jz 2f; syscall; 2:"));
    let guest = builder.build();
    results(guest.run(0));
    let child = || {
        let gone = !kernel_can_read(guest.base + DATA)
            && matches!(guest.run(0), Exit::EntryFault { vector: 14, .. });
        let own = builder.build();
        drop(guest);
        gone && check(&own)
    };
    let mut status = -1;
    // SAFETY: the only other threads wait for this one, and hold no lock.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(if child() { 0 } else { 1 }),
            pid => libc::waitpid(pid, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
}

#[test]
fn a_forked_child_has_no_enclave_but_can_build_one() {
    assert_finished(&in_own_process(|| {
        check_in_forked_child(|own| matches!(own.run(0), Exit::Exited(_)))
    }));
}

#[test]
fn syscall_is_illegal_in_a_forked_childs_enclave() {
    require("syscall-dispatch");
    assert_finished(&in_own_process(|| check_in_forked_child(|own| own.run(1) == UD)));
}
