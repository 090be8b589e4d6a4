//! Checks pages that were added without being measured. `sdk-patches/abi/src/stub.rs` says why.
#![no_std]
#![no_main]

#[path = "../../runtime/src/arch/intrinsics.rs"]
mod intrinsics;

/// # Safety
/// The pages are in the enclave, and no other code runs meanwhile.
#[unsafe(no_mangle)]
unsafe extern "C" fn check(start: *const u8, size: usize, blake3: &[u8; 32]) -> bool {
    // SAFETY: the caller vouches for them.
    blake3::hash(unsafe { core::slice::from_raw_parts(start, size) }) == *blake3
}

/// The enclave then never starts.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
