//! The files that an enclave is made of, embedded in the command.

pub static RUNTIME: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ratel_runtime"));
pub static MONITORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libratel_monitors.so"));

// EXTENSIONS, TOOLS and KIT: lists of names and contents.
include!(env!("CLIENT_PARTS"));

pub fn translator(debug: bool) -> &'static [u8] {
    if debug { ratel_dynamorio::DEBUG } else { ratel_dynamorio::RELEASE }
}
