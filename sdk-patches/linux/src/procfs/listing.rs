//! Listings of `fd`, `fdinfo`, `task` and `map_files`. The host is asked which directory it has
//! listed only if the names look like theirs, so it does not matter how that was opened.

use super::path::{self as proc_path, OwnFile};
use super::{files, redirect};
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::{O_DIRECTORY, O_NOFOLLOW, O_RDONLY};
use ratel_platform::SysResult;
use ratel_syscalls::{Call, ProgramMemory};
use ratel_task::{Task, signals};
use ratel_vfs::directory::Format;
use ratel_vfs::{HostCall, io, path::is_dots};

/// `getdents` or `getdents64`
pub fn list(task: Task, host_call: &mut HostCall, call: &Call) -> SysResult {
    let (fd, address, format) = (call.args[0] as i32, call.args[1], Format::of(call));
    loop {
        let length = host_call.forward(call)?;
        let mut listing = vec![0; length as usize];
        host_call.read(address, &mut listing)?;
        let names = || format.records(&listing).map(|(_, name)| name).filter(|name| !is_dots(name));
        let may_matter = |name: &[u8]| {
            proc_path::number(name).is_some() || proc_path::address_range(name).is_some()
        };
        if names().next().is_none() || !names().all(may_matter) {
            return Ok(length);
        }
        let Some(entry) =
            redirect::of_descriptor(task, fd).and_then(|path| redirect::parse(task, &path))
        else {
            return Ok(length);
        };
        let is_shown: fn(Task, i32) -> bool = match entry.file {
            OwnFile::Descriptors if redirect::is_own(task, &entry) => {
                |task, fd| task.caller().table().is_open(fd)
            }
            OwnFile::Descriptors if redirect::is_ratels(task, &entry) => {
                |task, fd| fd < task.host.descriptor_limit()
            }
            // The host's thread outlives the program's for a moment.
            OwnFile::Threads if redirect::is_own(task, &entry) => signals::is_own_id,
            OwnFile::MappedFiles if redirect::is_own(task, &entry) => {
                host_call.write(address, &vec![0; listing.len()])?;
                let dots = format.records(&listing).filter(|(_, name)| is_dots(name)).count();
                return list_mapped_files(task, call, 2u64.saturating_sub(dots as u64));
            }
            _ => return Ok(length),
        };
        let records = format.records(&listing);
        let shown =
            records.filter(|(_, name)| proc_path::number(name).is_none_or(|it| is_shown(task, it)));
        let mut shown: Vec<u8> = shown.flat_map(|(record, _)| record).copied().collect();
        let length = shown.len() as u64;
        shown.resize(listing.len(), 0);
        host_call.write(address, &shown)?;
        if length != 0 {
            return Ok(length);
        }
    }
}

/// From this position on, the runtime lists the directory.
fn list_mapped_files(task: Task, call: &Call, position: u64) -> SysResult {
    let (cx, number) = (&task.caller(), call.args[0] as i32);
    let flags = cx.descriptor(number)?.open.flags() & O_NOFOLLOW | O_RDONLY | O_DIRECTORY;
    files::put_on_top(cx, number, files::mapped_files(), flags);
    let fd = cx.descriptor(number)?;
    fd.open.set_position(cx.host, position);
    Ok(io::list(cx, &fd, call)?)
}
