//! The chunks of trusted files that the program keeps reading. They have been checked already.

use alloc::{collections::BTreeMap, sync::Arc};
use ratel_catalog::CHUNK;
use ratel_platform::Host;

const MOST_BYTES: usize = 16 << 20;
const MOST_CHUNKS: usize = 4096;

/// A file's inode, and the offset of one of its chunks.
pub type Key = (u64, u64);

#[derive(Default)]
pub struct ChunkCache {
    /// `None` for one that has been read once. Most are never read again.
    chunks: BTreeMap<Key, Option<Arc<[u8]>>>,
    bytes: usize,
}

impl ChunkCache {
    pub fn get(&self, key: Key) -> Option<Arc<[u8]>> {
        self.chunks.get(&key)?.clone()
    }

    /// Whether the host has had the file, with its right size.
    pub fn was_opened(&self, inode: u64) -> bool {
        self.chunks.contains_key(&(inode, u64::MAX))
    }

    pub fn note_opened(&mut self, host: &Host, inode: u64) {
        self.note_read(host, (inode, u64::MAX), &[]);
    }

    pub fn note_read(&mut self, host: &Host, key: Key, chunk: &[u8]) {
        let most_bytes = MOST_BYTES.min(host.config.runtime_heap.size() as usize / 8);
        if self.bytes + CHUNK > most_bytes || self.chunks.len() == MOST_CHUNKS {
            *self = Self::default();
        }
        let is_repeated = self.chunks.contains_key(&key);
        let place = self.chunks.entry(key).or_default();
        if is_repeated && place.is_none() {
            *place = Some(chunk.into());
            self.bytes += chunk.len();
        }
    }
}
