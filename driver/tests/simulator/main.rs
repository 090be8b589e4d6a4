//! Each rule of the simulator catches a small misbehaving enclave or host.

#[macro_use]
extern crate ratel_test_attribute;

#[macro_use]
mod fixture;
mod harness;
mod signer;

mod building;
mod confinement;
mod differences;
mod entry;
mod exceptions;
mod exits;
mod growth;
mod instructions;
mod isolation;
mod keys;
mod modes;
mod signals;
mod vdso;

fn main() {
    harness::run_all()
}
