//! The catalog's records, and how they are read.
//!
//! An entry is a 32-bit length and its encoding. A directory's children are a table of 64-bit
//! offsets of entries, in the order of their names. `ratel check` reads the catalogs of older
//! images, so no record changes its form, and a new variant goes last.

use alloc::{string::String, vec, vec::Vec};
use core::cmp::Ordering;
use ratel_abi::manifest::{Hash, Key};
use serde::{Deserialize, Serialize};

/// As the first byte of [`Entry::host`]: the rest lies in the directory that is removed after the
/// run.
pub const IN_PRIVATE_DIRECTORY: u8 = 0;

/// The name, which no file can have, of the child that holds a directory's patterns. Each of its
/// own children is a mount of that directory, for the names that match the child's.
pub const PATTERNS: &[u8] = b"/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Vec<u8>,
    /// Where the host has it, unless that follows from its parent's place.
    pub host: Option<Vec<u8>>,
    pub kind: Kind,
    pub children: Children,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    File(File),
    Link(Vec<u8>),
    /// A directory that holds its children and nothing else.
    Directory,
    /// A directory that is listed only because it leads to its children.
    Passage,
    Mount(Mount),
    /// A file that the catalog holds whole, so that the host need not have it.
    Carried(File),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub size: u64,
    pub is_executable: bool,
    /// Where the catalog has the hash of each chunk, or the bytes of a carried file.
    pub offset: u64,
}

/// A file or a tree whose contents are not known beforehand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mount {
    Plain,
    Encrypted(Key),
    /// It lasts for one run, and only that run can read it.
    Private,
    /// `/proc`. Without `is_whole`, only the process's own part.
    Processes {
        is_whole: bool,
    },
    Attestation,
    Device(Device),
    /// The host's `resolv.conf`, checked.
    Resolvers,
    /// The host's `hosts`, checked.
    Hosts,
    HostName,
    TlsKey,
    TlsCertificate,
    /// One from the key server.
    Key(String),
    Machine(MachineFile),
    /// Files in memory that only the run has: `/dev/shm`.
    Memory,
}

/// What runtimes read to learn of the machine. The enclave writes these, from checked values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MachineFile {
    CpuInfo,
    MemoryInfo,
    /// Such as `0-3,8`.
    CpuList,
    /// Lines of names and numbers.
    Counters,
    FileSystems,
    Mounts,
    MountInfo,
    OwnCgroup,
    Cgroups,
    Controllers,
    CpuMax,
    MemoryMax,
    MemoryHigh,
    MemoryCurrent,
}

impl MachineFile {
    /// But for those in a process's own part of `/proc`.
    pub const PATHS: [(&str, Self); 16] = [
        ("/proc/cgroups", Self::Cgroups),
        ("/proc/cpuinfo", Self::CpuInfo),
        ("/proc/filesystems", Self::FileSystems),
        ("/proc/loadavg", Self::Counters),
        ("/proc/meminfo", Self::MemoryInfo),
        ("/proc/stat", Self::Counters),
        ("/proc/uptime", Self::Counters),
        ("/sys/devices/system/cpu/kernel_max", Self::CpuList),
        ("/sys/devices/system/cpu/online", Self::CpuList),
        ("/sys/devices/system/cpu/possible", Self::CpuList),
        ("/sys/devices/system/cpu/present", Self::CpuList),
        ("/sys/fs/cgroup/cgroup.controllers", Self::Controllers),
        ("/sys/fs/cgroup/cpu.max", Self::CpuMax),
        ("/sys/fs/cgroup/memory.current", Self::MemoryCurrent),
        ("/sys/fs/cgroup/memory.high", Self::MemoryHigh),
        ("/sys/fs/cgroup/memory.max", Self::MemoryMax),
    ];
}

impl Mount {
    pub fn may_be_directory(&self) -> bool {
        use Mount::*;
        matches!(self, Plain | Encrypted(_) | Private | Processes { .. } | Attestation | Memory)
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self, Self::Encrypted(_) | Self::Private)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Device {
    Null,
    Zero,
    Full,
    Random,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Children {
    pub table: u64,
    pub count: u64,
}

/// The bytes of a catalog that is known to be genuine, and so well formed.
pub trait Catalog {
    fn read(&mut self, offset: u64, into: &mut [u8]);

    /// A walk has come to the entry with this inode.
    fn note_use(&mut self, _inode: u64) {}

    fn array<const N: usize>(&mut self, offset: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }

    fn entry(&mut self, offset: u64) -> Entry {
        let mut bytes = vec![0; u32::from_le_bytes(self.array(offset)) as usize];
        self.read(offset + 4, &mut bytes);
        postcard::from_bytes(&bytes).expect("the signer wrote it")
    }

    /// With its offset, which serves as its inode.
    fn child(&mut self, children: Children, index: u64) -> (u64, Entry) {
        let offset = u64::from_le_bytes(self.array(children.table + 8 * index));
        (offset, self.entry(offset))
    }

    fn find(&mut self, children: Children, name: &[u8]) -> Option<(u64, Entry)> {
        let (mut low, mut high) = (0, children.count);
        while low < high {
            let middle = low.midpoint(high);
            let found = self.child(children, middle);
            match found.1.name[..].cmp(name) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Some(found),
                Ordering::Greater => high = middle,
            }
        }
        None
    }

    fn chunk_hash(&mut self, file: File, chunk: u64) -> Hash {
        self.array(file.offset + chunk * size_of::<Hash>() as u64)
    }
}
