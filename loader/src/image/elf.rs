//! Reads the ELF files that are built into the command. A flaw in one is a flaw of the build, so
//! it panics. The user's program is never parsed here: the trusted runtime loads it.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use ratel_host::image::Segment;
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

    /// The segments of a static PIE, relocated to `base`.
    pub fn load_at(&self, base: u64) -> Vec<Segment> {
        let mut memory = vec![0; self.extent().end as usize];
        for load in self.loads() {
            let data = load.data(LE, self.bytes).expect("a segment within the file");
            memory[load.p_vaddr(LE) as usize..][..data.len()].copy_from_slice(data);
        }
        self.relocate(&mut memory, base);
        self.loads()
            .map(|load| {
                let Range { start, end } = pages(load);
                Segment {
                    offset: base + start,
                    size: end - start,
                    secinfo_flags: secinfo::REG | rights(load),
                    contents: Some(memory[start as usize..end as usize].to_vec().into()),
                }
            })
            .collect()
    }

    fn relocate(&self, memory: &mut [u8], base: u64) {
        for section in self.header.section_headers(LE, self.bytes).expect("section headers") {
            assert!(section.sh_type(LE) != elf::SHT_RELR, "packed relocations are not applied");
            let Some((relocations, _)) = section.rela(LE, self.bytes).expect("relocations") else {
                continue;
            };
            for relocation in relocations {
                assert!(relocation.r_type(LE, false) == elf::R_X86_64_RELATIVE, "not a static PIE");
                let value = base.wrapping_add_signed(relocation.r_addend.get(LE));
                memory[relocation.r_offset.get(LE) as usize..][..8]
                    .copy_from_slice(&value.to_le_bytes());
            }
        }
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
