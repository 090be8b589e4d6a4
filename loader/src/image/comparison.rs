//! Compares the trusted files of an image with those of this machine. It is a service to the user:
//! the enclave relies on none of it.

use crate::image::image_file::{self, ImageFile};
use crate::image::manifest::{self, bytecode};
use crate::util::root::is_kernels_own;
use ratel_abi::messages;
use ratel_catalog::{CHUNK, Entry, File, Kind, PATTERNS, hash, pattern};
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct Comparison<'a> {
    image: &'a ImageFile,
    base: &'a Path,
}

/// Where the host has an entry of the catalog.
pub struct Place {
    pub kind: Kind,
    pub host: PathBuf,
    /// If it stands for the names in that directory which match this.
    pub pattern: Option<Vec<u8>>,
}

/// The catalog may be damaged, so each of these may find nothing.
impl<'a> Comparison<'a> {
    pub fn new(image: &'a ImageFile, base: &'a Path) -> Self {
        Self { image, base }
    }

    fn bytes(&self, offset: u64, length: u64) -> Option<&[u8]> {
        self.image.catalog.get(offset as usize..)?.get(..length as usize)
    }

    fn entry(&self, offset: u64) -> Option<Entry> {
        let length = u32::from_le_bytes(self.bytes(offset, 4)?.try_into().ok()?);
        messages::decode(self.bytes(offset + 4, length.into())?)
    }

    fn children(&self, parent: &Entry) -> Vec<Entry> {
        let table = self.bytes(parent.children.table, parent.children.count.saturating_mul(8));
        let offsets = table.unwrap_or_default().as_chunks().0.iter();
        offsets.filter_map(|offset| self.entry(u64::from_le_bytes(*offset))).collect()
    }

    /// Each directory with its children and its path on the host, as long as there are at most `room`
    /// children in all. The tops of the trusted directories come first.
    fn walk(
        &self,
        mut room: u64,
        with_bytecode: bool,
    ) -> impl Iterator<Item = (Entry, Vec<Entry>, PathBuf)> {
        let top =
            self.image.enclave.manifest().and_then(|manifest| self.entry(manifest.catalog.top));
        let mut pending = VecDeque::from_iter(top.map(|top| (self.host(&top, "/".as_ref()), top)));
        std::iter::from_fn(move || {
            let (host, entry) = std::iter::from_fn(|| pending.pop_front())
                .find(|it| it.1.children.count <= room)?;
            room -= entry.children.count;
            let children = self.children(&entry);
            for child in
                children.iter().filter(|it| it.children.count > 0 || it.kind == Kind::Directory)
            {
                let next = (self.host(child, &host), child.clone());
                match entry.kind {
                    _ if child.name == bytecode::DIRECTORY.as_bytes() && !with_bytecode => {}
                    Kind::Directory => pending.push_back(next),
                    _ => pending.push_front(next),
                }
            }
            Some((entry, children, host))
        })
    }

    fn host(&self, entry: &Entry, parent: &Path) -> PathBuf {
        let (start, rest) =
            entry.host.as_ref().map_or((parent, &entry.name), |host| (self.base, host));
        start.join(OsStr::from_bytes(rest)).components().collect()
    }

    pub fn places(&self) -> Vec<Place> {
        let of_children = |(entry, children, parent): (Entry, Vec<Entry>, PathBuf)| {
            children.into_iter().map(move |it| Place {
                host: self.host(&it, &parent),
                pattern: (entry.name == PATTERNS).then_some(it.name),
                kind: it.kind,
            })
        };
        self.walk(u64::MAX, true).flat_map(of_children).collect()
    }

    /// What trusted directories have on the host and not in the image, among the first `most` entries.
    pub fn added_files(&self, most: usize) -> Vec<PathBuf> {
        let hosts = self.image.hints.entries.iter().filter_map(|it| it.host.as_ref());
        let mounted = Vec::from_iter(hosts.map(|host| self.base.join(host)));
        let mut added_files = Vec::new();
        for (entry, children, host) in self.walk(most as u64, false) {
            if entry.kind != Kind::Directory {
                continue;
            }
            let patterns = Vec::from_iter(
                children.iter().filter(|it| it.name == PATTERNS).flat_map(|it| self.children(it)),
            );
            for found in fs::read_dir(&host).into_iter().flatten().flatten().take(most) {
                let name = found.file_name();
                let bytes = name.as_bytes();
                let is_known = children.binary_search_by(|it| it.name[..].cmp(bytes)).is_ok()
                    || patterns.iter().any(|it| pattern::matches(&it.name, bytes))
                    || self.image.left_out.iter().any(|it| it == bytes)
                    || [bytecode::DIRECTORY, manifest::USUAL_NAME].iter().any(|it| name == *it);
                // The signer takes no others.
                let is_fit = || {
                    found.file_type().is_ok_and(|it| it.is_file() || it.is_dir() || it.is_symlink())
                };
                if !is_known && is_fit() {
                    added_files.push(found.path());
                }
            }
        }
        added_files.retain(|path| {
            !image_file::is_at(path) && !mounted.contains(path) && !is_kernels_own(path)
        });
        added_files.sort();
        added_files
    }

    /// Each trusted file that is not as it was signed: with an error if it cannot be read.
    pub fn changed_files(&self) -> impl Iterator<Item = (PathBuf, Option<io::Error>)> {
        let with_hosts = move |(_, children, parent): (_, Vec<Entry>, PathBuf)| {
            children.into_iter().map(move |entry| (self.host(&entry, &parent), entry))
        };
        self.walk(u64::MAX, true).flat_map(with_hosts).filter_map(|(host, entry)| {
            let Kind::File(file) = entry.kind else { return None };
            match self.is_unchanged(file, &host) {
                Ok(true) => None,
                outcome => Some((host, outcome.err())),
            }
        })
    }

    fn is_unchanged(&self, file: File, path: &Path) -> io::Result<bool> {
        let found = path.metadata()?;
        if !found.is_file() || found.len() != file.size {
            return Ok(false);
        }
        let (opened, mut chunk) = (fs::File::open(path)?, Vec::with_capacity(CHUNK));
        for index in 0..file.size.div_ceil(CHUNK as u64) {
            chunk.clear();
            (&opened).take(CHUNK as u64).read_to_end(&mut chunk)?;
            if self.bytes(file.offset + 32 * index, 32) != Some(&hash(&chunk)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
