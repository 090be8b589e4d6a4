//! Code on a page that stays writable compares its own bytes before it runs them.

use crate::code::{JRCXZ, JUMP, JUMP_SIZE, R11};
use crate::emit::Request;
use crate::outline::Item;
use crate::steps::Kind;
use crate::{Cache, System};

/// One comparison covers so many bytes, at most, and one instruction more.
const MOST_BYTES: usize = 16;

impl<S: System> Cache<S> {
    /// Covers the first of `items`, up to one that could change the next. A difference is a miss,
    /// as of an indirect branch to them. Gives the offset at which the comparison ends.
    pub(crate) fn put_comparison(&mut self, request: Request, items: &[Item]) -> usize {
        let start = usize::from(items[0].offset);
        let is_last = |it: &&Item| !it.skimmed.only_reads || it.end() - start >= MOST_BYTES;
        let end = items.iter().find(is_last).unwrap_or(&items[items.len() - 1]).end();
        self.step(Kind::BorrowingBoth, 0, |Self { code, routines, .. }| {
            code.put_save_both();
            code.put_set(R11, request.pc + start as u64);
            let (width, load): (_, &[u8]) = match end - start {
                1 => (1, &[0x41, 0x0f, 0xb6, 0x4b]),
                2 | 3 => (2, &[0x41, 0x0f, 0xb7, 0x4b]),
                _ => (4, &[0x41, 0x8b, 0x4b]),
            };
            for at in (start..end).step_by(width).map(|at| at.min(end - width)) {
                let mut value = [0; 4];
                value[..width].copy_from_slice(&request.source[at..][..width]);
                code.extend(load); // ecx = [r11 + the next byte]
                code.push((at - start) as u8);
                code.put32(&[0x8d, 0x89], u32::from_le_bytes(value).wrapping_neg()); // lea ecx
                code.put_relative(&[JRCXZ, JUMP_SIZE as u8, JUMP], routines.chain_end);
            }
            code.put_load_both();
        });
        end
    }
}
