//! The contents of pages and streams. The newest stay in the heap, and the rest go to a [`Spill`].

use crate::{Bytes, PAGE};
use alloc::{boxed::Box, collections::BTreeMap, vec, vec::Vec};
use serde::{Deserialize, Serialize};

/// Keeps up to a page in each slot. No two writes have the same `version`, and a read that does not
/// find that version must not return.
pub trait Spill: Send {
    fn write(&self, slot: u32, version: [u64; 2], bytes: &[u8]);
    fn read(&self, slot: u32, version: [u64; 2], into: &mut [u8]);
}

/// Some bytes in the store. It must be given back to [`Store::free`].
#[derive(Serialize, Deserialize)]
pub struct Blob(u64);

#[derive(Default, Serialize, Deserialize)]
pub struct Store {
    inside: BTreeMap<u64, Bytes>,
    bytes_inside: usize,
    /// The length of each, and its slots.
    outside: BTreeMap<u64, (usize, Vec<u32>)>,
    free_slots: Vec<u32>,
    slots: u32,
    blobs: u64,
    #[serde(skip)]
    pub spill: Option<Box<dyn Spill>>,
}

impl Store {
    pub fn put(&mut self, bytes: Vec<u8>) -> Blob {
        self.blobs += 1;
        self.bytes_inside += bytes.len();
        self.inside.insert(self.blobs, bytes.into());
        Blob(self.blobs)
    }

    /// Keeps many small writes from taking a blob each. Says whether it has added the bytes.
    pub fn extend(&mut self, blob: &Blob, at: usize, more: &[u8]) -> bool {
        let has_room = |bytes: &&mut Bytes| bytes.len() == at && at + more.len() <= PAGE;
        let Some(bytes) = self.inside.get_mut(&blob.0).filter(has_room) else { return false };
        bytes.extend_from_slice(more);
        self.bytes_inside += more.len();
        true
    }

    /// Adds `length` of its bytes, from `start` on, to `into`.
    pub fn read(&self, blob: &Blob, start: usize, length: usize, into: &mut Vec<u8>) {
        if let Some(bytes) = self.inside.get(&blob.0) {
            return into.extend_from_slice(&bytes[start..][..length]);
        }
        let ((size, slots), end) = (&self.outside[&blob.0], start + length);
        for (index, slot) in slots[..end.div_ceil(PAGE)].iter().enumerate().skip(start / PAGE) {
            let (base, spill) = (index * PAGE, self.spill.as_ref().expect("it is configured"));
            let mut piece = vec![0; PAGE.min(size - base)];
            spill.read(*slot, [blob.0, index as u64], &mut piece);
            into.extend_from_slice(&piece[start.saturating_sub(base)..PAGE.min(end - base)]);
        }
    }

    pub fn free(&mut self, blob: Option<Blob>) {
        let Some(Blob(number)) = blob else { return };
        self.bytes_inside -= self.inside.remove(&number).map_or(0, |bytes| bytes.len());
        self.free_slots.extend(self.outside.remove(&number).into_iter().flat_map(|it| it.1));
    }

    pub fn shrink_to(&mut self, most: usize) {
        while self.bytes_inside > most {
            let (number, bytes) = self.inside.pop_first().expect("those bytes are somewhere");
            let write = |(index, piece)| {
                let slot = self.free_slots.pop().unwrap_or(self.slots);
                self.slots = self.slots.max(slot + 1);
                self.spill.as_ref().expect("it is configured").write(slot, [number, index], piece);
                slot
            };
            let slots = (0..).zip(bytes.chunks(PAGE)).map(write).collect();
            self.outside.insert(number, (bytes.len(), slots));
            self.bytes_inside -= bytes.len();
        }
    }
}
