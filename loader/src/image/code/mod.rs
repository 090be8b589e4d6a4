//! The code of an ELF file that anyone may have written.
//!
//! Places are offsets in the file, so the work is in proportion to its size however many segments
//! map the same bytes.

pub mod instructions;
pub mod patterns;
pub mod symbols;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionTable};
use ratel_sgx_arch::PAGE_SIZE;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

pub struct Code<'a> {
    pub bytes: &'a [u8],
    pub header: &'a FileHeader64<LE>,
    pub segments: &'a [ProgramHeader64<LE>],
    /// Empty if they are missing or broken: no loader needs them.
    pub sections: SectionTable<'a, FileHeader64<LE>>,
}

/// Reads up to one byte more than `limit`, and no further than the header of what is no ELF file.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let outcome = File::open(path).and_then(|file| {
        let mut file = file.take(limit.saturating_add(1));
        (&mut file).take(size_of::<FileHeader64<LE>>() as u64).read_to_end(&mut bytes)?;
        if check_kind(&bytes).is_ok() { file.read_to_end(&mut bytes) } else { Ok(0) }
    });
    outcome.map(|_| bytes).map_err(|error| error.to_string())
}

fn check_kind(bytes: &[u8]) -> Result<&FileHeader64<LE>, &'static str> {
    match bytes {
        [0x7f, b'E', b'L', b'F', 1, ..] => Err("it is a 32-bit ELF file, not one for x86-64"),
        [0x7f, b'E', b'L', b'F', ..] => match FileHeader64::<LE>::parse(bytes) {
            Err(_) => Err("its ELF header is damaged or cut short"),
            Ok(header) if header.e_machine(LE) == elf::EM_X86_64 => Ok(header),
            Ok(_) => Err("it is an ELF file for another processor than x86-64"),
        },
        _ => Err("it is not an ELF file"),
    }
}

impl<'a> Code<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, &'static str> {
        let header = check_kind(bytes)?;
        if header.e_type(LE) == elf::ET_REL {
            return Err("it is an object file, which has no segments until it is linked");
        }
        let segments = header.program_headers(LE, bytes);
        let segments = segments.map_err(|_| "its program headers are damaged or cut short")?;
        let sections = header.sections(LE, bytes).unwrap_or_default();
        let code = Self { bytes, header, segments, sections };
        for load in code.loads() {
            let size = load.p_filesz(LE).max(load.p_memsz(LE));
            if load.p_vaddr(LE).checked_add(size).is_none_or(|end| end > u64::MAX - PAGE_SIZE) {
                return Err("a segment lies beyond the last address");
            }
            if load.p_filesz(LE) > 0 && load.data(LE, bytes).is_err() {
                return Err("it is cut short: a segment lies beyond its end");
            }
        }
        if code.loads().next().is_none() { Err("it has no loadable segment") } else { Ok(code) }
    }

    pub fn loads(&self) -> impl Iterator<Item = &'a ProgramHeader64<LE>> + use<'a> {
        self.segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
    }

    /// Those with any bytes in the file.
    fn executable_segments(&self) -> impl Iterator<Item = Mapping> + use<'a> {
        let runs = |load: &&ProgramHeader64<LE>| {
            load.p_flags(LE).contains(elf::PF_X) && load.p_filesz(LE) > 0
        };
        self.loads().filter(runs).map(|load| Mapping {
            addresses: load.p_vaddr(LE)..load.p_vaddr(LE) + load.p_filesz(LE),
            bias: load.p_vaddr(LE).wrapping_sub(load.p_offset(LE)),
        })
    }

    /// The part of the file that a mapping shows.
    fn part(&self, Mapping { addresses, bias }: &Mapping) -> Range<usize> {
        // A misaligned segment's first page may begin before the file does.
        let within = |address: u64| (address.wrapping_sub(*bias) as i64).max(0) as usize;
        within(addresses.start).min(self.bytes.len())..within(addresses.end).min(self.bytes.len())
    }
}

#[derive(Clone)]
struct Mapping {
    addresses: Range<u64>,
    /// An address less its offset in the file.
    bias: u64,
}

impl Mapping {
    fn whole_pages(self) -> Self {
        let Range { start, end } = self.addresses;
        Self { addresses: start - start % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE), ..self }
    }
}

/// A name from a file, as one line of text.
pub fn printable(name: &[u8]) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    let chunks = name.utf8_chunks().flat_map(|chunk| {
        chunk.valid().chars().map(escape).chain([chunk.invalid().escape_ascii().to_string()])
    });
    chunks.collect()
}

pub fn printable_path(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

#[cfg(test)]
mod tests;
