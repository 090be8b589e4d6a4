//! Reads the catalog from the host as it is needed, and checks each chunk against the manifest.

use crate::arch::lock::Mutex;
use crate::host::{self, Area};
use crate::{enclave, manifest};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_abi::ocall::{Op, area};
use ratel_catalog::{CHUNK, Catalog, hash};

static CHUNKS: Mutex<BTreeMap<usize, Vec<u8>>> = Mutex::new(BTreeMap::new());

pub struct Checked;

fn fetch(index: usize) -> Vec<u8> {
    let root = &manifest::get().catalog;
    let mut chunk = vec![0; CHUNK.min(root.size as usize - index * CHUNK)];
    host::request(Op::ReadCatalog, &[(index * CHUNK) as u64, chunk.len() as u64]);
    Area::current().get(area::SERVICE, &mut chunk);
    if hash(&chunk) != root.hashes[index] && enclave::defends(defence::FILE_HASHES) {
        host::end_run(format_args!(
            "the image's list of files is not the one that was signed\n\
             help: copy the image again, or sign again"
        ));
    }
    chunk
}

/// For a carried file. Its bytes are read once, and would only push the entries out of the cache.
pub fn read_uncached(offsets: Range<u64>) -> Vec<u8> {
    let (start, end) = (offsets.start as usize, offsets.end as usize);
    let mut bytes = Vec::from_iter((start / CHUNK..end.div_ceil(CHUNK)).map(fetch)).concat();
    bytes.drain(..start % CHUNK);
    bytes.truncate(end - start);
    bytes
}

impl Catalog for Checked {
    fn read(&mut self, mut offset: u64, mut into: &mut [u8]) {
        let mut chunks = CHUNKS.lock();
        if chunks.len() * CHUNK > enclave::config().runtime_heap.size() as usize / 16 {
            chunks.clear();
        }
        while !into.is_empty() {
            let (index, start) = (offset as usize / CHUNK, offset as usize % CHUNK);
            let chunk = chunks.entry(index).or_insert_with(|| fetch(index));
            let part =
                into.split_off_mut(..into.len().min(CHUNK - start)).expect("it is no longer");
            part.copy_from_slice(&chunk[start..][..part.len()]);
            offset += part.len() as u64;
        }
    }
}
