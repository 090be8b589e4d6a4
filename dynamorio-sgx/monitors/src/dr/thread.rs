//! The state of the program's thread, as DynamoRIO keeps it.

use super::{Register, Slot, api, sys};
use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::NonNull;

/// The running thread's `drcontext`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Thread(NonNull<c_void>);

impl Thread {
    pub fn current() -> Self {
        sys::dr_get_current_drcontext()
    }

    pub fn call_args(self) -> [u64; 6] {
        core::array::from_fn(|index| sys::dr_syscall_get_param(self, index as c_int))
    }

    pub fn call_result(self) -> i64 {
        sys::dr_syscall_get_result(self)
    }

    pub fn set_call_result(self, result: i64) {
        sys::dr_syscall_set_result(self, result);
    }

    /// Whether the runtime waits for the result of the call under way.
    pub fn owes_result(self) -> bool {
        Slot::OwesResult.get(self) != 0
    }

    pub fn set_owes_result(self, owes: bool) {
        Slot::OwesResult.set(self, owes.into());
    }

    pub fn base(self, segment: Register) -> u64 {
        sys::dr_get_app_seg_base(self, segment)
    }

    pub fn set_base(self, segment: Register, base: u64) {
        sys::dr_set_app_seg_base(self, segment, base);
    }

    pub fn set_selector(self, segment: Register, selector: u16) {
        sys::dr_set_app_seg_selector(self, segment, selector);
    }

    /// Writes through a pointer that the program passed to the call just announced.
    pub fn try_write(self, address: u64, value: u64) -> bool {
        // SAFETY: the runtime answers a call itself if its pointer is outside the program's
        // memory, and DynamoRIO recovers from a fault.
        unsafe { sys::dr_safe_write(address, size_of_val(&value), &value, None) }
    }

    fn context(self, flags: u32) -> sys::MachineContext {
        let (size, registers) = (size_of::<sys::MachineContext>(), sys::Registers::default());
        let mut context =
            sys::MachineContext { size, flags, registers, rest: MaybeUninit::uninit() };
        // SAFETY: `size` is the structure's true size, which bounds what DynamoRIO writes.
        assert!(unsafe { sys::dr_get_mcontext(self, &mut context) });
        context
    }

    /// In a call's event: where the program makes it.
    pub fn pc(self) -> u64 {
        self.context(api::DR_MC_CONTROL).registers.rip
    }

    /// In a call from translated code, before the instruction at `pc`. If `decide` says so, the
    /// thread goes on from there by way of dispatch, and this does not return.
    pub fn leave_cache_if(self, pc: u64, decide: impl FnOnce(&sys::Registers) -> bool) {
        let mut context = self.context(api::DR_MC_ALL);
        context.registers.rip = pc;
        if decide(&context.registers) {
            // SAFETY: the context is whole, and no frame of the monitors has anything to drop.
            assert!(unsafe { sys::dr_redirect_execution(&mut context) });
        }
    }

    pub fn edit_registers(self, edit: impl FnOnce(&mut sys::Registers)) {
        let mut context = self.context(api::DR_MC_INTEGER);
        edit(&mut context.registers);
        // SAFETY: `flags` still selects the registers that the call above filled in.
        assert!(unsafe { sys::dr_set_mcontext(self, &mut context) });
    }
}
