//! Listings of `fd`, `fdinfo`, `task` and `map_files`. The host is asked which directory it has
//! listed only if the names look like theirs, so it does not matter how that was opened.

use super::{InnerFile, Opened, paths, table};
use crate::calls::link::{Link, own_call};
use crate::memory::{self, GuestMemory};
use crate::signals;
use alloc::{format, sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::{__NR_getdents64, __NR_lseek, DT_DIR, DT_LNK, SEEK_CUR, SEEK_SET};
use ratel_core::directory::{Entry, Format, is_dots};
use ratel_core::proc_path::{self, OwnFile};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};

fn format_of(call: &Call) -> Format {
    if call.number == __NR_getdents64.into() { Format::Wide } else { Format::Old }
}

/// `getdents` or `getdents64`
pub fn list(link: &mut Link, call: &Call) -> Result<u64, Failure> {
    let (fd, address, format) = (call.args[0] as i32, call.args[1], format_of(call));
    loop {
        let length = ratel_syscalls::forward(link, call)?;
        let mut listing = vec![0; length as usize];
        link.read(address, &mut listing)?;
        let names = || format.records(&listing).map(|(_, name)| name).filter(|name| !is_dots(name));
        let may_matter = |name: &[u8]| {
            proc_path::number(name).is_some() || proc_path::address_range(name).is_some()
        };
        if names().next().is_none() || !names().all(may_matter) {
            return Ok(length);
        }
        let Some(entry) = paths::of_descriptor(fd).and_then(|path| paths::parse(&path)) else {
            return Ok(length);
        };
        let is_shown: fn(i32) -> bool = match entry.file {
            OwnFile::Descriptors if paths::is_own(&entry) => |fd| table().is_open(fd),
            OwnFile::Descriptors if paths::is_ratels(&entry) => |fd| fd < table().limit(),
            // The host's thread outlives the program's for a moment.
            OwnFile::Threads if paths::is_own(&entry) => signals::is_own_id,
            OwnFile::MappedFiles if paths::is_own(&entry) => {
                link.write(address, &vec![0; listing.len()])?;
                let dots = format.records(&listing).filter(|(_, name)| is_dots(name)).count();
                return Ok(take_over_mapped_files(call, 2u64.saturating_sub(dots as u64))?);
            }
            _ => return Ok(length),
        };
        let records = format.records(&listing);
        let shown = records.filter(|(_, name)| proc_path::number(name).is_none_or(is_shown));
        let mut shown: Vec<u8> = shown.flat_map(|(record, _)| record).copied().collect();
        let length = shown.len() as u64;
        shown.resize(listing.len(), 0);
        link.write(address, &shown)?;
        if length != 0 {
            return Ok(length);
        }
    }
}

fn take_over_mapped_files(call: &Call, position: u64) -> Result<u64, Errno> {
    let fd = call.args[0];
    own_call(__NR_lseek, &[fd, position, SEEK_SET.into()], &mut [])?;
    let refuses_links = table().inner_file(fd as i32).is_some_and(|opened| opened.refuses_links);
    let opened = Opened { inner: Some(InnerFile::MappedFiles), refuses_links, description: None };
    table().set(fd as i32, Some(Arc::new(opened)));
    list_mapped_files(call)
}

/// The host's directory keeps the position, which counts entries.
pub fn list_mapped_files(call: &Call) -> Result<u64, Errno> {
    let fd = call.args[0];
    let position = own_call(__NR_lseek, &[fd, 0, SEEK_CUR.into()], &mut [])?;
    let ranges: Vec<_> = memory::lock().mapped_files().map(|(range, _)| range).collect();
    let links = ranges.iter().map(|range| (format!("{:x}-{:x}", range.start, range.end), DT_LNK));
    let all = [(".".into(), DT_DIR), ("..".into(), DT_DIR)].into_iter().chain(links);
    let entries =
        all.zip(1..).map(|((name, kind), inode)| Entry { name: name.into(), inode, kind });
    let (length, position) = give(call, &Vec::from_iter(entries), position)?;
    own_call(__NR_lseek, &[fd, position, SEEK_SET.into()], &mut [])?;
    Ok(length)
}

/// Answers a call with as many entries as fit, from a position on. Gives their length, and the
/// position after them.
pub fn give(call: &Call, entries: &[Entry], mut position: u64) -> Result<(u64, u64), Errno> {
    let [_, address, room, ..] = call.args;
    let mut listing = Vec::new();
    for entry in entries.get(position as usize..).unwrap_or_default() {
        let record = format_of(call).record(entry, position + 1);
        match listing.len() + record.len() <= room as u32 as usize {
            true => listing.extend(record),
            false if listing.is_empty() => return Err(Errno::EINVAL),
            false => break,
        }
        position += 1;
    }
    GuestMemory::Program.write(address, &listing)?;
    Ok((listing.len() as u64, position))
}
