//! Structures whose header says how many elements follow it.

use super::{Outcome, Pending, Slot, Stage, require};
use crate::shape::Tailed;
use crate::wire::field;
use crate::{Errno, Failure, Guest};
use zerocopy::IntoBytes;

/// In `struct fiemap`: the flags and the number of mapped extents, then the room for them.
const EXTENT_RESULTS: usize = 16;
const EXTENT_ROOM: usize = 24;

/// In `struct file_dedupe_range_info`: how many bytes are now shared, then a status.
const DUPLICATE_RESULTS: usize = 16;
pub const DUPLICATE_SIZE: usize = 32;
const RANGE_DIFFERS: i32 = 1;

const OVERFULL: &str = "more elements than there was room for";

impl<G: Guest> Stage<'_, G> {
    pub(super) fn stage_tailed(&mut self, at: usize, kind: Tailed) -> Result<Pending, Failure> {
        let address = self.call.args[at];
        let mut sent = self.read_array::<u8>(address, kind.header_size() as u64)?;
        if kind == Tailed::Extents {
            let room = kind.count(&sent).min(kind.most()) as u32;
            sent[EXTENT_RESULTS + 4..].fill(0);
            sent[EXTENT_ROOM..][..4].copy_from_slice(room.as_bytes());
        }
        let size = kind.size(kind.count(&sent))?;
        match kind {
            Tailed::Handle => sent[4..].fill(0),
            Tailed::Extents => {}
            Tailed::Duplicates => {
                let len = (size - sent.len()) as u64;
                let mut targets = self.read_array::<u8>(address + sent.len() as u64, len)?;
                for target in targets.chunks_mut(DUPLICATE_SIZE) {
                    // Linux reports a bad descriptor in that target's status.
                    if self.guest.check_descriptor(field(target, 0)).is_err() {
                        target[..8].fill(0xff);
                    }
                    target[DUPLICATE_RESULTS..][..12].fill(0);
                }
                sent.append(&mut targets);
            }
        }
        let slot = self.reserve(address, size as u64)?;
        self.guest.put(slot.offset, &sent);
        self.request.args[at] = slot.offset;
        Ok(Pending::Tailed(slot, kind, sent))
    }

    pub(super) fn collect_tailed(
        &mut self,
        slot: Slot,
        kind: Tailed,
        sent: &[u8],
        outcome: Outcome,
    ) -> Result<(), Failure> {
        let (room, tail) = (kind.count(sent), kind.header_size() as u64);
        let filled = match (kind, outcome) {
            // With EOVERFLOW, the header says how much room the handle needs.
            (Tailed::Handle, Ok(_) | Err(Errno::EOVERFLOW)) => {
                let header: [u32; 2] = self.fetch(slot.offset);
                let len = header[0] as usize;
                require(len <= if outcome.is_ok() { room } else { kind.most() }, OVERFULL)?;
                self.guest.write_value(slot.address, &header)?;
                if outcome.is_ok() { len } else { 0 }
            }
            // With EBADR, the flags are those that the file system does not know.
            (Tailed::Extents, Ok(_) | Err(Errno::EBADR)) => {
                let results: [u32; 2] = self.fetch(slot.offset + EXTENT_RESULTS as u64);
                let mapped = results[1] as usize;
                require(room == 0 || mapped <= room, OVERFULL)?;
                self.guest.write_value(slot.address + EXTENT_RESULTS as u64, &results)?;
                mapped.min(room)
            }
            (Tailed::Duplicates, Ok(_)) => {
                for target in (tail..slot.len).step_by(DUPLICATE_SIZE) {
                    let at = target + DUPLICATE_RESULTS as u64;
                    let results: [u8; 12] = self.fetch(slot.offset + at);
                    let is_possible = field::<u64>(&results, 0) <= field(sent, 8)
                        && (-4095..=RANGE_DIFFERS).contains(&field(&results, 8));
                    require(is_possible, "an impossible outcome of sharing a range")?;
                    self.guest.write(slot.address + at, &results)?;
                }
                0
            }
            _ => 0,
        };
        if filled != 0 {
            let len = kind.size(filled)? as u64 - tail;
            self.guest.copy_in(slot.address + tail, slot.offset + tail, len)?;
        }
        Ok(())
    }
}
