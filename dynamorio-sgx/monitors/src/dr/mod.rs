//! The part of DynamoRIO's client API that the monitors use, behind safe types.

mod block;
mod operand;
mod sys;
mod thread;

pub use block::{Block, Instruction, Replacement};
pub use operand::{Operand, Register};
pub use sys::op;
pub use thread::Thread;

use crate::{calls, rewrite};
use core::ffi::{CStr, c_int};

pub fn register_call_events() {
    extern "C" fn every_call(_: Thread, _number: c_int) -> bool {
        true
    }
    extern "C" fn before(thread: Thread, number: c_int) -> bool {
        calls::before(thread, number as u32)
    }
    extern "C" fn after(thread: Thread, _number: c_int) {
        calls::after(thread);
    }
    sys::dr_register_filter_syscall_event(every_call);
    sys::dr_register_pre_syscall_event(before);
    sys::dr_register_post_syscall_event(after);
}

pub fn register_block_event() {
    extern "C" fn on_block(thread: Thread, _tag: usize, list: sys::List, _: bool, _: bool) -> u32 {
        rewrite::block(Block::new(thread, list));
        sys::DR_EMIT_DEFAULT
    }
    // `Replacement::trap` leaves nothing to restore, but the debug build insists on the event.
    extern "C" fn restore_state(_: Thread, _tag: usize, _context: usize, _: bool, _: bool) {}
    sys::dr_register_restore_state_event(restore_state);
    block::reserve_spill_slot();
    sys::dr_register_bb_event(on_block);
}

pub fn abort(message: &CStr) -> ! {
    // SAFETY: the pointer and the length are those of one string.
    unsafe { sys::dr_write_file(2, message.as_ptr(), message.count_bytes()) };
    sys::dr_abort_with_code(ratel_abi::exit_status::RATEL_FAILED.into())
}
