//! Finds a thread-local variable. gdb knows only its offset in its module's block.

use crate::inferiors::{Inferiors, ThreadId};
use ratel_abi::debugger::Source;
use zerocopy::{FromBytes, IntoBytes};

/// glibc's description for debuggers of where a `link_map` has its module's number: three `u32`s,
/// of which the last is the offset.
pub const MODULE_ID_SYMBOL: &str = "_thread_db_link_map_l_tls_modid";

const PT_TLS: u32 = 7;
const SEGMENT_SIZE: u64 = 56;
/// A list of modules that is longer has been overwritten.
const MOST_MODULES: usize = 10_000;

pub struct Memory<'a>(pub &'a mut Inferiors, pub i32);

impl Memory<'_> {
    pub fn read<T: FromBytes + IntoBytes>(&mut self, address: u64) -> Option<T> {
        T::read_from_bytes(&self.0.read_from(self.1, Source::Memory, address, size_of::<T>())).ok()
    }

    /// The size of the block that these program headers describe, with its padding.
    fn block_size(&mut self, headers: u64, count: u64) -> Option<u64> {
        let all = (0..count).map(|index| headers.wrapping_add(index * SEGMENT_SIZE));
        let [_, _, address, _, _, size, align] =
            all.map_while(|at| self.read::<[u64; 7]>(at)).find(|it| it[0] as u32 == PT_TLS)?;
        Some(address.checked_add(size)?.checked_next_multiple_of(align.max(1))? - address)
    }

    /// The program's own block ends at the thread pointer, whatever its C library.
    fn size_of_programs_block(&mut self) -> Option<u64> {
        let vector = self.0.read_all(self.1, Source::AuxiliaryVector);
        let pairs = vector.as_chunks::<16>().0.iter().map(|it| zerocopy::transmute!(*it));
        let value = |key| pairs.clone().find(|[it, _]: &[u64; 2]| *it == key).map(|it| it[1]);
        self.block_size(value(libc::AT_PHDR)?, value(libc::AT_PHNUM)?)
    }

    /// musl numbers the modules that have a block in their order, and never unloads one.
    fn count_modules(&mut self, mut link_map: u64) -> Option<u64> {
        let mut count = 0;
        for _ in 0..MOST_MODULES {
            let [base, _, _, _, previous] = self.read::<[u64; 5]>(link_map)?;
            if previous == 0 {
                return Some(count + u64::from(self.size_of_programs_block().is_some()));
            }
            let header = self.read::<[u64; 8]>(base)?;
            count += u64::from(
                self.block_size(base.wrapping_add(header[4]), header[7] & 0xffff).is_some(),
            );
            link_map = previous;
        }
        None
    }

    fn uses_musl(&mut self) -> bool {
        String::from_utf8_lossy(&self.0.read_all(self.1, Source::Maps)).contains("musl")
    }
}

/// `link_map` is 0 for a static program. `None` if the thread has no such block yet.
pub fn address(
    inferiors: &mut Inferiors,
    thread: ThreadId,
    offset: u64,
    link_map: u64,
) -> Option<u64> {
    let pointer = Some(inferiors.stopped(thread)?.registers.bases[0]).filter(|it| *it != 0)?;
    let id_offset = inferiors.processes.get(&thread.0)?.module_id_offset;
    let mut memory = Memory(inferiors, thread.0);
    if link_map == 0 || memory.read::<[u64; 5]>(link_map)?[4] == 0 {
        return Some(pointer.wrapping_sub(memory.size_of_programs_block()?).wrapping_add(offset));
    }
    // Both keep a vector of the thread's blocks, with its length before the first.
    let (id, entry_size, length_offset) = match id_offset {
        Some(id_offset) => (memory.read::<u64>(link_map.wrapping_add(id_offset))?, 16, 16),
        None => (memory.uses_musl().then(|| memory.count_modules(link_map))??, 8, 0),
    };
    let vector: u64 = memory.read(pointer.wrapping_add(8))?;
    let length: u64 = memory.read(vector.wrapping_sub(length_offset))?;
    let block: u64 = memory.read(vector.wrapping_add(id.wrapping_mul(entry_size)))?;
    ((1..=length).contains(&id) && !matches!(block, 0 | u64::MAX))
        .then(|| block.wrapping_add(offset))
}
