//! Names places in the program's files.

use crate::os::descriptors::HiddenFds;
use object::read::{ReadCache, elf::ElfFile64};
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol, SymbolKind};
use rustix::fs::{Mode, OFlags};
use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(crate) type Elf<'a> = ElfFile64<'a, LittleEndian, &'a ReadCache<File>>;

/// `path` is the enclave's. Under a manifest, its end may be a path from `base`.
pub fn open(path: &[u8], base: &Path) -> io::Result<File> {
    let path = Path::new(OsStr::from_bytes(path));
    let ends = Vec::from_iter(path.ancestors().filter_map(|above| path.strip_prefix(above).ok()));
    let others = ends.into_iter().rev().filter(|_| base.is_absolute()).map(|end| base.join(end));
    // The enclave names the file, so it may be a pipe or a terminal.
    let found = [path.into()].into_iter().chain(others).find(|path| path.is_file());
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(found.ok_or(io::ErrorKind::NotFound)?, flags, Mode::empty())?.into())
}

/// Where a file's bytes lie when it is loaded at the address of its link.
pub(crate) struct Segments(Vec<(Range<u64>, u64)>);

impl Segments {
    pub fn of(elf: &Elf) -> Self {
        let placed =
            |(start, size): (u64, u64), address| (start..start.saturating_add(size), address);
        Self(
            elf.segments().map(|segment| placed(segment.file_range(), segment.address())).collect(),
        )
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let (range, address) = self.0.iter().find(|(range, _)| range.contains(&offset))?;
        address.checked_add(offset - range.start)
    }
}

/// By their addresses. Of several names for one, the plainest comes last.
pub(crate) fn functions(elf: &Elf) -> Vec<(Range<u64>, String)> {
    let all = elf
        .symbols()
        .chain(elf.dynamic_symbols())
        .filter(|it| it.size() > 0 && it.kind() == SymbolKind::Text);
    let named = all.filter_map(|it| {
        Some((
            it.address()..it.address().checked_add(it.size())?,
            String::from_utf8_lossy(it.name_bytes().ok()?).into_owned(),
        ))
    });
    let mut functions = Vec::from_iter(named);
    functions
        .sort_by_key(|(range, name)| (range.start, Reverse((name.starts_with('_'), name.len()))));
    functions
}

#[derive(Default)]
pub struct Name {
    /// That of the file's link.
    pub address: u64,
    /// With how far into it the address lies.
    pub function: Option<(String, u64)>,
    /// `FILE:LINE`
    pub source: Option<String>,
}

pub struct Symbols {
    segments: Segments,
    functions: Vec<(Range<u64>, String)>,
    lines: Option<addr2line::Loader>,
}

impl Symbols {
    pub fn read(file: File) -> Option<Self> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let contents = ReadCache::new(file);
        let elf = Elf::parse(&contents).ok()?;
        let lines =
            elf.section_by_name(".debug_line").and_then(|_| addr2line::Loader::new(path).ok());
        Some(Self { segments: Segments::of(&elf), functions: functions(&elf), lines })
    }

    pub fn name(&self, offset: u64) -> Name {
        let address = self.segments.address_of(offset).unwrap_or(offset);
        let before =
            &self.functions[..self.functions.partition_point(|(range, _)| range.start <= address)];
        let function = before.last().filter(|(range, _)| range.contains(&address));
        let line = self.lines.as_ref().and_then(|lines| lines.find_location(address).ok()?);
        Name {
            address,
            function: function.map(|(range, name)| {
                (addr2line::demangle_auto(name.into(), None).into(), address - range.start)
            }),
            source: line.and_then(|line| Some(format!("{}:{}", line.file?, line.line?))),
        }
    }
}

/// The module and the address of its link, with the symbol and the line if there are any.
pub(crate) fn describe(hidden: &HiddenFds, base: &Path, path: &[u8], offset: u64) -> String {
    let symbols = hidden.with_limit_raised(|| open(path, base).map(Symbols::read)).ok().flatten();
    let name = symbols.map_or(Name { address: offset, ..Name::default() }, |it| it.name(offset));
    let function =
        name.function.map(|(name, into)| format!(" ({}+{into:#x})", name.escape_debug()));
    let source = name.source.map(|source| format!(" {}", source.escape_debug()));
    format!(
        "{}+{:#x}{}",
        path.escape_ascii(),
        name.address,
        String::from_iter([function, source].into_iter().flatten())
    )
}
