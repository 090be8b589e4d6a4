//! The file layer: every forwarded call of the program's passes here, with its paths and
//! descriptors.

mod coherence;
pub mod hidden;
mod inner;

pub use inner::{InnerFile, fill_with_random};

use crate::arch::lock::Guard;
use crate::calls::link::{self, Link};
use crate::memory::calls::Mapped;
use crate::memory::{self, GuestMemory};
use crate::{host, launch, process, signals};
use alloc::sync::Arc;
use linux_raw_sys::general::*;
use ratel_core::descriptors::Descriptors;
use ratel_core::proc_path::{self, OwnFile};
use ratel_core::snapshot::Snapshot;
use ratel_syscalls::{Call, Errno, Failure, Guest, ProgramMemory, Row};

pub type Table = Descriptors<Arc<InnerFile>>;

pub fn table() -> Guard<'static, Table> {
    process::current().descriptors.lock()
}

pub fn descriptor_limit() -> i32 {
    table().limit()
}

pub fn inherit(descriptors: &[i32], limit: i32) {
    let mut table = table();
    *table = Descriptors::new(limit);
    if limit > crate::translator::FIRST_DESCRIPTOR
        || !descriptors.iter().all(|fd| table.add(*fd, None))
    {
        host::lied("the descriptors that the program inherits");
    }
}

pub fn mappable(fd: i32) -> Result<Mapped, Errno> {
    let table = table();
    match table.inner_file(fd) {
        _ if !table.is_open(fd) => Err(Errno::EBADF),
        Some(_) => Err(Errno::ENODEV),
        None => Ok(Mapped::HostFile(fd)),
    }
}

pub fn forward(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
    let inner_file = row.descriptors(call).find_map(|fd| table().inner_file(fd));
    if let Some(outcome) = inner_file.and_then(|file| file.call(GuestMemory::Program, call)) {
        return Ok(outcome?);
    }
    let [first, second, third, fourth, ..] = call.args;
    match call.number as u32 {
        __NR_open => open(link, row, call, first, second as u32),
        __NR_openat => open(link, row, call, second, third as u32),
        __NR_readlink => read_link(link, call, first, second, third),
        __NR_readlinkat => read_link(link, call, second, third, fourth),
        __NR_setuid | __NR_setreuid | __NR_setresuid => {
            ratel_syscalls::forward(link, call).inspect(|_| link::forget_real_uid())
        }
        _ => coherence::forward(link, row, call),
    }
}

fn open(link: &mut Link, row: &Row, call: &Call, address: u64, flags: u32) -> Result<u64, Failure> {
    let mut path = link.path(address)?;
    let is_read = flags & O_PATH == 0 && flags & O_ACCMODE != O_WRONLY;
    // The host's file of that name holds the descriptor's place.
    let inner_file = match proc_path::own_file(&path, signals::is_own_id) {
        Some(OwnFile::Executable) if flags & O_NOFOLLOW == 0 => {
            path = launch::host_path_of_executable();
            None
        }
        Some(OwnFile::Maps) => {
            Some(InnerFile::Bytes(Snapshot::new(memory::lock().program_listing())))
        }
        _ => InnerFile::device(&path),
    };
    link.pin_path(address, path);
    let fd = coherence::forward(link, row, call)?;
    if let Some(file) = inner_file.filter(|_| is_read) {
        table().set(fd as i32, Some(Arc::new(file)));
    }
    Ok(fd)
}

fn read_link(
    link: &mut Link,
    call: &Call,
    address: u64,
    out: u64,
    size: u64,
) -> Result<u64, Failure> {
    let path = link.path(address)?;
    if size as i32 <= 0
        || proc_path::own_file(&path, signals::is_own_id) != Some(OwnFile::Executable)
    {
        link.pin_path(address, path);
        return ratel_syscalls::forward(link, call);
    }
    let target = &launch::running().real_path;
    let target = &target[..target.len().min(size as u32 as usize)];
    link.write(out, target)?;
    Ok(target.len() as u64)
}
