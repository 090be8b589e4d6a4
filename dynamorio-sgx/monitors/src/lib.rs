//! The DynamoRIO client. It shows each of the program's calls to the runtime, and rewrites the
//! instructions that cannot run in an enclave.
//!
//! It runs untranslated on DynamoRIO's stack, with no libc, allocator or thread-locals.
#![no_std]

mod calls;
mod count;
mod debugger;
mod dr;
mod emulate;
mod gate;
mod intrinsics;
mod isolate;
mod rewrite;
mod short_call;
mod watch;

use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use ratel_abi::config::defence;

/// Those of the configuration.
static FLAGS: AtomicU32 = AtomicU32::new(0);

static HAS_TIMESTAMP: AtomicBool = AtomicBool::new(false);

fn has_timestamp() -> bool {
    HAS_TIMESTAMP.load(Relaxed)
}

fn flags() -> u32 {
    FLAGS.load(Relaxed)
}

fn isolates() -> bool {
    flags() & ratel_abi::config::flags::ISOLATE != 0
}

#[unsafe(no_mangle)]
static _USES_DR_VERSION_: c_int = 1190;

/// # Safety
/// `argv` holds `argc` C strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn dr_client_main(_id: u32, argc: c_int, argv: *const *const c_char) {
    assert_eq!(argc, 3);
    // The loader passes these two words of the configuration.
    let [flags, disabled_defences] = [1, 2].map(|index| {
        // SAFETY: DynamoRIO has split the client's arguments into `argc` strings, which it keeps.
        let digits = unsafe { CStr::from_ptr(*argv.add(index)) }.to_bytes();
        digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'))
    });
    FLAGS.store(flags, Relaxed);
    HAS_TIMESTAMP.store(gate::has_timestamp(), Relaxed);
    if isolates() {
        isolate::require_features();
    }
    short_call::begin();
    debugger::begin();
    dr::reserve_slots();
    dr::register_call_events();
    if !cfg!(feature = "test-hooks") || disabled_defences & defence::REWRITE == 0 {
        dr::register_block_event(gate::counts_instructions());
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    dr::abort(c"internal error in the monitors\n")
}
