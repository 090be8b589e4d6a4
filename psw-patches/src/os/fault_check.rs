//! A page fault that a handler mends, for the program of `ratel info --self-test`.

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{io, mem, ptr};

const PAGE: usize = 4096;

static REPORTED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn make_writable(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel gives the details of a fault, and the call only adds a right to its page.
    unsafe {
        let address = (*info).si_addr().addr();
        REPORTED.store(address, SeqCst);
        libc::mprotect((address & !(PAGE - 1)) as _, PAGE, libc::PROT_READ | libc::PROT_WRITE);
    }
}

/// Stores to a read-only page at `offset`, and gives the offset that the handler was told.
pub fn store_after_fault(offset: u8) -> io::Result<usize> {
    // SAFETY: zeros are a valid action. The page is new, and the handler lets the store go on.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = make_writable as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
        super::check(libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut()))?;
        let page = mmap_anonymous(ptr::null_mut(), PAGE, ProtFlags::READ, MapFlags::PRIVATE)?;
        page.cast::<u8>().add(offset.into()).write_volatile(1);
        Ok(REPORTED.load(SeqCst).wrapping_sub(page.addr()))
    }
}
