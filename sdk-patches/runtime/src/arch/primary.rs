//! The primary handler. It runs on the second SSA frame after an AEX, takes no lock and makes no
//! OCALL: it only sends the thread into the runtime, which deals with the event on its own stack.

use super::thread::current_control;
use super::{entry, image, raw};
use core::mem::take;
use core::sync::atomic::Ordering::SeqCst;
use ratel_abi::config::tcs_slot;
use ratel_abi::ocall::{entry as hint, exit};
use ratel_sgx_arch::{EXITINFO_VALID, ExInfo, GprSgx, PAGE_SIZE, vector};
use ratel_task::{Interrupt, signals::frame::Trap};
use ratel_x86::context::{ExtendedState, Registers};
use zerocopy::transmute;

const CLEAN_FLAGS: u64 = 0x202;
const UNUSED: usize =
    PAGE_SIZE as usize - size_of::<ExtendedState>() - size_of::<ExInfo>() - size_of::<GprSgx>();

#[repr(C)]
struct SsaFrame {
    extended: ExtendedState,
    unused: [u8; UNUSED],
    details: ExInfo,
    saved: GprSgx,
}

const _: () = assert!(size_of::<SsaFrame>() as u64 == tcs_slot::SSA_FRAME_PAGES as u64 * PAGE_SIZE);

/// RDI and RSI at EEXIT.
#[repr(C)]
pub(super) struct Outcome(u64, u64);

pub(super) extern "C" fn handle(tcs: u64, hint: u64) -> Outcome {
    // SAFETY: the CPU gave us `tcs`, and while CSSA is 1 nothing else uses its first frame.
    let frame = unsafe { &mut *((tcs + tcs_slot::SSA) as *mut SsaFrame) };
    // A record may be of a fault that the kernel has since mended, so it counts only with the
    // host's word. Ignoring a true one is harmless, since the instruction will fault again.
    let exit_info = take(&mut frame.saved.exit_info);
    let faulted = hint == hint::HINT_FAULT;
    let pc = frame.saved.rip;
    let in_runtime = image::bounds().contains(&pc);

    if in_runtime && faulted {
        if !raw::faulting_code().contains(&pc) {
            entry::refuse_entries();
            return Outcome(exit::STOPPED, pc - image::bounds().start);
        }
        frame.saved.rip = raw::faulting_code().end;
    }
    // Between threads there is nothing to do: the next one looks at its mailbox as it resumes.
    let Some(control) = current_control() else { return Outcome(exit::HANDLED, 0) };
    control.thread.host.note_work();
    if hint == hint::HINT_YIELD {
        control.thread.must_yield.store(true, SeqCst);
    }

    let (return_path, start_over) = entry::return_path();
    if !in_runtime {
        // SAFETY: the thread was running the guest, so the runtime holds no borrow of its
        // `ThreadState`.
        let local = unsafe { &mut *control.local.get() };
        let registers: [u64; 18] = core::array::from_fn(|index| match index {
            16 => frame.saved.rflags,
            17 => pc,
            _ => frame.saved.gprs[index],
        });
        let registers: Registers = transmute!(registers);
        local.context.registers = registers;
        local.context.extended.clone_from(&frame.extended);
        control.is_partly_saved.store(false, SeqCst);
        local.interrupt = match faulted {
            true if exit_info & EXITINFO_VALID != 0 => {
                Interrupt::Recorded(trap(exit_info as u8, &frame.details))
            }
            true => Interrupt::Alleged,
            false => Interrupt::Asynchronous,
        };
        (frame.saved.rip, frame.saved.rflags) = (entry::interrupted(), CLEAN_FLAGS);
    } else if return_path.contains(&pc) {
        (frame.saved.rip, frame.saved.rflags) = (start_over, CLEAN_FLAGS);
    }
    Outcome(exit::HANDLED, 0)
}

fn trap(vector: u8, details: &ExInfo) -> Trap {
    match vector {
        vector::PF | vector::GP => {
            Trap { vector, error_code: details.error_code, address: details.address }
        }
        _ => Trap { vector, ..Trap::default() },
    }
}
