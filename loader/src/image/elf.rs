//! Reads the ELF files that are built into the command. A flaw in one is a flaw of the build, so
//! it panics. The user's program is never parsed here: the trusted runtime loads it.

use crate::image::pieces;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use ratel_sgx_arch::{PAGE_SIZE, secinfo};
use std::ops::Range;

pub struct Elf {
    bytes: &'static [u8],
    header: &'static FileHeader64<LE>,
}

impl Elf {
    pub fn parse(bytes: &'static [u8]) -> Self {
        Self { bytes, header: FileHeader64::parse(bytes).expect("an embedded ELF file") }
    }

    pub fn entry(&self) -> u64 {
        self.header.e_entry(LE)
    }

    /// The pages from the first segment to the end of the last, at the addresses of the link.
    pub fn extent(&self) -> Range<u64> {
        let extent = self.loads().map(pages).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        extent.expect("a loadable segment")
    }

    /// The rights of the pages that are never written, from the file's start on.
    pub fn constant_pages(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let (base, end) = (self.extent().start, pieces::constant(self.bytes).end as u64);
        let each = self
            .loads()
            .map(move |load| (pages(load).start - base..pages(load).end - base, rights(load)));
        each.take_while(move |(pages, _)| pages.end <= end)
    }

    /// The part of a static PIE's pages from `start` on, once it is relocated to `base`.
    pub fn relocated(&self, start: u64, base: u64) -> Vec<u8> {
        let mut memory = vec![0; (self.extent().end - start) as usize];
        for load in self.loads().filter(|load| load.p_vaddr(LE) >= start) {
            let data = load.data(LE, self.bytes).expect("a segment within the file");
            memory[(load.p_vaddr(LE) - start) as usize..][..data.len()].copy_from_slice(data);
        }
        for section in self.header.section_headers(LE, self.bytes).expect("section headers") {
            assert!(section.sh_type(LE) != elf::SHT_RELR, "packed relocations are not applied");
            let Some((relocations, _)) = section.rela(LE, self.bytes).expect("relocations") else {
                continue;
            };
            for relocation in relocations {
                assert!(relocation.r_type(LE, false) == elf::R_X86_64_RELATIVE, "not a static PIE");
                let value = base.wrapping_add_signed(relocation.r_addend.get(LE));
                memory[(relocation.r_offset.get(LE) - start) as usize..][..8]
                    .copy_from_slice(&value.to_le_bytes());
            }
        }
        memory
    }

    /// The pages of each segment, and their rights.
    pub fn segments(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.loads().map(|load| (pages(load), rights(load)))
    }

    /// Where the last segment starts, and how much of it is in the file.
    pub fn data(&self) -> (u64, u64) {
        let last = self.loads().last().expect("a loadable segment");
        (last.p_vaddr(LE), last.p_filesz(LE))
    }

    fn loads(&self) -> impl Iterator<Item = &'static ProgramHeader64<LE>> {
        let headers = self.header.program_headers(LE, self.bytes).expect("program headers");
        headers.iter().filter(|header| header.p_type(LE) == elf::PT_LOAD)
    }
}

fn pages(load: &ProgramHeader64<LE>) -> Range<u64> {
    let start = load.p_vaddr(LE);
    start - start % PAGE_SIZE..(start + load.p_memsz(LE)).next_multiple_of(PAGE_SIZE)
}

fn rights(load: &ProgramHeader64<LE>) -> u64 {
    [(elf::PF_R, secinfo::R), (elf::PF_W, secinfo::W), (elf::PF_X, secinfo::X)]
        .into_iter()
        .filter(|(flag, _)| load.p_flags(LE).contains(*flag))
        .map(|(_, right)| right)
        .sum()
}
