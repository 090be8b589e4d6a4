//! The program inherits this process as it is. Rust's own start-up would ignore SIGPIPE and open
//! `/dev/null` on closed standard descriptors, so the entry point is C's.
#![no_main]

use std::ffi::c_int;

// SAFETY: under `no_main` nothing else defines this symbol. On glibc, `args_os` does not depend on
// Rust's start-up.
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    ratel_loader::main(std::env::args_os()).into()
}
