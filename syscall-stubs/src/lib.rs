//! One table declares each system call. From its rows derive the enclave half of the marshalling
//! ([`forward`]), the [`host`] half and the [`trace`].
//!
//! A request to the host is the program's call with each pointer, nested ones too, replaced by an
//! offset into the thread's parameter buffer. Null stays null. A pointer that the program cannot
//! use travels as an address on page zero, so that Linux itself decides whether it matters.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod errno;
pub mod files;
mod forward;
mod guest;
pub mod host;
mod ioctls;
mod layouts;
mod loopback;
mod names;
mod row;
mod shape;
mod table;
pub mod trace;
mod variants;
mod watches;
mod wire;

pub use errno::Errno;
pub use forward::{descriptors_sent, forward};
pub use guest::{Failure, Guest, Interruption, Lie, ProgramMemory};
pub use layouts::is_possible_stat;
pub use loopback::local_port;
pub use row::{Action, Row, RunsOn, is_routine, may_run_anywhere, row, rows};
pub use table::Emulated;
pub use watches::Watches;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub number: u64,
    pub args: [u64; 6],
}
