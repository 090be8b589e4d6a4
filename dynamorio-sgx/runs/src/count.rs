//! Counts the program's instructions for its receipts.
//!
//! Each stretch adds its length to a word of the TCS, in one instruction, since the thread may be
//! moved to another TCS at any point. A thread that leaves a stretch early corrects the count.

use crate::code::{RAX, SLOT_ACCESS_SIZE, slot};
use crate::outline::Item;
use crate::steps::{self, Step};
use crate::{Cache, Registers, System};
use ratel_skim::Kind;

const ADD: [u8; 5] = [0x64, 0x48, 0x81, 0x04, 0x25];
const ADD_SIZE: u64 = 13;
const SAVE_FLAGS: [u8; 4] = [0x9f, 0x0f, 0x90, 0xc0]; // lahf; seto al
const LOAD_FLAGS: [u8; 3] = [0x04, 0x7f, 0x9e]; // add al, 127; sahf
/// Those that LAHF saves.
const LOW_FLAGS: u64 = 0xd5;
const OVERFLOW: u64 = 0x800;

/// Whether it sets all the arithmetic flags, and reads none: ADD, OR, AND, SUB, XOR, CMP or TEST. It
/// must not fault either, or the program would see the flags of the count.
fn sets_flags(item: &Item, source: &[u8]) -> bool {
    let bytes = &source[item.offset.into()..];
    let (start, end) =
        (usize::from(item.skimmed.prefixes_end), usize::from(item.skimmed.opcode_end));
    let is_one_byte = end - start == 1 || end - start == 2 && bytes[start] & 0xf0 == 0x40;
    let operation = match bytes[end - 1] {
        opcode @ ..0x40 if opcode & 7 < 4 => opcode >> 3,
        0x80 | 0x81 | 0x83 => bytes[end] >> 3 & 7,
        0x84 | 0x85 => 0,
        _ => return false,
    };
    is_one_byte && bytes[end] >= 0xc0 && !matches!(operation, 2 | 3)
}

/// Where the stretch under way is counted, how many it has, and whether the flags are dead there.
pub type Pending = Option<(u16, u32, bool)>;

impl<S: System> Cache<S> {
    /// Comes before the first of `items`.
    pub(crate) fn put_count(&mut self, source: &[u8], items: &[Item], pending: &mut Pending) {
        let Some(counter) = self.options.counter else { return };
        if items[0].starts_stretch {
            let stretch =
                &items[..1 + items[1..].iter().take_while(|it| !it.starts_stretch).count()];
            let setter = stretch.iter().find(|it| sets_flags(it, source));
            let count = stretch.iter().filter(|it| it.skimmed.kind != Kind::Syscall).count();
            *pending = Some((setter.unwrap_or(&items[0]).offset, count as u32, setter.is_some()));
        }
        let Some((_, count, are_flags_dead)) = pending.take_if(|it| it.0 == items[0].offset) else {
            return;
        };
        self.step(steps::Kind::Count, 0, |Self { code, .. }| {
            if !are_flags_dead {
                code.put_save(RAX, slot::RCX);
                code.extend(&SAVE_FLAGS);
            }
            code.put32(&ADD, counter);
            code.extend(&count.to_le_bytes());
            if !are_flags_dead {
                code.extend(&LOAD_FLAGS);
                code.put_load(RAX, slot::RCX);
            }
        });
    }

    /// What a count has added once so many of its bytes have run.
    pub(crate) fn counted(&self, step: &Step, done: u64) -> u64 {
        let end = if step.size == ADD_SIZE { 0 } else { SLOT_ACCESS_SIZE + SAVE_FLAGS.len() }
            as u64
            + ADD_SIZE;
        let field = self.code[(step.code - self.code.start + end - 4) as usize..].first_chunk();
        if done < end { 0 } else { u32::from_le_bytes(*field.expect("it is in the code")).into() }
    }
}

/// For a thread that has run so many bytes of a count.
pub fn recover(done: u64, registers: &mut Registers, saved_rax: u64) {
    let added = (SLOT_ACCESS_SIZE + SAVE_FLAGS.len()) as u64 + ADD_SIZE;
    let (rax, flags) = (registers.general[usize::from(RAX)], &mut registers.flags);
    if done == added {
        *flags = *flags & !OVERFLOW | if rax & 1 != 0 { OVERFLOW } else { 0 };
    }
    if done >= added {
        *flags = *flags & !LOW_FLAGS | rax >> 8 & LOW_FLAGS;
    }
    if done > 0 {
        registers.general[usize::from(RAX)] = saved_rax;
    }
}
