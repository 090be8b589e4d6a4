//! What the map records about a mapping.

use alloc::{sync::Arc, vec::Vec};
use ratel_syscalls::Errno;

bitflags::bitflags! {
    /// The values of both PROT_* and SECINFO's rights.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Prot: u64 {
        const READ = 1;
        const WRITE = 2;
        const EXEC = 4;
    }
}

impl Prot {
    pub const NONE: Self = Self::empty();
    pub const READ_WRITE: Self = Self::READ.union(Self::WRITE);
}

#[derive(Clone, Debug, Default)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
    pub path: Vec<u8>,
    /// Whether a shared mapping of it may be made writable.
    pub writable: bool,
}

impl FileIdentity {
    pub fn key(&self) -> (u64, u64) {
        (self.device, self.inode)
    }
}

/// A file behind a mapping. Offsets and lengths are whole pages.
pub trait File: Send + Sync {
    fn identity(&self) -> &FileIdentity;
    /// Fills `into` up to the page that holds the end of the file, and says how far that was.
    fn read(&self, offset: u64, into: &mut [u8]) -> usize;
    /// Never makes the file longer.
    fn write(&self, offset: u64, from: &[u8]);
    fn sync(&self) -> Result<(), Errno>;
}

#[derive(Clone)]
pub struct FileRef {
    pub file: Arc<dyn File>,
    /// File offset minus address, which stays true of every part of a split region.
    delta: u64,
}

impl FileRef {
    pub fn new(file: Arc<dyn File>, offset: u64, address: u64) -> Self {
        Self { file, delta: offset.wrapping_sub(address) }
    }

    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_add(self.delta)
    }
}

impl PartialEq for FileRef {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && self.delta == other.delta
    }
}

impl Eq for FileRef {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    Heap,
    Stack,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Backing {
    Zeros(Option<Label>),
    PrivateCopy(FileRef),
    /// A shared mapping in private mode: a copy whose changed pages are written back.
    SharedCopy(Option<FileRef>),
    /// A shared mapping in host memory.
    Public(Option<FileRef>),
}

impl Backing {
    pub fn file(&self) -> Option<&FileRef> {
        match self {
            Self::Zeros(_) => None,
            Self::PrivateCopy(file) => Some(file),
            Self::SharedCopy(file) | Self::Public(file) => file.as_ref(),
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Self::SharedCopy(_) | Self::Public(_))
    }

    pub(super) fn written_back_to(&self) -> Option<&FileRef> {
        match self {
            Self::SharedCopy(file) => file.as_ref(),
            _ => None,
        }
    }

    /// The same backing, for a mapping that moves from one address to another.
    pub(super) fn moved(&self, from: u64, to: u64) -> Self {
        let moved = |old: &FileRef| FileRef::new(old.file.clone(), old.offset_of(from), to);
        match self {
            Self::Zeros(label) => Self::Zeros(*label),
            Self::PrivateCopy(file) => Self::PrivateCopy(moved(file)),
            Self::SharedCopy(file) => Self::SharedCopy(file.as_ref().map(moved)),
            Self::Public(file) => Self::Public(file.as_ref().map(moved)),
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Region {
    pub prot: Prot,
    pub backing: Backing,
}
