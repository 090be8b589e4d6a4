//! Reads the catalog from the host as it is needed, and checks each chunk against the manifest.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{borrow::Cow, vec, vec::Vec};
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_abi::manifest::CatalogRoot;
use ratel_abi::ocall::{Note, ReadCatalog};
use ratel_abi::profile::note;
use ratel_catalog::tree::Tree;
use ratel_catalog::walk::ResolvedPath;
use ratel_catalog::{CHUNK, Catalog, hash};
use ratel_platform::{Host, Mutex};

const MOST_NOTED: usize = 10_000;

pub struct CheckedCatalog {
    host: &'static Host,
    root: Cow<'static, CatalogRoot>,
    chunks: Mutex<BTreeMap<usize, Vec<u8>>>,
    /// In a profiled run: the entries whose use the host has been told of.
    noted: Option<Mutex<BTreeSet<u64>>>,
}

impl CheckedCatalog {
    pub(crate) fn on_host(
        host: &'static Host,
        root: &'static CatalogRoot,
        is_profiled: bool,
    ) -> Self {
        let noted = is_profiled.then(Mutex::default);
        Self { host, root: Cow::Borrowed(root), chunks: Mutex::default(), noted }
    }

    /// For one so small that it never leaves the cache.
    pub(crate) fn inside(host: &'static Host, tree: &Tree) -> Self {
        let (bytes, root) = tree.build();
        assert!(bytes.len() <= CHUNK);
        Self { host, root: Cow::Owned(root), chunks: Mutex::new([(0, bytes)].into()), noted: None }
    }

    pub(crate) fn top(mut self: &Self) -> ResolvedPath {
        let offset = self.root.top;
        ResolvedPath::top(&mut self, offset)
    }

    /// Where a name in a directory leads, if it is no link.
    pub fn step(mut self: &Self, directory: &ResolvedPath, name: &[u8]) -> ResolvedPath {
        directory.step(&mut self, name)
    }

    fn fetch(&self, index: usize) -> Vec<u8> {
        let mut chunk = vec![0; CHUNK.min(self.root.size as usize - index * CHUNK)];
        self.host.call_unchecked(ReadCatalog { offset: (index * CHUNK) as u64, size: chunk.len() });
        self.host.get(&mut chunk);
        if hash(&chunk) != self.root.hashes[index] && self.host.defends(defence::FILE_HASHES) {
            self.host.end_run(format_args!(
                "the image's list of files is not the one that was signed\n\
                 help: copy the image again, or sign again"
            ));
        }
        chunk
    }

    /// For a carried file. Its bytes are read once, and would only push the entries out of the
    /// cache.
    pub fn read_uncached(&self, offsets: Range<u64>) -> Vec<u8> {
        let (start, end) = (offsets.start as usize, offsets.end as usize);
        let chunks = (start / CHUNK..end.div_ceil(CHUNK)).map(|index| self.fetch(index));
        let mut bytes = Vec::from_iter(chunks).concat();
        bytes.drain(..start % CHUNK);
        bytes.truncate(end - start);
        bytes
    }
}

impl Catalog for &CheckedCatalog {
    fn read(&mut self, mut offset: u64, mut into: &mut [u8]) {
        let mut chunks = self.chunks.lock(self.host);
        let most = (self.host.config.runtime_heap.size() as usize / 16).max(CHUNK);
        if chunks.len() * CHUNK > most {
            chunks.clear();
        }
        while !into.is_empty() {
            let (index, start) = (offset as usize / CHUNK, offset as usize % CHUNK);
            let chunk = chunks.entry(index).or_insert_with(|| self.fetch(index));
            let part =
                into.split_off_mut(..into.len().min(CHUNK - start)).expect("it is no longer");
            part.copy_from_slice(&chunk[start..][..part.len()]);
            offset += part.len() as u64;
        }
    }

    fn note_use(&mut self, inode: u64) {
        let Some(mut noted) = self.noted.as_ref().map(|it| it.lock(self.host)) else { return };
        if noted.len() == MOST_NOTED {
            noted.clear();
        }
        if noted.insert(inode) {
            self.host.call_unchecked(Note { note: note::CATALOG_ENTRY, argument: inode });
        }
    }
}
