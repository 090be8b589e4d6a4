//! The runtime's sixth layer: Linux's system calls, `/proc`, `fork`, `execve` and policies.
//!
//! [`Linux::new`] puts the lower layers together, and [`calls`] is where each call of the program's
//! begins.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

pub mod calls;
pub mod exec;
pub mod first_process;
pub mod fork;
mod host_root;
mod mounts;
mod policy;
pub mod procfs;
mod signalfd;

pub use policy::Policy;

use alloc::{boxed::Box, vec::Vec};
use core::any::Any;
use ratel_mm::AddressSpace;
use ratel_platform::Run;
use ratel_task::{Cpu, Kernel, Observer, Process, Task, Translator};
use ratel_vfs::{Caller, FileTypes};

/// What the top layer supplies.
pub struct Parts {
    pub space: &'static AddressSpace,
    pub cpu: &'static dyn Cpu,
    pub translator: &'static dyn Translator,
    pub observers: Vec<&'static dyn Observer>,
    /// The translator's kinds of file.
    pub types: FileTypes,
    /// The encoded policy of a signed image, or nothing.
    pub measured_policy: &'static [u8],
}

pub struct Linux {
    pub kernel: &'static Kernel,
    pub policy: &'static Policy,
}

/// For what lasts as long as the enclave.
pub fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

impl Linux {
    pub fn new(run: &'static Run, parts: Parts) -> Self {
        let Parts { space, cpu, translator, mut observers, types, measured_policy } = parts;
        let host = space.host;
        let policy = leak(Policy::new(host, run, measured_policy));
        if policy.gives_evidence() {
            observers.insert(0, policy);
        }

        let vfs = leak(mounts::mount_all(host, run, types));
        let process = Process::default();
        let kernel = leak(Kernel { host, run, space, vfs, cpu, translator, observers, process });
        Self { kernel, policy }
    }
}

/// For the file systems of this layer, which show the caller's process.
fn task_of(cx: &Caller) -> Task {
    let kernel: &'static dyn Any = cx.task;
    kernel.downcast_ref::<Kernel>().expect("only the kernel makes callers").current()
}
