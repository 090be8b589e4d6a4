//! Words that each thread has at the real GS. DynamoRIO's own slots serve its mangling, and its
//! one field for clients is left to the user's.

use super::{Operand, Register, Thread, sys};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FIRST_OFFSET: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub enum Slot {
    OwesResult,
    // Where these registers are while they are borrowed.
    Rax,
    Rcx,
    // The rest are for `--isolate`.
    Rdx,
    /// The bits that no allowed address has. A test of a variable, which would be relative to RIP,
    /// could not fuse with its jump.
    Mask,
    OtherRegister,
    Address,
    FirstAddress,
    /// The first of eight.
    Vector,
}

pub fn reserve_slots() {
    let (mut segment, mut offset) = (Register::NONE, 0);
    let count = if crate::isolates() { Slot::Vector as u32 + 8 } else { Slot::Rdx as u32 };
    assert!(sys::dr_raw_tls_calloc(&mut segment, &mut offset, count, 0));
    FIRST_OFFSET.store(offset, Relaxed);
}

impl Slot {
    pub fn offset(self) -> u32 {
        FIRST_OFFSET.load(Relaxed) + 8 * self as u32
    }

    /// The element of `bytes` whose number is in `index`.
    pub fn element(self, index: Register, bytes: u8) -> Operand {
        Operand::indexed(Register::GS, Register::NONE, (index, bytes), self.offset() as i32)
            .resized(bytes)
    }

    fn of(self, thread: Thread) -> *mut u64 {
        sys::dr_get_raw_tls_base(thread).wrapping_byte_add(self.offset() as usize)
    }

    pub fn get(self, thread: Thread) -> u64 {
        // SAFETY: the word is reserved in every thread, and `thread` is the caller or is stopped.
        unsafe { self.of(thread).read() }
    }

    pub fn set(self, thread: Thread, value: u64) {
        // SAFETY: as for `get`.
        unsafe { self.of(thread).write(value) }
    }
}

impl From<Slot> for Operand {
    fn from(slot: Slot) -> Self {
        let none = Register::NONE;
        Self::indexed(Register::GS, none, (none, 0), slot.offset() as i32).resized(8)
    }
}
