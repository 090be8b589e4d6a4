//! The file layer: every forwarded call of the program's passes here, with its paths and
//! descriptors.

pub mod attestation;
mod by_name;
pub mod coherence;
pub mod directories;
pub mod hidden;
mod inner;
mod own_text;
mod paths;
pub mod source;
pub mod transfer;

pub use by_name::close;
pub use coherence::note_truncated;
pub use inner::{InnerFile, fill_with_random};
pub use paths::{AtLink, redirect, redirect_through_links};

use crate::arch::lock::Guard;
use crate::calls::link::{self, Link};
use crate::memory::GuestMemory;
use crate::memory::calls::Mapped;
use crate::namespace::{self, Description};
use crate::{host, manifest, policy, process};
use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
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
    /// Only under a manifest.
    pub description: Option<Description>,
}

/// A table for a child, in which copies of a descriptor still share their file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Heritage {
    files: Vec<Arc<Opened>>,
    pub places: Descriptors<usize>,
}

impl Heritage {
    pub fn of(table: &Table) -> Self {
        let (mut files, mut known) = (Vec::new(), BTreeMap::new());
        let places = table.map(|file| {
            *known.entry(Arc::as_ptr(file)).or_insert_with(|| {
                files.push(file.clone());
                files.len() - 1
            })
        });
        Self { files, places }
    }

    pub fn table(&self) -> Table {
        self.places.map(|place| self.files[*place].clone())
    }
}

/// For a descriptor that has no copy yet.
pub fn describe(fd: u64, description: Description) -> u64 {
    let mut table = table();
    let old = table.inner_file(fd as i32);
    table.set(fd as i32, None);
    let old = old.and_then(Arc::into_inner).unwrap_or_default();
    table.set(fd as i32, Some(Arc::new(Opened { description: Some(description), ..old })));
    fd
}

pub fn table() -> Guard<'static, Table> {
    process::current().descriptors.lock()
}

/// Whether what the host reads and writes on a descriptor is what the program would.
pub fn is_hosts(fd: i32) -> bool {
    let opened = table().inner_file(fd);
    opened.is_none_or(|opened| opened.inner.is_none()) && !namespace::is_protected(fd)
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

pub fn mappable(fd: i32, prot: u64) -> Result<Mapped, Errno> {
    let opened = table().inner_file(fd);
    match opened {
        _ if !table().is_open(fd) => Err(Errno::EBADF),
        Some(opened) if opened.inner.is_some() => Err(Errno::ENODEV),
        _ if manifest::is_present() => namespace::mappable(fd, opened, prot),
        _ => Ok(Mapped::HostFile(fd)),
    }
}

pub fn forward(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
    let outcome = policy::forward(link, call, |link| match manifest::is_present() {
        true => namespace::forward(link, row, call),
        false => forward_to_hosts_files(link, row, call),
    });
    outcome.inspect(|result| policy::usage::note(call, *result))
}

pub fn forward_to_hosts_files(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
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
