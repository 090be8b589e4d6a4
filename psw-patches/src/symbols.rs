//! Names a place in one of the program's files.

use crate::descriptors::Hidden;
use object::read::{ReadCache, elf::ElfFile64};
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol};
use rustix::fs::{Mode, OFlags};
use std::fs::File;

/// The module and the address of its link, with the symbol if there is one.
pub fn describe(hidden: &Hidden, path: &[u8], offset: u64) -> String {
    // The enclave names the file, so it may be a pipe or a terminal.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = hidden.open(|| Ok([rustix::fs::open(path, flags, Mode::empty())?]));
    let file = file.ok().map(|[file]| File::from(file));
    let file = file.filter(|file| file.metadata().is_ok_and(|status| status.is_file()));
    let (address, symbol) = file.and_then(|file| look_up(file, offset)).unwrap_or((offset, None));
    let symbol = symbol.map(|symbol| format!(" ({symbol})")).unwrap_or_default();
    format!("{}+{address:#x}{symbol}", path.escape_ascii())
}

fn look_up(file: File, offset: u64) -> Option<(u64, Option<String>)> {
    let contents = ReadCache::new(file);
    let elf = ElfFile64::<LittleEndian, _>::parse(&contents).ok()?;
    let address = elf.segments().find_map(|segment| {
        let (start, size) = segment.file_range();
        segment.address().checked_add(offset.checked_sub(start).filter(|into| *into < size)?)
    })?;
    let symbol = elf.symbols().chain(elf.dynamic_symbols()).find_map(|symbol| {
        let into = address.checked_sub(symbol.address()).filter(|into| *into < symbol.size())?;
        Some(format!("{}+{into:#x}", symbol.name_bytes().ok()?.escape_ascii()))
    });
    Some((address, symbol))
}
