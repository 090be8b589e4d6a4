//! The enclave's one memory manager, and what connects it to the hardware, files and calls.

mod access;
pub mod calls;
mod pager;
pub mod segments;
pub mod view;

pub use access::GuestMemory;

use crate::arch::lock::{Guard, Mutex};
use crate::{enclave, host};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use pager::EnclavePager;
use ratel_core::memory::Memory;
use spin::Once;

static MEMORY: Once<Mutex<Memory<EnclavePager>>> = Once::new();

pub fn lock() -> Guard<'static, Memory<EnclavePager>> {
    MEMORY.call_once(|| Mutex::new(Memory::new(enclave::config(), EnclavePager::new()))).lock()
}

/// Whether the address lies in the window of host memory above the enclave.
pub fn is_public(address: u64) -> bool {
    let size = enclave::config().enclave_size;
    (size..2 * size).contains(&address)
}

/// For a child that has touched what [`ratel_core::memory::Backing::Withheld`] describes.
pub fn explain_withheld() {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Relaxed) {
        host::log(
            b"a child process cannot use its parent's shared mapping, since shared memory is private\n\
              help: run with --shared-memory public",
        );
    }
}
