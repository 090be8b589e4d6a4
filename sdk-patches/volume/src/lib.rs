//! A *volume*: the file system of an encrypted or private directory. `docs/internals/volume.md`
//! explains the design, and `docs/reference/formats.md` has the format.
//!
//! All of its state hangs from one authenticated root. From the bottom up, the modules are `blocks`,
//! `tree`, `space`, `log` and `root`; then `store`, which makes transactions of those; and then the
//! file system itself. The crate reaches the host only through [`Disk`] and [`Directory`].
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod acl;
mod attributes;
mod blocks;
mod cache;
mod contents;
mod disk;
pub mod format1;
mod freshness;
mod inode;
mod keys;
mod log;
mod names;
mod opening;
mod recovery;
mod root;
mod space;
mod store;
mod tree;
mod xattrs;

pub use attributes::{Attribute, FLAGS};
pub use contents::{LARGEST_SIZE, MOST_AT_ONCE};
pub use disk::{Access, Directory, Disk, FileIo, Listed, Part, ROOT_NAME, SET_ASIDE};
pub use freshness::{Branch, Commit, History, Record, Stale};
pub use inode::{Actor, Inode, TOP, Time, User};
pub use keys::{KeyRequest, KeySource, Keys, MAGIC, MasterKey, master_key};
pub use names::{Entry, FIRST_POSITION, Place};
pub use opening::{Options, Refusal, Usage, check_keys};
pub use xattrs::LARGEST_XATTR;

use alloc::{boxed::Box, vec::Vec};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const BLOCK: usize = 4096;
/// No file of a volume's grows past this on the host.
pub const LARGEST_HOST_FILE: u64 = 32 << 20;
const BLOCK_SIZE: u64 = BLOCK as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The operation fails as it could on Linux. After any other error, the volume is of no use.
    Errno(Errno),
    /// The host cannot read one of its files.
    Unreadable(Errno),
    Damaged,
    NotEncrypted,
    NewerFormat,
    /// It was written under another kind of key.
    OtherSource,
    /// It was sealed by a later version of the enclave, or of the CPU.
    NewerEnclave,
    NewerCpu,
    WrongKey,
    /// A file in format 1 was written at another path from the top of its directory.
    Misplaced,
    /// Some of its files are still in format 1, and it cannot be written.
    HalfMigrated,
    Stale(Stale),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

pub type Result<T, E = Error> = core::result::Result<T, E>;

/// It can be serialized, to move to another enclave. It then needs [`Self::attach`].
#[derive(Serialize, Deserialize)]
pub struct Volume {
    store: store::Store,
    cache: cache::Cache,
    /// The user and the group that owned the root's file when it was made, and those that do now.
    /// They change places in every inode, so that `chown` on the host has its usual effect.
    owners: [[u32; 2]; 2],
    /// Whether its files' contents are still in format 1.
    is_in_place: bool,
}

impl Volume {
    pub fn attach(&mut self, disk: Box<dyn Disk>) {
        self.store.tree.blocks.attach(disk);
    }

    /// Drops what can be read again.
    pub fn shrink(&mut self) {
        self.store.tree.drop_clean_nodes();
    }

    pub fn is_writable(&self) -> bool {
        self.store.space.is_some()
    }

    /// The generation rises with each commit, and the epoch with each run that may write.
    pub fn generation_and_epoch(&self) -> (u64, u64) {
        (self.store.root.generation, self.store.root.state.epoch)
    }

    /// `None` for a directory that has no root.
    pub fn history(&self) -> Option<&History> {
        self.store.root.is_on_host().then_some(&self.store.history)
    }

    /// Makes every change so far survive a loss of power.
    pub fn sync(&mut self) -> Result<()> {
        self.store.sync()
    }

    /// The same, and leaves the files small and quick to open. The volume can still be used.
    pub fn close(&mut self) -> Result<()> {
        self.store.close()
    }

    /// For [`Usage::Salvage`]. It reads every node.
    pub fn is_tree_whole(&mut self) -> bool {
        let (mut from, end) = (tree::Kind::Inode.of(0, 0), tree::Kind::Inode.of(u64::MAX, 0));
        while let Some((last, _)) =
            self.store.tree.first(from..end, BLOCK).ok().and_then(|mut it| it.pop())
        {
            from = tree::Key { offset: last.offset + 1, ..last };
        }
        self.damage_count() == 0
    }

    /// How often [`Usage::Salvage`] has passed over damage.
    pub fn damage_count(&self) -> u64 {
        self.store.tree.damage_count.unwrap_or(0)
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("each list has a known length")
}

/// For bytes that have been authenticated.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).or(Err(Error::Damaged))
}
