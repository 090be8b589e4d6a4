//! The file layer: every forwarded call of the program's passes here, with its paths and
//! descriptors.

pub mod attestation;
mod by_name;
mod coherence;
mod directories;
pub mod hidden;
mod inner;
mod own_text;
mod paths;

pub use inner::{InnerFile, fill_with_random};
pub use paths::redirect_through_links;

use crate::arch::lock::Guard;
use crate::calls::link::{self, Link};
use crate::memory::GuestMemory;
use crate::memory::calls::Mapped;
use crate::{host, process};
use alloc::sync::Arc;
use by_name::PathArgument;
use linux_raw_sys::general::*;
use ratel_core::descriptors::Descriptors;
use ratel_syscalls::{Call, Errno, Failure, Row};
use serde::{Deserialize, Serialize};

pub type Table = Descriptors<Arc<Opened>>;

/// What the host cannot tell about an open file. Most have none.
#[derive(Default, Serialize, Deserialize)]
pub struct Opened {
    inner: Option<InnerFile>,
    /// The program gave O_NOFOLLOW. The runtime gives it too, to notice links.
    refuses_links: bool,
}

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
        Some(opened) if opened.inner.is_some() => Err(Errno::ENODEV),
        _ => Ok(Mapped::HostFile(fd)),
    }
}

pub fn forward(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
    let opened = |fd| table().inner_file(fd);
    let from_inside = |fd| opened(fd)?.inner.as_ref()?.call(GuestMemory::Program, call);
    if let Some(outcome) = row.descriptors(call).find_map(from_inside) {
        return Ok(outcome?);
    }
    if let Some(argument) = PathArgument::of(call) {
        return by_name::forward(link, row, call, argument);
    }
    match call.number as u32 {
        __NR_getdents | __NR_getdents64 => directories::list(link, call),
        __NR_fcntl if call.args[1] as u32 == F_GETFL => {
            let flags = ratel_syscalls::forward(link, call)?;
            Ok(match opened(call.args[0] as i32).as_deref() {
                Some(Opened { inner: Some(InnerFile::Attestation(file)), .. }) => file.flags(flags),
                Some(Opened { refuses_links: true, .. }) => flags,
                _ => flags & !u64::from(O_NOFOLLOW),
            })
        }
        __NR_setuid | __NR_setreuid | __NR_setresuid => {
            ratel_syscalls::forward(link, call).inspect(|_| link::forget_real_uid())
        }
        _ => coherence::forward(link, row, call),
    }
}
