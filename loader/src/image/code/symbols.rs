//! The symbols that name places in the file.

use super::{Code, printable};
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::read::SectionIndex;
use object::read::elf::{SectionHeader, Sym};
use rangemap::RangeMap;
use std::cmp::Reverse;
use std::ops::Range;

/// A longer name is cut, or many findings in one symbol could multiply the output.
const LONGEST_NAME: usize = 256;

pub struct Symbol<'a> {
    /// For one without a size, up to the end of its section.
    pub extent: Range<usize>,
    pub has_size: bool,
    pub is_data: bool,
    name: &'a [u8],
}

/// The string at `offset` in a table of them.
pub fn name_at(strings: &[u8], offset: usize) -> &[u8] {
    let rest = strings.get(offset..).unwrap_or_default();
    let rest = &rest[..rest.len().min(LONGEST_NAME)];
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}

/// The entries of the first table of this kind, and their strings.
pub fn table<'a>(code: &Code<'a>, kind: elf::SectionType) -> Option<(&'a [Sym64<LE>], &'a [u8])> {
    let section = code.sections.iter().find(|section| section.sh_type(LE) == kind)?;
    let strings = code.sections.section(section.link(LE)).ok()?.data(LE, code.bytes).ok()?;
    Some((section.data_as_array(LE, code.bytes).ok()?, strings))
}

pub fn all<'a>(code: &Code<'a>) -> Vec<Symbol<'a>> {
    let tables =
        [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().filter_map(|kind| table(code, kind));
    let symbols = tables.flat_map(|(entries, strings)| {
        entries.iter().filter_map(move |entry| place(code, entry, strings))
    });
    symbols.collect()
}

fn place<'a>(code: &Code<'a>, entry: &Sym64<LE>, strings: &'a [u8]) -> Option<Symbol<'a>> {
    let kinds = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE, elf::STT_OBJECT];
    let section = code.sections.section(SectionIndex(entry.st_shndx(LE).index()?.into())).ok()?;
    let contents = section.data(LE, code.bytes).ok()?;
    let into = entry.st_value(LE).checked_sub(section.sh_addr(LE))? as usize;
    let room = contents.len().checked_sub(into).filter(|room| *room > 0)?;
    let (start, size) = (section.sh_offset(LE) as usize + into, entry.st_size(LE) as usize);
    kinds.contains(&entry.st_type()).then(|| Symbol {
        extent: start..start + if size > 0 { size.min(room) } else { room },
        has_size: size > 0,
        is_data: entry.st_type() == elf::STT_OBJECT,
        name: name_at(strings, entry.st_name(LE) as usize),
    })
}

/// Answers with the smallest symbol that holds a place, or else the last label before it.
pub struct Names<'a>(RangeMap<usize, (usize, &'a [u8])>);

impl<'a> Names<'a> {
    pub fn new(symbols: &[Symbol<'a>]) -> Self {
        let mut named: Vec<_> = symbols.iter().filter(|symbol| !symbol.name.is_empty()).collect();
        named.sort_by_key(|symbol| (symbol.has_size, Reverse(symbol.extent.len())));
        let entry =
            |symbol: &Symbol<'a>| (symbol.extent.clone(), (symbol.extent.start, symbol.name));
        Self(named.into_iter().map(entry).collect())
    }

    /// As `name+0x1c`.
    pub fn at(&self, offset: usize) -> Option<String> {
        let (start, name) = self.0.get(&offset)?;
        Some(format!("{}+{:#x}", printable(name), offset - start))
    }
}
