//! The runtime's second layer: the one address space, and every access to it.
//!
//! [`map`] is what Linux would keep, and the pages behind it. [`UserMemory`] reads and writes
//! through a caller's pointers.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

mod access;
mod address;
pub mod calls;
pub mod executable;
pub mod initial_stack;
mod leases;
pub mod map;
pub mod memory_file;
mod mmap;
pub mod public_segments;
mod ready;
mod turns;
pub mod view;

pub use access::{Owner, RawAccess, ThreadMemory, UserMemory};
pub use address::{ProgramAddress, TranslatorAddress, UserAddress};
pub use leases::Alias;
pub use mmap::{MapRequest, MapSource, NO_ROOM, mmap};

use alloc::boxed::Box;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};
use map::{Memory, Pager};
use ratel_abi::config::flags;
use ratel_platform::{Guard, Host, Link, Mutex};

pub struct AddressSpace {
    pub host: &'static Host,
    link: &'static Link,
    raw: &'static dyn RawAccess,
    /// Linux refuses a single writable mapping larger than this.
    commit_limit: u64,
    memory: Mutex<Memory<dyn Pager>>,
    epoch: ready::Epoch,
    /// The time-stamp counter before which no page is given up.
    held_until: AtomicU64,
    turns: turns::Turns,
    /// How many [`Alias`]es there are. Meanwhile no page is given up either.
    aliases: AtomicU64,
    /// As the map has it, for calls that would not lock that.
    has_shared_copies: AtomicBool,
}

impl AddressSpace {
    pub fn new(
        link: &'static Link,
        raw: &'static dyn RawAccess,
        pager: Box<dyn Pager>,
        commit_limit: u64,
    ) -> Self {
        let (host, epoch) = (link.host, ready::Epoch::new());
        let memory = Mutex::new(Memory::new(host.config, pager));
        Self {
            host,
            link,
            raw,
            commit_limit,
            memory,
            epoch,
            held_until: 0.into(),
            turns: Default::default(),
            aliases: 0.into(),
            has_shared_copies: false.into(),
        }
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { memory: self.memory.lock(self.host), space: self, after: AfterUnlock(None) }
    }

    pub fn may_have_shared_copies(&self) -> bool {
        self.has_shared_copies.load(Acquire)
    }

    /// On SGX1 the process's own mappings of a file are copies. This comes before a call on the file.
    pub fn write_back_copies(&self, file: (u64, u64)) {
        if !self.host.is_sgx2() {
            self.lock().write_back_file(Some(file));
        }
    }

    /// And this comes after one that has changed these bytes.
    pub fn reload_copies(&self, file: (u64, u64), offsets: core::ops::Range<u64>) {
        if !self.host.is_sgx2() {
            self.lock().reload_file(Some(file), offsets);
        }
    }

    /// For a child that has touched what [`map::Backing::Withheld`] describes.
    pub fn explain_withheld(&self) {
        let (cause, help) = match self.host.is_sgx2() {
            _ if self.host.has(flags::PUBLIC_SHARED_MEMORY) => {
                return self.host.log_once(format_args!(
                    "a child process cannot use its parent's shared mapping, which is executable \
                     or has a fixed address, and so is a copy\n\
                     help: on SGX2, use --shared-memory private"
                ));
            }
            true => (
                "of a file of the host's",
                "put the file in /dev/shm; or show the host this memory",
            ),
            false => (
                "on SGX1, where the host could hide that a page has moved",
                "use SGX2, or show the host this memory",
            ),
        };
        self.host.log_once(format_args!(
            "a child process cannot use its parent's shared mapping {cause}\n\
             help: {help} with --shared-memory public, or in a manifest with shared_memory = \"public\""
        ));
    }
}

/// The map, under its lock.
pub struct Locked<'a> {
    memory: Guard<'a, Memory<dyn Pager>>,
    space: &'a AddressSpace,
    /// It is dropped after `memory`.
    after: AfterUnlock,
}

struct AfterUnlock(Option<Box<dyn FnOnce()>>);

impl Drop for AfterUnlock {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|work| work());
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.space.has_shared_copies.store(self.memory.may_have_shared_copies(), Release);
        self.after.0 = self.memory.pager().take_deferred();
    }
}

impl Deref for Locked<'_> {
    type Target = Memory<dyn Pager>;

    fn deref(&self) -> &Self::Target {
        &self.memory
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.space.epoch.advance();
        &mut self.memory
    }
}

/// Copies as much as `bytes` has at `offset`, and says how much that was.
pub fn read_at(bytes: &[u8], offset: u64, into: &mut [u8]) -> usize {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    let length = rest.len().min(into.len());
    into[..length].copy_from_slice(&rest[..length]);
    length
}
