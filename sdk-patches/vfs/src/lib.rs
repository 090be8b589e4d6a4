//! The runtime's third layer: what all files have in common.
//!
//! A path leads through the one resolver to a [`FileSystem`], which opens a [`File`]. Descriptors,
//! flags, positions, buffers and copies between files are handled here, once for every kind. A
//! [`HostCall`] is the only way in which a call of the program's reaches the host, and it takes
//! only descriptors that are the host's unless it is told otherwise.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

pub mod batch;
mod catalog;
mod close_on_exec;
pub mod coherence;
mod copy;
mod denial;
pub mod descriptor_calls;
pub mod directory;
mod file;
mod file_system;
mod host_call;
mod host_file;
mod identity;
mod in_use;
pub mod io;
mod kernel_file;
mod locks;
mod mounts;
pub mod path;
pub mod path_calls;
mod position;
pub mod read_only;
mod request;
mod resolve;
mod sharers;
mod table;
mod transfer;
mod unopened;
mod working_directory;

pub use catalog::CheckedCatalog;
pub use close_on_exec::list_for_host;
pub use copy::{SPLICE_FLAGS, room_in_pipe};
pub use file::{Class, Closing, Descriptor, File, OpenFile, Whereabouts};
pub use file_system::{Executable, FileSystem};
pub use host_call::{AddressScreen, HostCall, SCRATCH};
pub use host_file::HostFile;
pub use in_use::InUse;
pub use kernel_file::KernelFile;
pub use locks::{LockKey, Record};
pub use mounts::{FileTypes, Vfs};
pub use position::Position;
pub use request::Request;
pub use resolve::{Path, Target};
pub use sharers::Sharers;
pub use table::{FdTable, Files, FilesSnapshot, PipeEnd};
pub use transfer::{MAX_TRANSFER, Transfer};

use core::any::Any;
use ratel_mm::UserMemory;
use ratel_platform::{Guard, Host, Link, Run};

/// Who makes a call on files: a thread of the program's or of the translator's.
#[derive(Clone, Copy)]
pub struct Caller {
    pub host: &'static Host,
    pub vfs: &'static Vfs,
    pub memory: UserMemory,
    /// Those of its process.
    pub files: &'static Files,
    pub task: &'static dyn CallingTask,
}

/// What files need to know of the calling thread, which a higher layer keeps.
pub trait CallingTask: Any + Sync {
    fn real_uid(&'static self) -> u32;
    fn pid(&'static self) -> i32;
    /// Its process's id with the coordinator.
    fn member(&'static self) -> u64;
    /// A write has found no reader, so the host's SIGPIPE is true.
    fn expect_sigpipe(&'static self);
    /// Sends the calling thread a signal, as the kernel does with a failed write.
    fn raise(&'static self, signal: u32);
    /// Signals the process that holds a lease through `fd`. `signal` is as F_SETSIG has set it.
    fn tell_of_lease(&'static self, pid: i32, signal: u32, fd: i32);
    /// Signals the process that has asked for that with `mq_notify`.
    fn tell_of_message(&'static self, pid: i32, signal: u32, value: u64);

    /// The seconds and nanoseconds for a file's times.
    fn now(&'static self) -> [u64; 2];

    /// Whether this signal is one that asks for an end, and the process has had it from the host.
    fn was_asked_to_end_by(&'static self, signal: u32) -> bool;
    /// Ends the process as by SIGKILL, because the host has cut its input short.
    fn kill(&'static self);
    /// Handles the thread's pending work, and says whether a wait must end for a signal.
    fn must_stop_waiting(&'static self) -> bool;
    /// Uses this signal mask until the call ends.
    fn wait_under(&'static self, mask: u64);
    /// `None` if no other thread shares its descriptors.
    fn index_among_threads(&'static self) -> Option<usize>;
    /// Which of the process's tables of descriptors it uses. See [`Sharers`].
    fn table_number(&'static self) -> u32;
    /// Whether Linux could give EMFILE now.
    fn may_lack_descriptors(&'static self) -> bool;
    /// RLIMIT_NOFILE
    fn soft_descriptor_limit(&'static self) -> u64;
}

impl Caller {
    pub fn run(&self) -> &'static Run {
        self.vfs.run
    }

    pub fn link(&self) -> &'static Link {
        self.vfs.run.link
    }

    pub fn table(&self) -> Guard<'static, FdTable> {
        self.files.table.lock(self.host)
    }

    pub fn is_open(&self, fd: i32) -> bool {
        self.table().is_open(fd)
    }

    pub fn descriptor(&self, fd: i32) -> Result<Descriptor, ratel_syscalls::Errno> {
        self.table().get(fd).ok_or(ratel_syscalls::Errno::EBADF)
    }
}
