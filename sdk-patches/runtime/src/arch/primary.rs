//! The primary handler. It runs on the second SSA frame after an AEX, takes no lock and makes no
//! OCALL: it only sends the thread into the runtime, which deals with the event on its own stack.

use super::notification::Resumption;
use super::ssa::SsaFrame;
use super::thread::current_control;
use super::{enclu, entry, image, raw};
use core::mem::take;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ratel_abi::config::{defence, tcs_slot};
use ratel_abi::ocall::{entry as hint, exit};
use ratel_sgx_arch::{EXITINFO_VALID, ExInfo, vector};
use ratel_task::{Interrupt, signals::frame::Trap};

/// RDI and RSI at EEXIT.
#[repr(C)]
pub(super) struct Outcome(u64, u64);

/// In place of an exit: the entry code goes on with the [`Resumption`].
pub(super) const RESUME: u64 = 0;

pub(super) extern "C" fn handle(tcs: u64, hint: u64, marker: u64) -> Outcome {
    // SAFETY: the CPU gave us `tcs`. While CSSA is 1, nothing else uses its first frame or this part
    // of its locals.
    let (frame, resumption) = unsafe {
        let resumption = tcs + tcs_slot::LOCALS + entry::local::RESUMPTION;
        (&mut *((tcs + tcs_slot::SSA) as *mut SsaFrame), &mut *(resumption as *mut Resumption))
    };
    let was_resuming = resumption.undo(frame);
    if image::config().has_aex_notify() && marker != hint::WITH_HINT {
        resumption.prepare(frame);
        return Outcome(RESUME, 0);
    }
    let deferred = entry::take_deferred_hints();
    if entry::refuses_entries() {
        return Outcome(exit::REFUSED, 0);
    }
    let must_yield = hint == hint::HINT_YIELD || deferred & 1 << hint::HINT_YIELD != 0;

    // A record may be of a fault that the kernel has since mended, so it counts only with the
    // host's word. Ignoring a true one is harmless, since the instruction will fault again.
    let exit_info = take(&mut frame.saved.exit_info);
    let record = (exit_info & EXITINFO_VALID != 0).then(|| trap(exit_info as u8, &frame.details));
    let in_runtime = image::bounds().contains(&frame.saved.rip);
    // After a prefetch has faulted, the guest's own instruction must say how.
    let is_own = !was_resuming || in_runtime && deferred == 0;
    let faulted = hint == hint::HINT_FAULT && is_own;

    let needs_record = image::config().sgx_version >= 2 && image::defends(defence::FAULT_CHECK);
    let mut page_to_refresh = 0;
    if in_runtime && faulted && (record.is_some() || !needs_record) {
        match recover(frame) {
            Some(page) => page_to_refresh = page,
            None => {
                entry::refuse_entries();
                return Outcome(exit::STOPPED, frame.saved.rip - image::bounds().start);
            }
        }
    }
    // Between threads there is nothing to do: the next one looks at its mailbox as it resumes.
    if let Some(control) = current_control() {
        control.thread.host.note_work();
        control.thread.must_yield.fetch_or(must_yield, SeqCst);
        let (return_path, start_over) = entry::return_path();
        if !in_runtime {
            // SAFETY: the thread was running the guest, so the runtime holds no borrow of its
            // `ThreadState`.
            let local = unsafe { &mut *control.local.get() };
            frame.copy_to(&mut local.context);
            control.is_partly_saved.store(false, SeqCst);
            local.interrupt = match faulted {
                true => record.map_or(Interrupt::Alleged, Interrupt::Recorded),
                false => Interrupt::Asynchronous,
            };
            frame.redirect(entry::interrupted());
        } else if return_path.contains(&frame.saved.rip) {
            frame.redirect(start_over);
        }
    }
    Outcome(exit::HANDLED, page_to_refresh)
}

/// After a fault in the runtime. Gives a page for the host to refresh, or 0, or `None` if the
/// enclave cannot go on.
fn recover(frame: &mut SsaFrame) -> Option<u64> {
    let pc = frame.saved.rip;
    let prefetches = current_control().is_some_and(|control| control.prefetches.load(Relaxed));
    if let Some(next) = raw::after_fault_at(pc) {
        frame.saved.rip = next;
        Some(0)
    } else if prefetches && entry::return_path().0.contains(&pc) {
        Some(0)
    } else {
        // The leaf has had no effect, and runs again.
        enclu::page_being_changed(&frame.saved)
    }
}

fn trap(vector: u8, details: &ExInfo) -> Trap {
    match vector {
        vector::PF | vector::GP => {
            Trap { vector, error_code: details.error_code, address: details.address }
        }
        _ => Trap { vector, ..Trap::default() },
    }
}
