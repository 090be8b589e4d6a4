//! The record of a run, which says what each piece of its code stands for.
//!
//! An instruction that was copied takes one byte, its length. Any other step takes two: its kind
//! and the instruction's length, and then the size of its code.

use crate::arena::Arena;
use crate::pages::Run;
use crate::{Cache, System};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Copy,
    /// It changes nothing of the program's before its last instruction.
    Simple,
    /// It has no code. Its size counts bytes of the program's that were left out.
    Gap,
    /// A jump, which comes after all other effects of an instruction.
    Onward,
    /// It saves RCX and R11, gets a target, and ends in a lookup.
    Indirect,
    Landing,
    /// A [`Self::Simple`] one that is not counted: the host could make it start over.
    Syscall,
    /// It saves one register first, and loads it last. The instruction, if any, comes just before.
    Borrowing,
    /// The same with RCX and R11, and no instruction.
    BorrowingBoth,
    /// It adds to the count of instructions.
    Count,
    /// It has no code. A run that is not open can be entered only at these.
    Entry,
}

const KINDS: [Kind; 11] = {
    use Kind::*;
    [Copy, Simple, Gap, Onward, Indirect, Landing, Syscall, Borrowing, BorrowingBoth, Count, Entry]
};

#[derive(Clone, Copy)]
pub struct Step {
    pub kind: Kind,
    pub pc: u64,
    /// How far the program's pc moves.
    pub length: u64,
    pub code: u64,
    pub size: u64,
}

impl Step {
    pub fn is_instruction(&self) -> bool {
        self.length != 0 && self.kind != Kind::Gap
    }
}

impl Arena<u8> {
    #[inline]
    pub fn put_step(&mut self, kind: Kind, length: u8, size: usize) {
        self.extend(&[(kind as u8) << 4 | length, size.try_into().expect("no step is so long")]);
    }
}

/// It borrows nothing, so the cache can change between steps.
pub struct Walk {
    at: usize,
    end: usize,
    pc: u64,
    code: u64,
}

impl Walk {
    #[inline]
    pub fn next(&mut self, steps: &[u8]) -> Option<Step> {
        let first = *steps[..self.end].get(self.at)?;
        let (mut kind, mut length, mut size) = (Kind::Copy, u64::from(first), u64::from(first));
        self.at += 1;
        if first > 0xf {
            (kind, length, size) =
                (KINDS[usize::from(first >> 4)], length & 0xf, steps[self.at].into());
            self.at += 1;
            if kind == Kind::Gap {
                (length, size) = (size, 0);
            }
        }
        let step = Step { kind, pc: self.pc, length, code: self.code, size };
        (self.pc, self.code) = (self.pc + length, self.code + size);
        Some(step)
    }
}

impl<S: System> Cache<S> {
    pub(crate) fn walk(&self, index: u32) -> Walk {
        let Run { pc, code, steps, .. } = self.runs[index as usize];
        let end =
            self.runs.get(index as usize + 1).map_or(self.steps.len(), |it| it.steps as usize);
        Walk { at: steps as usize, end, pc, code: self.code.start + u64::from(code) }
    }

    pub(crate) fn steps_of(&self, run: u32) -> impl Iterator<Item = Step> {
        let mut walk = self.walk(run);
        core::iter::from_fn(move || walk.next(&self.steps))
    }
}
