//! The DynamoRIO client. It shows each of the program's calls to the runtime, and rewrites the
//! instructions that cannot run in an enclave.
//!
//! It runs untranslated on DynamoRIO's stack, with no libc, allocator or thread-locals.
#![no_std]

mod calls;
mod dr;
mod emulate;
mod gate;
mod rewrite;

use core::ffi::{c_char, c_int};

#[unsafe(no_mangle)]
static _USES_DR_VERSION_: c_int = 1190;

/// # Safety
/// `argv` holds `argc` C strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn dr_client_main(_id: u32, argc: c_int, argv: *const *const c_char) {
    dr::register_call_events();
    // SAFETY: DynamoRIO has split the client's arguments into `argc` strings, which it keeps.
    let control_run = cfg!(feature = "test-hooks")
        && (1..argc as usize)
            .any(|i| unsafe { core::ffi::CStr::from_ptr(*argv.add(i)) } == c"no-rewrite");
    if !control_run {
        dr::register_block_event();
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    dr::abort(c"ratel: internal error in the monitors\n")
}
