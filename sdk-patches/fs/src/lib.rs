//! The runtime's fourth layer: the kinds of file. Each module is one file system, or one kind of
//! file that has no path, such as a pipe.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

mod attestation;
mod attribute_calls;
mod channel;
mod devices;
mod generated;
mod host_path;
pub mod hostfs;
pub mod inotify;
pub mod ipc;
pub mod memory;
mod pipe;
mod shadow;
mod signed;
pub mod socket;
mod stream;
pub mod volume;

pub use attestation::AttestationFs;
pub use devices::{DeviceFile, DeviceFs};
pub use generated::{GeneratedFs, system_names};
pub use hostfs::HostFs;
pub use memory::MemoryFs;
pub use pipe::Pipe;
pub use signed::SignedFs;
pub use volume::VolumeFs;
