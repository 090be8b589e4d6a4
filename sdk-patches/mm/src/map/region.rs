//! What the map records about a mapping.

use crate::memory_file::MemoryMapping;
use alloc::{sync::Arc, vec::Vec};
use core::any::Any;
use ratel_platform::Save;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// The values of both PROT_* and SECINFO's rights.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Prot: u64 {
        const READ = 1;
        const WRITE = 2;
        const EXEC = 4;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Marks: u16 {
        /// A private copy of a file that is or was writable, so that the file cannot stand in.
        const CHANGED = 1;
        const DONT_FORK = 2;
        const WIPE_ON_FORK = 4;
        /// The program may write it, but the translator has taken that right out of `prot`.
        const WATCHED = 8;
        const LOCKED = 0x10;
        const GROWS_DOWN = 0x20;
        /// A private mapping that has replaced part of a public one, and so is host memory too.
        const PRIVATE = 0x40;
        const SEALED = 0x80;
        const DONT_DUMP = 0x100;
    }
}

impl Prot {
    pub const NONE: Self = Self::empty();
    pub const READ_WRITE: Self = Self::READ.union(Self::WRITE);
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
pub trait MappedFile: Any + Save + Send + Sync {
    fn identity(&self) -> &FileIdentity;
    /// The host's view of it, if it has one.
    fn view(&self) -> Option<u64> {
        None
    }
    /// Fills `into` up to the page that holds the end of the file, and says how far that was.
    fn read(&self, offset: u64, into: &mut [u8]) -> usize;
    /// Never makes the file longer. Only a file whose identity is writable is given this.
    fn write(&self, _offset: u64, _from: &[u8]) {
        unreachable!("the file is not writable")
    }
    fn sync(&self) -> Result<(), Errno> {
        Ok(())
    }
}

#[derive(Clone)]
pub struct FileRef {
    pub file: Arc<dyn MappedFile>,
    /// File offset minus address, which stays true of every part of a split region.
    delta: u64,
}

impl FileRef {
    pub fn new(file: Arc<dyn MappedFile>, offset: u64, address: u64) -> Self {
        Self { file, delta: offset.wrapping_sub(address) }
    }

    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_add(self.delta)
    }

    pub fn leased(&self) -> Option<&MemoryMapping> {
        self.in_memory().filter(|it| it.is_leased())
    }

    pub fn in_memory(&self) -> Option<&MemoryMapping> {
        (&*self.file as &dyn Any).downcast_ref()
    }
}

impl PartialEq for FileRef {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && self.delta == other.delta
    }
}

impl Eq for FileRef {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Label {
    Heap,
    Stack,
    Vdso,
    /// The vDSO's data.
    Vvar,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backing<F = FileRef> {
    Zeros(Option<Label>),
    PrivateCopy(F),
    /// A shared mapping of a file that is not in memory, or any on SGX1: a copy whose changed pages
    /// are written back.
    SharedCopy(Option<F>),
    /// Shared memory whose pages move between enclaves. A page is here only while the mapping has a
    /// lease on it, and is writable only under a writer's.
    Leased(F),
    /// A shared mapping in host memory.
    Public(Option<F>),
    /// A parent's shared copy, in its child. The two could not agree, so every access faults.
    Withheld,
}

impl<F> Backing<F> {
    pub(super) fn map_file<G>(&self, change: impl FnOnce(&F) -> G) -> Backing<G> {
        match self {
            Self::Zeros(label) => Backing::Zeros(*label),
            Self::PrivateCopy(file) => Backing::PrivateCopy(change(file)),
            Self::SharedCopy(file) => Backing::SharedCopy(file.as_ref().map(change)),
            Self::Leased(file) => Backing::Leased(change(file)),
            Self::Public(file) => Backing::Public(file.as_ref().map(change)),
            Self::Withheld => Backing::Withheld,
        }
    }
}

impl Backing {
    pub fn file(&self) -> Option<&FileRef> {
        match self {
            Self::Zeros(_) | Self::Withheld => None,
            Self::PrivateCopy(file) | Self::Leased(file) => Some(file),
            Self::SharedCopy(file) | Self::Public(file) => file.as_ref(),
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Self::SharedCopy(_) | Self::Leased(_) | Self::Public(_) | Self::Withheld)
    }

    pub(super) fn written_back_to(&self) -> Option<&FileRef> {
        match self {
            Self::SharedCopy(file) => file.as_ref(),
            _ => None,
        }
    }

    /// The same backing, for a mapping that moves from one address to another.
    pub(super) fn moved(&self, from: u64, to: u64) -> Self {
        self.map_file(|old| {
            let file = old.leased().map_or_else(|| old.file.clone(), |it| it.another());
            FileRef::new(file, old.offset_of(from), to)
        })
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region<F = FileRef> {
    pub prot: Prot,
    pub backing: Backing<F>,
    pub marks: Marks,
    /// What `mbind` has set. There is only one node, so it changes nothing.
    pub memory_policy: u16,
}

impl Region {
    pub fn new(prot: Prot, backing: Backing) -> Self {
        Self { prot, backing, marks: Marks::empty(), memory_policy: 0 }.with_prot(prot)
    }

    pub(super) fn with_prot(mut self, prot: Prot) -> Self {
        if prot.contains(Prot::WRITE) && matches!(self.backing, Backing::PrivateCopy(_)) {
            self.marks |= Marks::CHANGED;
        }
        Self { prot, marks: self.marks - Marks::WATCHED, ..self }
    }

    /// Anonymous, private, readable and writable.
    pub(super) fn is_plain(&self) -> bool {
        matches!(self.backing, Backing::Zeros(_)) && self.prot == Prot::READ_WRITE
    }

    /// As the program has asked for it.
    pub fn is_shared(&self) -> bool {
        self.backing.is_shared() && !self.marks.contains(Marks::PRIVATE)
    }

    pub fn is_watched(&self) -> bool {
        self.marks.contains(Marks::WATCHED)
    }

    /// The rights as the program knows them.
    pub fn granted(&self) -> Prot {
        if self.is_watched() { self.prot | Prot::WRITE } else { self.prot }
    }
}
