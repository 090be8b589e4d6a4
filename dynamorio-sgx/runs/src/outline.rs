//! Chooses the instructions of a run.
//!
//! It takes them in order. Where control cannot go on, it skips to the nearest target of a forward
//! branch that it has passed. So it takes only what a branch could reach, and never a table of data.

use crate::Options;
use crate::operand;
use ratel_skim::{Kind, Origin, Skimmed, skim};

/// No instruction of a run starts further than this from its first.
pub const WINDOW: usize = 1024;
/// With room for the last instruction, and for a copy of a fixed size.
pub const SOURCE_SIZE: usize = WINDOW + 32;
pub const MOST_ITEMS: usize = 250;
/// Most code that a longer branch leads to is never run.
const NEAR: usize = 128;
/// Of the processor's cache.
pub const LINE: u64 = 64;
/// With the padding that aligns its displacement.
const LONG_BRANCH: u16 = 9;

#[derive(Clone, Copy)]
pub struct Bounds {
    /// Instructions start below this.
    pub limit: usize,
    pub most_items: usize,
    /// The run ends at its first branch.
    pub is_one_block: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Item {
    pub skimmed: Skimmed,
    /// From the run's pc.
    pub offset: u16,
    /// The next instruction in memory would follow it, but is not the next item.
    pub runs_off: bool,
    // The rest is set only by `mark_stretches`.
    /// Control may come here from anywhere.
    pub is_entry: bool,
    /// Control may come here other than from the item before, or that one may lead elsewhere.
    pub starts_stretch: bool,
    /// Without it, the compiler would clear an outline field by field.
    _padding: u8,
}

impl Item {
    pub fn end(&self) -> usize {
        usize::from(self.offset) + usize::from(self.skimmed.length)
    }

    /// Of a direct branch, from the run's pc.
    #[inline]
    pub fn target(&self, source: &[u8]) -> i64 {
        let field =
            &source[usize::from(self.offset) + usize::from(self.skimmed.opcode_end)..self.end()];
        let distance = match *field {
            [a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
            _ => (field[0] as i8).into(),
        };
        self.end() as i64 + i64::from(distance)
    }
}

pub struct Outline {
    items: [Item; MOST_ITEMS],
    count: usize,
    /// By offset: one more than the index of the item that starts there, or 0.
    indices: [u8; WINDOW],
}

impl Outline {
    pub fn new() -> Self {
        Self { items: [Item::default(); MOST_ITEMS], count: 0, indices: [0; WINDOW] }
    }

    pub fn fill(&mut self, source: &[u8], bounds: Bounds, options: &Options) {
        let Bounds { limit, most_items, is_one_block } = bounds;
        self.items[..self.count].iter().for_each(|item| self.indices[usize::from(item.offset)] = 0);
        self.count = 0;
        let (mut wanted, mut offset) = ([0u64; WINDOW / 64], 0);
        loop {
            let found =
                (offset < limit && self.count < most_items).then(|| skim(&source[offset..]));
            let found =
                found.flatten().filter(|it| is_translatable(it, &source[offset..], options));
            let Some(skimmed) = found else {
                match next_wanted(&wanted, offset + 1).filter(|_| self.count < most_items) {
                    Some(next) => offset = next,
                    None => return,
                }
                continue;
            };
            if let Some(last) = self.items[..self.count].last_mut() {
                last.runs_off &= last.end() != offset;
            }
            let ends = matches!(
                skimmed.kind,
                Kind::Jump | Kind::IndirectJump | Kind::Return | Kind::Syscall
            );
            let item = Item { skimmed, offset: offset as u16, runs_off: !ends, ..Item::default() };
            self.items[self.count] = item;
            self.count += 1;
            self.indices[offset] = self.count as u8;
            offset = item.end();
            if skimmed.kind == Kind::Plain {
                continue;
            } else if is_one_block {
                return;
            } else if matches!(skimmed.kind, Kind::Branch | Kind::Jump)
                && let Ok(target) = usize::try_from(item.target(source))
                && (offset..limit.min(offset + NEAR)).contains(&target)
            {
                wanted[target / 64] |= 1 << (target % 64);
            }
            if ends {
                let Some(next) = next_wanted(&wanted, offset) else { return };
                offset = next;
            }
        }
    }

    /// For a run whose code must not be entered in the middle of a *stretch* of instructions.
    /// If it `compares`, it may leave at any instruction.
    pub fn mark_stretches(&mut self, source: &[u8], compares: bool) {
        self.items[0].is_entry = true;
        for index in 0..self.count {
            let item = self.items[index];
            if let Some(target) = self.target_of(&item, source) {
                self.items[target].starts_stretch = true;
                self.items[target].is_entry |= target <= index;
            }
            if let Some(next) = self.items[..self.count].get_mut(index + 1) {
                next.starts_stretch |=
                    compares || item.runs_off || item.skimmed.kind != Kind::Plain;
                next.is_entry |=
                    matches!(item.skimmed.kind, Kind::Call | Kind::IndirectCall | Kind::Syscall);
            }
        }
        self.items[0].starts_stretch = true;
    }

    /// By item: the size of the code of a loop that starts there, has no other branch and fits a
    /// [`LINE`], or else 0.
    pub fn small_loops(&self, source: &[u8]) -> [u8; MOST_ITEMS] {
        let (mut sizes, mut first_copy) = ([0; MOST_ITEMS], 0);
        for (index, item) in self.items().iter().enumerate() {
            if item.skimmed.kind == Kind::Plain && !item.runs_off {
                continue;
            }
            if let Some(head) =
                self.target_of(item, source).filter(|it| (first_copy..index).contains(it))
            {
                let size = item.offset - self.items[head].offset + LONG_BRANCH;
                sizes[head] = if u64::from(size) <= LINE { size as u8 } else { 0 };
            }
            first_copy = index + 1;
        }
        sizes
    }

    /// The item that a branch leads to.
    #[inline]
    pub fn target_of(&self, item: &Item, source: &[u8]) -> Option<usize> {
        matches!(item.skimmed.kind, Kind::Branch | Kind::Jump)
            .then(|| self.index_at(item.target(source)))?
    }

    pub fn items(&self) -> &[Item] {
        &self.items[..self.count]
    }

    #[inline]
    fn index_at(&self, offset: i64) -> Option<usize> {
        usize::from(*self.indices.get(usize::try_from(offset).ok()?)?).checked_sub(1)
    }
}

#[inline]
fn is_translatable(skimmed: &Skimmed, bytes: &[u8], options: &Options) -> bool {
    match skimmed.kind {
        Kind::Timestamp => options.has_timestamp,
        Kind::Syscall => options.short_gate.is_some(),
        _ => skimmed.origin == Origin::None || operand::can_move(skimmed, bytes),
    }
}

fn next_wanted(wanted: &[u64], from: usize) -> Option<usize> {
    let masked =
        |word: usize| wanted[word] & if word == from / 64 { !0 << (from % 64) } else { !0 };
    let word = (from / 64..wanted.len()).find(|word| masked(*word) != 0)?;
    Some(word * 64 + masked(word).trailing_zeros() as usize)
}
