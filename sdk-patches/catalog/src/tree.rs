//! Builds a catalog. The signer does this, and so does a plain run for its few mounts.

use crate::{CHUNK, Children, Device, Entry, File, Kind, MachineFile, Mount, PATTERNS, hash};
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use ratel_abi::manifest::{CatalogRoot, Hash};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Item {
    /// One hash for each [`CHUNK`].
    File {
        size: u64,
        is_executable: bool,
        hashes: Vec<Hash>,
    },
    Carried(Vec<u8>),
    Link(Vec<u8>),
    Directory,
    #[default]
    Passage,
    Mount(Mount),
}

#[derive(Debug, Default)]
pub struct Tree {
    pub item: Item,
    /// As [`Entry::host`]. A relative one starts at the manifest's folder.
    pub host: Option<Vec<u8>>,
    pub children: BTreeMap<Vec<u8>, Tree>,
}

impl Tree {
    /// What every program has. A manifest may put something else in any of these places.
    pub fn standard() -> Self {
        let device = |device| Item::Mount(Mount::Device(device));
        let link = |target: &str| Item::Link(target.into());
        let mut tree = Self::default();
        for (path, item) in [
            ("/dev/attestation", Item::Mount(Mount::Attestation)),
            ("/dev/fd", link("/proc/self/fd")),
            ("/dev/full", device(Device::Full)),
            ("/dev/null", device(Device::Null)),
            ("/dev/random", device(Device::Random)),
            ("/dev/stderr", link("/proc/self/fd/2")),
            ("/dev/stdin", link("/proc/self/fd/0")),
            ("/dev/stdout", link("/proc/self/fd/1")),
            ("/dev/urandom", device(Device::Random)),
            ("/dev/zero", device(Device::Zero)),
            ("/proc", Item::Mount(Mount::Processes { is_whole: false })),
            ("/tmp", Item::Mount(Mount::Private)),
        ] {
            tree.at(path.as_bytes()).item = item;
        }
        tree
    }

    /// What a signed image has besides, wherever its manifest has put nothing else.
    pub fn add_machine_files(&mut self) {
        let files =
            MachineFile::PATHS.map(|(path, file)| (path, Item::Mount(Mount::Machine(file))));
        let links = [
            ("/etc/mtab", "/proc/self/mounts"),
            ("/proc/mounts", "self/mounts"),
            ("/proc/net", "self/net"),
        ];
        let links = links.map(|(path, target)| (path, Item::Link(target.into())));
        for (path, item) in files.into_iter().chain(links) {
            if self.get(path.as_bytes()).is_none() {
                self.at(path.as_bytes()).item = item;
            }
        }
    }

    /// For the names in this directory that match and have no entry of their own. `host` is the
    /// host's directory for them.
    pub fn add_pattern(&mut self, pattern: &[u8], mount: Mount, host: Vec<u8>) {
        let entry = Self { item: Item::Mount(mount), host: Some(host), ..Self::default() };
        self.children.entry(PATTERNS.into()).or_default().children.insert(pattern.into(), entry);
    }

    pub fn has_pattern_for(&self, name: &[u8]) -> bool {
        let mut patterns =
            self.children.get(PATTERNS).into_iter().flat_map(|it| it.children.keys());
        patterns.any(|pattern| crate::pattern::matches(pattern, name))
    }

    /// Adds passages as needed. The path must hold no `.` or `..`, and lead through no link.
    pub fn at(&mut self, path: &[u8]) -> &mut Self {
        let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        names.fold(self, |tree, name| tree.children.entry(name.into()).or_default())
    }

    pub fn get(&self, path: &[u8]) -> Option<&Self> {
        let mut names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(self, |tree, name| tree.children.get(name))
    }

    pub fn build(&self) -> (Vec<u8>, CatalogRoot) {
        // No entry is at 0, which is no inode.
        let mut bytes = Vec::from([0]);
        let entry = self.write_parts(b"", &mut bytes);
        let top = write_entry(&entry, &mut bytes);
        let hashes = bytes.chunks(CHUNK).map(hash).collect();
        let root = CatalogRoot { size: bytes.len() as u64, top, hashes };
        (bytes, root)
    }

    /// A directory's entries lie together, so that a search reads few chunks.
    fn write_parts(&self, name: &[u8], out: &mut Vec<u8>) -> Entry {
        let entries = Vec::from_iter(self.children.iter().map(|(n, it)| it.write_parts(n, out)));
        let offsets = Vec::from_iter(entries.iter().map(|entry| write_entry(entry, out)));
        let children = Children { table: out.len() as u64, count: offsets.len() as u64 };
        out.extend(offsets.into_iter().flat_map(u64::to_le_bytes));

        let offset = out.len() as u64;
        let kind = match &self.item {
            &Item::File { size, is_executable, ref hashes } => {
                assert_eq!(hashes.len() as u64, size.div_ceil(CHUNK as u64));
                out.extend(hashes.as_flattened());
                Kind::File(File { size, is_executable, offset })
            }
            Item::Carried(bytes) => {
                out.extend(bytes);
                Kind::Carried(File { size: bytes.len() as u64, is_executable: false, offset })
            }
            Item::Link(target) => Kind::Link(target.clone()),
            Item::Directory => Kind::Directory,
            Item::Passage => Kind::Passage,
            Item::Mount(mount) => Kind::Mount(mount.clone()),
        };
        Entry { name: name.into(), host: self.host.clone(), kind, children }
    }
}

fn write_entry(entry: &Entry, out: &mut Vec<u8>) -> u64 {
    let (offset, bytes) = (out.len() as u64, ratel_abi::messages::encode(entry));
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend(bytes);
    offset
}
