//! What a wiped enclave keeps for its next process, in the page of the stub's state.

use super::{entry, heap, image};
use ratel_abi::config::defence;
use ratel_abi::stub::STATE_OFFSET;
use ratel_sgx_arch::PAGE_SIZE;

pub const MOST_RANGES: usize = 160;

/// All zeros in a new enclave.
#[repr(C)]
pub struct Leftovers {
    /// The only run that may use the enclave again.
    pub run: u128,
    /// How much of the runtime's heap has been accepted.
    pub heap_size: u64,
    /// The other pages that have been, which hold zeros: the start, the end and the rights of each
    /// range.
    pub ranges: [[u64; 3]; MOST_RANGES],
}

const OFFSET: u64 = STATE_OFFSET + align_of::<Leftovers>() as u64;
const _: () = assert!(OFFSET + size_of::<Leftovers>() as u64 <= STATE_OFFSET + PAGE_SIZE);

fn place() -> *mut Leftovers {
    (image::bounds().end + OFFSET) as _
}

pub fn leftovers() -> &'static Leftovers {
    // SAFETY: the page is measured as zeros, and only `wipe` writes this part of it.
    unsafe { &*place() }
}

/// Ends the process with the request that the thread has staged. It must be the only thread that
/// the enclave has ever had, on its only TCS.
pub fn wipe(run: u128, ranges: [[u64; 3]; MOST_RANGES]) -> ! {
    let (start, used) = (image::config().runtime_heap.start, heap::committed_bytes());
    let heap_size = used.max(leftovers().heap_size);
    let end = start + if image::defends(defence::WIPE) { used } else { 0 };
    // SAFETY: no Rust code runs after this, so nothing reads the old value or the wiped memory.
    unsafe {
        place().write(Leftovers { run, heap_size, ranges });
        entry::ratel_wipe(start, end)
    }
}
