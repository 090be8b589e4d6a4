//! Processes. An enclave holds one, and for a moment also each `vfork` child of it.

mod channel;
pub mod exec;
pub mod fork;
pub mod handover;
pub mod vfork;
pub mod world;

use crate::arch::lock::Mutex;
use crate::calls::{intent::Intent, limits, link};
use crate::host::{self, Area};
use crate::{files, manifest, namespace, signals, threads};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use linux_raw_sys::general::FUTEX_TID_MASK;
use ratel_abi::messages::Settings;
use ratel_abi::ocall::{Op, area};
use ratel_syscalls::{Errno, Failure, Interruption, Watches};
use serde::{Deserialize, Serialize};
use spin::Once;
use zerocopy::IntoBytes;

/// What Linux keeps for a process apart from its address space.
pub struct Process {
    pid: AtomicI32,
    pub real_uid: AtomicU32,
    /// A policy has stopped this `vfork` child.
    pub is_stopped: AtomicBool,
    // Locked in this order, after the memory.
    pub signals: Mutex<signals::State>,
    pub descriptors: Mutex<files::Table>,
    pub watches: Mutex<Watches>,
    pub limits: Mutex<limits::Kept>,
    pub intent: Mutex<Intent>,
    pub attestation: Mutex<files::attestation::Inputs>,
    pub under_manifest: Mutex<manifest::State>,
}

/// What a child gets of that.
#[derive(Serialize, Deserialize)]
pub struct Heritage {
    signals: signals::Heritage,
    descriptors: files::Heritage,
    watches: Watches,
    limits: limits::Kept,
    intent: Intent,
    attestation: files::attestation::Inputs,
    under_manifest: manifest::State,
}

static OWN: Process = Process::new();
static SETTINGS: Once<Settings> = Once::new();
static IS_FIRST: AtomicBool = AtomicBool::new(false);

/// The process whose enclave this is.
pub fn own() -> &'static Process {
    &OWN
}

/// The process whose code this thread is running.
pub fn current() -> &'static Process {
    threads::current().loan.borrower().unwrap_or(&OWN)
}

pub fn pid() -> i32 {
    current().pid()
}

/// This thread's id, as the program sees it.
pub fn tid() -> i32 {
    let thread = threads::current();
    thread.loan.borrower().map_or(thread.tid(), Process::pid)
}

pub fn settings() -> &'static Settings {
    SETTINGS.get().expect("they are the first thing to be set")
}

/// Whether the user started this process.
pub fn is_first() -> bool {
    IS_FIRST.load(Relaxed) && !vfork::is_child()
}

pub fn begin_first(settings: Settings) {
    IS_FIRST.store(true, Relaxed);
    SETTINGS.call_once(|| settings);
}

/// Checks the host's name for a thread or process. A lock's word has room for only so large a one.
pub fn checked_id(id: u64) -> i32 {
    let id = i32::try_from(id).ok().filter(|id| (1..=FUTEX_TID_MASK as i32).contains(id));
    id.unwrap_or_else(|| host::lied("a process or thread id out of range"))
}

/// Puts a list in the call buffer, and gives its length.
fn list_for_host(descriptors: &[i32]) -> u64 {
    let area = Area::current();
    if size_of_val(descriptors) as u64 > area.call_buffer_size() {
        host::lied("a parameter buffer too small for the descriptors that it gave");
    }
    area.put(area::CALL, descriptors.as_bytes());
    descriptors.len() as u64
}

impl Process {
    const fn new() -> Self {
        Self {
            pid: AtomicI32::new(0),
            real_uid: AtomicU32::new(link::UNKNOWN_UID),
            is_stopped: AtomicBool::new(false),
            signals: Mutex::new(signals::State::new()),
            descriptors: Mutex::new(files::Table::new(0)),
            watches: Mutex::new(Watches::new()),
            limits: Mutex::new(limits::Kept::NOTHING),
            intent: Mutex::new(Intent::NOTHING),
            attestation: Mutex::new(files::attestation::Inputs::NOTHING),
            under_manifest: Mutex::new(manifest::State::NOTHING),
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid.load(Relaxed)
    }

    pub fn set_pid(&self, pid: i32) {
        self.pid.store(pid, Relaxed);
    }

    /// Runs `action` while neither the heritage nor the host's side of it can change.
    fn bequeath<T>(&self, action: impl FnOnce(&Heritage) -> T) -> (Heritage, T) {
        let limits = self.limits.lock().clone();
        let (signals, descriptors) = (self.signals.lock(), self.descriptors.lock());
        let heritage = Heritage {
            signals: signals.heritage(),
            descriptors: files::Heritage::of(&descriptors),
            watches: self.watches.lock().clone(),
            limits,
            intent: self.intent.lock().clone(),
            attestation: self.attestation.lock().clone(),
            under_manifest: self.under_manifest.lock().clone(),
        };
        let outcome = action(&heritage);
        (heritage, outcome)
    }

    /// Has the host make a child, and gives its id. With `lend`, that is called before any other
    /// OCALL.
    fn fork_on_host(&self, lend: Option<fn()>) -> Result<(Heritage, i32), Failure> {
        namespace::share_positions().map_err(|_| Errno::EAGAIN)?;
        let (heritage, outcome) = self.bequeath(|heritage| {
            let count = list_for_host(&Vec::from_iter(heritage.descriptors.places.numbers()));
            let pid = host::try_request(Op::Fork, &[lend.is_some().into(), count])?;
            lend.inspect(|lend| lend());
            Ok(pid)
        });
        match outcome {
            Ok(pid) => Ok((heritage, checked_id(pid))),
            Err(Errno::EBUSY) => {
                world::nap(world::LONG_NAP);
                Err(Interruption::NotBegun.into())
            }
            Err(Errno::ENOMEM) => Err(Errno::ENOMEM.into()),
            Err(_) => Err(Errno::EAGAIN.into()),
        }
    }

    /// Makes the calling thread this process's only one.
    fn inherit(&self, heritage: Heritage) {
        *self.signals.lock() = signals::State::inherited(heritage.signals);
        *self.descriptors.lock() = heritage.descriptors.table();
        *self.watches.lock() = heritage.watches;
        *self.limits.lock() = heritage.limits;
        *self.intent.lock() = heritage.intent;
        *self.attestation.lock() = heritage.attestation;
        *self.under_manifest.lock() = heritage.under_manifest;
        self.is_stopped.store(false, Relaxed);
        self.real_uid.store(link::UNKNOWN_UID, Relaxed);
    }
}
