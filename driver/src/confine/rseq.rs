//! Restartable sequences. The kernel writes a thread's rseq area after each preemption, under the
//! thread's PKRU, and kills it if that fails. The C library's area lies under key 0.

use std::arch::asm;
use std::cell::Cell;

const UNREGISTER: u64 = 1;
/// The C library's signature on x86.
const SIGNATURE: u64 = 0x5305_3053;
const SMALLEST_AREA: u32 = 32;

#[repr(align(32))]
struct Area([u8; SMALLEST_AREA as usize]);

pub fn leave_once() {
    thread_local! {
        static HAS_LEFT: Cell<bool> = const { Cell::new(false) };
    }
    assert!(HAS_LEFT.replace(true) || leave(), "this thread has an rseq area of unknown origin");
}

/// Unregisters the C library's area, and says whether the thread now has none. The library then
/// asks the kernel for its CPU number, and registers no area for threads that this one starts.
pub fn leave() -> bool {
    // SAFETY: the kernel writes only to an area that is registered, and `own` is so only in here.
    let rseq = |area: u64, size: u32, flags: u64| unsafe {
        libc::syscall(libc::SYS_rseq, area, size, flags, SIGNATURE) == 0
    };
    if let Some((area, size)) = library_area()
        && rseq(area, size.max(SMALLEST_AREA), UNREGISTER)
    {
        return true;
    }
    // A thread can have only one area, so the kernel takes another only if it has none.
    let mut own = Area([0; _]);
    let own = own.0.as_mut_ptr() as u64;
    rseq(own, SMALLEST_AREA, 0) && rseq(own, SMALLEST_AREA, UNREGISTER)
        || std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS)
}

/// glibc has these symbols from 2.35 on, and registered no area before.
fn library_area() -> Option<(u64, u32)> {
    let (offset, size, thread): (*const i64, *const u32, u64);
    // SAFETY: a weak symbol is null or names the library's constant. FS:0 is the thread pointer.
    unsafe {
        asm!(
            ".weak __rseq_offset, __rseq_size",
            "mov {}, [rip + __rseq_offset@GOTPCREL]",
            "mov {}, [rip + __rseq_size@GOTPCREL]",
            "mov {}, fs:[0]",
            out(reg) offset, out(reg) size, out(reg) thread,
        );
        Some((thread.wrapping_add_signed(*offset.as_ref()?), *size.as_ref()?))
    }
}
