//! AEX-Notify: ERESUME comes here, and not back to the interrupted code.
//!
//! To single-step, a host makes one instruction slow, by evicting its pages from the TLB, and aims a
//! timer at it. So the entry code touches those pages just before it jumps there, and starts over
//! if it is interrupted meanwhile.

use super::ssa::SsaFrame;
use super::thread::current_control;
use super::{cpu, entry, image};
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};
use ratel_abi::config::{LOWEST_ADDRESS, defence};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_x86::context::Context;
use ratel_x86::next_access::{NextAccess, next_access, only_if};

const CODE_BYTES: u64 = size_of::<u128>() as u64;

/// What is touched where there is nothing to prefetch.
static UNUSED: AtomicU8 = AtomicU8::new(0);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Prefetch {
    pub code: u64,
    pub read: u64,
    pub write: u64,
    /// If it is odd, a few cycles more pass before the jump, so that no timer can be sure of it.
    pub delay: u64,
}

impl Prefetch {
    /// The host's own pages are left out: it learns nothing new from them.
    fn new(pc: u64, NextAccess { read, write }: NextAccess) -> Self {
        let (size, is_on) = (image::config().enclave_size, image::defends(defence::PREFETCH));
        let [code, read, write] = [pc, read, write].map(|address| {
            let is_inside = is_on & (address >= LOWEST_ADDRESS) & (address < size);
            only_if(is_inside, address) | only_if(!is_inside, UNUSED.as_ptr() as u64)
        });
        Self { code, read, write, delay: cpu::random() }
    }
}

/// The interrupted code, for the entry code to load. Each TCS has one.
#[repr(C)]
pub(super) struct Resumption {
    pub context: Context,
    pub gs_base: u64,
    pub prefetch: Prefetch,
}

impl Resumption {
    /// If the AEX has struck while this was being loaded, gives the frame what it had before.
    pub fn undo(&self, frame: &mut SsaFrame) -> bool {
        let was_resuming = entry::resuming_code().contains(&frame.saved.rip);
        if was_resuming {
            frame.copy_from(&self.context);
            frame.saved.gs_base = self.gs_base;
        }
        was_resuming
    }

    pub fn prepare(&mut self, frame: &mut SsaFrame) {
        let (return_path, start_over) = entry::return_path();
        if return_path.contains(&frame.saved.rip) {
            // What it has prefetched for the guest is gone.
            frame.redirect(start_over);
        }
        frame.copy_to(&mut self.context);
        let (saved, config) = (&frame.saved, image::config());
        let is_code = (config.code_cache.start..config.enclave_size).contains(&saved.rip);
        let pc = if is_code { saved.rip } else { entry::entry_point() };
        // The next page may be absent.
        let length = (PAGE_SIZE - pc % PAGE_SIZE).min(CODE_BYTES);
        // SAFETY: these bytes lie in the page that the enclave was running. Any value will do.
        let bytes = unsafe { ((pc + length - CODE_BYTES) as *const [u8; 16]).read_volatile() };
        let code = u128::from_le_bytes(bytes) >> (8 * (CODE_BYTES - length));
        let access = next_access(code, only_if(is_code, length), &saved.gprs, pc, saved.gs_base);
        (self.gs_base, self.prefetch) = (saved.gs_base, Prefetch::new(pc, access));
    }
}

/// Has this thread's next return to the guest touch these. A fault there starts the return over.
pub fn prefetch_on_return(pc: u64, access: NextAccess) {
    let control = current_control().expect("a thread returns to the guest");
    // SAFETY: only the thread itself uses this, and its way back to the guest has not begun.
    unsafe { *control.prefetch.get() = Prefetch::new(pc, access) };
    control.prefetches.store(true, Relaxed);
}
