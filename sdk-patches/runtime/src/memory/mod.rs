//! The enclave's one memory manager, and what connects it to the hardware, files and calls.

mod access;
pub mod calls;
mod pager;
mod ready;
pub mod segments;
pub mod view;

pub use access::GuestMemory;
pub use ready::ReadyPages;

use crate::arch::lock::{Guard, Mutex};
use crate::{enclave, host};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use pager::EnclavePager;
use ratel_core::memory::Memory;
use spin::Once;

static MEMORY: Once<Mutex<Memory<EnclavePager>>> = Once::new();

pub struct Locked(Guard<'static, Memory<EnclavePager>>);

impl Deref for Locked {
    type Target = Memory<EnclavePager>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Self::Target {
        ready::forget_all();
        &mut self.0
    }
}

pub fn lock() -> Locked {
    let new = || Mutex::new(Memory::new(enclave::config(), EnclavePager::new()));
    Locked(MEMORY.call_once(new).lock())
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
              help: run with --shared-memory public, or in a manifest set shared_memory = \"public\"",
        );
    }
}
