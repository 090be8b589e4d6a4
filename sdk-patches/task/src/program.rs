//! The program that the enclave holds.

use crate::Task;
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::auxvec::AT_ENTRY;
use ratel_mm::initial_stack::Layout;
use ratel_mm::map::page_floor;
use ratel_mm::{ProgramAddress, TranslatorAddress};
use ratel_platform::saved_fields;
use ratel_vfs::KernelFile;

/// The stack of a program whose RLIMIT_STACK is unlimited, or merely vast.
const LARGEST_STACK: u64 = 1 << 30;
const SMALLEST_STACK: u64 = 128 << 10;

#[derive(Clone)]
pub struct Program {
    pub file: KernelFile,
    /// Absolute, and through no link.
    pub real_path: Vec<u8>,
    pub interpreter: Option<Vec<u8>>,
    /// Where the translator finds its name for the file.
    pub path_address: TranslatorAddress,
    pub vdso: Option<ProgramAddress>,
    pub stack_top: ProgramAddress,
    pub stack: Layout,
    /// Keys and values. Empty until the translator has loaded the program.
    pub auxiliary: Vec<[u64; 2]>,
    // At their link addresses.
    pub entry: u64,
    pub code: Range<u64>,
    pub data: Range<u64>,
}

saved_fields!(Program {
    file,
    real_path,
    interpreter,
    path_address,
    vdso,
    stack_top,
    stack,
    auxiliary,
    entry,
    code,
    data
});

impl Program {
    /// Where they were loaded.
    pub fn code_and_data(&self) -> (Range<u64>, Range<u64>) {
        let entry = self.auxiliary.iter().find(|[key, _]| *key == AT_ENTRY.into());
        let shift = entry.map_or(0, |[_, loaded]| loaded.wrapping_sub(self.entry));
        let loaded =
            |part: &Range<u64>| part.start.wrapping_add(shift)..part.end.wrapping_add(shift);
        (loaded(&self.code), loaded(&self.data))
    }

    /// For this soft RLIMIT_STACK.
    pub fn stack_size(task: Task, limit: u64) -> u64 {
        let most = LARGEST_STACK.min(task.host.config.program.size() / 8);
        page_floor(limit.min(most).max(SMALLEST_STACK))
    }
}
