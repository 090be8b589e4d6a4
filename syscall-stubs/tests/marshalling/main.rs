//! Both halves of the marshalling, joined by a mock of the runtime.

#[macro_use]
mod mock;

mod hostile_enclave;
mod lying_host;
mod real_linux;
mod secrecy;
mod table;
mod trace;
