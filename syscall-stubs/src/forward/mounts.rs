//! `struct statmount`, whose members are offsets into the strings that follow it.

use super::{Slot, Stage, require};
use crate::wire::field;
use crate::{Failure, Guest};

const FIXED_SIZE: usize = 512;
/// The members that lead to one string: options, type, root, mount point, subtype and source.
const STRINGS: [usize; 6] = [4, 36, 104, 108, 120, 124];
/// The members that count a run of strings. Its offset follows each.
const RUNS: [usize; 4] = [128, 136, 152, 160];

impl<G: Guest> Stage<'_, G> {
    pub(super) fn collect_mount(&mut self, slot: Slot) -> Result<(), Failure> {
        let least = slot.len.min(FIXED_SIZE as u64);
        let size = if slot.len < 4 { least } else { self.fetch::<u32>(slot.offset).into() };
        require((least..=slot.len).contains(&size), "a mount's description of a wrong size")?;
        let mut bytes = self.fetch_array::<u8>(slot.offset, size);
        bytes.resize(bytes.len().max(FIXED_SIZE), 0);

        let member = |at| field::<u32>(&bytes, at) as usize;
        let strings_from = |offset: usize| {
            bytes.iter().skip(FIXED_SIZE + offset).filter(|byte| **byte == 0).count()
        };
        // A string that was not asked for has offset 0.
        let is_sound = (slot.len < 4 || member(0) as u64 == size)
            && (bytes.len() == FIXED_SIZE || bytes.ends_with(&[0]))
            && STRINGS.iter().all(|&at| member(at) == 0 || strings_from(member(at)) != 0)
            && RUNS.iter().all(|&at| member(at) <= strings_from(member(at + 4)));
        require(is_sound, "a mount's description that points past its end")?;
        Ok(self.guest.write(slot.address, &bytes[..size as usize])?)
    }
}
