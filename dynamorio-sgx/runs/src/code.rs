//! The instructions that translation adds. Those here change no flag.
//!
//! On the way from an indirect branch to its landing, R11 holds the target and RCX is scratch:
//!
//! ```text
//! branch:   save rcx; save r11; r11 = target
//!           mov rcx, TABLE; mov cx, r11w; jmp [rcx * 8 + TABLE_OFFSET]
//! landing:  lea rcx, [r11 - OWN_PC]; if rcx is not 0, go to the next in the chain
//!           load r11; load rcx
//! ```

use crate::arena::Arena;
use crate::{Cache, System, TABLE_SIZE};

/// Offsets from GS of words that each thread has. The overlay's `runs.c` has the same.
pub mod slot {
    pub const RCX: u32 = 4096 - 16;
    pub const R11: u32 = 4096 - 24;
    /// The number of the link that has missed, or one of the two below.
    pub const MISS: u32 = 4096 - 32;
    pub const INDIRECT: u32 = u32::MAX;
    pub const ENTRY: u32 = u32::MAX - 1;
    pub const NEXT: u32 = 4096 - 40;
    /// The last target of an indirect call, for a monitor's report.
    pub const CALLED: u32 = 4096 - 8;
}

pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const R11: u8 = 11;

/// Of a load or store of a slot.
pub const SLOT_ACCESS_SIZE: usize = 9;
pub const LOOKUP_SIZE: usize = 21;
pub const JUMP_SIZE: usize = 5;
pub const STUB_SIZE: usize = 12 + JUMP_SIZE;
pub const JUMP: u8 = 0xe9;
pub const SHORT_JUMP: u8 = 0xeb;
pub const JRCXZ: u8 = 0xe3;
const CACHE_LINE: u64 = 64;

/// In the order of their code, which starts the cache.
#[derive(Clone, Copy, Default)]
pub struct Routines {
    pub entry: u64,
    /// Where a stub goes.
    pub after_stub: u64,
    pub chain_end: u64,
    pub end: u64,
}

pub fn fits_32_bits(value: u64) -> bool {
    value <= i32::MAX as u64
}

/// From the end of an instruction, if a displacement can reach.
pub fn distance(from: u64, to: u64) -> Option<i32> {
    i32::try_from(to.wrapping_sub(from) as i64).ok()
}

impl Arena<u8> {
    #[inline]
    pub fn put32(&mut self, start: &[u8], value: u32) {
        self.extend(start);
        self.extend(&value.to_le_bytes());
    }

    #[inline]
    pub fn put_slot_access(&mut self, opcode: u8, register: u8, slot: u32) {
        self.put32(
            &[0x65, 0x48 | register >> 3 << 2, opcode, register << 3 & 0x38 | 4, 0x25],
            slot,
        );
    }

    #[inline]
    pub fn put_save(&mut self, register: u8, slot: u32) {
        self.put_slot_access(0x89, register, slot);
    }

    #[inline]
    pub fn put_load(&mut self, register: u8, slot: u32) {
        self.put_slot_access(0x8b, register, slot);
    }

    #[inline]
    pub fn put_save_both(&mut self) {
        self.put_save(RCX, slot::RCX);
        self.put_save(R11, slot::R11);
    }

    #[inline]
    pub fn put_load_both(&mut self) {
        self.put_load(R11, slot::R11);
        self.put_load(RCX, slot::RCX);
    }

    #[inline]
    pub fn put_set(&mut self, register: u8, value: u64) {
        self.extend(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.extend(&value.to_le_bytes());
    }

    /// An instruction that ends in a displacement to `target`, which is within the cache.
    #[inline]
    pub fn put_relative(&mut self, start: &[u8], target: u64) {
        let end = self.end() + start.len() as u64 + 4;
        self.put32(start, target.wrapping_sub(end) as u32);
    }

    /// Adds NOPs, so that the displacement that will start `offset` bytes on lies in one cache
    /// line. One store can then change it while other threads run it.
    #[inline]
    pub fn align_displacement(&mut self, offset: usize) {
        let room = CACHE_LINE - (self.end() + offset as u64) % CACHE_LINE;
        if room < 4 {
            self.put_nops(room as usize);
        }
    }

    pub fn put_nops(&mut self, mut count: usize) {
        while count > 0 {
            let nop: &[u8] = match count {
                1 => &[0x90],
                2 => &[0x66, 0x90],
                3 => &[0x0f, 0x1f, 0],
                4 => &[0x0f, 0x1f, 0x40, 0],
                5..8 => &[0x0f, 0x1f, 0x44, 0, 0],
                _ => &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
            };
            self.extend(nop);
            count -= nop.len();
        }
    }

    /// Where the displacement at this address leads.
    pub fn destination(&self, site: u64) -> u64 {
        let bytes = self[(site - self.start) as usize..].first_chunk().expect("it is in the code");
        (site + 4).wrapping_add_signed(i32::from_le_bytes(*bytes).into())
    }

    pub fn redirect(&mut self, site: u64, target: u64) {
        // What it leads to must be complete before another thread can go there.
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        let offset = (site - self.start) as usize;
        let bytes = self[offset..].first_chunk_mut().expect("it is in the code");
        *bytes = (target.wrapping_sub(site + 4) as u32).to_le_bytes();
    }

    fn put_note_miss(&mut self, value: u32) {
        self.put32(&[0x65, 0xc7, 0x04, 0x25], slot::MISS);
        self.extend(&value.to_le_bytes());
    }

    pub fn put_stub(&mut self, link: u32, routines: &Routines) {
        self.put_note_miss(link);
        self.put_relative(&[JUMP], routines.after_stub);
    }
}

impl<S: System> Cache<S> {
    pub(crate) fn emit_routines(&mut self) {
        let (code, miss) = (&mut self.code, self.setup.miss);
        code.reserve(&self.system, 256).expect("the cache is empty");
        let entry = code.end();
        code.put_note_miss(slot::ENTRY);
        let after_stub = code.end();
        code.put_save_both();
        code.put_relative(&[JUMP], miss);
        let chain_end = code.end();
        code.put_note_miss(slot::INDIRECT);
        code.put_relative(&[JUMP], miss);
        self.routines = Routines { entry, after_stub, chain_end, end: code.end() };
    }

    pub(crate) fn put_lookup(&mut self) {
        // The target replaces the low bits, so the displacement has the rest of the address.
        let table = self.table.start;
        self.code.put_set(RCX, table / TABLE_SIZE * TABLE_SIZE / 8);
        self.code.extend(&[0x66, 0x44, 0x89, 0xd9]); // mov cx, r11w
        self.code.put32(&[0xff, 0x24, 0xcd], (table % TABLE_SIZE) as u32);
    }

    /// How far a landing's entry lies from its start.
    pub(crate) fn landing_entry(&self) -> u64 {
        if self.options.uses_loop { JUMP_SIZE as u64 } else { 0 }
    }

    /// Where the displacement that leads to the next in the chain lies, from a landing's entry.
    pub(crate) fn chain_site(&self, entry: u64) -> u64 {
        if self.options.uses_loop {
            return entry - 4;
        }
        let is_short = self.code[(entry - self.code.start) as usize] == 0x49;
        entry + if is_short { 7 } else { 14 } + 3
    }

    /// The padding that must come first. Nothing runs into a landing.
    pub(crate) fn align_landing(&mut self, pc: u64) {
        let comparison = if fits_32_bits(pc) { 7 } else { 14 };
        self.code.align_displacement(if self.options.uses_loop { 1 } else { comparison + 3 });
    }

    pub(crate) fn put_landing(&mut self, pc: u64) {
        let (start, next, code) = (self.code.end(), self.routines.chain_end, &mut self.code);
        let addend = u64::from(self.options.uses_loop).wrapping_sub(pc);
        if self.options.uses_loop {
            code.put_relative(&[JUMP], next);
        }
        if fits_32_bits(pc) {
            code.put32(&[0x49, 0x8d, 0x8b], addend as u32); // lea rcx, [r11 + addend]
        } else {
            code.put_set(RCX, addend);
            code.extend(&[0x4a, 0x8d, 0x0c, 0x19]); // lea rcx, [rcx + r11]
        }
        if self.options.uses_loop {
            code.extend(&[0xe2, start.wrapping_sub(code.end() + 2) as u8]);
        } else {
            code.put_relative(&[JRCXZ, JUMP_SIZE as u8, JUMP], next);
        }
        code.put_load_both();
    }
}
