//! Compares the trusted files of an image with those of this machine. It is a service to the user:
//! the enclave relies on none of it.

use crate::image_file::{self, ImageFile};
use crate::manifest::{self, bytecode};
use crate::root::is_kernels_own;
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

    /// Each entry with its children and its path on the host, the outer ones first.
    fn walk(&self) -> impl Iterator<Item = (Entry, Vec<Entry>, PathBuf)> {
        let top =
            self.image.enclave.manifest().and_then(|manifest| self.entry(manifest.catalog.top));
        let mut pending = VecDeque::from_iter(top.map(|top| (top, PathBuf::from("/"))));
        std::iter::from_fn(move || {
            let (entry, inherited) = pending.pop_front()?;
            let host =
                entry.host.as_ref().map_or(inherited, |it| self.base.join(OsStr::from_bytes(it)));
            let children = self.children(&entry);
            pending.extend(
                children.iter().map(|it| (it.clone(), host.join(OsStr::from_bytes(&it.name)))),
            );
            Some((entry, children, host.components().collect()))
        })
    }

    /// What trusted directories have on the host and not in the image, among the first `most` entries.
    pub fn gained(&self, most: usize) -> Vec<PathBuf> {
        let hosts = self.image.hints.entries.iter().filter_map(|it| it.host.as_ref());
        let mounted = Vec::from_iter(hosts.map(|host| self.base.join(host)));
        let mut gained = Vec::new();
        for (entry, children, host) in self.walk().take(most) {
            if entry.kind != Kind::Directory || entry.name == bytecode::DIRECTORY.as_bytes() {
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
                    gained.push(found.path());
                }
            }
        }
        gained.retain(|path| {
            !image_file::is_at(path) && !mounted.contains(path) && !is_kernels_own(path)
        });
        gained.sort();
        gained
    }

    /// Each trusted file that is not as it was signed: with an error if it cannot be read.
    pub fn flawed(&self) -> impl Iterator<Item = (PathBuf, Option<io::Error>)> {
        self.walk().filter_map(|(entry, _, host)| {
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
