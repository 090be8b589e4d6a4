//! The enclave's one memory manager, and what connects it to the hardware, files and calls.

mod access;
pub mod calls;
mod pager;
pub mod view;

pub use access::GuestMemory;

use crate::arch::lock::{Guard, Mutex};
use crate::enclave;
use pager::EnclavePager;
use ratel_core::memory::Memory;
use spin::Once;

static MEMORY: Once<Mutex<Memory<EnclavePager>>> = Once::new();

pub fn lock() -> Guard<'static, Memory<EnclavePager>> {
    MEMORY.call_once(|| Mutex::new(Memory::new(enclave::config(), EnclavePager::new()))).lock()
}
