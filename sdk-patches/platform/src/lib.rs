//! The runtime's first layer: everything that it asks of the host and of the CPU.
//!
//! [`Host`] makes OCALLs and checks their replies. It reaches the machine only through
//! [`Hardware`], which the enclave's entry code implements, and so does the tests' mock host.
#![no_std]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

mod area;
pub mod attestation;
mod exitless;
mod file_io;
mod hardware;
mod host_fd;
pub mod key_server;
pub mod link;
mod lock;
mod log;
mod ocall;
mod queue;
mod random;
mod run;
mod save;
mod secrets;
mod stat;
mod syscall;

pub use area::{HostAddress, HostThread, OcallArea};
pub use hardware::Hardware;
pub use host_fd::{HostFd, link_to};
pub use link::{Handle, Link};
pub use lock::{Guard, Mutex, Sleepers};
pub use log::shown;
pub use queue::Queue;
pub use run::Run;
pub use save::{Loader, Save, Saver, Types};
pub use secrets::Secrets;
pub use stat::Stat;
pub use syscall::{Argument, call_of};

use alloc::{collections::BTreeSet, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32};
use ratel_abi::config::{Config, flags};
use spin::Once;

/// What a system call gives.
pub type SysResult = Result<u64, ratel_syscalls::Failure>;

/// The world outside the enclave, as the calling thread sees it.
pub struct Host {
    pub hardware: &'static dyn Hardware,
    /// It is measured.
    pub config: &'static Config,
    descriptor_limit: AtomicI32,
    is_profiled: AtomicBool,
    /// What [`Self::is_news`] has seen.
    logged: Mutex<BTreeSet<Vec<u8>>>,
    identity: Once<attestation::Identity>,
}

/// [`Host::defends`], for code that may run before there is a `Host`.
#[inline]
pub fn defends(config: &Config, defence: u32) -> bool {
    !cfg!(feature = "test-hooks") || config.disabled_defences & defence == 0
}

impl Host {
    /// It allocates nothing, since the heap's lock needs a host.
    pub const fn new(hardware: &'static dyn Hardware, config: &'static Config) -> Self {
        Self {
            hardware,
            config,
            descriptor_limit: AtomicI32::new(0),
            is_profiled: AtomicBool::new(false),
            logged: Mutex::new(BTreeSet::new()),
            identity: Once::new(),
        }
    }

    #[inline]
    pub fn thread(&self) -> &'static HostThread {
        self.hardware.thread().expect("only the first entry runs without a thread")
    }

    /// The program's descriptors lie below this, and Ratel's own at or above it.
    pub fn descriptor_limit(&self) -> i32 {
        self.descriptor_limit.load(Relaxed)
    }

    pub fn is_sgx2(&self) -> bool {
        self.config.sgx_version >= 2
    }

    /// For one of [`flags`].
    pub fn has(&self, flag: u32) -> bool {
        self.config.flags & flag != 0
    }

    pub fn allows_diagnostics(&self) -> bool {
        self.has(flags::DIAGNOSTICS)
    }

    /// Always true, outside a test build.
    #[inline]
    pub fn defends(&self, defence: u32) -> bool {
        defends(self.config, defence)
    }

    /// Whether the address lies in the window of host memory above the enclave.
    pub fn is_public(&self, address: u64) -> bool {
        let size = self.config.enclave_size;
        (size..2 * size).contains(&address)
    }
}
