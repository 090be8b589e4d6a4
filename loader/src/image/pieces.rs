//! The pages of an embedded file that go into an enclave as they are. The build script hashes them.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use std::ops::Range;

const PAGE: usize = 4096;

/// The segments that are never written, as far as each keeps its distance from the file's start.
pub fn constant(file: &[u8]) -> Range<usize> {
    let header = FileHeader64::<LE>::parse(file).expect("an embedded ELF file");
    let headers = header.program_headers(LE, file).expect("program headers");
    let loads = headers.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD);
    let base = loads.clone().next().expect("a loadable segment").p_vaddr(LE);
    let constant = loads.take_while(|it| {
        !it.p_flags(LE).contains(elf::PF_W) && it.p_vaddr(LE) - base == it.p_offset(LE)
    });
    let end = constant.last().map_or(0, |it| it.p_offset(LE) + it.p_filesz(LE));
    0..(end as usize).next_multiple_of(PAGE)
}

/// Those, the rest, and the whole file.
pub fn of(file: &[u8]) -> [Range<usize>; 3] {
    [constant(file), constant(file).end..file.len(), 0..file.len()]
}
