//! The part of DynamoRIO's client API that the monitors use, behind safe types.

pub mod api;
mod array;
mod block;
mod encoding;
mod operand;
mod runs;
mod slot;
mod sys;
mod thread;

pub use array::Array;
pub use block::{Block, Edit, Instruction, Note};
pub use operand::{Operand, Register};
pub use slot::{Slot, reserve_slots};
pub use sys::Registers;

/// One of the `OP_*` in [`api`].
pub type Opcode = u32;
pub use thread::Thread;

use crate::{calls, count, debugger, isolate, isolates, rewrite, short_call, watch};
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

/// DynamoRIO calls events in the reverse order of their registration, so these follow every other
/// client's.
pub fn register_block_event(counts_instructions: bool) {
    extern "C" fn on_counted_block(
        thread: Thread,
        tag: usize,
        list: sys::List,
        _: bool,
        _: bool,
    ) -> u32 {
        // That code is the runtime's, and only some signals pass through it.
        if !short_call::is_trampoline(tag as u64) {
            count::block(Block::new(thread, list));
        }
        on_block(thread, tag, list, false, false)
    }
    extern "C" fn on_block(thread: Thread, tag: usize, list: sys::List, _: bool, _: bool) -> u32 {
        let block = Block::new(thread, list);
        debugger::block(block);
        rewrite::block(block);
        watch::instructions(block);
        if isolates() {
            isolate::block(block);
        }
        watch::state_loads(block);
        short_call::block(block, tag as u64);
        // A debugger's points change, so the block could not be made again as it was. This also
        // keeps it out of coarse units, in which a loop may never stop.
        if debugger::is_present() { api::DR_EMIT_STORE_TRANSLATIONS } else { api::DR_EMIT_DEFAULT }
    }
    extern "C" fn on_trace(thread: Thread, _tag: usize, list: sys::List, _: bool) -> u32 {
        isolate::trace(Block::new(thread, list));
        api::DR_EMIT_DEFAULT
    }
    extern "C" fn restore_state(thread: Thread, _: bool, state: &mut sys::RestoreState) -> bool {
        if state.stopped_in_cache {
            // SAFETY: DynamoRIO gives both contexts, and the raw pc is in a fragment, which an exit
            // of at least this length ends.
            let (code, registers) = unsafe {
                (
                    ((*state.raw).registers.rip as *const [u8; 4]).read(),
                    &mut (*state.program).registers,
                )
            };
            watch::restore_registers(thread, code, registers);
        }
        true
    }
    runs::begin(run_options(counts_instructions));
    sys::dr_register_restore_state_ex_event(restore_state);
    sys::dr_register_bb_event(if counts_instructions { on_counted_block } else { on_block });
    if isolates() {
        sys::dr_register_trace_event(on_trace);
        sys::dr_register_thread_init_event(isolate::begin_thread);
    }
}

fn run_options(counts_instructions: bool) -> ratel_runs::Options {
    const AMD: u32 = u32::from_le_bytes(*b"Auth");
    let trampoline = Some(crate::gate::trampoline()).filter(|address| *address != 0);
    ratel_runs::Options {
        short_gate: trampoline.map(|it| (ratel_abi::gate::short::OFFSET as u32, it)),
        has_timestamp: crate::has_timestamp(),
        // The debug build tests the sequence that Intel gets.
        uses_loop: !sys::dr_is_debug_build() && crate::gate::cpuid(0, 0)[1] == AMD,
        counter: counts_instructions.then_some(ratel_abi::gate::INSTRUCTIONS_OFFSET as u32),
        mask: isolates().then(|| Slot::Mask.offset()),
        is_debugged: debugger::is_present(),
    }
}

pub fn abort(message: &CStr) -> ! {
    // SAFETY: the pointer and the length are those of one string.
    unsafe { sys::dr_write_file(2, message.as_ptr(), message.count_bytes()) };
    sys::dr_abort_with_code(ratel_abi::exit_status::RATEL_FAILED.into())
}
